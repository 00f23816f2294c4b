"""Invalidation and integrity checks for Numba's disk cache.

Numba compares only the file that defines a kernel, and loads cached machine code without a checksum.
"""

import re
import sys
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from numba.core.compiler_lock import global_compiler_lock
from xxhash import xxh3_64, xxh32_hexdigest

_TOP_LEVEL_IMPORT = re.compile(rb"\n(?:from|import) ([\w.]+)")
_KEY_SEPARATOR = "__key_"


def add_cache_key(function: FunctionType) -> None:
    """Append the cache key to `function.__qualname__`, from which Numba derives cache file names."""
    function.__qualname__ += _KEY_SEPARATOR + _compute_cache_key(function.__module__)


def add_integrity_check(dispatcher: Any) -> None:
    """Make `dispatcher` recompile if its cache files do not match their recorded checksum."""
    compile_signature = dispatcher.compile
    cache_files = _CacheFiles(Path(dispatcher.stats.cache_path), dispatcher.py_func)

    @global_compiler_lock
    def compile_with_integrity_check(signature: Any) -> Any:
        if signature in dispatcher.overloads:
            return compile_signature(signature)
        cache_files.delete_if_corrupt()
        miss_count = dispatcher.stats.cache_misses.total()
        entry_point = compile_signature(signature)
        if dispatcher.stats.cache_misses.total() > miss_count:
            with suppress(OSError):  # Without a checksum, the next process recompiles.
                cache_files.write_checksum()
                cache_files.delete_outdated()
        return entry_point

    dispatcher.compile = compile_with_integrity_check


class _CacheFiles:
    """The index (.nbi), machine code (.nbc) and checksum files of one kernel."""

    def __init__(self, directory: Path, function: FunctionType) -> None:
        self._directory = directory
        qualified_name = function.__qualname__.replace("<", "").replace(">", "")
        self._prefix = f"{Path(function.__code__.co_filename).stem}.{qualified_name}"
        self._checksum_path = directory / f"{self._prefix}.checksum"

    def write_checksum(self) -> None:
        self._checksum_path.write_bytes(self._compute_checksum())

    def delete_if_corrupt(self) -> None:
        with suppress(OSError):
            if self._checksum_path.read_bytes() == self._compute_checksum():
                return
        for path in self._list_numba_files():
            path.unlink(missing_ok=True)

    def delete_outdated(self) -> None:
        """Delete files of other source versions. Other vector widths stay, as CPUs may share a directory."""
        source_prefix = self._prefix.rpartition("_")[0]
        kernel_prefix = self._prefix.rpartition(_KEY_SEPARATOR)[0] + _KEY_SEPARATOR
        for path in self._directory.glob(f"{kernel_prefix}*"):
            if not path.name.startswith(source_prefix) and ".tmp." not in path.name:
                path.unlink(missing_ok=True)

    def _list_numba_files(self) -> list[Path]:
        return sorted(self._directory.glob(f"{self._prefix}-*.nb[ic]"))

    def _compute_checksum(self) -> bytes:
        checksum = xxh3_64()
        for path in self._list_numba_files():
            checksum.update(path.read_bytes())
        return checksum.digest()


@cache
def _compute_cache_key(module_name: str) -> str:
    """Return `SOURCE_CONSTANTS`: two hashes over `module_name` and its transitive project imports.

    The second covers numeric constants that are computed at import, such as the vector width.
    """
    module_names = [module_name]
    for name in module_names:
        module_names.extend(sorted(_find_project_imports(name).difference(module_names)))
    source_hash = xxh3_64()
    constants = []
    for name in module_names:
        source_hash.update(_read_source(name))
        for attribute, value in vars(sys.modules[name]).items():
            if attribute.isupper() and isinstance(value, int | float):
                constants.append((attribute, value))
    return f"{source_hash.hexdigest()}_{xxh32_hexdigest(repr(constants).encode())}"


@cache
def _find_project_imports(module_name: str) -> frozenset[str]:
    """Return the modules of the same top-level package that `module_name` imports at module level."""
    module = sys.modules[module_name]
    statements = _TOP_LEVEL_IMPORT.findall(b"\n" + _read_source(module_name))
    names = {resolve_name(name.decode(), module.__package__) for name in statements}
    # `from package import module`. A package's own attributes are skipped: they depend on import order.
    if not hasattr(module, "__path__"):
        names.update(value.__name__ for value in vars(module).values() if isinstance(value, ModuleType))
    package = module_name.partition(".")[0]
    return frozenset(name for name in names if name.partition(".")[0] == package and name in sys.modules)


@cache
def _read_source(module_name: str) -> bytes:
    module: Any = sys.modules[module_name]
    path = getattr(module, "__file__", None)  # None for a namespace package
    return module.__loader__.get_data(path) if path else b""
