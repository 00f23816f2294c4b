"""Bias baselines."""
