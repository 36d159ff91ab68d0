"""Checks of users' arguments that several modules share, and warnings about them."""

import contextlib
import importlib
import math
import os
import warnings
from collections.abc import Collection
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

_INNER_FILES = (str(Path(__file__).parent) + os.sep, str(Path(contextlib.__file__).with_suffix("")))


def warn(message: str) -> None:
    """At the user's own line, however deep the call."""
    warnings.warn(message, skip_file_prefixes=_INNER_FILES)


def check_number(name: str, value: Any, lowest: float = 0.0, highest: float = math.inf) -> None:
    if not (isinstance(value, Real) and math.isfinite(value) and lowest <= float(value) <= highest):
        span = f"{lowest:g} or more" if highest == math.inf else f"from {lowest:g} to {highest:g}"
        raise ValueError(f"`{name}` is {value!r}. Give a finite number, {span}.")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in list(choices):
        raise ValueError(f"`{name}` is {value!r}. Choose from {', '.join(map(repr, choices))}.")


def check_memory(n_bytes: float, what: str, remedy: str) -> None:
    if n_bytes < 1e8:  # Asking takes as long as a small generation.
        return
    available = psutil.virtual_memory().available
    if n_bytes > available:
        raise ValueError(
            f"{what} would need {n_bytes / 1e9:,.1f} GB of memory; {available / 1e9:,.1f} GB is free. {remedy}"
        )


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {module}. Install it with: pip install 'sb3-signrl[{extra}]' "
            f"(in a clone: pip install '.[{extra}]')",
            name=module,
        ) from error
