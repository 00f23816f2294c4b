"""The CLI: parity with the Python API, output formats, exit codes and signals."""

import io
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace
from typing import get_args

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from rich.cells import cell_len

import palate
from palate.cli import options
from palate.cli.app import app
from palate.cli.text_tables import format_table
from palate.data.splitting import SPLIT_METHODS
from palate.models.registry import MODEL_NAMES
from palate.parameters import SplitMethod

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX terminal, signals or limits")
TERMINAL_INJECTION = "[red]A\x1b]0;x\x07\x9b31m:smile:"


@pytest.fixture
def workspace(train_test_split, get_fitted_model, tmp_path):
    train_test_split[0].to_frame().write_csv(tmp_path / "train.csv")
    train_test_split[1].to_frame().write_csv(tmp_path / "test.csv")
    get_fitted_model("bayes").save(tmp_path / "m.palate")
    return tmp_path


def assert_output_equals(result, frame):
    assert result.status == 0, result.err
    assert_frame_equal(pl.read_csv(io.StringIO(result.out), schema=frame.schema), frame)


def run_in_terminal(spawn, *arguments, env=(), interrupt_on=None):
    """Return the exit code and the output on a pseudo-terminal. Send SIGINT when `interrupt_on` appears."""
    import pty

    controller_fd, terminal_fd = pty.openpty()
    process = spawn(
        *arguments, stdout=terminal_fd, stderr=terminal_fd, env=os.environ | {"TERM": "xterm"} | dict(env)
    )
    os.close(terminal_fd)
    output = b""
    with suppress(OSError), os.fdopen(controller_fd, "rb", buffering=0) as stream:
        while chunk := stream.read(4096):
            output += chunk
            if interrupt_on and interrupt_on.encode() in output:
                process.send_signal(signal.SIGINT)
                interrupt_on = None
    return process.wait(), output.decode()


def test_option_choices_match_library():
    assert get_args(options.ModelName) == MODEL_NAMES
    assert set(get_args(SplitMethod)) == set(SPLIT_METHODS)


@pytest.mark.parametrize("name", [command.name for command in app.registered_commands])
def test_command_help_contains_example(cli, name):
    status, out, _ = cli(name, "--help")
    assert status == 0 and f"    palate {name} " in out


def test_help_does_not_import_heavy_libraries():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "palate", "--help"], capture_output=True
    )
    imported = {entry.split("|")[-1].strip() for entry in result.stderr.decode().splitlines()}
    assert "typer" in imported and not imported & {"numpy", "polars", "numba", "rich.console"}


def test_version_option_prints_version(cli):
    assert cli("--version") == (0, f"palate {palate.__version__}\n", "")


def test_bash_completion_suggests_command(cli, monkeypatch):
    for name, value in {
        "_PALATE_COMPLETE": "complete_bash",
        "COMP_WORDS": "palate rec",
        "COMP_CWORD": "1",
    }.items():
        monkeypatch.setenv(name, value)
    assert cli().out.split() == ["recommend"]


def test_split_fit_and_evaluate_match_python_api(cli, workspace):
    assert cli("split", "train.csv", "--out", "parts", "--method", "per-user", "--test", 0.2).status == 0
    assert (
        cli("fit", "parts/train.csv", "--model", "regularised", "--penalty", 3, "--out", "r.palate").out == ""
    )
    train, test = palate.split(palate.read("train.csv"), method="per-user", test=0.2)
    expected = palate.evaluate(palate.fit(train, "regularised", penalty=3), test)
    assert (
        json.loads(cli("evaluate", "r.palate", "parts/test.csv", "--format", "json").out)
        == expected.to_dict()
    )
    assert_output_equals(cli("evaluate", "r.palate", "parts/test.csv"), expected.to_frame())
    assert f"{expected.rmse:.5f}" in cli("evaluate", "r.palate", "parts/test.csv", "--format", "table").out
    assert json.loads(cli("info", "r.palate").out)["options"]["penalty"] == 3


def test_run_and_explore_print_output_paths(cli, workspace):
    status, out, _ = cli(
        "run", "train.csv", "--holdout", "test.csv", "--models", "mean,bayes", "--sweeps", 10
    )
    metrics = json.loads((workspace / "palate-out/metrics.json").read_text())["models"]
    assert status == 0 and f"{metrics['bayes']['rmse']:.5f}" in out and "model.palate" in out
    assert "report.html" in cli("explore", "train.csv", "--out", "exploration").out
    assert (workspace / "exploration/report.html").exists()


def test_run_warns_if_test_set_is_small(cli, workspace):
    out = cli("run", "train.csv", "--test", 0.005, "--models", "mean,item").out
    assert "the errors are rough" in " ".join(out.split())


