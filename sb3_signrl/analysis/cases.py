"""One episode of a plant with every range at a chosen value, and the means to play or linearise many in turn."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_signrl.analysis.closed_loop import ClosedLoop, analyse
from sb3_signrl.analysis.feedback import Feedback
from sb3_signrl.analysis.linearisation import cyclic_states, equilibrium, newton_step
from sb3_signrl.analysis.rig import Rig
from sb3_signrl.analysis.trajectories import Trajectories
from sb3_signrl.analysis.wrappers import control_of, frozen_copy
from sb3_signrl.linear.sampled import SampledPlant
from sb3_signrl.linear.systems import LinearLoop
from sb3_signrl.loop.layers import Role, walk
from sb3_signrl.trained.models import as_model
from signrl_envs import DisturbanceWrapper, Plant, PlantEnv
from signrl_envs.ranges import limits, nominal
from signrl_envs.schedule import Event
from signrl_envs.simulation.simulator import Simulation

_PLANT_SETTINGS = ("params", "start", "reference", "initial_action", "delay")
_LOOP_SETTINGS = ("params", "reference", "delay")  # The others do not move an equilibrium or its poles.
_TANGENT = 1e-3  # The share of the way to a case at which the slope is taken.
_SHORTEST_RUN = 100


class Range(NamedTuple):
    name: str
    setting: str | tuple[int, str]  # One of the plant's, or an event's number and field.
    low: float
    high: float
    is_whole: bool = False

    def at(self, share: float) -> float:
        if self.is_whole:
            return min(math.floor(self.low + share * (self.high - self.low + 1)), int(self.high))
        return self.low if self.low == self.high else (1 - share) * self.low + share * self.high


class Scenario:
    """
    A plant and its disturbances, behind the wrappers of an env that change observations or actions.

    :param at: The settings in which the plant differs from the env's own.
    :param is_linear: Whether only what bears on the linearised loop varies.
    """

    def __init__(
        self,
        source: gym.Env,
        plant: Plant,
        at: Mapping[str, Any],
        schedule: Sequence[Event],
        n_steps: int,
        is_linear: bool,
    ) -> None:
        self.source = source
        self.plant = plant
        self.at = at
        self.schedule = tuple(schedule)
        self.n_steps = n_steps
        self.is_linear = is_linear
        self.ranges = _plant_ranges(plant) + _event_ranges(self.schedule, plant.sizes.disturbances)
        self.free = [
            i for i, r in enumerate(self.ranges) if r.low < r.high and (r.setting in _LOOP_SETTINGS or not is_linear)
        ]
        noisy_events = any(hasattr(event, "std") for event in self.schedule)
        self.is_noisy = not is_linear and bool(plant.noise_levels.any() or plant.asks_for("w") or noisy_events)

    def case(self, place: Sequence[float], seed: int) -> Case:
        """:param place: For each range that varies, a share of the way from its low end to its high end."""
        shares = dict(zip(self.free, place, strict=True))
        numbers = tuple(r.at(shares.get(i, 0.5)) for i, r in enumerate(self.ranges))
        return Case(self, numbers, seed if self.is_noisy else 0)

    def make_env(self) -> gym.Env:
        source = frozen_copy(self.source)
        base: Any = source.unwrapped
        base.render_mode = None
        if self.at:
            PlantEnv.__init__(base, self.plant)  # A subclass keeps its own methods.
        env: gym.Env = gym.wrappers.TimeLimit(base, self.n_steps)
        if self.schedule:
            env = DisturbanceWrapper(env, self.schedule)
        for layer in reversed(list(walk(source))):
            if layer.role is Role.PART:
                layer.wrapper.env = env
                env = layer.wrapper
        return env


@dataclass(frozen=True, repr=False)
class Case:
    """A value for every range, and the seed of the noise."""

    scenario: Scenario
    numbers: tuple[float, ...]
    seed: int

    @property
    def values(self) -> dict[str, float]:
        """Of the ranges that were searched, by name."""
        return {self.scenario.ranges[i].name: self.numbers[i] for i in self.scenario.free}

    @property
    def plant(self) -> Plant:
        """With the spec's `at` and with its ranges, as a spec's `values` takes it."""
        return self.scenario.plant

    @property
    def schedule(self) -> tuple[Event, ...]:
        """The disturbances."""
        events = []
        for k, event in enumerate(self.scenario.schedule):
            pinned: dict[str, Any] = {name: found[0] for name in ("at", "length") if (found := self.of((k, name)))}
            if sizes := self.of((k, "size")):
                pinned["size"] = sizes
            events.append(dataclasses.replace(event, **pinned))
        return tuple(events)

    def of(self, setting: str | tuple[int, str]) -> list[float]:
        """The entries of a setting, such as "start"."""
        return [number for r, number in zip(self.scenario.ranges, self.numbers, strict=True) if r.setting == setting]

    def replay(self, controller: Any, vec_normalize: VecNormalize | None = None) -> Trajectories:
        """This one episode, with any controller. Its actions are in the plant's units."""
        return Player(self.scenario, controller, vec_normalize).play(self)

    def linearise(self, controller: Any, vec_normalize: VecNormalize | None = None) -> LinearLoop | None:
        """The loop at these parameters, or None if it has no equilibrium inside its bounds."""
        return Lineariser(self.scenario, controller, vec_normalize).linearise(self)

    def __repr__(self) -> str:
        stated = {name: getattr(value, "__name__", value) for name, value in self.scenario.at.items()}
        searched = {name: f"{value:.4g}" for name, value in self.values.items()}
        words = [f"{name} = {value}" for name, value in (stated | searched).items()]
        if self.scenario.is_noisy:
            words.append(f"noise seed {self.seed}")
        return ", ".join(words) or "the only case"


