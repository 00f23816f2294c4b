"""Install other libraries under `.peers/`, and run them there on exported arrays."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from harness import repeat_run
from internals import MISSING_TIMESTAMP, UNKNOWN_INDEX

from palate import PalateError, Ratings

ENVIRONMENTS_DIRECTORY = Path(__file__).parent / ".peers"
RUNNERS_DIRECTORY = Path(__file__).parent / "runners"
SECONDS_PER_DAY = 86_400
PACKAGES = {
    "recosystem": "r-recosystem==0.5.1",
    "surprise": "scikit-surprise==1.1.5",
    "myfm": "myfm==0.5.0",
    "cmfrec": "cmfrec==3.5.1.post14",
    "implicit": "implicit==0.7.3",
}
type Parameters = Mapping[str, object]

# The reference fit. Its time, predictions included and always on two threads, is the unit Y.
REFERENCE_PARAMETERS: Parameters = {
    "dim": 30,
    "niter": 20,
    "lrate": 0.1,
    "costp_l2": 0.01,
    "costq_l2": 0.1,
    "threads": 2,
}


@dataclass(frozen=True)
class Task:
    """Training rows and test pairs, as raw arrays in a directory. Test ratings are not exported."""

    directory: Path
    train: Ratings
    test: Ratings

    def run_peer(self, peer: str, parameters: Parameters) -> tuple[np.ndarray, float]:
        """Return the predictions, and the seconds from in-memory arrays to them, as the peer timed it."""
        if peer == "recosystem":
            command = [
                str(RUNNERS_DIRECTORY / "recosystem.R"),
                *(f"{key}={value}" for key, value in parameters.items()),
            ]
        else:
            command = [str(RUNNERS_DIRECTORY / "python_peers.py"), peer, json.dumps(parameters)]
        thread_variables = {"OMP_NUM_THREADS": str(parameters["threads"]), "OPENBLAS_NUM_THREADS": "1"}
        _run_command(
            [str(install_peer(peer)), *command], cwd=self.directory, env=os.environ | thread_variables
        )
        predictions = np.fromfile(self.directory / "predictions", np.float64)
        seconds = float((self.directory / "seconds").read_text())
        return predictions.clip(self.train.scale.low, self.train.scale.high), seconds


@contextmanager
def create_task(train: Ratings, test: Ratings) -> Iterator[Task]:
    arrays = {"train_rating": train.values.astype(np.float64)}
    test_frame = test.to_frame()
    for column, id_map, train_indices in (
        ("user", train.users, train.user_indices),
        ("item", train.items, train.item_indices),
    ):
        # Ids with no training rating share the index after the last.
        cold_start_index = train_indices.max() + 1
        test_indices = id_map.encode(test_frame[column]).clip(max=cold_start_index)
        test_indices[test_indices == UNKNOWN_INDEX] = cold_start_index
        arrays[f"train_{column}"] = train_indices.astype(np.int32)
        arrays[f"test_{column}"] = test_indices.astype(np.int32)
    if train.timestamps is not None and test.timestamps is not None:
        for name, timestamps in ("train_day", train.timestamps), ("test_day", test.timestamps):
            arrays[name] = np.where(timestamps == MISSING_TIMESTAMP, 0, timestamps // SECONDS_PER_DAY).astype(
                np.int32
            )
    with tempfile.TemporaryDirectory(prefix="palate-benchmark-") as directory:
        for name, array in arrays.items():
            array.tofile(Path(directory, name))
        yield Task(Path(directory), train, test)


def time_reference_fit(train: Ratings, test: Ratings, max_repeats: int = 3) -> float:
    """Return Y, the seconds of the reference fit, for this split on this machine."""
    with create_task(train, test) as task:
        return repeat_run(lambda: task.run_peer("recosystem", REFERENCE_PARAMETERS), max_repeats)[1]


def install_peer(peer: str) -> Path:
    """Return the interpreter of the environment with `peer`, which is installed on first use."""
    package = PACKAGES[peer]
    prefix = ENVIRONMENTS_DIRECTORY.resolve() / ("r" if peer == "recosystem" else "python")
    program = "Rscript" if peer == "recosystem" else "python"
    interpreter = prefix / ("Scripts" if os.name == "nt" else "bin") / program
    marker_path = prefix / f"{package}.installed"
    if marker_path.exists():
        return interpreter
    print(f"Installing {package} into {prefix}", file=sys.stderr)
    if peer == "recosystem":
        conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if conda is None:
            raise PalateError(
                "recosystem is an R package from conda-forge. Install micromamba, then run again."
            )
        _run_command(
            [conda, "create", "-y", "-p", str(prefix), "--override-channels", "-c", "conda-forge", package]
        )
    else:
        if not (prefix / "pyvenv.cfg").exists():
            venv.create(prefix, with_pip=True)
        # cmfrec imports threadpoolctl without declaring it.
        _run_command([str(interpreter), "-m", "pip", "install", package, "threadpoolctl"])
    marker_path.touch()
    return interpreter


def _run_command(command: list[str], cwd: Path | None = None, env: dict[str, str] | None = None) -> None:
    process = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    if process.returncode:
        raise PalateError(f"{' '.join(command)} failed:\n{(process.stdout + process.stderr)[-2000:]}")