def test_inference_commands_match_python_api(cli, workspace, get_fitted_model):
    model = get_fitted_model("bayes")
    assert_output_equals(
        cli("predict", "m.palate", "test.csv", "--at-least", 4), model.predict("test.csv", at_least=4)
    )
    assert_output_equals(
        cli("recommend", "m.palate", "--user", 3, "-n", 4, "--exclude", 1, "--exclude", 2, "--by", "rating"),
        model.recommend(3, n=4, exclude=[1, 2], by="rating"),
    )
    assert_output_equals(cli("recommend", "m.palate", "--all", "-n", 2), model.recommend_all(n=2))
    assert_output_equals(cli("similar", "m.palate", 5, "--min-ratings", 30), model.similar(5, min_ratings=30))
    assert_output_equals(cli("explain", "m.palate", 5, "--user", 3), model.explain(5, user=3))
    title = model.ratings.catalogue["title"][0]
    assert title in cli("search", "m.palate", title, "-n", 1).out


def test_all_output_formats_contain_same_rows(cli, workspace, get_fitted_model):
    expected = get_fitted_model("bayes").recommend(3, why=True)
    arguments = "recommend", "m.palate", "--user", 3, "--why"
    for name in ("a.parquet", "a.json", "a.csv"):
        assert cli(*arguments, "--out", name).out == ""
    assert pl.read_parquet("a.parquet").equals(expected)
    assert (workspace / "a.json").read_text() == cli(*arguments, "--format", "json").out
    assert pl.read_json("a.json")["item", "because"].rows() == expected["item", "because"].rows()
    assert (workspace / "a.csv").read_text() == cli(*arguments).out
    assert expected["because"][0][0] in cli(*arguments, "--format", "table").out
    assert cli(*arguments, "--min-ratings", 10**6, "--format", "json").out == "[]\n"


def test_recommend_all_writes_same_formats_as_command(cli, workspace, get_fitted_model):
    for suffix, read_file in (("csv", pl.read_csv), ("JSON", pl.read_json), ("parquet", pl.read_parquet)):
        get_fitted_model("bayes").recommend_all(n=2, out=f"python.{suffix}")
        assert cli("recommend", "m.palate", "--all", "-n", 2, "--out", f"command.{suffix}").status == 0
        assert_frame_equal(read_file(f"python.{suffix}"), read_file(f"command.{suffix}"))
    with pytest.raises(palate.PalateError, match="does not write .xlsx"):
        get_fitted_model("bayes").recommend_all(out="lists.xlsx")


def test_windows_arguments_are_not_expanded(cli, tmp_path, monkeypatch):
    (tmp_path / "ratings.txt").write_text("user~item~rating\na~x~4\nb~x~2\n")
    monkeypatch.setattr("typer.core.os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    assert cli("fit", "ratings.txt", "--separator", "~", "--model", "mean", "--out", "m").status == 0
    assert len(palate.load("m").ratings) == 2


def test_unmatched_option_writes_unmatched_rows(cli, workspace, get_fitted_model):
    title = get_fitted_model("bayes").ratings.catalogue["title"][0]
    pl.DataFrame({"title": [title, "No Such Thing"], "rating": [5, 4]}).write_csv("my_ratings.csv")
    result = cli("recommend", "m.palate", "--ratings", "my_ratings.csv", "--unmatched", "unmatched.csv")
    assert_output_equals(result, get_fitted_model("bayes").recommend(ratings="my_ratings.csv"))
    assert pl.read_csv("unmatched.csv")["title"].to_list() == ["No Such Thing"]


def test_recommend_with_export_but_no_model_suggests_fit_command(cli, tmp_path):
    (tmp_path / "ratings.csv").write_text("Date,Name,Year,Letterboxd URI,Rating\n2020-01-01,Up,2009,x,4\n")
    for arguments in (
        ["ratings.csv"],
        ["--ratings", "ratings.csv"],
        ["none.palate", "--ratings", "ratings.csv"],
    ):
        status, _, err = cli("recommend", *arguments)
        assert status == 2 and "palate fit" in err and "palate recommend" in err


@pytest.mark.parametrize("file_content", ["3\n4\n", "user\n3\n4\n", "reason,User ID\nasked,3\nasked,4\n"])
def test_update_replaces_model_file_and_deletes_users(cli, workspace, file_content):
    (workspace / "deleted_users.txt").write_text(file_content)
    assert (
        cli("update", "m.palate", "test.csv", "--forget", "deleted_users.txt", "--out", "m.palate").status
        == 0
    )
    all_ratings = pl.concat([pl.read_csv("train.csv"), pl.read_csv("test.csv")])
    assert len(palate.load("m.palate").ratings) == len(all_ratings.filter(~pl.col("user").is_in([3, 4])))


def test_quiet_suppresses_notes_but_not_results(cli, workspace):
    arguments = ["recommend", "m.palate", "--user", "nobody"]
    default_result = cli(*arguments)
    assert "nobody" in default_result.err
    assert cli(*arguments, "--quiet") == cli("-q", *arguments) == (0, default_result.out, "")


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (None, "bad.csv"),
        ("", "empty"),
        ("user,item,rating\n1,2,3\n1,3,abc\n", "line 3"),
    ],
)
def test_invalid_data_exits_with_2_and_writes_nothing(cli, tmp_path, content, expected_message):
    if content is not None:
        (tmp_path / "bad.csv").write_text(content)
    for name in ("fit", "run", "split", "explore"):
        status, out, err = cli(name, "bad.csv", "--out", "results")
        assert (status, out) == (2, "") and "bad.csv" in err and expected_message in err
        assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("fit train.csv --out train.csv", "is an input"),
        ("fit missing.csv --out train.csv/m", "is a file, not a"),
        ("split train.csv --out .", "is an input"),
        ("predict m.palate test.csv --out test.csv", "is an input"),
        ("predict m.palate test.csv --out m.palate", "is an input"),
        ("recommend m.palate --all --seen test.csv --out test.csv", "is an input"),
        ("recommend m.palate --ratings test.csv --unmatched test.csv", "is an input"),
        ("update m.palate test.csv --out test.csv", "is an input"),
        ("update m.palate --out m.palate", "nothing to update"),
        ("evaluate m.palate train.csv", "--allow-seen"),
        ("predict train.csv test.csv", "not a Palate model"),
        ("recommend m.palate --all --out lists.xlsx", "does not write .xlsx"),
        ("recommend . --all", "such as m.palate"),
        ("recommend m.palate --all --format json --out lists.parquet", "conflicts"),
        ("recommend m.palate --seen train.csv --seen test.csv", "--seen takes one value"),
        ("recommend m.palate --user 3 -n 2 --n=3", "--n takes one value"),
        ("fit train.csv --out a --out b", "--out takes one value"),
        ("fit train.csv --out a --clip --no-clip", "--no-clip takes one value"),
        ("split train.csv --out a --method time --split random", "--split takes one value"),
        ("update m.palate --forget train.csv --forget test.csv --out a", "--forget takes one value"),
        ("recommend m.palate", "one of --user"),
        ("recommend m.palate --all --user 3", "one of --user"),
        ("recommend m.palate --user 3 -n 0", "n must"),
        ("fit train.csv --out x --model svd", "svd"),
    ],
)
def test_invalid_command_exits_with_2_and_changes_no_file(cli, workspace, command_line, expected_message):
    before = {path: path.read_bytes() for path in workspace.iterdir()}
    status, out, err = cli(*command_line.split())
    assert (status, out) == (2, "") and expected_message in err
    assert {path: path.read_bytes() for path in workspace.iterdir()} == before


