"""
Requirements on a closed loop, for `Plant(specs=[...])`.

Each is a ratio that passes below 1. It applies over the plant's ranges, or `at` other values of its parameters and
settings, as in `at={"mass": 2.0, "start": [0, 1]}`. A signal is chosen by its index or by its name.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from signrl_envs.ranges import Values, is_finite, limits

if TYPE_CHECKING:
    from signrl_envs.plant import Plant
    from signrl_envs.schedule import Event

type Choice = int | str | None


class _Chosen(NamedTuple):
    """One signal of a plant, or all of one kind."""

    kind: str
    places: list[int]
    name: str
    unit: str


@dataclass(frozen=True)
class Spec:
    limit: float
    _: KW_ONLY
    at: Mapping[str, Any] = field(default_factory=dict)
    name: str | None = None  # For tables, in place of `describe`'s own words.

    title: ClassVar[str]

    def __post_init__(self) -> None:
        _check_positive(self, "limit")
        if not isinstance(self.at, Mapping):
            raise ValueError(f"`at` is {self.at!r}. Give a dict of parameters, such as {{'mass': 2.0}}.")

    def _called(self) -> str:
        """For errors."""
        return f"`{type(self).__name__}({self.limit:g})`"

    def describe(self, plant: Plant) -> str:
        """What is limited, in words."""
        return self.name or self.title

    def unit(self, plant: Plant) -> str:
        """Of the limit and the values."""
        return ""

    def check(self, plant: Plant) -> None:
        """Raise if it makes no sense on this plant, which has the settings `at`."""


@dataclass(frozen=True)
class TimeSpec(Spec):
    """Measured on `played.states`, `outputs`, `references` and `actions`, each as [episode][step][entry]."""

    def schedule(self, plant: Plant) -> tuple[Event, ...] | None:
        """The disturbances of its episodes, or None for the env's own."""
        return None

    def values(self, played: Any, plant: Plant) -> np.ndarray:
        """For each episode, in the limit's units. It is NaN for one that ended early."""
        raise NotImplementedError

    def ratios(self, played: Any, plant: Plant) -> np.ndarray:
        return self.values(played, plant) / self.limit

    def graded(self, played: Any, plant: Plant) -> np.ndarray:
        """Ratios that a search can climb. They differ from `ratios` only above 1."""
        return self.ratios(played, plant)


@dataclass(frozen=True, kw_only=True)
class _OnError(TimeSpec):
    """On the true error of one output, or the worst of all. Or on a state that should come to 0."""

    output: Choice = None
    state: Choice = None

    def describe(self, plant: Plant) -> str:
        return self.name or f"{self.title} of {self.signal(plant).name}"

    def check(self, plant: Plant) -> None:
        if self.state is None and not plant.output:
            raise ValueError(f"{self._called()} needs a signal. Give the plant an `output`, or the spec a `state`.")
        if self.state is not None and self.output is not None:
            raise ValueError(f"{self._called()} has both `output` and `state`. Give one.")
        self.signal(plant)

    def signal(self, plant: Plant) -> _Chosen:
        return _chosen(plant, "output", self.output) if self.state is None else _chosen(plant, "state", self.state)

    def errors(self, played: Any, plant: Plant) -> np.ndarray:
        """As [signal][episode][step]."""
        places = self.signal(plant).places
        chosen = slice(places[0], places[-1] + 1)  # One or all. A list would copy them.
        if self.state is not None:
            return np.moveaxis(-played.states[:, :, chosen], 2, 0)
        return np.moveaxis(played.references[:, :, chosen] - played.outputs[:, :, chosen], 2, 0)


@dataclass(frozen=True, kw_only=True)
class _OnStep(_OnError):
    """On the step from the start to the set-point, with no disturbance."""

    def schedule(self, plant: Plant) -> tuple[Event, ...]:
        return ()

    def check(self, plant: Plant) -> None:
        super().check(plant)
        if self.state is None and callable(plant.reference):
            raise ValueError(
                f"{self._called()} needs one step, but `reference` is a function. Add at={{'reference': ...}}."
            )

    def step_sizes(self, errors: np.ndarray, plant: Plant) -> np.ndarray:
        """A share of a step near 0 could never be met, so a step counts as at least a tenth of the largest."""
        return np.maximum(np.abs(errors[:, :, 0]), self._largest_steps(plant)[:, None] / 10)

    def _largest_steps(self, plant: Plant) -> np.ndarray:
        steps = plant.largest_steps if self.state is None else np.abs(limits("start", plant.start)).max(axis=0)
        return steps[self.signal(plant).places]

    def _check_steps(self, plant: Plant) -> None:
        if not self._largest_steps(plant).all():
            raise ValueError(
                f"{self._called()} is a share of a step, but its signal starts on its set-point. Add a `start` or a "
                "`reference` to `at`, or choose an `output` that takes a step."
            )


