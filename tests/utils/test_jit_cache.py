"""Invalidation and repair of the JIT cache, with a small package that uses the `kernel` decorator."""

import os
import subprocess
import sys

import pytest

KERNEL_SOURCE = """
from demo.helpers import OFFSET, WIDTH
from palate.utils.jit import kernel

@kernel
def add_offset(value):
    return value + OFFSET + WIDTH
"""
SCRIPT = "from demo.kernels import add_offset as f; print(f(0), f.stats.cache_hits.total())"


@pytest.fixture
def package(tmp_path):
    directory = tmp_path / "demo"
    directory.mkdir()
    (directory / "__init__.py").touch()
    (directory / "kernels.py").write_text(KERNEL_SOURCE)
    (directory / "helpers.py").write_text("from .constants import OFFSET, WIDTH")
    write_constants(directory, offset=1)
    return directory


def write_constants(package, offset):
    (package / "constants.py").write_text(f"import os\nOFFSET = {offset}\nWIDTH = int(os.environ['WIDTH'])")


def run_kernel(package, width=0):
    """Return the kernel's result and its number of cache hits, from a new process."""
    environment = os.environ | {"WIDTH": str(width), "NUMBA_CACHE_DIR": str(package / "cache")}
    command = [sys.executable, "-B", "-c", SCRIPT]
    output = subprocess.check_output(command, cwd=package.parent, env=environment, timeout=120)
    return tuple(map(int, output.split()))


def test_cache_key_covers_imported_modules_and_computed_constants(package):
    assert run_kernel(package) == (1, 0)
    assert run_kernel(package, width=16) == (17, 0)
    (package / "unrelated.py").write_text("VALUE = 1")
    assert run_kernel(package) == (1, 1)
    write_constants(package, offset=2)
    assert run_kernel(package) == (2, 0)
    assert len(list(package.rglob("*.nbi"))) == 1


def test_corrupt_cache_is_rebuilt(package):
    run_kernel(package)
    next(package.rglob("*.nbi")).write_bytes(b"")
    assert run_kernel(package) == (1, 0)
    code_file = next(package.rglob("*.nbc"))
    code_file.write_bytes(code_file.read_bytes().replace(b"ELF", b"\0\0\0") + b"\0")
    assert run_kernel(package) == (1, 0)
    assert run_kernel(package) == (1, 1)
