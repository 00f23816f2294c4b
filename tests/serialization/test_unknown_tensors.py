import numpy as np
import pytest

import palate
from palate.serialization.model_file import FORMAT_VERSION
from palate.utils.tensor_file import read_tensor_file, write_tensor_file


@pytest.mark.parametrize("key", ["other.weights", "watch.head", "predictor.other", "ratings.other"])
def test_load_raises_for_unknown_tensor(key, get_fitted_model, tmp_path):
    path = tmp_path / "model.palate"
    get_fitted_model("item").save(path)
    header, tensors = read_tensor_file(path, "model", FORMAT_VERSION)
    write_tensor_file(path, "model", FORMAT_VERSION, header, tensors | {key: np.zeros(1)})
    with pytest.raises(palate.ModelFileError, match=f"unknown tensor '{key}'"):
        palate.load(path)
