"""A comparison's results as Markdown, JSON and a chart of error against time."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import vl_convert
from harness import format_markdown_table
from peers import PACKAGES, Parameters

import palate

COLORS = {
    "Palate": "#c2410c",
    "recosystem": "#0072b2",
    "Reference": "#555555",
    "cmfrec": "#009e73",
    "myFM": "#8e5ea2",
    "Surprise": "#997700",
}


@dataclass(frozen=True)
class Result:
    system: str
    parameters: Parameters
    rmse: float
    seconds: float
    reference_seconds: float = 1  # Y: the time of the reference fit in the same run.


class TuningLog:
    """Fits on validation rows. Each is saved immediately, since tuning can be the longest step."""

    def __init__(self, output_directory: Path, title: str) -> None:
        self._path = output_directory / "tuning.json"
        self._title = title
        self._record = json.loads(self._path.read_text(encoding="utf-8")) if self._path.exists() else {}
        self.trials = [Result(**trial) for trial in self._record.get(title, [])]

    def find_trial(self, system: str, parameters: Parameters) -> Result | None:
        return next(
            (trial for trial in self.trials if (trial.system, trial.parameters) == (system, parameters)), None
        )

    def add_trial(self, trial: Result) -> None:
        self.trials.append(trial)
        self._record[self._title] = [asdict(trial) for trial in self.trials]
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_text(json.dumps(self._record, indent=1), encoding="utf-8")


def read_results(output_directory: Path, title: str, machine: str) -> list[Result]:
    path = output_directory / "results.json"
    record = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    if (record.get("data"), record.get("machine")) != (title, machine):
        raise palate.PalateError(
            f"{output_directory} has no results for this split and machine. Omit --add.",
        )
    return [Result(**result) for result in record["results"]]


def merge_results(previous_results: list[Result], new: list[Result]) -> list[Result]:
    """Replace results that have the same parameters, and group by system with the reference fit first."""
    results = {
        (result.system, format_parameters(result.parameters)): result for result in [*previous_results, *new]
    }
    systems = [system for system, _ in results]
    return sorted(results.values(), key=lambda result: (systems.index(result.system), result.seconds))


def format_parameters(parameters: Parameters) -> str:
    return ", ".join(f"{key}={value}" for key, value in parameters.items() if key != "threads")


def write_results(
    output_directory: Path, title: str, machine: str, results: list[Result], trials: list[Result]
) -> str:
    """Write the three files, and return the table. The first result is the reference fit."""
    reference_seconds = results[0].seconds
    rows = [
        {
            "System": result.system,
            "Parameters": format_parameters(result.parameters),
            "RMSE": f"{result.rmse:.4f}",
            "Seconds": f"{result.seconds:.2f}",
            "In Y": f"{result.seconds / result.reference_seconds:.2f}",
        }
        for result in results
    ]
    caption = f"{title}. {machine}. The reference fit takes Y = {reference_seconds:.2f} s."
    table = f"{caption}\n\n{format_markdown_table(rows)}\n"
    trial_rows = [
        {
            "System": trial.system,
            "Parameters": format_parameters(trial.parameters),
            "RMSE": f"{trial.rmse:.4f}",
        }
        for trial in trials
    ]
    tuning_table = ""
    if trial_rows:
        tuning_table = (
            f"\nTrials on validation rows split from training:\n\n{format_markdown_table(trial_rows)}\n"
        )
    record = {
        "data": title,
        "machine": machine,
        "versions": [f"palate=={palate.__version__}", *PACKAGES.values()],
        "results": [asdict(result) for result in results],
    }
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "results.md").write_text(table + tuning_table, encoding="utf-8")
    (output_directory / "results.json").write_text(json.dumps(record, indent=1), encoding="utf-8")
    (output_directory / "error-against-time.svg").write_text(
        render_chart(title, machine, results), encoding="utf-8"
    )
    return table


def render_chart(title: str, machine: str, results: list[Result]) -> str:
    """Return an SVG with one line per system."""
    points = [{"system": result.system, "rmse": result.rmse, "seconds": result.seconds} for result in results]
    colors = {name: color for name, color in COLORS.items() if name in {result.system for result in results}}
    ticks = [digit * 10.0**power for power in range(-2, 5) for digit in (1, 3)]
    specification = {
        "title": {"text": "Error against time: lower left is better", "subtitle": [title, machine]},
        "width": 620,
        "height": 340,
        "encoding": {
            "x": {
                "field": "seconds",
                "type": "quantitative",
                "title": "Seconds to fit and predict (log scale)",
                "scale": {"type": "log", "nice": False, "padding": 40},
                "axis": {"values": ticks, "format": ",~g"},
            },
            "y": {
                "field": "rmse",
                "type": "quantitative",
                "title": "Test RMSE",
                "scale": {"zero": False, "padding": 16},
                "axis": {"tickCount": 6},
            },
            "color": {
                "field": "system",
                "scale": {"domain": list(colors), "range": list(colors.values())},
                "legend": {"title": None, "labelFontSize": 13},
            },
            "shape": {"field": "system", "scale": {"domain": list(colors)}},
        },
        "data": {"values": points},
        "mark": {"type": "line", "point": {"size": 90}},
        "config": {
            "title": {"anchor": "start", "fontSize": 15, "subtitleColor": "#555555", "offset": 12},
            "axis": {"gridColor": "#eeeeee", "labelFontSize": 12, "titleFontSize": 12},
        },
    }
    return vl_convert.vegalite_to_svg(specification)
