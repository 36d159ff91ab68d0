"""
The noise that scatters the particles round their leader.

It comes in mirrored pairs, whose luck cancels in the next leader. The pairs are at right angles to each other, so that
each tests a new direction (Wang, Emmerich and Bäck, 2014).
"""

import math

import numpy as np

from sb3_signrl.controllers.simd import inline, load, store
from signrl_envs.compiling.jit import LANES, jit
from signrl_envs.simulation.noise import bits

_EVEN_QUARTERS = np.uint64(0x0000FFFF0000FFFF)
_LOW_HALF = np.uint64(0xFFFFFFFF)


@jit
def stir(velocity: np.ndarray, key: int, generation: int, free: np.ndarray, std: np.ndarray) -> None:
    """Add noise to the `free` coordinates of each row, with their standard deviations."""
    size = len(free)
    n_pairs = (len(velocity) + 1) // 2
    at_once = min(size, LANES)  # No more can be at right angles.
    noise = np.empty((size, LANES), np.float32)
    sums = np.empty((2, LANES), np.float32)
    for first in range(0, n_pairs, at_once):
        for i in range(size):
            for lane in range(LANES):
                noise[i, lane] = _nearly_normal(bits(key, generation, (first * size + i) * LANES + lane))
        n = min(at_once, n_pairs - first)
        _orthogonalise(noise, n, sums)
        for k in range(2 * first, min(2 * (first + n), len(velocity))):
            sign = np.float32(1 - 2 * (k % 2))
            for i in range(size):
                velocity[k, np.uint64(free[i])] += sign * std[i] * noise[i, np.uint64(k // 2 - first)]


@inline
def _nearly_normal(word: np.uint64) -> np.float32:
    """The sum of its four quarters, which costs far less than a logarithm."""
    halves = (word & _EVEN_QUARTERS) + ((word >> np.uint64(16)) & _EVEN_QUARTERS)
    total = np.int32((halves & _LOW_HALF) + (halves >> np.uint64(32)))
    return (np.float32(total) - np.float32(2 * 0xFFFF)) * np.float32(math.sqrt(3) / 0x10000)


@inline
def _orthogonalise(vectors: np.ndarray, n: int, sums: np.ndarray) -> None:
    """The first n lanes, by Gram-Schmidt. Each keeps its length, so few coordinates still get steps of many sizes."""
    store(sums, 0, 0.0)
    for i in range(len(vectors)):
        store(sums, 0, load(sums, 0) + load(vectors, i) * load(vectors, i))
    for k in range(n):
        overlap = vectors[0, k] * load(vectors, 0)
        for i in range(1, len(vectors)):
            overlap = overlap + vectors[i, k] * load(vectors, i)
        store(sums, 1, overlap)
        remainder = max(sums[1, k], np.float32(1e-30))
        sums[1, k] -= math.sqrt(sums[0, k] * remainder)  # This stretches lane k, where the others lose their overlap.
        share = load(sums, 1) / remainder
        for i in range(len(vectors)):
            store(vectors, i, load(vectors, i) - vectors[i, k] * share)
