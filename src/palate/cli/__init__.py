"""The `palate` command: a thin wrapper of the Python API. Heavy imports are deferred until a command runs."""

from palate.cli.app import main

__all__ = ["main"]
