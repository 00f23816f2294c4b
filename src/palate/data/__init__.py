"""Immutable ratings and id maps, with pure functions to validate, split and merge them. No I/O."""
