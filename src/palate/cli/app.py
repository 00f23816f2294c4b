"""Command registration, and process startup and exit."""

import gc
import io
import os
import signal
import sys
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

import palate
from palate.cli import inference_commands, ranking_commands, training_commands
from palate.cli.binding import Quiet, bind_command
from palate.cli.terminal import escape_control_characters

EXIT_INVALID_INPUT = 2


class _StrictCommand(TyperCommand):
    """Rejects a repeated single-valued option, of which Typer would keep only the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, occurrences = self.make_parser(ctx).parse_args(args=list(args))
        for option, count in Counter(occurrences).items():
            if count == 1 or ctx.resilient_parsing or not isinstance(option, TyperOption):
                continue
            is_idempotent = option.is_flag and not option.secondary_opts
            if not option.multiple and not is_idempotent:
                names = " / ".join([*option.opts, *option.secondary_opts])
                ctx.fail(f"{names} takes one value, but was given {count} times. Give it once.")
        return super().parse_args(ctx, args)


# Plain help, as Rich would double the start-up time.
app = typer.Typer(
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

# In the order of `palate --help`.
_COMMANDS: dict[str, Callable[..., None]] = {
    "run": training_commands.run_experiment,
    "explore": training_commands.explore_dataset,
    "split": training_commands.split_dataset,
    "fit": training_commands.fit_model,
    "predict": inference_commands.predict_ratings,
    "evaluate": inference_commands.evaluate_model,
    "recommend": ranking_commands.recommend_items,
    "rerank": ranking_commands.rerank_candidates,
    "similar": ranking_commands.list_similar_items,
    "audience": ranking_commands.list_audience,
    "explain": inference_commands.explain_prediction,
    "update": training_commands.update_model,
    "search": inference_commands.search_titles,
    "info": inference_commands.print_model_details,
    "export": inference_commands.export_embeddings,
    "serve": inference_commands.serve_model,
}
for _name, _function in _COMMANDS.items():
    app.command(_name, cls=_StrictCommand)(bind_command(_function))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"palate {palate.__version__}")
        raise typer.Exit


@app.callback()
def _set_global_options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    quiet: Quiet = False,
) -> None:
    """Predict ratings and recommend items, with no tuning.

    \b
    Example:
      palate run simulated
      palate recommend palate-out/model.palate --user 1 --why
    """
    context.obj = {"quiet": quiet}


def _exit_on_signal(signal_number: int, frame: object) -> None:
    """Raise SystemExit, so that temporary files are removed as the stack unwinds."""
    if signal_number != signal.SIGTERM:  # A closing terminal and its shell each send SIGHUP.
        signal.signal(signal_number, signal.SIG_IGN)
    sys.exit(128 + signal_number)


def main() -> None:
    signal.signal(signal.SIGTERM, _exit_on_signal)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
        signal.signal(signal.SIGHUP, _exit_on_signal)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows would encode redirected output in a code page.
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    # Garbage collection during imports, and again at exit, would take a fifth of a short command's time.
    gc.set_threshold(100_000)
    exit_code = run_command()
    gc.freeze()
    if exit_code != 0:
        # Python flushes standard output at exit, which would fail again on a closed pipe or a full disk.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.exit(exit_code)


def run_command() -> int:
    """Run the command in `sys.argv`, and return its exit code."""
    try:
        # On Windows, Typer would expand `~`, `*` and `%NAME%` in every value, such as a separator or title.
        app(prog_name="palate", windows_expand_args=False)
    except SystemExit as system_exit:
        return int(system_exit.code or 0)
    except palate.PalateError as error:
        return _report_error(str(error))
    except MemoryError:
        return _report_error("Out of memory. Use fewer ratings, a lower --rank or a larger machine.")
    except OSError as error:
        return _report_error(f"{error.filename or 'Input or output failed'}: {error.strerror or error}.")
    return 0


def _report_error(message: str) -> int:
    print(f"Error: {escape_control_characters(message)}", file=sys.stderr)
    return EXIT_INVALID_INPUT
