"""
Random numbers as a pure function of (seed, step, channel).

There is no generator to build, share or save, so an env and a compiled kernel draw the same
numbers in any order. The mixing function is the finaliser of SplitMix64.
"""

import math

import numpy as np

from signrl_envs.compiling.jit import also_compiled, inline, jit
from signrl_envs.simulation.tuples import span
from signrl_envs.tasks.trig import cos

# Each use of noise has its own range of channels.
START, PARAMETER, REFERENCE, DELAY, SENSOR, PROCESS, DISTURBANCE, INITIAL_ACTION = (k << 24 for k in range(8))

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@inline
def _mix(z: np.uint64) -> np.uint64:
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@jit
def bits(seed: int, step: int, channel: int) -> np.uint64:
    """64 random bits."""
    key = _mix(np.uint64(seed) + _GOLDEN)
    key = _mix(key + np.uint64(step) * _GOLDEN)
    return _mix(key + np.uint64(channel) * _GOLDEN)


@jit
def uniform(seed: int, step: int, channel: int) -> float:
    """A draw from [0, 1)."""
    return np.int64(bits(seed, step, channel) >> np.uint64(11)) * 2.0**-53


@inline
def normal(seed: int, step: int, channel: int) -> float:
    """A standard normal draw, by the Box-Muller transform."""
    # The logarithm is libm's, since a seed must keep its noise to the last bit. The rest vectorises round it.
    radius = math.sqrt(-2.0 * math.log(1.0 - uniform(seed, 2 * step, channel)))
    return radius * cos(2.0 * math.pi * uniform(seed, 2 * step + 1, channel))


@jit
def fill_normal(out: np.ndarray, seeds: np.ndarray, steps: np.ndarray, channel: int, first: int, stop: int) -> None:
    """A standard normal draw for each lane from `first` up to `stop`."""
    for k in span(first, stop):
        out[k] = normal(seeds[k], int(steps[k]), channel)


@also_compiled
def between(low: float, high: float, seed: int, channel: int) -> float:
    """A draw from [low, high) that lasts a whole episode."""
    return low if low == high else low + (high - low) * uniform(seed, 0, channel)
