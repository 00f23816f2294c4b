"""Checkpoints, and the memory check before a fit."""

import sys
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest

import palate
from palate.gibbs import checkpoint
from palate.utils.progress import Reporter, use_reporter
from palate.utils.tensor_file import read_tensor_file, write_tensor_file

OPTIONS = {"sweeps": 30, "lists": False}


class InterruptingReporter(Reporter):
    """Raises KeyboardInterrupt after `sweeps` sweeps, and records messages."""

    def __init__(self, sweeps):
        self.remaining_sweeps = sweeps
        self.messages = []

    def log_info(self, message):
        self.messages.append(message)

    @contextmanager
    def track_progress(self, label, total, unit):
        def advance(steps):
            if unit == "sweep":
                self.remaining_sweeps -= steps
            if self.remaining_sweeps <= 0:
                raise KeyboardInterrupt

        yield advance


@pytest.fixture
def interrupt_fit(train_test_split, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "MIN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "MAX_OVERHEAD_FRACTION", 1e9)

    def fit(sweeps):
        with pytest.raises(KeyboardInterrupt), use_reporter(InterruptingReporter(sweeps)):
            palate.fit(train_test_split[0], out=tmp_path / "model", **OPTIONS)
        assert [path.name for path in tmp_path.iterdir()] == ["model.checkpoint"]

    return fit


@pytest.mark.parametrize("sweeps", [2, 19, 30])
def test_resumed_fit_writes_same_bytes_as_uninterrupted_fit(
    train_test_split, interrupt_fit, tmp_path, sweeps
):
    interrupt_fit(sweeps)
    with use_reporter(reporter := InterruptingReporter(99)):
        palate.fit(train_test_split[0], out=tmp_path / "model", threads=1, **OPTIONS)
    assert f"Resuming after sweep {sweeps}." in reporter.messages
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    palate.fit(train_test_split[0], out=tmp_path / "uninterrupted", **OPTIONS)
    assert (tmp_path / "model").read_bytes() == (tmp_path / "uninterrupted").read_bytes()


def test_resume_raises_for_mismatched_or_corrupt_checkpoint(train_test_split, interrupt_fit, tmp_path):
    interrupt_fit(3)
    for ratings, seed in (train_test_split[0], 1), (train_test_split[1], 0):
        with pytest.raises(palate.PalateError, match="other ratings, options"):
            palate.fit(ratings, out=tmp_path / "model", resume=True, seed=seed, **OPTIONS)
    checkpoint_path = tmp_path / "model.checkpoint"
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-9])
    with pytest.raises(palate.PalateError, match="damaged"):
        palate.fit(train_test_split[0], out=tmp_path / "model", resume=True, **OPTIONS)


@pytest.mark.parametrize("key", ["backend.0.0.factors", "latent_mean.rank", "unknown", "latent_mean.unknown"])
def test_resume_raises_for_missing_or_unknown_key(train_test_split, interrupt_fit, tmp_path, key):
    interrupt_fit(3)
    path = tmp_path / "model.checkpoint"
    header, tensors = read_tensor_file(path, "checkpoint", 3)
    if key.endswith("unknown"):
        tensors[key] = np.zeros(1)
    else:
        del tensors[key]
    write_tensor_file(path, "checkpoint", 3, header, {name: array.copy() for name, array in tensors.items()})
    with pytest.raises(palate.PalateError, match="damaged"):
        palate.fit(train_test_split[0], out=tmp_path / "model", resume=True, **OPTIONS)


def test_mismatched_checkpoint_is_preserved_and_both_fits_resume(train_test_split, interrupt_fit, tmp_path):
    interrupt_fit(3)
    with pytest.raises(KeyboardInterrupt), use_reporter(reporter := InterruptingReporter(5)):
        palate.fit(train_test_split[0], out=tmp_path / "model", seed=1, **OPTIONS)
    assert any("other ratings, options" in message for message in reporter.messages)
    for seed, completed_sweeps in (0, 3), (1, 5):
        with use_reporter(reporter := InterruptingReporter(99)):
            palate.fit(train_test_split[0], out=tmp_path / "model", seed=seed, **OPTIONS)
        assert f"Resuming after sweep {completed_sweeps}." in reporter.messages
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_unrelated_file_at_checkpoint_path_is_preserved(train_test_split, interrupt_fit, tmp_path):
    (tmp_path / "model.checkpoint").write_text("mine")
    with pytest.raises(KeyboardInterrupt), use_reporter(InterruptingReporter(3)):
        palate.fit(train_test_split[0], out=tmp_path / "model", **OPTIONS)
    assert len(list(tmp_path.glob("model.checkpoint-*"))) == 1  # A checkpoint was written, to another path.
    palate.fit(train_test_split[0], out=tmp_path / "model", **OPTIONS)
    assert (tmp_path / "model.checkpoint").read_text() == "mine"
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("function", "options", "fit_count"),
    [(palate.fit, {}, 1), (palate.run, {"models": ["mf", "bayes"]}, 3)],
)
def test_checkpoints_remain_until_model_is_saved(
    train_test_split, interrupt_fit, tmp_path, function, options, fit_count
):
    options = options | {"out": tmp_path / "out", "sweeps": 6, "lists": False}
    with patch.object(palate.Model, "save", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        function(train_test_split[0], **options)
    checkpoint_paths = list(tmp_path.rglob("*.checkpoint"))
    assert len(checkpoint_paths) == fit_count
    if sys.platform != "win32":
        assert {path.stat().st_mode & 0o777 for path in checkpoint_paths} == {0o600}
    with use_reporter(reporter := InterruptingReporter(99)):
        function(train_test_split[0], **options)
    assert reporter.messages.count("Resuming after sweep 6.") == fit_count
    assert not list(tmp_path.rglob("*.checkpoint*"))


def test_fit_raises_if_memory_is_insufficient(monkeypatch):
    monkeypatch.setattr("palate.utils.memory._get_available_memory", lambda: 300e6)
    with pytest.raises(palate.PalateError, match=r"rank 1024 needs about 0\.\d GB"):
        palate.fit(palate.simulate(20_000, 100, 20_000), rank=1024)
