"""What a controller and its plant do together near a set-point: equilibrium, poles and equivalent gains."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import scipy.linalg
from stable_baselines3.common.vec_env import VecNormalize

from sb3_signrl.analysis.trajectories import predictor
from signrl_envs import Plant, PlantEnv
from signrl_envs.integrals import is_saturated
from signrl_envs.ranges import limits, nominal
from signrl_envs.simulation import Simulation

_QUIET = 1e-3  # Motion below this share of a signal's scale counts as rest.
_COARSE = 0.01  # Doubling the substeps may move a pole by this much.


@dataclass(frozen=True)
class ClosedLoop:
    """
    The loop at one set-point. Gains are K in u - u0 = -K (z - z0), where z is the state and then any integrals.

    :param verdict: "stable", "unstable", "limit cycle", "saturated", "failed" or "not settled".
        Poles and gains are given only for the first two; elsewhere they would mislead.
    :param swing: Half the range of each action, at the end of the run.
    :param poles: Of the sampled loop, largest first. Inside the unit circle is stable.
    :param lqr_gains: For the same plant and a quadratic cost, or None with the reason in `notes`.
    :param too_coarse: Whether doubling the substeps changes the verdict or moves a pole by more than 0.01.
    """

    set_point: np.ndarray
    verdict: str
    state: np.ndarray
    action: np.ndarray
    error: np.ndarray
    swing: np.ndarray
    poles: np.ndarray | None = None
    gains: np.ndarray | None = None
    lqr_gains: np.ndarray | None = None
    too_coarse: bool = False
    notes: tuple[str, ...] = ()


def plant_of(source: Plant | gym.Env) -> Plant:
    if isinstance(source, Plant):
        return source
    if not isinstance(getattr(source, "unwrapped", None), PlantEnv):
        raise ValueError(f"`plant` is {source!r}. Give a Plant, or an env made from one.")
    return source.unwrapped.plant  # type: ignore[attr-defined]


def check_closed_loop(
    model: Any,
    plant: Plant | gym.Env,
    set_points: Sequence[Any] | None = None,
    q: Any = None,
    r: Any = None,
    vec_normalize: VecNormalize | None = None,
) -> list[ClosedLoop]:
    """
    Run the nominal plant, without noise or disturbance, until it settles, and linearise the loop there.

    :param model: Any SB3 model with continuous actions.
    :param set_points: References to check, one result each. By default the middle of the plant's own.
    :param q: LQR's state weights. By default the curvature of the plant's cost, or the identity if it has none.
    :param r: LQR's action weights, likewise.
    """
    plant = plant_of(plant)
    if isinstance(plant.actions, int):
        raise ValueError(
            f"`plant` has {plant.actions} discrete actions, so the loop has no poles. Use `survival_envelope`."
        )
    fixed = {name: nominal(name, value).item() for name, value in plant.params.items()}
    plant = plant.replace(
        params=fixed, sensor_noise=0.0, delay=round(nominal("delay", plant.delay).item()), max_cost=1e30
    )
    if set_points is None:
        moving = callable(plant.reference)
        set_points = [_Loop(plant, None).reference if moving else nominal("reference", plant.reference)]
    results = []
    for set_point in set_points:
        at = plant.replace(reference=limits("set_points", set_point, plant.sizes.errors)[0])
        result = _analyse(_Loop(at, predictor(model, vec_normalize)), q, r)
        if plant.dynamics:
            finer = _analyse(_Loop(at.replace(substeps=2 * plant.substeps), predictor(model, vec_normalize)), q, r)
            if finer.verdict != result.verdict or _pole_shift(result, finer) > _COARSE:
                change = (
                    f"the verdict becomes {finer.verdict!r}"
                    if finer.verdict != result.verdict
                    else f"a pole moves by {_pole_shift(result, finer):.3f}"
                )
                note = f"The integration step is too coarse to trust: with doubled substeps {change}. Raise `substeps`."
                result = dataclasses.replace(result, too_coarse=True, notes=(*result.notes, note))
        results.append(result)
    return results


class _Loop:
    """The plant and the controller as functions of z: the state, then the integrals."""

    def __init__(self, plant: Plant, predict: Any) -> None:
        self.plant, self.predict, self.n = plant, predict, plant.sizes
        # Without process noise; and without the delay, which `_analyse` adds as states of its own.
        self.simulation = Simulation(plant.replace(delay=0), compiled=False)
        self.simulation.lanes.process_noise[:] = 0.0
        self.simulation.advance(lane=0)
        self.reference = self.simulation.lanes.reference[:, 0].copy()

    def observe(self, z: np.ndarray) -> np.ndarray:
        lanes = self.simulation.lanes
        lanes.start_range[:] = z[: self.n.states]
        self.simulation.advance(lane=0)
        return np.concatenate([lanes.observation[: self.n.measurements + self.n.errors, 0], z[self.n.states :]])

    def control(self, z: np.ndarray) -> np.ndarray:
        return np.asarray(self.predict(self.observe(z)), dtype=float).ravel()

    def step(self, z: np.ndarray, u: np.ndarray) -> np.ndarray:
        lanes = self.simulation.lanes
        lanes.state[:, 0], lanes.integral[:, 0] = np.split(z, [self.n.states])
        lanes.action[:, 0], lanes.alive[0], lanes.total[0], lanes.step[0] = u, 1.0, 0.0, 0.0
        self.simulation.advance()
        return np.concatenate([lanes.state[:, 0], lanes.integral[:, 0]])

    def cost(self, z: np.ndarray, u: np.ndarray) -> float:
        self.step(z, u)
        return -float(self.simulation.lanes.reward[0])


def _analyse(loop: _Loop, q: Any, r: Any) -> ClosedLoop:
    plant, n = loop.plant, loop.n
    low, high = plant.action_bounds
    states, actions, ended = _settle(loop)
    tail = slice(-max(1, len(actions) // 10), None)
    z, u, swing = states[tail].mean(axis=0), actions[tail].mean(axis=0), np.ptp(actions[tail], axis=0) / 2
    scale = np.maximum(np.ptp(states, axis=0), 1e-4 * np.abs(z))
    scale[scale == 0] = 1e-2

    def result(verdict: str, **details: Any) -> ClosedLoop:
        error = loop.observe(z)[n.measurements :][: n.errors]
        return ClosedLoop(loop.reference, verdict, z[: n.states], u, error, swing, **details)

    def motion(part: slice) -> float:
        return max((np.ptp(states[part], axis=0) / scale).max(), (np.ptp(actions[part], axis=0) / (high - low)).max())

    if ended:
        return result("failed", notes=(f"The episode ended after {len(actions)} steps.",))
    if is_saturated(actions[tail], low, high).all(axis=0).any() and (swing < _QUIET * (high - low)).all():
        return result("saturated", notes=("An action rests at its bound, so the loop is open there.",))
    if motion(tail) > _QUIET:
        half = len(actions) // 2
        sustained = motion(slice(half + half // 2, None)) > 0.9 * motion(slice(half, half + half // 2))
        # A drift crosses its mean once; a cycle keeps crossing it.
        crossings = np.abs(np.diff(np.sign(states[half:] - states[half:].mean(axis=0)), axis=0)).sum(axis=0).max() / 2
        return result("limit cycle" if sustained and crossings >= 4 else "not settled")
    if n.integrals and (np.abs(z[n.states :]) >= 0.999 * loop.simulation.lanes.integral_limit).any():
        return result(
            "saturated", notes=("An integral rests at its limit, so an offset remains. Raise `integral_limits`.",)
        )

    dz, du = 1e-2 * scale, 1e-3 * (high - low)
    a, b = _jacobian(lambda v: loop.step(v, u), z, dz / 100), _jacobian(lambda v: loop.step(z, v), u, du / 100)
    # Steps that move the action by about du: well above float32's noise, well below tanh's bend.
    slopes = np.abs(_jacobian(loop.control, z, dz) / du[:, None]).max(axis=0)
    gains = -_jacobian(loop.control, z, np.clip(1 / np.maximum(slopes, 1e-30), dz / 100, 3 * dz))
    poles = np.linalg.eigvals(_with_delay(a, b, gains, int(plant.delay)))  # type: ignore[arg-type]
    poles = poles[np.argsort(-np.abs(poles))].astype(complex)
    lqr_gains, notes = _lqr(loop, a, b, z, u, np.concatenate([dz, du]), q, r)
    return result(
        "stable" if abs(poles[0]) < 1 else "unstable", poles=poles, gains=gains, lqr_gains=lqr_gains, notes=notes
    )


def _settle(loop: _Loop) -> tuple[np.ndarray, np.ndarray, bool]:
    """Ten episodes' worth of steps. The start is off centre, as an unstable loop may balance exactly on it."""
    lowest, highest = limits("start", loop.plant.start)
    z = np.concatenate([0.25 * lowest + 0.75 * highest, np.zeros(loop.n.integrals)])
    states, actions = [], []
    for step in range(max(10 * loop.plant.max_steps, 1000)):
        states.append(z)
        actions.append(loop.control(z))
        z = loop.step(z, actions[max(step - loop.plant.delay, 0)])  # type: ignore[operator]
        if not loop.simulation.lanes.alive[0]:
            return np.array(states), np.array(actions), True
    return np.array(states), np.array(actions), False