@dataclass(frozen=True)
class Overshoot(_OnStep):
    """:param limit: How far the signal may pass its set-point, as a share of the step: 0.05 is 5%."""

    title = "overshoot"

    def check(self, plant: Plant) -> None:
        super().check(plant)
        self._check_steps(plant)

    def values(self, played: Any, plant: Plant) -> np.ndarray:
        errors = self.errors(played, plant)
        beyond = np.where(errors[:, :, 0] >= 0, -errors.min(axis=2), errors.max(axis=2))
        return np.maximum(beyond / self.step_sizes(errors, plant), 0.0).max(axis=0)


@dataclass(frozen=True, kw_only=True)
class _Settles(_OnStep):
    """The limit is a time after which the error stays within a band. The ratio is of its peak to the band."""

    def unit(self, plant: Plant) -> str:
        return plant.time_unit

    def values(self, played: Any, plant: Plant) -> np.ndarray:
        """Infinite for an episode that ends outside the band."""
        shares = self._shares(played, plant, first=0)
        outside = shares >= 1
        n_unsettled = np.where(outside.any(axis=1), outside.shape[1] - outside[:, ::-1].argmax(axis=1), 0)
        times = np.where(outside[:, -1], np.inf, n_unsettled * plant.sample_time)
        return np.where(np.isnan(shares[:, -1]), np.nan, times)

    def ratios(self, played: Any, plant: Plant) -> np.ndarray:
        return self._shares(played, plant, last_sample(self.limit, plant)).max(axis=1)

    def _shares(self, played: Any, plant: Plant, first: int) -> np.ndarray:
        """Of the band, as [episode][step] from this many samples after the event."""
        raise NotImplementedError

    def _check_time(self, plant: Plant, event: int) -> None:
        if event + last_sample(self.limit, plant) >= plant.max_steps:
            left = (plant.max_steps - event) * plant.sample_time
            raise ValueError(
                f"{self._called()} cannot be seen in the {left:g} {plant.time_unit} that follow. Raise `max_steps`."
            )


@dataclass(frozen=True)
class SettlingTime(_Settles):
    """
    :param limit: From this time on, the error stays within the band.
    :param band: As a share of the step.
    :param within: The band in the signal's own units, in place of `band`.
    """

    _: KW_ONLY
    band: float = 0.05
    within: float | None = None

    title = "settling time"

    def check(self, plant: Plant) -> None:
        super().check(plant)
        self._check_time(plant, event=0)
        _check_positive(self, "band" if self.within is None else "within")
        if self.within is None:
            self._check_steps(plant)

    def _shares(self, played: Any, plant: Plant, first: int) -> np.ndarray:
        errors = self.errors(played, plant)
        band = self.within or self.band * self.step_sizes(errors, plant)[:, :, None]
        return _worst_signal(np.abs(errors[:, :, first:]) / band)


