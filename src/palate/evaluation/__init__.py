"""Error, calibration and list metrics, and the comparison of models."""
