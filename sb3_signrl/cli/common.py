"""Options and output that several commands share."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

ENV_HELP = "A Gymnasium id, or FILE.py:NAME for a Plant, an env class or an id in your own module."

Model = Annotated[Path, Argument(help="A model.zip, or the folder of a run.", show_default=False)]
Env = Annotated[str | None, Option(help=f"{ENV_HELP} By default, the one it was trained on.", show_default=False)]
EnvKwargs = Annotated[
    list[str] | None, Option("--env-kwarg", metavar="KEY=VALUE", help="An argument of the env. Repeatable.")
]
Statistics = Annotated[Path | None, Option("--vec-normalize", help="VecNormalize statistics, if not beside the model.")]
Without = Annotated[
    list[str] | None, Option(metavar="NAME", help="Leave out a wrapper that it was trained under. Repeatable.")
]
Trusted = Annotated[bool, Option("--trusted", help="Open a model that holds its author's code, and run that code.")]
Jobs = Annotated[int, Option(help="Runs at a time. Times are comparable only while each has a core to itself.")]


def show(title: str, columns: Mapping[str, Mapping[str, Any]]) -> None:
    """A table with a column for each mapping. Everything is shown as text, never read as markup."""
    width = min(len(title), 78)
    table = Table("", title=Text(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, min_width=width)
    for name in columns:
        table.add_column(Text(str(name)), justify="right", overflow="fold")
    for key in {key: None for column in columns.values() for key in column}:
        table.add_row(Text(key.replace("_", " ")), *(Text(cell(column.get(key))) for column in columns.values()))
    Console().print(table)


def show_rows(title: str, rows: Sequence[Mapping[str, Any]], label: str) -> None:
    show(title, {row[label]: {key: value for key, value in row.items() if key != label} for row in rows})


def cell(value: Any) -> str:
    if value == math.inf:
        return "never"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.5g}"
    if isinstance(value, complex):
        return f"{value:.4g}" if value.imag else f"{value.real:.4g}"
    if isinstance(value, list):
        is_matrix = value and isinstance(value[0], list)
        return ("\n" if is_matrix else "  ").join(map(cell, value))
    return "" if value is None else str(value)
