"""Periodic saves of the sampler's state. A resumed fit gives the same bytes as an uninterrupted one."""

import glob
from collections.abc import Callable
from functools import cache
from pathlib import Path
from time import monotonic

from palate.exceptions import ModelFileError
from palate.gibbs.sampler import GibbsSampler
from palate.utils.options import format_option
from palate.utils.progress import log_info
from palate.utils.tensor_file import (
    CorruptFileError,
    get_validated_array,
    read_tensor_file,
    write_tensor_file,
)

MIN_INTERVAL_SECONDS = 30.0
MAX_OVERHEAD_FRACTION = 0.03  # Of the fit's duration.
_FORMAT_VERSION = 3


class _FingerprintMismatchError(ModelFileError):
    """The checkpoint is from a different fit."""


class Checkpoint:
    """The checkpoint file of one fit.

    Args:
        path: The default file path. None disables checkpoints.
        compute_fingerprint: Returns a hash of everything that determines the result.
        used_paths: Receives each path that is written or resumed, for deletion once the model is saved.
    """

    def __init__(
        self, path: Path | None, compute_fingerprint: Callable[[], str], used_paths: set[Path]
    ) -> None:
        self._path = path
        self._get_fingerprint = cache(compute_fingerprint)
        self._used_paths = used_paths
        self._next_save_time = monotonic() + MIN_INTERVAL_SECONDS

    @property
    def saved_path(self) -> Path | None:
        """The path of this fit's checkpoint, if one was written or resumed."""
        return self._path if self._path in self._used_paths else None

    def save_if_due(self, sampler: GibbsSampler) -> None:
        start_time = monotonic()
        if self._path is None or start_time < self._next_save_time:
            return
        header = {"fingerprint": self._get_fingerprint()}
        write_tensor_file(self._path, "checkpoint", _FORMAT_VERSION, header, sampler.get_state())
        self._used_paths.add(self._path)
        save_seconds = monotonic() - start_time
        self._next_save_time = monotonic() + max(MIN_INTERVAL_SECONDS, save_seconds / MAX_OVERHEAD_FRACTION)

    def restore(self, sampler: GibbsSampler, *, strict: bool) -> None:
        """Load a matching checkpoint into `sampler`, if there is one.

        Any other file at the path raises if `strict`. Otherwise it is kept, and this fit uses a path that
        includes its fingerprint.
        """
        if self._path is None:
            return
        default_path = self._path
        # Hashing the ratings is skipped unless there is a checkpoint to compare with.
        if default_path.exists() or any(default_path.parent.glob(f"{glob.escape(default_path.name)}-*")):
            alternate_path = default_path.with_name(f"{default_path.name}-{self._get_fingerprint()[:12]}")
            path = alternate_path if alternate_path.exists() else default_path
            if path.exists():
                self._path = path if self._try_restore(sampler, path, strict) else alternate_path
                return
        if strict:
            log_info(f"There is no checkpoint at {default_path}, so the fit starts from the beginning.")

    def _try_restore(self, sampler: GibbsSampler, path: Path, strict: bool) -> bool:
        try:
            self._load_state(sampler, path)
        except ModelFileError as error:
            if isinstance(error, _FingerprintMismatchError):
                cause = f"{path} is from a fit with other ratings, options or software."
            else:
                cause = f"{path} is damaged, unreadable or not a checkpoint."
            if strict:
                hint = f"Omit {format_option('resume', True)} to start from the beginning."
                raise ModelFileError(f"{cause} {hint}", parameter="resume") from error
            log_info(
                f"{cause} This fit starts from the beginning. Delete that file if you no longer need it."
            )
            return False
        self._used_paths.add(path)
        log_info(f"Resuming after sweep {sampler.state.completed_sweeps}.")
        return True

    def _load_state(self, sampler: GibbsSampler, path: Path) -> None:
        """Validate every tensor before assigning any, so that `sampler` is unchanged after an error."""
        header, saved = read_tensor_file(path, "checkpoint", _FORMAT_VERSION)
        if header.get("fingerprint") != self._get_fingerprint():
            raise _FingerprintMismatchError("The checkpoint belongs to another fit.")
        templates = sampler.get_state()
        for key, template in templates.items():
            get_validated_array(saved, key, template.dtype.type, template.shape)
        if unknown_keys := saved.keys() - templates.keys():
            raise CorruptFileError(f"{min(unknown_keys)} is not a checkpoint key")
        sampler.set_state(saved)
