"""
Simulates a plant under random actions, from the corners of its ranges. This gives the substeps that accuracy needs,
the size of its costs, and the way that each action moves each output.
"""

import math
from typing import NamedTuple

import numpy as np

from signrl_envs.simulation.probing import Case, Probe

MAX_SUBSTEPS = 1024
EPISODE_ERROR = 1e-3  # The errors of all an episode's samples, as a share of each state's range.
ROUGH_ERROR = 2e-3  # Of one sample, where the method is of first order: Euler's, or any at a discontinuity.

_LADDER = sorted({base << k for base in (1, 3) for k in range(11) if base << k <= MAX_SUBSTEPS})
HOLDS = (1, 6, 36, 216)  # Samples for which each of the long episodes holds an action.
_SHORT_STEPS = 8
_LONG_STEPS = 300
_WINDOW = 10  # A state's range is taken over this many samples on each side.
_LONG_EVERY = 5  # One episode in this many is long.
_WORK = 30_000  # Substeps for each stage, which bounds the wait for a stiff plant.


class Sample(NamedTuple):
    case: Case
    x_next: np.ndarray
    substeps: int  # Enough to follow it roughly.


type Episodes = list[list[Sample]]


def explore(probe: Probe, substeps: int | None) -> Episodes:
    """An episode from each corner, up to its failure. They advance in turn, since the work is limited."""
    plant = probe.plant
    rng = np.random.default_rng(0)
    running = dict(enumerate(probe.corners()))
    episodes: Episodes = [[] for _ in running]
    last_work = probe.work + _WORK
    while running and probe.work < last_work:
        for k, case in list(running.items()):
            is_long = k % _LONG_EVERY == 0
            hold = HOLDS[k // _LONG_EVERY] if is_long else _SHORT_STEPS // 2
            if case.step % hold == 0:
                case = case._replace(u=_random_action(probe, rng))
            case = case._replace(w=tuple(rng.normal(size=len(case.w)).tolist()))
            if substeps:
                sample = Sample(case, probe.advance(case, substeps), substeps)
            else:
                sample = _follow(probe, case, episodes[k])
            running[k] = probe.following(case, sample.x_next)
            if np.isnan(sample.x_next).any():
                del running[k], episodes[k][-3:]  # No step is short enough just before a blow-up.
            elif probe.has_failed(running[k]):
                del running[k]
            else:
                episodes[k].append(sample)
                if case.step + 1 >= min(plant.max_steps, _LONG_STEPS if is_long else _SHORT_STEPS):
                    del running[k]
    return [episode for episode in episodes if episode]


def _random_action(probe: Probe, rng: np.random.Generator) -> tuple[float, ...]:
    """Half of them are on a bound."""
    low, high = probe.plant.action_bounds
    action = np.clip(low + (high - low) * rng.uniform(-0.5, 1.5, len(low)), low, high)
    return tuple((action.round() if isinstance(probe.plant.actions, int) else action).tolist())


def _follow(probe: Probe, case: Case, earlier: list[Sample]) -> Sample:
    """Double the substeps until the sample is stable. Its next state is NaN if the plant itself diverges."""
    substeps = max(earlier[-1].substeps // 2, 1) if earlier else 1
    coarse = probe.advance(case, substeps)
    while True:
        fine = probe.advance(case, 2 * substeps)
        moved = np.abs(fine - case.x).max()
        gap = np.abs(fine - coarse).max()
        # At a discontinuity the two never agree, but they stay of one size.
        if gap <= 0.05 * moved or (substeps >= 8 and 0.25 < np.abs(coarse - case.x).max() / moved < 4):
            return Sample(case, fine, substeps)
        if substeps >= 32:
            stiffness = _fastest_rate(probe, case) * probe.dt
            if stiffness > MAX_SUBSTEPS * 3:
                raise _too_stiff(probe, case)
            if not (stiffness > substeps / 8 and substeps < MAX_SUBSTEPS):
                return Sample(case, fine, substeps)
        coarse = fine
        substeps *= 2


def _fastest_rate(probe: Probe, case: Case) -> float:
    """The spectral radius of the Jacobian, taken just beside the state so as to miss a discontinuity on it."""
    steps = 1e-7 * np.maximum(np.abs(case.x), 1e-3)
    x = case.x + 3 * steps * np.linspace(1, 2, len(steps))
    rates = np.array([probe.rates(case.at(point)) for point in (x, *(x + np.diag(steps)))])
    jacobian = (rates[1:] - rates[0]).T / steps
    return float(np.abs(np.linalg.eigvals(jacobian)).max()) if np.isfinite(jacobian).all() else math.nan


def _too_stiff(probe: Probe, case: Case) -> ValueError:
    return ValueError(
        f"`dynamics` is too stiff for `dt`={probe.dt:g}: {MAX_SUBSTEPS} substeps of {probe.plant.integrator} do not "
        f"follow it from x={list(case.x)} with u={list(case.u)} and {case.p}. Replace its fastest states by their "
        "steady values, shorten `dt`, or choose `substeps` yourself."
    )


def needed_substeps(probe: Probe, episodes: Episodes) -> int:
    """The fewest that meet the tolerance, by step doubling. The hardest samples go first."""
    cases = []
    for episode in episodes:
        states = np.array([episode[0].case.x, *(sample.x_next for sample in episode)])
        for k, sample in enumerate(episode):
            if k < _SHORT_STEPS or k % 5 == 0:
                cases.append((sample, np.ptp(states[max(k - _WINDOW, 0) : k + _WINDOW], axis=0)))
    if not cases:  # Every first sample failed.
        return max(2 * _follow(probe, case, []).substeps for case in probe.corners())
    usual = np.median([span for _, span in cases], axis=0)
    tolerance = float(np.clip(EPISODE_ERROR / probe.plant.max_steps, 1e-6, 1e-5))
    ladder = iter(_LADDER)
    substeps = next(ladder)
    last_work = probe.work + 2 * _WORK
    for sample, span in sorted(cases, key=lambda pair: (-pair[0].substeps, pair[0].case.step)):
        # The last term is rounding, for a state that hardly moves.
        scale = np.maximum(span, usual) + 1e-6 * np.abs(sample.x_next) + 1e-9 * span.max() + 1e-300
        while not _is_accurate(probe, sample.case, substeps, scale, tolerance):
            if substeps == MAX_SUBSTEPS:
                raise _too_stiff(probe, sample.case)
            substeps = next(ladder)
        if probe.work > last_work:
            break
    return substeps


def _is_accurate(probe: Probe, case: Case, substeps: int, scale: np.ndarray, tolerance: float) -> bool:
    states = [probe.advance(case, n) for n in (substeps, 2 * substeps)]
    error = np.abs((states[0] - states[1]) / scale).max()
    if not tolerance < error <= ROUGH_ERROR:
        return bool(error <= tolerance)
    # Each doubling cuts RK4's error 16-fold. Where it cuts far less, the tolerance is out of reach.
    states += [probe.advance(case, n) for n in (4 * substeps, 8 * substeps)]
    errors = np.abs(np.diff(states, axis=0) / scale).max(axis=1)
    return bool(((errors[:-1] < 6 * errors[1:]) & (errors[1:] > tolerance / 8)).any())


def worst_cost(probe: Probe, episodes: Episodes) -> float:
    """The largest cost of a step at any time of the episode, leaving out runs that blow up."""
    max_steps = probe.plant.max_steps
    samples = [sample for episode in episodes for sample in episode]
    starts = [Sample(case, np.array(case.x), 1) for case in probe.corners()]
    early = starts + [sample for sample in samples if sample.case.step < 5 + max_steps // 20]
    # The reference and the weights may change with time, so the starts are also tried late.
    late_steps = np.linspace(0, max_steps - 1, 64).astype(int).tolist()
    for k, step in enumerate(late_steps):
        start = starts[k % len(starts)]
        early.append(start._replace(case=probe.at_step(start.case, step)))

    def largest(group: list[Sample]) -> float:
        costs = np.abs([probe.cost(sample.case, sample.x_next.tolist()) for sample in group])
        return float(costs[np.isfinite(costs)].max(initial=0.0))

    at_first = largest(early)
    return max(at_first, min(largest(samples), 10 * at_first or math.inf)) or 1.0


def directions(probe: Probe, substeps: int) -> np.ndarray:
    """For each output and action, the sign of the response to a step in that action."""
    plant = probe.plant
    low, high = plant.action_bounds
    n_steps = min(plant.max_steps, max(_WORK // (4 * substeps * len(low)), 4))
    signs = np.zeros((plant.sizes.errors, len(low)))
    for j, axis in enumerate(np.diag(high - low)):
        # A small step keeps the plant near its start. A dead zone or a choice needs a full one.
        for share in (0.5,) if isinstance(plant.actions, int) else (0.05, 0.5):
            up, down = (_response(probe, (low + high) / 2 + s * axis, substeps, n_steps) for s in (share, -share))
            length = min(len(up), len(down))
            change = (up[:length] - down[:length])[length // 2 :].sum(axis=0)
            signs[:, j] = np.where(signs[:, j], signs[:, j], np.sign(np.nan_to_num(change)))
            if signs[:, j].all():
                break
    return signs


def _response(probe: Probe, action: np.ndarray, substeps: int, n_steps: int) -> np.ndarray:
    """The outputs under a constant action, until the plant fails or an angle wraps."""
    case = probe.nominal._replace(u=tuple(action.tolist()))
    outputs = [probe.call("output", case)]
    while len(outputs) <= n_steps and not (len(outputs) > 1 and probe.has_failed(case)):
        case = probe.following(case, probe.advance(case, substeps))
        if math.isnan(case.x[0]):
            break
        outputs.append(probe.call("output", case))
    moves = np.diff(outputs, axis=0)
    wraps = ((moves[1:] * moves[:-1] < 0) & (np.abs(moves[1:]) > 0.8 * np.ptp(outputs, axis=0))).any(axis=1)
    return np.array(outputs[: wraps.argmax() + 2] if wraps.any() else outputs)
