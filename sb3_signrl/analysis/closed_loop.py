"""What a controller and its plant do together near a set-point: equilibrium, poles and equivalent gains."""

import dataclasses
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_signrl.analysis.feedback import Feedback
from sb3_signrl.analysis.linearisation import Linearisation, at_integral_limit, cyclic_states, equilibrium, linearise
from sb3_signrl.analysis.lqr import lqr
from sb3_signrl.analysis.wrappers import Control, control_of, plant_of
from sb3_signrl.linear.frequency import is_stable
from sb3_signrl.linear.sampled import SampledPlant
from sb3_signrl.linear.systems import LinearLoop
from signrl_envs import Plant
from signrl_envs.ranges import limits, nominal
from signrl_envs.simulation.integrals import is_saturated
from signrl_envs.simulation.simulator import Simulation

_QUIET = 1e-3  # Motion below this share of a signal's scale counts as rest.
_STILL = 1e-5
_COARSE = 0.01  # Doubling the substeps may move a pole by this much.
_RUN_AWAY = 1e9  # A run stops when it has grown by this factor, before the plant's arithmetic overflows.


@dataclass(frozen=True)
class ClosedLoop:
    """
    The loop at one set-point.

    Gains are K in u - u0 = -K (z - z0), where z is the state, then any integrals, then the controller's memory.

    :param verdict: "stable", "unstable", "limit cycle", "saturated", "failed" or "not settled".
        Poles and gains are given only for the first two; elsewhere they would mislead.
    :param swing: Half the range of each action, at the end of the run.
    :param poles: Of the sampled loop, largest first. Inside the unit circle is stable.
        Cyclic states and conserved quantities have none.
    :param lqr_gains: For the same plant and a quadratic cost, or None with the reason in `notes`.
        They have no entries for the memory.
    :param too_coarse: Whether doubling the substeps changes the verdict or moves a pole by more than 0.01.
    :param linear: The linear model, whatever the verdict, if an equilibrium was found inside all bounds.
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
    linear: LinearLoop | None = field(default=None, repr=False)


def check_closed_loop(
    model: Any,
    plant: Plant | gym.Env,
    set_points: Sequence[Any] | None = None,
    q: Any = None,
    r: Any = None,
    vec_normalize: VecNormalize | None = None,
) -> list[ClosedLoop]:
    """
    Run the nominal plant, without noise or disturbance, then solve for its equilibrium and linearise there.

    :param model: Any controller that `record` takes, with continuous actions. A function may have no hidden state.
    :param plant: A plant, or its env with the wrappers that the model was trained behind.
    :param set_points: References to check, one result each. By default the middle of the plant's own.
    :param q: LQR's state weights. By default the curvature of the plant's cost, or the identity if it has none.
    :param r: LQR's action weights, likewise.
    """
    source = plant
    plant = plant_of(source)
    if isinstance(plant.actions, int):
        raise ValueError(
            f"`plant` has {plant.actions} discrete actions, so the loop has no poles. Use `survival_envelope`."
        )
    control = control_of(model, source, vec_normalize)
    substeps = int(Simulation(plant, compiled=False).lanes.substeps[0])
    plant = plant.replace(
        params={name: nominal(name, value).item() for name, value in plant.params.items()},
        delay=round(nominal("delay", plant.delay).item()),
        substeps=substeps,
    )
    if set_points is None:
        moving = callable(plant.reference)
        set_points = [SampledPlant(plant).reference if moving else nominal("reference", plant.reference)]
    results = []
    for set_point in set_points:
        at = plant.replace(reference=limits("set_points", set_point, plant.sizes.errors)[0])
        result = analyse(SampledPlant(at, long_runs=True), control, q, r)
        if plant.dynamics:
            finer = SampledPlant(at.replace(substeps=2 * substeps), long_runs=True)
            result = _compared(result, analyse(finer, control, q, r))
        results.append(result)
    return results


def analyse(
    plant: SampledPlant, control: Control, q: Any = None, r: Any = None, n_steps: int | None = None
) -> ClosedLoop:
    """
    The loop at the plant's own parameters, set-point and substeps.

    :param n_steps: Of its run. By default ten episodes' worth.
    """
    loop = Feedback(plant, control)
    states, actions, ended = _run(loop, n_steps or max(10 * plant.plant.max_steps, 1000))
    tail = slice(-max(1, len(actions) // 10), None)
    swing = np.ptp(actions[tail], axis=0) / 2
    cyclic = cyclic_states(loop, states[[0, len(states) // 100, -1]])
    changes = loop.difference(states[1:], states[:-1]) * ~cyclic
    path = np.cumsum(np.vstack([np.zeros(len(cyclic)), changes]), axis=0)  # Unwrapped.
    scale = np.maximum(np.ptp(path, axis=0), loop.scales(states[0], actions[0])[0])
    end = states[-1] + path[tail].mean(axis=0) - path[-1]

    def result(verdict: str, z: np.ndarray, u: np.ndarray, notes: Sequence[str], **details: Any) -> ClosedLoop:
        state = z[: plant.n.states]
        error = plant.errors(z[: loop.n])
        return ClosedLoop(plant.reference, verdict, state, u, error, swing, notes=tuple(notes), **details)

    def without_poles(verdict: str, *notes: str, linear: LinearLoop | None = None) -> ClosedLoop:
        return result(verdict, end, actions[tail].mean(axis=0), notes, linear=linear)

    def with_poles(linear: Linearisation) -> ClosedLoop:
        poles = linear.model.poles()
        lqr_gains, notes = lqr(plant, linear, q, r)
        if left_out := np.count_nonzero(~linear.constant) - linear.subspace.basis.shape[1]:
            notes.append(f"Left out: {left_out} pole(s) at 1, of states that the loop cannot see or move.")
        if linear.quantised:
            notes.append("A signal is quantised. Poles and gains use its mean slope, so they hold over many counts.")
        verdict = "stable" if is_stable(abs(poles[0])) else "unstable"
        details = {"poles": poles, "gains": linear.gains, "lqr_gains": lqr_gains, "linear": linear.model}
        return result(verdict, linear.z, linear.u, notes, **details)

    action_rests = (swing < _QUIET * plant.span).all()
    state_rests = (np.ptp(path[tail], axis=0) < _QUIET * scale).all()
    saturation = None
    if is_saturated(actions[tail], plant.low, plant.high).all(axis=0).any() and action_rests:
        saturation = "An action rests at its bound, so the loop is open there."
    elif at_integral_limit(loop, end * ~cyclic):
        saturation = "An integral rests at its limit, so an offset remains. Raise `integral_limits`."

    if action_rests and state_rests and not ended:
        if saturation:
            return without_poles("saturated", saturation)
        if linear := equilibrium(loop, states[-1], cyclic):
            return with_poles(linear)
        if not (linear := linearise(loop, states[-1], cyclic)):
            return without_poles("not settled", "The loop rests, but jumps nearby, as at a quantiser. It has no poles.")
        # Within one count of a quantiser there is nothing to solve.
        return with_poles(linear) if linear.quantised else without_poles("not settled", "A state drifts slowly.")

    guesses = [end, loop.started_at(plant.centre), loop.started_at(np.zeros(loop.n))]
    unsaturated = np.flatnonzero(~is_saturated(actions[1:-1], plant.low, plant.high).any(axis=1)) + 1
    if control.n_memory and len(unsaturated):  # Saturation stops a controller's integral, and Newton's method with it.
        guesses.append(states[unsaturated[np.linalg.norm(changes[unsaturated] / scale, axis=1).argmin()]])
    linear = next(filter(None, (equilibrium(loop, guess, cyclic) for guess in guesses)), None)
    radius = abs(linear.model.poles()[0]) if linear else np.nan
    notes = [f"At the equilibrium {linear.z[: loop.n]}, the largest pole has size {radius:.6g}."] if linear else []
    model = linear.model if linear else None
    if ended:
        return without_poles("failed", f"The episode ended after {len(actions)} steps.", *notes, linear=model)

    quarter = max(1, len(path) // 4)
    if linear and radius < 1:
        distance = np.linalg.norm(loop.difference(states, linear.z) @ linear.subspace.coordinates.T, axis=1)
        # A slow loop closes in about as fast as its slowest pole says.
        if distance[-quarter:].max() < distance[-2 * quarter : -quarter].max() * max(0.5, radius ** (quarter / 2)):
            return with_poles(linear)
    if _is_cycle(np.hstack([path / scale, actions / plant.span])[-2 * quarter :]):
        return without_poles("limit cycle", *notes, linear=model)
    if linear and radius >= 1:
        return with_poles(linear)
    if saturation:
        return without_poles("saturated", saturation, *notes, linear=model)
    return without_poles("not settled", *notes, linear=model)


def _run(loop: Feedback, n_steps: int) -> tuple[np.ndarray, np.ndarray, bool]:
    """The states and actions, and whether the episode ended."""
    plant = loop.plant
    delay = int(plant.plant.delay)  # type: ignore[arg-type]
    z = loop.start
    in_transit = deque([plant.plant.initial_action_range.mean(axis=0)] * delay)
    far = _RUN_AWAY * (np.abs(z) + loop.scales(z, loop.act(z)[0])[0]).max()
    states: list[np.ndarray] = []
    actions: list[np.ndarray] = []
    window = max(n_steps // 10, 100, 2 * delay)
    while len(states) < n_steps and np.abs(z).max() < far:
        if states and len(states) % window == 0 and _is_still(states, window) and _is_still(actions, window):
            held = np.minimum(np.arange(n_steps), len(states) - 1)
            return np.array(states)[held], np.array(actions)[held], False
        states.append(z)
        action, memory = loop.act(z)
        actions.append(action)
        in_transit.append(action)
        following = plant.play(z[: loop.n], in_transit.popleft())
        if following is None:
            return np.array(states), np.array(actions), True
        z = np.concatenate([following, memory])
    return np.array(states), np.array(actions), False


def _is_still(signals: list[np.ndarray], window: int) -> bool:
    """Whether the last steps hold no more than rounding, so that the rest of a run would show nothing new."""
    return bool((np.ptp(signals[-window:], axis=0) <= _STILL * np.ptp(signals, axis=0)).all())


def _is_cycle(signals: np.ndarray) -> bool:
    """Whether signals[step][entry] keep a steady swing. A drift crosses its mean once; a cycle keeps crossing it."""
    if len(signals) < 4:
        return False
    earlier, later = (np.ptp(half, axis=0) for half in np.array_split(signals, 2))
    crossings = np.abs(np.diff(np.sign(signals - signals.mean(axis=0)), axis=0)).sum(axis=0) / 2
    cycling = (crossings >= 4) & (later > 0.9 * earlier) & (later > _QUIET)
    return bool(cycling.any() and later.max() < 1.1 * earlier.max())


def _compared(result: ClosedLoop, finer: ClosedLoop) -> ClosedLoop:
    """The result, marked if it differs from that with doubled substeps."""
    shift = 0.0
    if result.poles is not None and finer.poles is not None:
        shift = np.abs(result.poles[:, None] - finer.poles).min(axis=1).max()
    if finer.verdict != result.verdict:
        change = f"the verdict becomes {finer.verdict!r}"
    elif shift > _COARSE:
        change = f"a pole moves by {shift:.3f}"
    else:
        return result
    note = f"The integration step is too coarse to trust: with doubled substeps {change}. Raise `substeps`."
    return dataclasses.replace(result, too_coarse=True, notes=(*result.notes, note))
