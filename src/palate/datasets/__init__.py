"""Named data sets, known file schemas and synthetic data."""
