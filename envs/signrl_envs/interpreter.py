"""Runs a plant's functions in Python, with the arithmetic that they have when compiled."""

import math
from collections.abc import Callable
from typing import Any


def interpreted(function: Callable[..., Any], role: str) -> Callable[..., Any]:
    """The function, called by keyword. A lone NaN stands for a result that is all NaN."""

    def guarded(**arguments: Any) -> Any:
        try:
            return function(**arguments)
        except (OverflowError, ZeroDivisionError, ValueError) as error:
            if isinstance(error, ValueError) and not str(error).startswith(("math domain", "expected a")):
                raise
            return math.nan

    return guarded
