"""The parts of a page, and their HTML. Every string is escaped."""

import io
import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import jinja2
import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure


class Verdict(NamedTuple):
    """:param passed: Whether every spec is met, or None if none was checked."""

    passed: bool | None
    headline: str
    facts: Sequence[str] = ()


@dataclass(frozen=True)
class Table:
    """A cell is text, a number, or a `Mark`."""

    head: Sequence[str]
    rows: Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Mark:
    passed: bool


@dataclass(frozen=True)
class Picture:
    figure: Figure
    caption: str


type Block = str | Table | Picture


class Section(NamedTuple):
    title: str
    blocks: Sequence[Block] = ()
    reason: str = ""  # Why it does not apply.


def render(title: str, verdict: Verdict, sections: Sequence[Section]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"cell": cell, "svg": _svg}
    return templates.get_template("report.html.jinja").render(title=title, verdict=verdict, sections=sections)


def cell(value: Any) -> str:
    if isinstance(value, list | tuple | np.ndarray):
        return ", ".join(map(cell, value))
    if isinstance(value, Integral):
        return f"{value:,}"
    if not isinstance(value, Real):
        return "" if value is None else str(value)
    if 1e4 <= abs(float(value)) < 1e9:
        return f"{value:,.0f}"
    return "none" if math.isnan(value) else f"{value:.4g}".replace("inf", "∞")


def _svg(figure: Figure, salt: str) -> Markup:
    """
    Its text stays text, which matplotlib escapes.

    :param salt: Keeps its ids apart from other figures', and the same from run to run.
    """
    stream = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": salt}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the letters.
        figure.savefig(stream, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    text = stream.getvalue()
    return Markup(re.sub(r'<g id="[^"]*"', "<g", text[text.index("<svg") :]))
