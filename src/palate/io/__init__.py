"""Bytes, archives and data frames to and from tables."""
