"""Recommends items that have no events, from their titles, descriptions and attributes."""
