"""The SIGNRL paper's measures, and a control engineer's."""

from collections.abc import Sequence

import numpy as np

from sb3_signrl.analysis.trajectories import Trajectories
from signrl_envs.simulation.integrals import is_saturated

SETTLING_BAND = 0.05
"""A signal has settled once it stays within this share of its step, or without a step of its largest error."""


def mean_squares(signal: np.ndarray) -> np.ndarray:
    """For each episode of signal[episode][step], the mean square over its steps. Their mean is the AMSE of Eq. 10."""
    return np.nanmean(np.square(signal), axis=1)


def xi(signals: Sequence[np.ndarray], weights: Sequence[float] | None = None) -> float:
    """Eq. 11: for each signal, the median plus the interquartile range of its mean squares; then their sum."""
    lower, median, upper = np.percentile([mean_squares(signal) for signal in signals], [25, 50, 75], axis=1)
    return float(np.dot(median + upper - lower, np.ones(len(signals)) if weights is None else weights))


def step_response(error: np.ndarray, dt: float) -> dict[str, float]:
    """
    For a signal that is held at zero, such as the pole's angle: medians over the episodes of error[episode][step].

    `settling_time` is infinite for an episode that never settles. `overshoot` is the largest error opposite
    to the peak and after it, as a share of the peak. `steady_state_error` is the mean size over the last tenth.
    """
    rows = []
    for episode in error:
        e = episode[~np.isnan(episode)]
        peak = int(np.abs(e).argmax())
        outside = np.flatnonzero(np.abs(e) > SETTLING_BAND * abs(e[peak]))
        settled = outside[-1] + 1 if len(outside) else 0
        overshoot = max(0.0, float(np.max(-e[peak:] / e[peak]))) if e[peak] else 0.0
        rows.append((settled * dt if settled < len(e) else np.inf, overshoot, np.abs(_last_tenth(e)).mean()))
    return _medians(rows)


def set_point_response(outputs: np.ndarray, references: np.ndarray, loads: np.ndarray, dt: float) -> dict[str, float]:
    """
    The textbook's measures of one set-point step: medians over the episodes of outputs[episode][step].

    `settling_time` and `overshoot` are NaN if the reference never holds still.
    """
    rows = []
    for output, reference, load in zip(outputs, references, loads, strict=True):
        length = np.count_nonzero(~np.isnan(output))
        error = (reference - output)[:length]
        step = _set_point_step(error, reference[:length], load[: length - 1])
        settling, overshoot = _step_info(error[step]) if step else (np.nan, np.nan)
        rows.append((settling * dt, overshoot, np.abs(_last_tenth(error)).mean()))
    return _medians(rows)


def _medians(rows: Sequence[tuple[float, float, float]]) -> dict[str, float]:
    medians = [np.nan if np.isnan(column).all() else float(np.nanmedian(column)) for column in np.transpose(rows)]
    return dict(zip(("settling_time", "overshoot", "steady_state_error"), medians, strict=True))


def _set_point_step(error: np.ndarray, reference: np.ndarray, load: np.ndarray) -> slice | None:
    """The first step that is at least half as large as any, up to the next change of the reference or the load."""
    edges = np.array([0, *(np.flatnonzero(np.diff(reference)) + 1), len(reference)])
    held = np.diff(edges) > 1
    steps = np.flatnonzero(held & np.append(True, held[:-1]))  # The end of a ramp is no step.
    if not len(steps):
        return None
    sizes = np.abs(error[edges[steps]])
    chosen = steps[np.argmax(sizes >= sizes.max() / 2)]
    start, stop = edges[chosen : chosen + 2]
    return slice(start, min([stop, *(onset + 1 for onset in load_changes(load) if onset > start)]))


def load_changes(load: np.ndarray) -> np.ndarray:
    """The steps at which load[step][input] changes after a calm, or by far more than its noise."""
    if len(load) < 3:
        return np.zeros(0, int)
    change = np.abs(np.diff(load, axis=0))
    sudden = (change[1:] > 8 * np.median(change, axis=0)) | ((change[1:] > 0) & (change[:-1] == 0))
    return np.flatnonzero(sudden.any(axis=1)) + 2


def _step_info(error: np.ndarray) -> tuple[float, float]:
    """The settling time in samples and the overshoot, both about the final value, as in python-control."""
    if not error[0]:
        return 0.0, 0.0
    ending = _last_tenth(error)
    final = ending.mean()
    size = abs(error[0] - final)
    creep = abs(final - error[-2 * len(ending) :].mean()) * 2
    # A response that is still on its way has no final value yet, so the set-point stands in for it.
    if not size or creep > max(0.002 * size, 2 * ending.std(), min(0.01 * size, 0.1 * abs(final))):
        final = 0.0
    remaining = (error - final) / (error[0] - final)
    settled = np.flatnonzero(np.abs(remaining) >= SETTLING_BAND)[-1] + 1
    # A lasting oscillation may happen to end inside the band.
    last_chance = len(error) - (len(ending) if final else 1)
    return settled if settled <= last_chance else np.inf, max(0.0, -remaining.min())


def effort(trajectories: Trajectories, low: np.ndarray, high: np.ndarray, about_zero: bool = False) -> dict[str, float]:
    """
    The RMS action about its operating point, overall and in each episode's last tenth; and the time in saturation.

    The operating point is the mean of that last tenth. For an episode that ends early it is the action nearest 0.
    """
    episodes = [actions[:length] for actions, length in zip(trajectories.actions, trajectories.lengths, strict=True)]
    deviations = [
        actions - (_last_tenth(actions).mean(axis=0) if survived and not about_zero else np.clip(0, low, high))
        for actions, survived in zip(episodes, trajectories.survived, strict=True)
    ]
    endings = [_last_tenth(deviation) for deviation in deviations]
    return {
        "rms_effort": float(np.sqrt(np.square(np.vstack(deviations)).mean())),
        "settled_rms_effort": float(np.sqrt(np.square(np.vstack(endings)).mean())),
        "time_in_saturation": float(np.mean(is_saturated(np.vstack(episodes), low, high))),
    }


def _last_tenth(values: np.ndarray) -> np.ndarray:
    return values[-max(1, len(values) // 10) :]


def bootstrap_median(values: Sequence[float] | np.ndarray) -> tuple[float, float, float]:
    """The median, and its 95% percentile bootstrap interval."""
    resamples = np.random.default_rng(0).choice(values, size=(2000, len(values)))
    low, high = np.percentile(np.median(resamples, axis=1), [2.5, 97.5], method="nearest")
    return float(np.median(values)), float(low), float(high)
