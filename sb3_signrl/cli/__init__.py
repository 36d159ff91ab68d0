"""The `signrl` command. Each subcommand imports the library when it runs, which keeps `--help` quick."""

import os
import re
import signal
import sys
import warnings
from typing import Any

import gymnasium as gym
import typer

from sb3_signrl.cli import evaluate, experiments, export, report, train

app = typer.Typer(
    help="Train small neural controllers with a particle swarm.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(train.train)
app.command()(evaluate.evaluate)
app.command()(report.report)
app.command()(experiments.compare)
app.add_typer(experiments.reproduce, name="reproduce")
app.command()(export.export)


def _show_warning(message: Any, *_: Any) -> None:
    text = re.sub(r"\x1b\[\d+m(WARN: )?", "", str(message))  # Gymnasium colours its own.
    print(f"Warning: {text}", file=sys.stderr)


def main() -> None:
    """A user's mistake is one line. Set SIGNRL_DEBUG=1 to see the traceback."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A scheduler's stop saves, as Ctrl-C does.
    warnings.showwarning = _show_warning  # type: ignore[assignment]
    try:
        status = app(standalone_mode=False)
    except Exception as error:
        if hasattr(error, "format_message"):  # A mistake in the arguments, or none at all.
            if message := error.format_message():
                print(f"Error: {message}", file=sys.stderr)
            sys.exit(2)
        is_mistake = isinstance(error, ValueError | OSError | ImportError | gym.error.Error)
        if os.environ.get("SIGNRL_DEBUG") or not is_mistake:
            raise
        sys.exit(f"Error: {error}")
    sys.exit(status)
