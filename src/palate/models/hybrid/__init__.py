"""Ranking by interaction score and predicted rating."""
