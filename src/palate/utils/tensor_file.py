"""Named arrays and one JSON header in a safetensors file, with a format version and a checksum."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors
import xxhash

from palate.exceptions import ModelFileError
from palate.utils.arrays import Array
from palate.utils.files import PathLike, open_atomic

_METADATA_KEY = "palate"  # safetensors writes several keys in random order, so there is only one

# NumPy's names and safetensors', in the order in which safetensors lays tensors out to keep them aligned.
_DTYPE_CODES = {
    "uint64": "U64",
    "int64": "I64",
    "float64": "F64",
    "float32": "F32",
    "uint32": "U32",
    "int32": "I32",
    "float16": "F16",
    "uint16": "U16",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}

# The exceptions that decoding raises for content of the wrong type, shape or nesting depth.
MALFORMED_CONTENT_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)


class CorruptFileError(ModelFileError):
    """The contents of a file are inconsistent. The caller adds the file's path to the message."""


def write_tensor_file(
    path: PathLike, kind: str, version: int, header: Mapping[str, Any], arrays: Mapping[str, Array]
) -> None:
    """Write atomically; a new file has mode 0600. The same header and arrays give the same bytes."""
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    header_json = json.dumps(header, sort_keys=True)
    envelope = {
        "kind": kind,
        "version": version,
        "header": header_json,
        "checksum": _compute_checksum(header_json, tensors),
    }
    metadata = {_METADATA_KEY: json.dumps(envelope)}
    with open_atomic(path, private=True) as stream:
        _write_safetensors(tensors, metadata, stream)


def _write_safetensors(tensors: dict[str, Array], metadata: dict[str, str], stream: BinaryIO) -> None:
    """Write the bytes of `safetensors.numpy.save`, which would hold two more copies of `tensors` in memory.

    `save_file` takes no stream, and leaves a temporary file of its own if the process is killed.
    """
    dtype_order = list(_DTYPE_CODES)
    names = sorted(tensors, key=lambda name: (dtype_order.index(tensors[name].dtype.name), name))
    header: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for name in names:
        tensor = tensors[name]
        header[name] = {
            "dtype": _DTYPE_CODES[tensor.dtype.name],
            "shape": tensor.shape,
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    header_bytes = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    header_bytes += b" " * (-len(header_bytes) % 8)
    stream.write(len(header_bytes).to_bytes(8, "little") + header_bytes)
    for name in names:
        little_endian = tensors[name].astype(tensors[name].dtype.newbyteorder("<"), copy=False)
        stream.write(little_endian.reshape(-1).view(np.uint8).data)


def read_tensor_file(path: PathLike, kind: str, version: int) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the header and arrays of a `kind` file whose format is no newer than `version`."""
    path = Path(path).expanduser()
    _check_readable(path, kind)
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            envelope = json.loads(file.metadata()[_METADATA_KEY])
            _check_envelope(path, envelope, kind, version)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if envelope["checksum"] != _compute_checksum(envelope["header"], arrays):
            raise ModelFileError(f"{path} is damaged: its checksum is wrong. Copy it again, or fit again.")
        return dict(json.loads(envelope["header"])), arrays
    except ModelFileError:
        raise
    except (safetensors.SafetensorError, *MALFORMED_CONTENT_ERRORS) as error:
        raise ModelFileError(
            f"{path} is not a Palate {kind} file, or it is damaged or cut short. "
            "Name a file that `palate fit` or `palate run` wrote."
        ) from error


def get_validated_array(
    arrays: Mapping[str, Array],
    name: str,
    dtype: type,
    shape: tuple[int | None, ...],
    bounds: tuple[float, float] | None = None,
) -> Array:
    """Return `arrays[name]` after validation. `None` in `shape` is any length, and `bounds` are inclusive.

    `dtype` may be an abstract type such as `np.integer`. Floats must be finite.
    """
    array = arrays.get(name)
    if array is None:
        raise CorruptFileError(f"{name} is missing")
    has_expected_shape = array.ndim == len(shape) and all(
        expected in (None, actual) for expected, actual in zip(shape, array.shape, strict=True)
    )
    if not has_expected_shape or not np.issubdtype(array.dtype, dtype):
        raise CorruptFileError(f"{name} has the wrong shape or type")
    if array.dtype.kind == "f" and not _is_all_finite(array):
        raise CorruptFileError(f"{name} holds a value that is not a number")
    if bounds and array.size and not bounds[0] <= array.min().item() <= array.max().item() <= bounds[1]:
        raise CorruptFileError(f"{name} holds a value out of range")
    return array


def add_prefix(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return `arrays` with keys of the form `prefix.name`, so that several sections can share a file."""
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def get_section(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return the arrays under `prefix`, with the prefix removed. The inverse of `add_prefix`."""
    key_prefix = f"{prefix}."
    return {
        name.removeprefix(key_prefix): array for name, array in arrays.items() if name.startswith(key_prefix)
    }


def _is_all_finite(array: Array) -> bool:
    if array.dtype == np.float16:  # np.isfinite converts each element, which is ten times slower
        return bool((array.view(np.uint16) & 0x7FFF).max(initial=0) < 0x7C00)
    return bool(np.isfinite(array).all())


def _check_readable(path: Path, kind: str) -> None:
    try:
        if path.exists() and not path.is_file():
            hint = next((f", such as {model_path}" for model_path in path.glob("*.palate")), "")
            raise ModelFileError(f"{path} is not a file. Name the {kind} file itself{hint}.")
        with path.open("rb") as file:
            if not file.read(1):
                raise ModelFileError(f"{path} is empty. Make a {kind} file with `palate fit`.")
    except OSError as error:
        raise ModelFileError(f"Cannot read the {kind} {path}: {error.strerror}. Check the path.") from error


def _check_envelope(path: Path, envelope: dict[str, Any], kind: str, version: int) -> None:
    if envelope["kind"] != kind:
        raise ModelFileError(f"{path} is a Palate {envelope['kind']} file, not a {kind}. Name a {kind} file.")
    if envelope["version"] > version:
        raise ModelFileError(
            f"{path} is in {kind} format {envelope['version']}, newer than the format {version} "
            "that this Palate reads. Upgrade Palate."
        )
    if envelope["version"] < 1:
        raise ValueError("the format version must be at least 1")


def _compute_checksum(header: str, arrays: Mapping[str, Array]) -> str:
    digest = xxhash.xxh3_128(header.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
