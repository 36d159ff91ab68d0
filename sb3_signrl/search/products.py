"""
Small matrix products for every particle, with a particle in each lane.

`places` is a matrix of indices, so that `position[places]` is a particle's matrix Z. BLAS would take longer to call.
"""

from typing import Any

import numpy as np

from sb3_signrl.controllers.simd import double, inline, lane_sum, load, store
from signrl_envs.compiling.jit import LANES, jit


@jit
def add_product(places: np.ndarray, left: np.ndarray, right: np.ndarray, positions: np.ndarray, to: np.ndarray) -> None:
    """Add left @ Z @ right to the same places of a row of `to`, for each row of `positions`."""
    n_rows, n_columns = places.shape
    z = np.empty((places.size, LANES), np.float32)
    left_z = np.empty((places.size, LANES), np.float32)
    for first in range(0, len(positions), LANES):
        _gather(places, positions, first, z)
        for j in range(n_columns):
            for i in range(n_rows):
                total = left[i, 0] * load(z, j)
                for k in range(1, n_rows):
                    total = total + left[i, k] * load(z, k * n_columns + j)
                store(left_z, i * n_columns + j, total)
        for i in range(n_rows):
            for j in range(n_columns):
                total = load(left_z, i * n_columns) * right[0, j]
                for k in range(1, n_columns):
                    total = total + load(left_z, i * n_columns + k) * right[k, j]
                store(z, i * n_columns + j, total)
        for lane in range(min(LANES, len(positions) - first)):
            for i in range(n_rows):
                for j in range(n_columns):
                    to[first + lane, np.uint64(places[i, j])] += z[i * n_columns + j, lane]


@jit
def second_moments(places: np.ndarray, positions: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weighted sums of Z Z' / n_columns and of Z' Z / n_rows, with Z scaled to a mean square of 1."""
    n_rows, n_columns = places.shape
    n_packs = (len(positions) + LANES - 1) // LANES
    z = np.empty((n_packs, places.size, LANES), np.float32)
    square = 0.0
    for pack in range(n_packs):
        _gather(places, positions, pack * LANES, z[pack])
        square += lane_sum(double(_dot(z[pack], 0, 0, places.size, 1))) / len(positions) / places.size
    weight = np.zeros((n_packs, LANES), np.float32)
    for k in range(len(positions)):
        weight[k // LANES, k % LANES] = weights[k] / square if square else 0.0
    return _gram(z, weight, n_rows, n_columns, n_columns, 1), _gram(z, weight, n_columns, 1, n_rows, n_columns)


@jit
def _gram(z: np.ndarray, weight: np.ndarray, n: int, apart: int, length: int, stride: int) -> np.ndarray:
    """The weighted mean products of n vectors, which begin this far `apart`."""
    gram = np.zeros((n, n), np.float32)
    for pack in range(len(z)):
        vectors = z[pack]
        for i in range(n):
            for j in range(i + 1):
                products = _dot(vectors, i * apart, j * apart, length, stride) * load(weight, pack)
                gram[i, j] += lane_sum(double(products)) / length
                gram[j, i] = gram[i, j]
    return gram


@inline
def _dot(z: np.ndarray, a: int, b: int, length: int, stride: int) -> Any:
    """Of the vectors that begin at rows a and b."""
    total = load(z, a) * load(z, b)
    for k in range(1, length):
        total = total + load(z, a + k * stride) * load(z, b + k * stride)
    return total


@inline
def _gather(places: np.ndarray, positions: np.ndarray, first: int, z: np.ndarray) -> None:
    """Lanes after the last particle hold zeros."""
    n_rows, n_columns = places.shape
    for i in range(n_rows):
        for j in range(n_columns):
            store(z, i * n_columns + j, 0.0)
            for lane in range(min(LANES, len(positions) - first)):
                z[i * n_columns + j, lane] = positions[first + lane, np.uint64(places[i, j])]
