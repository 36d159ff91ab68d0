"""The settings of a simulation that are found by trying the plant. Equal plants share them."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from signrl_envs.compiling import store
from signrl_envs.compiling.compiler import identity, is_pure
from signrl_envs.compiling.program import processor
from signrl_envs.plant import Plant
from signrl_envs.simulation import sensors, survey
from signrl_envs.simulation.probing import Probe
from signrl_envs.simulation.tuples import Vector

CRASH_FACTOR = 100.0  # A failure is charged as if each step cost this many times the worst that was seen.
DIVERGENCE_FACTOR = 1e12  # Only a run-away costs this many times as much.
_LARGEST_COST = 1e30  # The penalty must fit in float32, in which SB3 stores rewards.


class Calibration(NamedTuple):
    substeps: int
    max_cost: float
    crash_cost: float
    bounces: Vector
    direction: np.ndarray
    wiring: sensors.Wiring


_findings: store.Latest[tuple[Any]] = store.Latest(256)


def once[T](find: Callable[[Plant], T]) -> Callable[[Plant], T]:
    """Keeps what is found by trying a plant, for equal plants in this process and in later ones."""

    @functools.wraps(find)
    def recall(plant: Plant) -> T:
        settings = ("params", "start", "actions", "initial_action", "dt", "substeps", "max_steps", "max_cost")
        values = [getattr(plant, name) for name in settings] + [() if callable(plant.reference) else plant.reference]
        with np.printoptions(floatmode="unique", threshold=sys.maxsize, legacy=False):
            key = repr((find.__name__, identity(plant), values, processor()))

        def read_or_find() -> tuple[T]:
            finding = store.read(key)
            if finding is None or not is_pure(plant):
                with np.errstate(all="ignore"):
                    finding = (find(plant),)
                store.write(key, finding)
            return finding

        return _findings.recall(key, read_or_find)[0]

    return recall


@once
def calibrate(plant: Plant) -> Calibration:
    probe = Probe(plant, frozen=True)
    substeps = plant.substeps
    if substeps is None and (plant.step or probe.is_random()):  # Random equations never converge.
        substeps = 1
    episodes = survey.explore(probe, substeps) if substeps is None or plant.max_cost is None else []
    substeps = substeps or survey.needed_substeps(probe, episodes)
    if plant.max_cost:
        max_cost = crash_cost = plant.max_cost
    else:
        worst = survey.worst_cost(probe, episodes)
        max_cost = min(DIVERGENCE_FACTOR * worst, _LARGEST_COST)
        crash_cost = min(CRASH_FACTOR * worst, _LARGEST_COST)
    direction = survey.directions(probe, substeps) if plant.sizes.integrals else np.zeros((0, plant.sizes.actions))
    return Calibration(substeps, max_cost, crash_cost, probe.bounces, direction, sensors.find_wiring(probe))
