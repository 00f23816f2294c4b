"""The item-to-item baselines: item-kNN and EASE, which share one scorer."""
