"""Filters, top-N selection, similar items and explanations."""