def _jacobian(function: Callable[[np.ndarray], Any], point: np.ndarray, steps: np.ndarray) -> np.ndarray:
    shifts = np.diag(steps)
    return np.array(
        [(function(point + s) - function(point - s)) / (2 * h) for s, h in zip(shifts, steps, strict=True)]
    ).T


def _with_delay(a: np.ndarray, b: np.ndarray, gains: np.ndarray, delay: int) -> np.ndarray:
    """The closed loop's matrix, with the commands in transit as further states, oldest first."""
    if delay == 0:
        return a - b @ gains
    n, m = b.shape
    loop = np.eye(n + delay * m, k=m)
    loop[:n], loop[-m:] = 0.0, 0.0
    loop[:n, :n], loop[:n, n : n + m], loop[-m:, :n] = a, b, -gains
    return loop


def _lqr(
    loop: _Loop, a: np.ndarray, b: np.ndarray, z: np.ndarray, u: np.ndarray, steps: np.ndarray, q: Any, r: Any
) -> tuple[np.ndarray | None, tuple[str, ...]]:
    n, m = b.shape
    weights, notes = np.eye(n + m), ("LQR uses Q = I and R = I unless `q` and `r` are given.",)
    if loop.plant.cost:
        point = np.concatenate([z, u])
        curvature = _jacobian(lambda v: _jacobian(lambda w: loop.cost(w[:n], w[n:]), v, steps), point, steps) / 2
        if (np.diag(curvature)[n:] * steps[n:] ** 2 > 1e-9 * np.abs(np.diag(curvature) * steps**2).max()).all():
            weights, notes = (curvature + curvature.T) / 2, ("LQR uses the curvature of the plant's own cost.",)
            # The cost never sees the integrals. Weigh each as the error that builds it over a tenth of an episode.
            errors = _jacobian(lambda v: loop.observe(v)[loop.n.measurements :][: loop.n.integrals], z, steps[:n])
            for i, row in enumerate(errors):
                per_error = row @ weights[:n, :n] @ row / (row @ row) ** 2
                weights[loop.n.states + i, loop.n.states + i] = (
                    per_error / (0.1 * loop.plant.max_steps * loop.plant.sample_time) ** 2
                )
    for name, given, place, size in (("q", q, slice(n), n), ("r", r, slice(n, None), m)):
        if given is not None:
            if np.shape(np.atleast_2d(given)) != (size, size):
                raise ValueError(f"`{name}` has shape {np.shape(given)}. Give a {size} by {size} matrix.")
            weights[place], weights[:, place], notes = 0.0, 0.0, ("LQR uses the given weights.",)
            weights[place, place] = given
    try:
        p = scipy.linalg.solve_discrete_are(a, b, weights[:n, :n], weights[n:, n:], s=weights[:n, n:])
    except np.linalg.LinAlgError, ValueError:
        return None, ("LQR has no solution for this plant and these weights. Pass `q` and `r`.",)
    delayed = ("LQR's gains ignore the delay.",) if loop.plant.delay else ()
    return np.linalg.solve(weights[n:, n:] + b.T @ p @ b, b.T @ p @ a + weights[n:, :n]), notes + delayed


def _pole_shift(one: ClosedLoop, other: ClosedLoop) -> float:
    if one.poles is None or other.poles is None:
        return 0.0
    return float(np.abs(one.poles[:, None] - other.poles).min(axis=1).max())
