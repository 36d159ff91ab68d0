"""Settings that are either a number or drawn anew for each episode."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Uniform:
    """A value drawn between `low` and `high` at the start of each episode."""

    low: float
    high: float

    def __post_init__(self) -> None:
        if not (is_finite(self.low) and is_finite(self.high) and self.low <= self.high):
            raise ValueError(f"{self} is not a range. Give two finite numbers, the lower first.")

    @classmethod
    def around(cls, centre: float, fraction: float) -> Uniform:
        """`centre`, give or take `fraction` of it."""
        return cls(centre - abs(centre) * fraction, centre + abs(centre) * fraction)


type Value = float | Uniform
type Values = Value | Sequence[Value] | np.ndarray


def is_finite(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def limits(name: str, values: Any, size: int | None = None) -> np.ndarray:
    """
    The lowest and highest value of each entry of a setting, as two rows.

    :param size: The number of entries expected. A lone value stands for all of them.
    """
    if isinstance(values, np.ndarray):
        values = values.tolist()
    entries = list(values) if isinstance(values, list | tuple) else [values] * (1 if size is None else size)
    if not all(isinstance(entry, Uniform) or is_finite(entry) for entry in entries):
        raise ValueError(f"`{name}` is {values!r}. Give finite numbers, or Uniform(low, high) for a range.")
    if size is not None and len(entries) != size:
        raise ValueError(f"`{name}` is {values!r}, which has {len(entries)} entries. Give {size}.")
    pairs = [(e.low, e.high) if isinstance(e, Uniform) else (e, e) for e in entries]
    return np.array(pairs, dtype=float).reshape(-1, 2).T


def nominal(name: str, values: Any) -> np.ndarray:
    """The middle of each entry of a setting."""
    return limits(name, values).mean(axis=0)


def check_count(name: str, value: Any, lowest: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < lowest:
        raise ValueError(f"`{name}` is {value!r}. Give a whole number, {lowest} or more.")
