"""A plant's linear model at its operating point, found without a controller."""

import itertools
from typing import NamedTuple

import numpy as np
import scipy.linalg

from sb3_signrl.linear.sampled import SampledPlant
from sb3_signrl.linear.systems import moving_subspace
from signrl_envs import Plant
from signrl_envs.ranges import limits
from signrl_envs.simulation.derivatives import jacobian
from signrl_envs.simulation.simulator import Simulation

MOST_CORNERS = 32
_N_NEWTON = 30


class OperatingPoint(NamedTuple):
    """
    Deviations from the action u and the observation y follow x' = a x + b du + drift, and dy = c x.

    Each state is in units of its usual size. Several points of one shape may be stacked along a first axis.
    """

    u: np.ndarray
    y: np.ndarray
    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    drift: np.ndarray  # Zero, unless a state keeps moving or the reference cannot be reached.
    unscored: np.ndarray  # The states that neither the errors nor the cost depend on.


def corners(plant: Plant) -> list[Plant]:
    """The nominal plant, then the corners of its parameters, references and delay: a sample, if there are many."""
    references = () if callable(plant.reference) else plant.reference
    ranges = np.hstack([limits("params", list(plant.params.values())), limits("reference", references)])
    ranges = np.hstack([ranges, limits("delay", plant.delay)])
    ends = [np.unique(pair) for pair in ranges.T]
    if 2 ** sum(len(pair) == 2 for pair in ends) <= MOST_CORNERS:
        points = list(itertools.product(*ends))
    else:
        highs = np.random.default_rng(0).random((MOST_CORNERS // 2, len(ends))) < 0.5
        points = list(map(tuple, np.where(np.vstack([highs, ~highs]), ranges[1], ranges[0])))
    substeps = int(Simulation(plant, compiled=False).lanes.substeps[0])
    plant = plant.replace(substeps=substeps, specs=())
    n = len(plant.params)
    return [
        plant.replace(
            params=dict(zip(plant.params, point[:n], strict=True)),
            reference=list(point[n:-1]) or plant.reference,
            delay=round(point[-1]),
        )
        for point in dict.fromkeys([tuple(ranges.mean(axis=0)), *points])
    ]


def operating_point(plant: Plant) -> OperatingPoint:
    """The rest with no error that is nearest to the middle of the starts and to the initial action."""
    sampled = SampledPlant(plant)
    z, u = _rest(sampled)
    scale = sampled.scale(z, u)
    a, b, c, _, _ = sampled.slopes(z, u, scale)[0]
    if not all(np.isfinite(matrix).all() for matrix in (a, b, c)):
        raise ValueError(
            f"The plant has no slope at the state {z} and the action {u}, where its margins and poles are taken. "
            "Centre `start` on the operating point, or leave those specs out."
        )

    def scores(point: np.ndarray) -> list[float]:
        return [*sampled.errors(point), sampled.cost(point, u)]

    scored = np.array([not np.allclose(scores(z + shift), scores(z), 1e-12, 0) for shift in np.diag(scale)])
    subspace = moving_subspace(a, b * sampled.span / 10, scale, np.ones(len(z), bool))
    drift = subspace.coordinates @ sampled.difference(sampled.step(z, u), z)
    a, b, c, _, _ = subspace.system(a, b, c, plant.sample_time)
    return OperatingPoint(u, sampled.observe(z), a, b, c, drift, ~subspace.basis[scored].any(axis=0))


def cost_at_rest(plant: Plant) -> float:
    """Of a step at the nominal plant's operating point."""
    sampled = SampledPlant(corners(plant)[0])
    return sampled.cost(*_rest(sampled))


def _rest(plant: SampledPlant) -> tuple[np.ndarray, np.ndarray]:
    """Newton's method, with the shortest step that serves."""
    n = len(plant.centre)
    point = np.append(plant.centre, plant.plant.initial_action_range.mean(axis=0))
    scale = np.append(plant.scale(point[:n], point[n:]), plant.span / 10)
    # Inside the bounds, where the action has a slope.
    low = np.append(np.full(n, -np.inf), plant.low + 0.01 * plant.span)
    high = np.append(np.full(n, np.inf), plant.high - 0.01 * plant.span)
    point = np.clip(point, low, high)

    def residual(point: np.ndarray) -> np.ndarray:
        z, u = np.split(point, [n])
        return np.append(plant.difference(plant.step(z, u), z)[: plant.n.states], plant.errors(z))

    for _ in range(_N_NEWTON):
        missed = residual(point)
        if not missed.any():
            break
        slope = jacobian(residual, point, scale)[0] * scale
        if not np.isfinite(slope).all():
            break
        sizes = np.linalg.norm(slope, axis=1)
        weights = 1 / np.where(sizes > 0, sizes, np.inf)
        newton = -scipy.linalg.pinv(slope * weights[:, None], atol=1e-8) @ (missed * weights)
        trials = (np.clip(point + damping * newton * scale, low, high) for damping in 0.5 ** np.arange(12))
        distance = np.linalg.norm(missed * weights)
        better = next((trial for trial in trials if np.linalg.norm(residual(trial) * weights) < distance), None)
        if better is None or np.abs(newton).max() < 1e-9:
            break
        point = better
    return point[:n], point[n:]
