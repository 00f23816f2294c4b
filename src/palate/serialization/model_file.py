"""The model file. It holds the training data, so it is as private as that is.

Tensor names are `SECTION.KEY`. One section holds the training data. Each other section holds one component,
and the header lists them.
"""

from typing import Any

import polars as pl

from palate.exceptions import ModelFileError
from palate.models.base import Components
from palate.models.fitted import FittedModel
from palate.models.registry import MODEL_SPECS
from palate.serialization.ratings_codec import iter_tensor_keys, pack_interactions, unpack_interactions
from palate.utils.arrays import Array
from palate.utils.files import PathLike
from palate.utils.tensor_file import (
    MALFORMED_CONTENT_ERRORS,
    CorruptFileError,
    add_prefix,
    get_section,
    read_tensor_file,
    write_tensor_file,
)

FORMAT_VERSION = 2
_DATA_SECTION = "ratings"


def write_model(model: FittedModel, path: PathLike) -> None:
    data_header, data_tensors = pack_interactions(
        model.ratings, include_user_features=model.spec.uses_user_features
    )
    header = {
        "model": model.name,
        "clip": model.clip,
        "made": model.fit_metadata,
        "updates": model.update_count,
        "components": sorted(model.components),
        "data": data_header,
    }
    tensors = add_prefix(_DATA_SECTION, data_tensors) | _encode_components(model.components)
    write_tensor_file(path, "model", FORMAT_VERSION, header, tensors)


def read_model(path: PathLike) -> FittedModel:
    header, tensors = read_tensor_file(path, "model", FORMAT_VERSION)
    try:
        is_format_1 = "ratings" in header
        if is_format_1:
            header = _migrate_format_1(header, tensors)
        # Format 1 sorted by a clipped time, so its rows may be out of order before 1970.
        return _decode_model(header, tensors, is_in_sequence_order=not is_format_1)
    except (*MALFORMED_CONTENT_ERRORS, pl.exceptions.PolarsError) as error:
        cause = error if isinstance(error, CorruptFileError) else "its sections are inconsistent"
        raise ModelFileError(f"{path} is damaged: {cause}. Fit the model again.") from error


def _migrate_format_1(header: dict[str, Any], tensors: dict[str, Array]) -> dict[str, Any]:
    """Return the header of format 2. Format 1 has the same tensors, but does not list them."""
    column_names = ["rating", "time"] if "ratings.gaps" in tensors else ["rating"]
    component_names = ["predictor", "watch"] if get_section("watch", tensors) else ["predictor"]
    return header | {
        "updates": 0,
        "components": component_names,
        "data": header["ratings"] | {"columns": column_names},
    }


def _encode_components(components: Components) -> dict[str, Array]:
    tensors: dict[str, Array] = {}
    for section, component in components.items():
        tensors |= add_prefix(section, component.to_tensors())
    return tensors


def _decode_model(
    header: dict[str, Any], tensors: dict[str, Array], is_in_sequence_order: bool
) -> FittedModel:
    name = header["model"]
    if name not in MODEL_SPECS:
        raise CorruptFileError("it names a model that does not exist")
    update_count = header["updates"]
    if type(update_count) is not int or update_count < 0:
        raise CorruptFileError("its number of updates is not a count")
    data_tensors = get_section(_DATA_SECTION, tensors)
    data = unpack_interactions(header["data"], data_tensors, is_in_sequence_order)
    if data.feedback not in MODEL_SPECS[name].feedback:
        raise CorruptFileError(f"the model `{name}` cannot have {data.feedback} feedback")

    sections = {section: get_section(section, tensors) for section in header["components"]}
    components = MODEL_SPECS[name].import_family().load_components(sections, data)
    if unknown_sections := sections.keys() - components.keys():
        raise CorruptFileError(f"it lists the unknown component {min(unknown_sections)!r:.80}")
    if missing_sections := components.keys() - sections.keys():
        raise CorruptFileError(f"the component {min(missing_sections)!r} is missing")
    # A tensor that was not loaded would be lost silently. Loaded components write exactly what they read.
    loaded_keys = {f"{_DATA_SECTION}.{key}" for key in iter_tensor_keys(header["data"], data_tensors, data)}
    loaded_keys.update(_encode_components(components))
    if unknown_keys := tensors.keys() - loaded_keys:
        raise CorruptFileError(f"it holds the unknown tensor {min(unknown_keys)!r:.80}")
    fit_metadata = dict(header["made"])
    return FittedModel(name, data, components, bool(header["clip"]), fit_metadata, update_count=update_count)
