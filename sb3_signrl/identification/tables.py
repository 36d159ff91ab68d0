"""Reads users' arrays and tables. Only the columns that are taken must hold numbers."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from signrl_envs.plant import Plant, Signal

FEWEST_SAMPLES = 10


class Table:
    """
    :param argument: What it was given as, for errors.
    :ivar labels: Of the columns. Those of an array are empty.
    :ivar times: Of the rows, if the index or a column holds them.
    """

    def __init__(self, plant: Plant, argument: str, data: Any) -> None:
        self.argument = argument
        labels, self._columns = _columns(argument, data)
        self.labels = [Signal.parse(str(label)) for label in labels]
        self.times: np.ndarray | None = None
        if hasattr(data, "iloc"):
            index = data.index.values
            self._check_times(plant, "the index", index, "" if index.dtype.kind in "fmM" else "rows")
        self._set_time_columns_aside(plant)

    def __len__(self) -> int:
        return len(self._columns[0])

    def __str__(self) -> str:
        return f"the columns {self.names}" if any(self.names) else f"{len(self.names)} column(s)"

    @property
    def names(self) -> list[str]:
        return [label.name for label in self.labels]

    def find(self, name: str) -> int | None:
        """The column of this name, or else the one that differs from it only in case."""
        exact = [j for j, own in enumerate(self.names) if own == name]
        places = exact or [j for j, own in enumerate(self.names) if len(own) > 1 and own.casefold() == name.casefold()]
        if len(places) > 1:
            raise ValueError(f"`{self.argument}` has {len(places)} columns named {name!r}. Keep one.")
        return places[0] if places else None

    def take(self, places: Sequence[int], signals: Sequence[Signal]) -> np.ndarray:
        """These columns, which hold these signals, as [sample][signal]."""
        for j, signal in zip(places, signals, strict=True):
            if self.labels[j].unit and signal.unit and self.labels[j].unit != signal.unit:
                warnings.warn(
                    f"`{self.argument}` has {self.labels[j]}, but the plant has {signal}. Nothing is converted, "
                    "so give the log in the plant's units.",
                    stacklevel=5,
                )
        return np.column_stack([self._numbers(j) for j in places])

    def _numbers(self, j: int) -> np.ndarray:
        column = self._columns[j]
        where = f"Column {self.names[j] or j!r} of `{self.argument}`"
        try:
            if column.dtype.kind in "cmM":
                raise TypeError(f"it is of {column.dtype}")
            values = column.astype(float)  # pandas' own missing value becomes NaN.
        except (TypeError, ValueError) as error:
            raise ValueError(f"{where} does not hold only real numbers: {error}. Mark a gap with NaN.") from None
        values = np.asarray(np.ma.filled(values, np.nan))
        if np.isinf(values).any():
            raise ValueError(f"{where} is infinite at sample {np.isinf(values).argmax()}. Mark a gap with NaN.")
        return values

    def _set_time_columns_aside(self, plant: Plant) -> None:
        own = [signal.name for kind in ("measurement", "output", "state", "action") for signal in plant.signals(kind)]
        for j, (name, unit) in reversed(list(enumerate(self.labels))):
            values = np.asarray(getattr(self._columns[j], "values", self._columns[j]))
            is_time = name == "t" or name.casefold() in ("time", "timestamp") or values.dtype.kind == "M"
            if is_time and name not in own and len(self.labels) > 1:
                del self.labels[j], self._columns[j]
                if self.times is None:
                    self._check_times(plant, f"the column {name!r}", values, unit)

    def _check_times(self, plant: Plant, source: str, times: np.ndarray, unit: str) -> None:
        """Rows that were dropped, or logged at another rate, would give wrong parameters without a sign."""
        if times.dtype.kind not in "iufmM":
            return
        is_clock = times.dtype.kind in "mM"
        steps = np.diff(times) / np.timedelta64(1, "s") if is_clock else np.diff(times.astype(float))
        if np.isnan(steps).all():
            return
        usual = np.nanmedian(steps)
        where = f"In `{self.argument}`, {source}"
        if usual <= 0:
            raise ValueError(f"{where} steps by {usual:g}. Sort the rows by time, or drop it if it is not their time.")
        if (uneven := np.abs(steps - usual) >= 0.5 * usual).any():
            raise ValueError(
                f"{where} steps by {usual:g}, but by {steps[uneven][0]:g} after row {uneven.argmax()}. "
                "Give evenly spaced samples: reindex the table, so that a missing row is NaN."
            )
        if unit != "rows":
            self.times = times
        step = np.nanmean(steps)
        is_comparable = plant.time_unit == "s" if is_clock else unit in ("", plant.time_unit)
        if is_comparable and plant.dt and abs(step / plant.dt - 1) > 0.01:
            raise ValueError(
                f"{where} steps by {step:g}, but the plant's `dt` is {plant.dt:g}. "
                f"Fit `plant.replace(dt={step:g})`, or drop it if it is in other units."
            )


def check_together(inputs: Table, outputs: Table) -> None:
    """An input may be stamped with the time of the output that it caused."""
    if len(outputs) - len(inputs) not in (0, 1):
        raise ValueError(
            f"`{inputs.argument}` has {len(inputs)} samples and `{outputs.argument}` has {len(outputs)}. Give as many "
            "outputs as inputs, or one more: inputs[k] is applied after outputs[k] is read."
        )
    if inputs.times is None or outputs.times is None or inputs.times.dtype.kind != outputs.times.dtype.kind:
        return
    first, second = outputs.times[:2]
    shift = (inputs.times[0] - first) / (second - first)
    if abs(shift - 0.5) > 1:
        raise ValueError(
            f"`{inputs.argument}` begins at {inputs.times[0]} and `{outputs.argument}` at {first}. "
            "Give the same span of time in both."
        )


def _columns(argument: str, data: Any) -> tuple[list[Any], list[Any]]:
    """The labels, and an array or a Series for each."""
    if getattr(getattr(data, "dtype", None), "names", None):  # As `np.genfromtxt` gives.
        data = {name: data[name] for name in data.dtype.names}
    elif hasattr(data, "iloc") and data.ndim == 1:
        data = {data.name or "": data}
    if hasattr(data, "items"):
        labels = [label for label, _ in data.items()]
        columns = [column if hasattr(column, "iloc") else np.ma.asarray(column) for _, column in data.items()]
        shapes = sorted({column.shape for column in columns})
        if len(shapes) != 1 or len(shapes[0]) != 1:
            raise ValueError(f"`{argument}` has columns of the shapes {shapes}. Give each a number for every sample.")
        shape = (*shapes[0], len(columns))
    else:
        try:
            array = np.ma.asarray(data)
        except ValueError:
            raise ValueError(f"`{argument}` has rows of different lengths. Mark a gap with NaN.") from None
        shape = array.shape
        columns = list(array.T) if array.ndim == 2 else [array]
        labels = list(getattr(data, "columns", [""] * len(columns)))
    if len(shape) not in (1, 2) or shape[0] < FEWEST_SAMPLES or not columns:
        raise ValueError(
            f"`{argument}` has the shape {shape}. Give a row for each of at least "
            f"{FEWEST_SAMPLES} samples, and a column for each signal. Several logs go in a list. "
            "Read a file first, as with pandas.read_csv."
        )
    return labels, columns
