"""Margins and stability for a whole generation, on linear models of the plant at the corners of each spec's ranges."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sb3_signrl.controllers.base import Controller, Parameters
from sb3_signrl.linear.batch import Loops
from sb3_signrl.linear.operating import OperatingPoint, corners, operating_point
from signrl_envs import Plant
from signrl_envs.specs import DelayMargin, GainMargin, LoopSpec, Stable, plant_at

WORST_STABLE = 10.0  # A stable loop's margin counts as at least this many times too small. An unstable one's is worse.
POLE_ROOM = 0.1  # The largest pole aims to shrink its mode this much more over an episode than `Stable` asks.


class _Stack(NamedTuple):
    """Plants whose loops have one size, and so can be solved together."""

    points: OperatingPoint
    delay: int
    members: np.ndarray  # Whether each spec applies to each plant.


class LoopJudge:
    """Its results are the worst over each spec's plants, as [spec][controller]."""

    def __init__(self, plant: Plant, controller: Controller) -> None:
        self.plant = plant
        self.controller = controller
        self.specs = [spec for spec in plant.specs if isinstance(spec, LoopSpec)]
        points: dict[str, OperatingPoint] = {}
        groups: dict[tuple[int, int], dict[str, np.ndarray]] = defaultdict(dict)
        for k, spec in enumerate(self.specs):
            for corner in corners(plant_at(spec, plant)):
                key = repr((corner.params, corner.reference, corner.start, corner.initial_action))
                if key not in points:
                    points[key] = operating_point(corner)
                group = groups[len(points[key].a), int(corner.delay)]  # type: ignore[arg-type]
                group.setdefault(key, np.zeros(len(self.specs), bool))[k] = True
        self._stacks = []
        for (_, delay), group in groups.items():
            fields = zip(*(points[key] for key in group), strict=True)
            self._stacks.append(_Stack(OperatingPoint(*map(np.array, fields)), delay, np.array([*group.values()]).T))

    def ratios(self, parameters: Parameters) -> np.ndarray:
        """As the specs define them."""
        return self._worst(parameters, self._ratios)

    def graded(self, parameters: Parameters, aim: float) -> np.ndarray:
        """Ratios that a search can climb: finite, and the larger the more unstable. They are `aim` at its goal."""

        def grade(spec: LoopSpec, loops: Loops, pairs: np.ndarray) -> np.ndarray:
            limit = spec.limit if isinstance(spec, Stable) else 1.0
            growth = self.plant.max_steps * np.log(np.maximum(loops.radius[pairs], 1e-300) / limit)
            growth = np.where(loops.solved[pairs], growth, np.maximum(growth, 0.0) + 1.0)
            if isinstance(spec, Stable):
                excess = growth + POLE_ROOM
                return aim * np.where(excess > 0, 1 + excess, 1 / (1 + np.abs(excess)))
            return np.minimum(self._ratios(spec, loops, pairs), WORST_STABLE) * (1 + np.maximum(growth, 0.0))

        return self._worst(parameters, grade)

    def _worst(
        self, parameters: Parameters, measure: Callable[[LoopSpec, Loops, np.ndarray], np.ndarray]
    ) -> np.ndarray:
        n_rows = len(parameters.weights)
        worst = np.zeros((len(self.specs), n_rows))
        has_margin = np.array([not isinstance(spec, Stable) for spec in self.specs], bool)
        for stack in self._stacks:
            needs_margins = np.repeat(stack.members[has_margin].any(axis=0), n_rows)
            loops = Loops(self.controller, parameters, stack.points, stack.delay, needs_margins)
            for k in np.flatnonzero(stack.members.any(axis=1)):
                values = measure(self.specs[k], loops, np.repeat(stack.members[k], n_rows))
                worst[k] = np.maximum(worst[k], values.reshape(-1, n_rows).max(axis=0))
        return worst

    def _ratios(self, spec: LoopSpec, loops: Loops, pairs: np.ndarray) -> np.ndarray:
        if isinstance(spec, Stable):
            values = np.where(loops.solved, loops.radius, np.inf)
        else:
            gain_db, phase_deg, delay = (margin[:, spec.places(self.plant)].min(axis=1) for margin in loops.margins)
            values = gain_db if isinstance(spec, GainMargin) else phase_deg
            if isinstance(spec, DelayMargin):
                values = delay * self.plant.sample_time
        return np.array([spec.ratio(value) for value in values[pairs].tolist()])