@dataclass(frozen=True)
class Recovery(_Settles):
    """
    :param limit: From this long after a load that comes halfway through the episode, the error stays within the band.
    :param load: The size of that step in the disturbance. It may be a `Uniform`, or a list with one for each input.
    :param within: The band, in the signal's own units.
    """

    _: KW_ONLY
    load: Values
    within: float

    title = "recovery"

    def schedule(self, plant: Plant) -> tuple[Event, ...]:
        from signrl_envs.schedule import Step  # It imports Numba, which describing a plant does not need.

        return (Step(plant.max_steps // 2, self.load),)

    def check(self, plant: Plant) -> None:
        _OnError.check(self, plant)
        _check_positive(self, "within")
        limits("load", self.load, plant.sizes.disturbances)
        if isinstance(plant.actions, int) and not plant.asks_for("d"):
            raise ValueError(
                f"{self._called()} cannot add a load to discrete `actions`. Let the equations ask for `d`."
            )
        self._check_time(plant, event=plant.max_steps // 2)

    def _shares(self, played: Any, plant: Plant, first: int) -> np.ndarray:
        return _worst_signal(np.abs(self.errors(played, plant)[:, :, plant.max_steps // 2 + first :])) / self.within


@dataclass(frozen=True)
class SteadyStateError(_OnError):
    """:param limit: On the size of the mean error over the last tenth of an episode, in the signal's own units."""

    title = "steady-state error"

    def unit(self, plant: Plant) -> str:
        return self.signal(plant).unit

    def values(self, played: Any, plant: Plant) -> np.ndarray:
        errors = self.errors(played, plant)
        return np.abs(errors[:, :, -max(errors.shape[2] // 10, 1) :].mean(axis=2)).max(axis=0)


@dataclass(frozen=True)
class Peak(TimeSpec):
    """
    :param limit: On the distance of one `state`, `output` or `action` from `about`, at every sample.
    """

    _: KW_ONLY
    state: Choice = None
    output: Choice = None
    action: Choice = None
    about: float = 0.0

    title = "peak"

    def describe(self, plant: Plant) -> str:
        return self.name or f"peak of {self.signal(plant).name}" + (f" about {self.about:g}" if self.about else "")

    def unit(self, plant: Plant) -> str:
        return self.signal(plant).unit

    def check(self, plant: Plant) -> None:
        self.signal(plant)
        if not is_finite(self.about):
            raise ValueError(f"`about` of Peak is {self.about!r}. Give a finite number.")

    def values(self, played: Any, plant: Plant) -> np.ndarray:
        chosen = self.signal(plant)
        signal = getattr(played, f"{chosen.kind}s")[:, :, chosen.places[0]]
        return np.maximum(signal.max(axis=1) - self.about, self.about - signal.min(axis=1))

    def ratios(self, played: Any, plant: Plant) -> np.ndarray:
        # An action's bounds are float32. Reaching one that is also the limit must miss, whichever way it was rounded.
        limit = self.limit if self.action is None else min(self.limit, float(np.float32(self.limit)))
        return self.values(played, plant) / limit

    def graded(self, played: Any, plant: Plant) -> np.ndarray:
        if self.action is None:
            return self.ratios(played, plant)
        return _with_excess(np.abs(played.actions[:, :, self.signal(plant).places[0]] - self.about) / self.limit)

    def signal(self, plant: Plant) -> _Chosen:
        kinds = [kind for kind in ("state", "output", "action") if getattr(self, kind) is not None]
        if len(kinds) != 1:
            raise ValueError(f"{self._called()} needs one signal. Give one of `state`, `output` and `action`.")
        return _chosen(plant, kinds[0], getattr(self, kinds[0]))


@dataclass(frozen=True)
class ActionRate(TimeSpec):
    """:param limit: On the change of one action, or of any, for each unit of time. It begins at `initial_action`."""

    _: KW_ONLY
    action: Choice = None

    title = "rate"

    def describe(self, plant: Plant) -> str:
        return self.name or f"rate of {_chosen(plant, 'action', self.action).name}"

    def unit(self, plant: Plant) -> str:
        return f"{_chosen(plant, 'action', self.action).unit or '1'}/{plant.time_unit}"

    def check(self, plant: Plant) -> None:
        _chosen(plant, "action", self.action)

    def values(self, played: Any, plant: Plant) -> np.ndarray:
        return self._rates(played, plant).max(axis=1)

    def graded(self, played: Any, plant: Plant) -> np.ndarray:
        return _with_excess(self._rates(played, plant) / self.limit)

    def _rates(self, played: Any, plant: Plant) -> np.ndarray:
        before = plant.initial_action_range.mean(axis=0)
        places = _chosen(plant, "action", self.action).places
        moves = [np.abs(np.diff(played.actions[:, :, i], prepend=before[i])) for i in places]
        return _worst_signal(moves) / plant.sample_time


@dataclass(frozen=True)
class LoopSpec(Spec):
    """On the loop linearised at its equilibrium, broken at one input, or at each in turn."""

    _: KW_ONLY
    action: Choice = None

    def places(self, plant: Plant) -> list[int]:
        """The inputs at which it applies."""
        return _chosen(plant, "action", self.action).places

    def describe(self, plant: Plant) -> str:
        where = "" if self.action is None else f" at {_chosen(plant, 'action', self.action).name}"
        return self.name or self.title + where

    def check(self, plant: Plant) -> None:
        if isinstance(plant.actions, int):
            raise ValueError(f"{self._called()} needs a loop that has a slope, but the plant's `actions` are discrete.")
        self.places(plant)

    def ratio(self, value: float) -> float:
        """A margin must exceed its limit. An unstable loop has the margin 0."""
        return self.limit / value if value > 0 else math.inf


@dataclass(frozen=True)
class GainMargin(LoopSpec):
    """:param limit: In dB. The loop stays stable when its gain rises, and when it falls, by this much."""

    title = "gain margin"

    def unit(self, plant: Plant) -> str:
        return "dB"


@dataclass(frozen=True)
class PhaseMargin(LoopSpec):
    """:param limit: In degrees, of lag and of lead."""

    title = "phase margin"

    def unit(self, plant: Plant) -> str:
        return "deg"


@dataclass(frozen=True)
class DelayMargin(LoopSpec):
    """:param limit: The dead time, beyond the plant's own, that the loop stays stable with."""

    title = "delay margin"

    def unit(self, plant: Plant) -> str:
        return plant.time_unit


@dataclass(frozen=True)
class Stable(LoopSpec):
    """:param limit: On the size of the sampled loop's largest pole."""

    limit: float = 1.0

    title = "largest pole"

    def ratio(self, value: float) -> float:
        return value / self.limit


def plant_at(spec: Spec, plant: Plant) -> Plant:
    """The plant on which a spec is measured."""
    return plant.replace(**spec.at, specs=()) if spec.at else plant


def check_specs(plant: Plant) -> None:
    if not isinstance(plant.specs, list | tuple) or not all(isinstance(spec, Spec) for spec in plant.specs):
        raise ValueError(f"`specs` is {plant.specs!r}. Give a list of specs, such as [specs.Overshoot(0.05)].")
    allowed = [*plant.params, "start", "reference", "delay", "sensor_noise", "initial_action", "max_steps"]
    for spec in plant.specs:
        if unknown := [name for name in spec.at if name not in allowed]:
            raise ValueError(f"`at` of {spec._called()} has the name {unknown[0]!r}. Use any of {allowed}.")
        spec.check(plant_at(spec, plant))


def _chosen(plant: Plant, kind: str, choice: Choice) -> _Chosen:
    """None chooses all."""
    signals = plant.signals(kind)
    names = [signal.name for signal in signals]
    if choice is None and len(signals) != 1:
        units = {signal.unit for signal in signals}
        return _Chosen(kind, list(range(len(signals))), f"any {kind}", units.pop() if len(units) == 1 else "")
    place = names.index(choice) if choice in names else 0 if choice is None else choice
    if isinstance(place, bool) or not isinstance(place, int | np.integer) or not 0 <= place < len(signals):
        raise ValueError(f"A spec's `{kind}` is {choice!r}. Give one of {names}, or its index.")
    return _Chosen(kind, [int(place)], *signals[place])


def _worst_signal(signals: Any) -> np.ndarray:
    """The maximum along the first axis. A lone signal is not copied."""
    return functools.reduce(np.maximum, signals)


def _with_excess(ratios: np.ndarray) -> np.ndarray:
    """
    The peak of ratios[episode][step], or if it misses, 1 and the excess of every step.

    The bounds clip an action, so its peak alone is the same for all controllers that reach one.
    """
    peaks = ratios.max(axis=1)
    missed = peaks > 1
    peaks[missed] = 1 + np.maximum(ratios[missed] - 1, 0.0).sum(axis=1)
    return peaks


def last_sample(time: float, plant: Plant) -> int:
    """The last sample at or before a time."""
    return math.floor(time / plant.sample_time + 1e-9)


def _check_positive(spec: Spec, name: str) -> None:
    value = getattr(spec, name)
    if not (is_finite(value) and value > 0):
        raise ValueError(f"`{name}` of {type(spec).__name__} is {value!r}. Give a positive number.")
