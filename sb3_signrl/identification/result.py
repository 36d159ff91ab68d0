"""What a fit found."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from sb3_signrl.checks import check_number
from sb3_signrl.identification.logs import Channel, Log
from sb3_signrl.identification.unknowns import DELAY
from sb3_signrl.identification.validation import Comparison
from signrl_envs import Plant, Uniform

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class Fit:
    """
    The result of `fit`. Printed, it is a table.

    :param plant: The given plant, with the estimates in place of the fitted parameters. All else is as it was.
    :param params: The estimates, by name. "delay" is in whole samples.
    :param standard_errors: Theirs, by name. One is infinite if no prediction depends on that parameter alone.
    :param covariance: Of the estimates, in the order of `params`.
    :param undetermined: The parameters that the logs cannot tell. `notes` says why.
    :param initial_states: A row for each log: the state when its first output was read.
    :param noise: The standard deviation of each logged signal's own noise, by name.
    :param notes: What to know before trusting the fit. Each was also given as a warning.
    """

    plant: Plant = field(repr=False)
    params: dict[str, float]
    standard_errors: dict[str, float]
    covariance: np.ndarray = field(repr=False)
    undetermined: tuple[str, ...]
    initial_states: np.ndarray
    noise: dict[str, float]
    notes: tuple[str, ...]
    _estimates: Mapping[str, tuple[float, float, float]] = field(repr=False)  # Each unrounded, and its bounds.
    _logs: list[Log] = field(repr=False)
    _channels: list[Channel] = field(repr=False)
    _whole: Comparison = field(repr=False)
    _held_out: Comparison | None = field(repr=False)

    @property
    def held_out(self) -> dict[str, float]:
        """
        For each signal, the fit in percent on the end of the logs, of a model that was fitted without that end.

        100 is exact, and 0 is an error as large as the signal's standard deviation. It is empty if `holdout` was 0.
        """
        return self._percent(self._held_out) if self._held_out else {}

    def _percent(self, comparison: Comparison) -> dict[str, float]:
        return {c.signal.name: float(p) for c, p in zip(self._channels, comparison.percent, strict=True)}

    @property
    def horizon(self) -> int | None:
        """None if `held_out` is of a free simulation. For a plant that runs away, how many samples it looks ahead."""
        return (self._held_out or self._whole).horizon

    def with_ranges(self, n_errors: float = 3.0) -> Plant:
        """The fitted plant, with each estimate widened to a `Uniform` of this many standard errors to each side."""
        check_number("n_errors", n_errors)
        if self.undetermined:
            raise ValueError(
                f"The logs give no range for {', '.join(self.undetermined)}. Fit again without a parameter whose "
                "value you know, or set ranges of your own with `plant.replace`."
            )
        return self.plant.replace(**{name: self._range(name, n_errors) for name in self.params})

    def _range(self, name: str, n_errors: float) -> Uniform:
        value, lowest, highest = self._estimates[name]
        error = self.standard_errors[name]
        ends = value + n_errors * error * np.array([-1.0, 1.0])
        if name == DELAY:
            ends = np.array([math.floor(ends[0] + 0.25), math.ceil(ends[1] - 0.25)])  # The samples that it lies near.
        elif abs(value) > 2 * error or name in self.plant.positive:  # Its sign is known, so the range keeps it.
            ends = np.sort(value * np.exp(ends / value - 1))
        return Uniform(*np.clip(ends, lowest, highest).astype(int if name == DELAY else float).tolist())

    def plot(self) -> Figure:
        """Each logged signal against the model's, above the inputs, with a column for each log."""
        from sb3_signrl.identification.plot import plot_logs  # It imports Matplotlib and SB3.

        return plot_logs(self.plant, self._logs, self._channels, self._whole, self._held_out)

    def __str__(self) -> str:
        width = max(map(len, ["", *self.params]))
        lines = [f"{'':{width}}  {'estimate':>12}  standard error"]
        for name, value in self.params.items():
            mark = "  undetermined" * (name in self.undetermined)
            lines.append(f"{name:{width}}  {value:12.6g}  {self.standard_errors[name]:14.2g}{mark}")
        for data, comparison in (("all", self._whole), ("held-out", self._held_out)):
            if comparison:
                scores = ", ".join(f"{name} {percent:.1f}%" for name, percent in self._percent(comparison).items())
                lines.append(f"Fit on {data} data, {comparison.method}: {scores}")
        return "\n".join([*lines, *self.notes])