class Player:
    """Plays a scenario's cases."""

    def __init__(self, scenario: Scenario, controller: Any, vec_normalize: VecNormalize | None = None) -> None:
        self.scenario = scenario
        self.rig = Rig(as_model(controller, scenario.source), scenario.make_env(), scenario.n_steps, vec_normalize)

    def play(self, case: Case) -> Trajectories:
        _pin(self.rig.simulation, case)
        played = self.rig.play(np.array([case.seed]), case.schedule, plant_actions=True)
        if self.rig.kernel:
            return played
        if played.lengths[0] != self.rig.simulation.lanes.step[0]:
            raise ValueError(
                "A wrapper of `env` hides some of the plant's samples, on which specs are measured. "
                "Give the env without it: a model repeats its actions as it did in training."
            )
        return _padded(played, self.scenario.n_steps)


class Lineariser:
    """Finds each case's equilibrium by Newton's method from the nominal one, which saves a long run."""

    def __init__(self, scenario: Scenario, controller: Any, vec_normalize: VecNormalize | None = None) -> None:
        env = scenario.make_env()
        plant = scenario.plant
        lanes = env.unwrapped.simulation.lanes  # type: ignore[attr-defined]
        params = {name: nominal(name, value).item() for name, value in plant.params.items()}
        plant = plant.replace(params=params, substeps=int(lanes.substeps[0]), delay=0, specs=())
        reference = SampledPlant(plant).reference if callable(plant.reference) else plant.reference
        self.sampled = SampledPlant(plant.replace(reference=nominal("reference", reference)), long_runs=True)
        self.loop = Feedback(self.sampled, control_of(as_model(controller, scenario.source), env, vec_normalize))
        self.guess = self.loop.started_at(np.append(self._run().state, np.zeros(plant.sizes.integrals)))
        self.cyclic = cyclic_states(self.loop, np.array([self.loop.start, self.guess]))
        self.nominal = equilibrium(self.loop, self.guess, self.cyclic)
        self.settings = np.array(list(params.values())), self.sampled.reference

    def linearise(self, case: Case) -> LinearLoop | None:
        settings = np.array(case.of("params")), np.array(case.of("reference") or self.settings[1])
        guess = self._predicted(settings)
        self.sampled.pin(*settings)
        found = equilibrium(self.loop, guess, self.cyclic)
        model = found.model if found else self._run().linear
        if model is None:
            return None
        delay = int(case.of("delay")[0])
        return dataclasses.replace(model, delay=delay, open_loop=model.open_loop.delayed(delay))

    def _predicted(self, settings: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        """The nominal equilibrium, moved along its tangent. Unmoved, another set-point would saturate the action."""
        if (nominal := self.nominal) is None:
            return self.guess
        changes = []
        for share in (0.0, _TANGENT):
            self.sampled.pin(*(old + share * (new - old) for old, new in zip(self.settings, settings, strict=True)))
            changes.append(self.loop.change(nominal.z))
        return nominal.z + nominal.subspace.basis @ newton_step(nominal, (changes[1] - changes[0]) / _TANGENT)[0]

    def _run(self) -> ClosedLoop:
        """One episode mostly comes near enough to the equilibrium."""
        short = analyse(self.sampled, self.loop.control, n_steps=max(self.sampled.plant.max_steps, _SHORTEST_RUN))
        return short if short.linear else analyse(self.sampled, self.loop.control)


def _pin(simulation: Simulation, case: Case) -> None:
    for setting in _PLANT_SETTINGS:
        if numbers := case.of(setting):
            getattr(simulation.lanes, f"{setting}_range")[:] = numbers


def _padded(played: Trajectories, n_steps: int) -> Trajectories:
    """To the full length, as the kernel's are."""
    missing = ((0, 0), (0, n_steps - played.lengths[0]), (0, 0))
    signals = {name: value for name, value in played._asdict().items() if value.ndim == 3}
    return played._replace(**{name: np.pad(value, missing, constant_values=np.nan) for name, value in signals.items()})


def _plant_ranges(plant: Plant) -> list[Range]:
    def named(prefix: str, kind: str) -> list[str]:
        return [f"{prefix} {signal.name}" for signal in plant.signals(kind)]

    settings = {
        "params": (list(plant.params), limits("params", list(plant.params.values()))),
        "start": (named("start of", "state"), limits("start", plant.start)),
        "initial_action": (named("initial", "action"), plant.initial_action_range),
        "delay": (["delay in samples"], limits("delay", plant.delay, 1)),
    }
    if not callable(plant.reference):
        settings["reference"] = (named("reference of", "output"), limits("reference", plant.reference))
    return [
        Range(name, setting, low, high, is_whole=setting == "delay")
        for setting, (names, ends) in settings.items()
        for name, low, high in zip(names, *ends.tolist(), strict=True)
    ]


def _event_ranges(schedule: Sequence[Event], n_inputs: int) -> list[Range]:
    ranges = []
    for k, event in enumerate(schedule):
        label = type(event).__name__.lower() + (f" {k}" if len(schedule) > 1 else "")
        first, last = limits("at", event.at, 1)[:, 0]
        # A drawn time is rounded down, and a drawn length up.
        latest = max(math.ceil(last) - 1, math.floor(first))
        ranges.append(Range(f"sample of {label}", (k, "at"), math.floor(first), latest, is_whole=True))
        if (length := getattr(event, "length", None)) is not None:
            shortest, longest = np.ceil(limits("length", length, 1)[:, 0]).tolist()
            ranges.append(Range(f"length of {label}", (k, "length"), shortest, longest, is_whole=True))
        if hasattr(event, "size"):
            for i, (low, high) in enumerate(limits("size", event.size, n_inputs).T.tolist()):
                where = f" at input {i}" if n_inputs > 1 else ""
                ranges.append(Range(f"size of {label}{where}", (k, "size"), low, high))
    return ranges
