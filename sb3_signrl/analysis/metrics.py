"""The SIGNRL paper's measures, and a control engineer's."""

from collections.abc import Sequence

import numpy as np

from sb3_signrl.analysis.trajectories import Trajectories
from signrl_envs.integrals import is_saturated

SETTLING_BAND = 0.05
"""A signal has settled once it stays within this share of its largest error."""


def mean_squares(signal: np.ndarray) -> np.ndarray:
    """For each episode of signal[episode][step], the mean square over its steps. Their mean is the AMSE of Eq. 10."""
    return np.nanmean(np.square(signal), axis=1)


def xi(signals: Sequence[np.ndarray], weights: Sequence[float] | None = None) -> float:
    """Eq. 11: for each signal, the median plus the interquartile range of its mean squares; then their sum."""
    lower, median, upper = np.percentile([mean_squares(signal) for signal in signals], [25, 50, 75], axis=1)
    return float(np.dot(median + upper - lower, np.ones(len(signals)) if weights is None else weights))


def step_response(error: np.ndarray, dt: float) -> dict[str, float]:
    """
    Medians over the episodes of error[episode][step].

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
    return dict(
        zip(("settling_time", "overshoot", "steady_state_error"), np.median(rows, axis=0).tolist(), strict=True)
    )


def effort(trajectories: Trajectories, low: np.ndarray, high: np.ndarray) -> dict[str, float]:
    """The RMS action, overall and over the last tenth of each episode, and the share of time in saturation."""
    episodes = [actions[:length] for actions, length in zip(trajectories.actions, trajectories.lengths, strict=True)]
    everything, endings = np.vstack(episodes), np.vstack([_last_tenth(actions) for actions in episodes])
    return {
        "rms_effort": float(np.sqrt(np.square(everything).mean())),
        "settled_rms_effort": float(np.sqrt(np.square(endings).mean())),
        "time_in_saturation": float(np.mean(is_saturated(everything, low, high))),
    }


def _last_tenth(values: np.ndarray) -> np.ndarray:
    return values[-max(1, len(values) // 10) :]


def bootstrap_median(values: Sequence[float] | np.ndarray, confidence: float = 0.95) -> tuple[float, float, float]:
    """The median, and a percentile bootstrap interval for it."""
    resamples = np.random.default_rng(0).choice(values, size=(2000, len(values)))
    low, high = np.quantile(
        np.median(resamples, axis=1), [(1 - confidence) / 2, (1 + confidence) / 2], method="nearest"
    )
    return float(np.median(values)), float(low), float(high)
