"""Conversion of the arguments of `Model` methods (ids, titles, paths, frames) into typed values."""
