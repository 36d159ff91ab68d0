"""Tells a loop that rings or runs away from one that is only noisy, quantised or following its reference."""

import numpy as np

from sb3_signrl.analysis.metrics import load_changes
from sb3_signrl.analysis.trajectories import Trajectories
from sb3_signrl.linear.sampled import SampledPlant

_SHORTEST = 32  # Fewer steps show no trend.
_VISIBLE = 0.05  # Motion below this share of a signal's range over the episode is ignored.


def scored_states(plant: SampledPlant, states: np.ndarray) -> np.ndarray:
    """Which states the cost depends on. Any other may be meant to keep moving, as a rotor's angle is."""
    scored = np.zeros(plant.n.states, bool)
    for x in states[[0, len(states) // 2, -1]]:
        z = np.append(x, np.zeros(plant.n.integrals))
        shifts = np.diag(0.37 * (1 + np.abs(z)))[: len(x)]
        scored |= [plant.cost(z + shift, plant.middle) != plant.cost(z, plant.middle) for shift in shifts]
    return scored if scored.any() else ~scored


def is_unsettled(played: Trajectories, plant: SampledPlant, scored: np.ndarray) -> bool:
    """Whether episodes that all reached their time limit ring or run away in their second half."""
    if played.lengths.min() < _SHORTEST:
        return False
    states = _along_time(played.states)
    for i in np.flatnonzero(plant.periods):
        states[..., i] = np.unwrap(states[..., i], period=plant.periods[i])
    references = _along_time(played.references)
    errors = references - _along_time(played.outputs)
    actions = _along_time(played.actions)
    driven = any("t" in plant.plant.arguments(role) for role in ("dynamics", "step") if role in plant.plant.functions)
    ringing = []
    for k, reference in enumerate(references):
        half = slice(len(reference) // 2, None)
        travel = np.ptp(reference[half], axis=0)
        moves = travel.any()
        watched = errors[k] if moves else np.hstack([errors[k], states[k][:, scored]])
        if _explodes(states[k]) or _drifts(watched, travel if moves else 0.0):
            return True
        action_span = np.ptp(actions[k][half], axis=0)
        wide = (action_span > plant.span / 2).any()
        turns = max([_swings(column) for column in reference[half].T], default=0)
        loads = [step for step in load_changes(played.disturbances[k]) if step >= half.start]
        signals = np.hstack([watched[1:], actions[k]]) if wide else watched
        # A late load shifts the phase, so the time before it is judged as well.
        stops = {len(signals), *loads[:1]}
        rings = any(_rings(signal[:stop], turns + len(loads)) for signal in signals.T for stop in stops)
        # Small cycles are to be expected of a quantiser and of equations that depend on time.
        ringing.append(rings and (wide or not (driven or _hunts(played.observations[k]))))
    # A relay always cycles. And noise can make an episode or two look periodic.
    return not isinstance(plant.plant.actions, int) and sum(ringing) > len(ringing) / 4


def _along_time(signals: np.ndarray) -> np.ndarray:
    """A copy of signals[episode][step][entry] whose steps lie side by side, which NumPy reduces far faster."""
    return signals.mT.copy().mT


def _drifts(signals: np.ndarray, allowance: np.ndarray | float) -> bool:
    """Whether any of signals[step][entry] moves away without slowing, further than `allowance`."""
    parts = np.array_split(signals[len(signals) // 2 :], 4)
    sizes = np.abs([part.mean(axis=0) for part in parts])
    growth = np.diff(sizes, axis=0)
    steady = (growth > 0.5 * np.std(parts[-1], axis=0)).all(axis=0) & (growth[1:] > 0.9 * growth[:-1]).all(axis=0)
    far = growth.sum(axis=0) > np.maximum(2 * _VISIBLE * np.ptp(signals, axis=0), allowance / 2)
    return bool((steady & far & (growth.sum(axis=0) > 1e-5 * sizes[-1])).any())


def _explodes(states: np.ndarray) -> bool:
    """Whether any state's range grows from each quarter of the episode to the next, to ten times that of the second."""
    _, second, third, last = (np.ptp(part, axis=0) for part in np.array_split(states, 4))
    return bool(((second > 0) & (third > 2 * second) & (last > 2 * third) & (last > 10 * second)).any())


def _rings(signal: np.ndarray, turns: int) -> bool:
    """Whether the second half holds an oscillation that lasts, is not noise, and swings more than its inputs."""
    late = signal[len(signal) // 2 :]
    third, last = (np.ptp(part) for part in np.array_split(late, 2))
    if last <= max(_VISIBLE * np.ptp(signal), 1e-5 * np.abs(late).max()) or last < 0.8 * third:
        return False
    if _swings(late) < 3 + 4 * turns:
        return False
    # A cycle is correlated with itself at long lags, and noise is not.
    late = late - late.mean()
    lags = np.arange(len(late) // 4, 2 * len(late) // 3)
    products = np.correlate(late, late, "full")[len(late) - 1 + lags]
    energy = np.cumsum(late**2)
    repeats = (products > 0.8 * np.sqrt(energy[-1 - lags] * (energy[-1] - energy[lags - 1]))).any()
    return bool(repeats or (not turns and last > 2 * np.ptp(signal[: len(signal) // 2])))


def _swings(signal: np.ndarray) -> int:
    """How often a signal passes between the top third and the bottom third of its range."""
    centred = signal - (signal.max() + signal.min()) / 2
    return int(np.count_nonzero(np.diff(np.sign(centred[np.abs(centred) > np.ptp(signal) / 6]))))


def _hunts(observations: np.ndarray) -> bool:
    """Whether a measurement spends the second half between a few neighbouring counts."""
    for signal in observations.T:
        span = np.ptp(signal[len(signal) // 2 :])
        if span and span < 4.5 * np.diff(np.unique(signal)).min():
            return True
    return False
