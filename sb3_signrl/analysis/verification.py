"""Tries a controller against its plant's specs, and looks for the worst case of each. It proves nothing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_signrl.analysis import worst_case
from sb3_signrl.analysis.cases import Case, Lineariser, Player, Scenario
from sb3_signrl.analysis.margins import margins_of
from sb3_signrl.analysis.wrappers import frozen_copy, plant_of
from sb3_signrl.linear.frequency import is_stable
from sb3_signrl.linear.systems import LinearLoop
from sb3_signrl.loop.layers import Role, walk
from sb3_signrl.trained.models import as_model
from signrl_envs import Plant
from signrl_envs.ranges import check_count
from signrl_envs.specs import DelayMargin, GainMargin, LoopSpec, PhaseMargin, Spec, Stable, TimeSpec, plant_at

NO_FAILURE = "no episode fails"

# The default number of cases for each scenario.
_KERNEL_CASES = 600
_PYTHON_CASES = 100
_LINEAR_CASES = 32
_FLAT = 1e-6

_MARGINS = {GainMargin: "gain_db", PhaseMargin: "phase_deg", DelayMargin: "delay"}


@dataclass(frozen=True)
class Row:
    """
    :param spec: None in the row "no episode fails", whose `worst` counts the episodes that did.
    :param worst: In the limit's units. It is infinite if an episode failed, and NaN if it cannot be measured.
    :param ratio: The highest of any case. Below 1 passes.
    :param case: Where the worst value was found.
    :param note: Why there is no ordinary value, if there is none.
    """

    spec: Spec | None
    name: str
    unit: str
    limit: float
    worst: float
    ratio: float
    case: Case
    note: str = ""

    @property
    def passed(self) -> bool:
        return self.ratio < 1


@dataclass(frozen=True)
class Verification:
    """A row for each spec, and last the row "no episode fails"."""

    rows: tuple[Row, ...]
    n_cases: int
    baseline: Verification | None = None

    @property
    def passed(self) -> bool:
        return all(row.passed for row in self.rows)

    @property
    def verdict(self) -> str:
        cases = f"{self.n_cases:,} case{'s' * (self.n_cases != 1)}"
        if self.passed:
            return f"Passed in the {cases} tried. This is a search, not a proof."
        return f"Failed {sum(not row.passed for row in self.rows)} of {len(self.rows)} checks, in the {cases} tried."

    def __str__(self) -> str:
        def outcome(row: Row) -> list[str]:
            return [f"{row.worst:.4g}", "pass" if row.passed else "FAIL"]

        table = [["", "limit", "worst", "", *(["baseline", ""] if self.baseline else []), "worst case"]]
        for i, row in enumerate(self.rows):
            other = outcome(self.baseline.rows[i]) if self.baseline else []
            where = "" if row.spec is None and row.passed else str(row.case)
            limit = f"{row.limit:g} {row.unit}".strip()
            table.append([row.name, limit, *outcome(row), *other, f"{where} ({row.note})" if row.note else where])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths, strict=True)).rstrip() for cells in table]
        lines.append(self.verdict)
        if self.baseline:
            lines.append(f"Baseline: {self.baseline.verdict}")
        return "\n".join(lines)


def verify(
    controller: Any,
    env: Plant | gym.Env,
    baseline: Any = None,
    seed: int = 0,
    n_cases: int | None = None,
    vec_normalize: VecNormalize | None = None,
) -> Verification:
    """
    Try corners and random draws of the plant's ranges, then search from the worst of them for each spec.

    :param controller: Any controller that `record` takes.
    :param env: A plant, or its env with the wrappers and disturbances that it is used with.
    :param baseline: A second controller. It gets the same corners and draws, and a search of its own.
        Then each controller is tried on the other's worst cases.
    :param n_cases: The most for each group of specs that share their episodes. By default 600 in compiled code,
        100 for a controller that runs in Python, and 32 for margins and poles.
    :param vec_normalize: The statistics of `controller`, if they are neither in its file nor in its env.
    """
    check_count("seed", seed, lowest=0)
    if n_cases is not None:
        check_count("n_cases", n_cases)
    plant = plant_of(env)
    env = plant.make() if isinstance(env, Plant) else frozen_copy(env)
    groups = _groups(env)
    contenders = [(controller, vec_normalize)] + ([] if baseline is None else [(baseline, None)])
    trials = []
    for given, statistics in contenders:
        model = as_model(given, env)
        trials.append([_Trial(scenario, specs, model, statistics) for scenario, specs in groups])
    for rivals in zip(*trials, strict=True):
        for trial in rivals:
            trial.search(n_cases or trial.usual_cases, seed)
        _exchange(rivals)
    return _summary(plant, trials[0], None if baseline is None else _summary(plant, trials[1]))


class _Outcome(NamedTuple):
    value: float
    ratio: float
    note: str = ""


class _Trial:
    """
    One controller in one scenario, with the outcome of each case for each spec.

    The spec None stands for "no episode fails". Its value is minus the return, which leads a search towards failure.
    """

    def __init__(self, scenario: Scenario, specs: Sequence[Any], model: Any, statistics: VecNormalize | None) -> None:
        self.scenario = scenario
        self.specs = specs
        self.outcomes: dict[Case, list[_Outcome]] = {}
        self.measure: Callable[[Case], list[_Outcome]]
        if not scenario.is_linear:
            self.player = Player(scenario, model, statistics)
            self.measure = self._in_time
            self.usual_cases = _KERNEL_CASES if self.player.rig.kernel else _PYTHON_CASES
            return
        self.usual_cases = _LINEAR_CASES
        try:
            self.lineariser = Lineariser(scenario, model, statistics)
            self.measure = self._linearised
        except ValueError as error:  # The other specs are still worth knowing.
            unknown = [_Outcome(math.nan, math.inf, f"not measured: {error}")] * len(specs)
            self.measure = lambda case: unknown

    def tried(self, case: Case) -> list[_Outcome]:
        if case not in self.outcomes:
            self.outcomes[case] = self.measure(case)
        return self.outcomes[case]

    def search(self, n_cases: int, seed: int) -> None:
        """Half of the cases go to the survey. The specs share the rest."""
        points = worst_case.survey(len(self.scenario.free), math.ceil(n_cases / 2), seed)
        for point in points:
            outcomes = self.tried(self.scenario.case(*point))
            if self.scenario.is_linear and all(outcome.ratio == math.inf for outcome in outcomes):
                return  # Nothing is worse, and a case with no equilibrium takes a long run.
        ratios = [[outcome.ratio for outcome in outcomes] for outcomes in self.outcomes.values()]
        if self.scenario.is_linear and np.allclose(ratios, ratios[0], rtol=_FLAT, atol=0):
            return  # As for a linear plant at any set-point. A search would follow only rounding.
        # A settling time moves in jumps, so its ratio leads the way. Its value then gets a search too.
        aims = [(i, by_ratio) for by_ratio in (True, False) for i in range(len(self.specs))]
        aims = [(i, by_ratio) for i, by_ratio in aims if by_ratio or isinstance(self.specs[i], TimeSpec)]
        for k, (i, by_ratio) in enumerate(aims):
            most = len(self.outcomes) + (n_cases - len(self.outcomes)) // (len(aims) - k)
            points.append(self._climb(i, by_ratio, points, most))

    def _climb(self, i: int, by_ratio: bool, starts: list[worst_case.Point], most: int) -> worst_case.Point:
        known: dict[worst_case.Point, tuple[float, float]] = {}

        def severity(point: worst_case.Point) -> tuple[float, float]:
            if point not in known:
                value, ratio, _ = self.tried(self.scenario.case(*point))[i]
                known[point] = (ratio, value) if by_ratio else (value, ratio)
            return known[point]

        worst_case.climb(severity, starts, lambda: len(self.outcomes) >= most)
        return max(known, key=severity)

    def worst(self, i: int) -> Case:
        def severity(case: Case) -> tuple[float, float]:
            value, ratio, _ = self.outcomes[case][i]
            return (value, ratio) if isinstance(self.specs[i], TimeSpec) else (ratio, value)

        return max(self.outcomes, key=severity)

    def row(self, spec: Spec) -> Row:
        i = [own is spec for own in self.specs].index(True)
        case = self.worst(i)
        value, _, note = self.outcomes[case][i]
        ratio = max(outcomes[i].ratio for outcomes in self.outcomes.values())
        plant = self.scenario.plant
        return Row(spec, spec.describe(plant), spec.unit(plant), spec.limit, value, ratio, case, note)

    def _in_time(self, case: Case) -> list[_Outcome]:
        played = self.player.play(case).held()
        plant = self.scenario.plant
        if played.failed[0]:
            note = f"the episode fails at {played.lengths[0] * plant.sample_time:g} {plant.time_unit}"
            return [_Outcome(math.inf, math.inf, note)] * len(self.specs)
        outcomes = []
        for spec in self.specs:
            if spec is None:
                outcomes.append(_Outcome(-float(played.returns[0]), 0.0))
                continue
            value = spec.values(played, plant).item()
            ratio = spec.ratios(played, plant).item()
            is_number = not (math.isnan(value) or math.isnan(ratio))
            outcomes.append(_Outcome(value, ratio) if is_number else _Outcome(math.inf, math.inf, "its signal is NaN"))
        return outcomes

    def _linearised(self, case: Case) -> list[_Outcome]:
        linear = self.lineariser.linearise(case)
        if linear is None:
            values = [math.inf if isinstance(spec, Stable) else 0.0 for spec in self.specs]
            return [_Outcome(value, math.inf, "no equilibrium was found inside the bounds") for value in values]
        values = _loop_values(self.specs, linear, self.scenario.plant)
        return [_Outcome(value, spec.ratio(value)) for spec, value in zip(self.specs, values, strict=True)]


def _loop_values(specs: Sequence[LoopSpec], linear: LinearLoop, plant: Plant) -> list[float]:
    margins = [] if all(isinstance(spec, Stable) for spec in specs) else margins_of(linear)

    def value(spec: LoopSpec) -> float:
        if isinstance(spec, Stable):
            radius = float(np.abs(linear.poles()).max(initial=0.0))
            return radius if is_stable(radius) else max(radius, 1.0)  # Rounding must not pass a pole at 1.
        name = next(name for cls, name in _MARGINS.items() if isinstance(spec, cls))
        return float(min(getattr(margins[i], name) for i in spec.places(plant)))

    return [value(spec) for spec in specs]


def _groups(env: gym.Env) -> list[tuple[Scenario, list[Any]]]:
    """The specs that share each scenario. The env's own comes first. In time, each begins with the spec None."""
    plant = plant_of(env)
    layers = list(walk(env))[::-1]
    own = tuple(event for layer in layers if layer.role is Role.DISTURBANCE for event in layer.wrapper.schedule)
    n_steps = min((layer.time_limit for layer in layers if layer.role is Role.TIME_LIMIT), default=plant.max_steps)
    groups: dict[str, tuple[Scenario, list[Any]]] = {}

    def specs_in(at: Any, variant: Plant, schedule: tuple, n_steps: int, is_linear: bool) -> list[Any]:
        with np.printoptions(floatmode="unique"):
            key = repr((sorted(at.items()), schedule, n_steps, is_linear))
        if key not in groups:
            groups[key] = (Scenario(env, variant, at, schedule, n_steps, is_linear), [] if is_linear else [None])
        return groups[key][1]

    specs_in({}, plant, own, n_steps, False)
    for spec in plant.specs:
        variant = plant_at(spec, plant)
        schedule = spec.schedule(variant) if isinstance(spec, TimeSpec) else ()
        schedule = own if schedule is None else schedule
        specs_in(spec.at, variant, schedule, variant.max_steps, isinstance(spec, LoopSpec)).append(spec)
    return list(groups.values())


def _exchange(rivals: Sequence[_Trial]) -> None:
    cases = [trial.worst(i) for trial in rivals for i in range(len(trial.specs))]
    for trial in rivals:
        for case in cases:
            trial.tried(case)


def _summary(plant: Plant, trials: Sequence[_Trial], baseline: Verification | None = None) -> Verification:
    rows = [
        next(trial for trial in trials if any(own is spec for own in trial.specs)).row(spec) for spec in plant.specs
    ]
    failures = [
        (case, outcomes[0].note)
        for trial in trials
        for case, outcomes in trial.outcomes.items()
        if trial.specs[0] is None and outcomes[0].ratio
    ]
    case, note = failures[0] if failures else (trials[0].worst(0), "")
    rows.append(Row(None, NO_FAILURE, "episodes", 0, len(failures), math.inf if failures else 0.0, case, note))
    return Verification(tuple(rows), sum(len(trial.outcomes) for trial in trials), baseline)