@posix_only
@pytest.mark.parametrize("format", ["table", "csv", "json"])
def test_control_characters_are_escaped_on_terminal(spawn, tmp_path, format):
    ratings = pl.DataFrame({"user": ["a", "b"], "item": ["x", "y"], "rating": [4, 2]})
    palate.fit(
        ratings,
        "item",
        items=pl.DataFrame({"item": ["y"], "title": [TERMINAL_INJECTION]}),
        out=tmp_path / "m",
    )
    status, output = run_in_terminal(
        spawn, "recommend", "m", "--user", TERMINAL_INJECTION, "--format", format
    )
    assert status == 0 and output.count("[red]A") >= 2 and ":smile:" in output
    assert not set(output) & set("\x1b\x07\x9b")


def test_format_table_truncates_only_titles():
    rows = pl.DataFrame(
        {"item": ["a" * 20, "b"], "title": ["千と千尋の神隠し" * 9, "Up"], "score": [0.5, 10.0]}
    )
    lines = format_table(rows, 70).splitlines()
    assert [cell_len(command_line) for command_line in lines] == [70] * 3
    assert lines[1].startswith("a" * 20) and lines[1].endswith("…   0.5000")
    assert rows["title"][0] in format_table(rows)


@posix_only
def test_sigint_stops_fit_with_progress_bar_and_leaves_no_file(spawn, workspace):
    before = set(workspace.iterdir())
    arguments = "fit", "train.csv", "--out", "new.palate", "--sweeps", 100_000
    status, output = run_in_terminal(spawn, *arguments, env={"NO_COLOR": "1"}, interrupt_on="/100,000")
    assert status == 130 and "left" in output and "Traceback" not in output
    assert "\x1b[3" not in output  # The prefix of every foreground color code.
    assert set(workspace.iterdir()) == before


@posix_only
@pytest.mark.parametrize("format", ["table", "csv", "json"])
def test_broken_pipe_exits_with_141_and_no_message(spawn, workspace, format):
    process = spawn("recommend", "m.palate", "--all", "-n", 50, "--format", format)
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == (b"", 141)


@posix_only
@pytest.mark.parametrize("arguments", ["fit train.csv --model item", "predict m.palate test.csv"])
@pytest.mark.parametrize("name", ["existing.csv", "existing.parquet"])
def test_failed_write_preserves_existing_file(spawn, workspace, arguments, name):
    import resource

    (workspace / name).write_text("previous")
    before = set(workspace.iterdir())
    process = spawn(
        *arguments.split(),
        "--out",
        name,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999)),
    )
    assert f"Error: Cannot write {name}" in process.communicate()[1].decode() and process.returncode == 2
    assert (workspace / name).read_text() == "previous" and set(workspace.iterdir()) == before
