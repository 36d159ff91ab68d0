"""The default task of a linear plant: set-points that it can reach, the time to reach them, and the cost."""

import math
import warnings
from typing import NamedTuple

import numpy as np

from signrl_envs.lti.sampling import Sampled
from signrl_envs.ranges import Uniform

USUAL_PUSH = 0.25  # As a share of an action's range. Set-points need no more, which leaves room for transients.
MOVE_PRICE = 0.1  # A move of the usual push costs as much as the error that it cures, held for this share of the lag.
N_LAGS = 8  # In an episode.
FEWEST_STEPS = 200
MOST_STEPS = 5000

_INTEGRATOR = 1e-7  # A pole this close to 1 is one.
_RINGING = 5.0  # Feedback must damp a resonance, so it counts as decaying within this many radians.


class Scales(NamedTuple):
    """
    :param lag: The samples that the open loop takes to respond.
    :param push: For each action.
    :param centre: The outputs under the middle action.
    :param reach: How far from there the pushes take them, all at once and in any direction.
    :param holds: Whether each output can rest away from 0.
    """

    lag: float
    push: np.ndarray
    centre: np.ndarray
    reach: np.ndarray
    holds: np.ndarray

    def references(self) -> list[Uniform]:
        if not self.holds.all():
            raise ValueError(
                f"Output {self.holds.argmin()} of `system` has no steady-state gain, so it can hold no set-point. "
                "Give `reference`, such as 0 with a `start` or a disturbance, or a function of t."
            )
        ends = zip(self.centre - self.reach, self.centre + self.reach, strict=True)
        return [Uniform(float(f"{low:.6g}"), float(f"{high:.6g}")) for low, high in ends]

    def max_steps(self) -> int:
        if N_LAGS * self.lag > 2 * MOST_STEPS:
            warnings.warn(
                f"`system` takes about {self.lag:,.0f} samples to respond, but episodes are cut to {MOST_STEPS:,}. "
                "Lengthen `dt`, or give `max_steps`.",
                stacklevel=5,
            )
        return min(max(10 * round(N_LAGS * self.lag / 10), FEWEST_STEPS), MOST_STEPS)

    def weights(self) -> tuple[np.ndarray, np.ndarray]:
        """Of each output's absolute error, and of each action's absolute move."""
        return 1 / np.where(self.reach > 0, self.reach, 1.0), MOVE_PRICE * self.lag / self.push


def scales(system: Sampled, bounds: np.ndarray, delay: float, max_steps: int | None) -> Scales:
    """
    :param bounds: The lowest and the highest actions.
    :param delay: The plant's own, in samples.
    :param max_steps: An episode that the user has made short says that the loop is to be faster than the plant.
    """
    poles = np.linalg.eigvals(system.a).astype(complex)
    integrates = np.abs(poles - 1) < _INTEGRATOR
    rates = np.log(poles[~integrates & (poles != 0)])
    times = 1 / np.maximum(np.abs(rates.real), np.abs(rates) / _RINGING)
    n_actions = bounds.shape[1]
    # In series, lags add up. A system with more inputs has about as many such chains.
    lag = max((times.sum() + np.count_nonzero(poles == 0)) / n_actions, times.max(initial=1.0)) + delay
    if integrates.any() or (rates.real > 0).any():  # Feedback must do all the work, so the loop is slower.
        lag = max(2 * lag, FEWEST_STEPS / N_LAGS)

    def gain(z: float) -> np.ndarray:
        return system.c @ np.linalg.solve(z * np.eye(len(poles)) - system.a, system.b[:, :n_actions])

    push = USUAL_PUSH * np.ptp(bounds, axis=0)
    usable = min(lag, (max_steps or math.inf) / N_LAGS)
    transient = gain(1 + 1 / (usable if integrates.any() else lag))
    steady = transient if integrates.any() else gain(1.0)
    holds = np.abs(steady) @ push > 1e-7 * np.abs(transient) @ push
    gains = np.where(holds[:, None], steady, transient)
    reach = np.abs(gains) @ push
    if reach.any():  # Outputs that interact cannot all be at their furthest at once.
        units = np.where(reach > 0, reach, 1.0)
        needed = np.abs(np.linalg.pinv(gains * push / units[:, None], rcond=1e-7)).sum(axis=1)
        reach /= needed.max()
    return Scales(usable, push, gains @ bounds.mean(axis=0), reach, holds)
