"""A loop near its equilibrium, as sampled state-space systems."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.linalg


class StateSpace(NamedTuple):
    """x' = a x + b u and y = c x + d u. `control.ss(*system)` is the same in python-control."""

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    d: np.ndarray
    dt: float

    def delayed(self, n_samples: int) -> StateSpace:
        """With a delay at its inputs. The inputs in transit are further states, oldest first."""
        if not n_samples:
            return self
        a, b, c = with_delay(self.a, self.b, self.c, n_samples)
        n, m = self.b.shape
        c[:, n : n + m] = self.d
        return StateSpace(a, b, c, np.zeros_like(self.d), self.dt)


def with_delay(a: np.ndarray, b: np.ndarray, c: np.ndarray, n_samples: int) -> tuple[np.ndarray, ...]:
    """`StateSpace.delayed` for d = 0. Any leading axes are for a batch of systems."""
    if not n_samples:
        return a, b, c
    *batch, n, m = b.shape
    size = n + n_samples * m
    long_a = np.tile(np.eye(size, k=m), (*batch, 1, 1))
    long_a[..., :n, : n + m] = np.concatenate([a, b], axis=-1)
    long_b = np.tile(np.eye(size, m, k=m - size), (*batch, 1, 1))
    return long_a, long_b, np.concatenate([c, np.zeros((*c.shape[:-1], size - n))], axis=-1)


@dataclass(frozen=True)
class LinearLoop:
    """
    Inputs and outputs are deviations from the equilibrium, in the plant's units. States are in a basis of their own.

    :param plant: From the actions that arrive to the observation, without the delay.
    :param controller: From the observation to the actions, with its own sign: the feedback is positive.
    :param delay: The samples that an action takes to arrive.
    :param open_loop: -controller * plant * delay, which is the loop cut at the plant's inputs, for negative feedback.
    """

    plant: StateSpace
    controller: StateSpace
    delay: int
    open_loop: StateSpace

    def poles(self) -> np.ndarray:
        """Of the closed loop, largest first."""
        loop = self.open_loop
        poles = np.linalg.eigvals(loop.a - loop.b @ loop.c).astype(complex)
        return poles[np.argsort(-np.abs(poles))]


class Subspace(NamedTuple):
    """The deviations that bear on stability: not cyclic, not constant, and changing nothing conserved."""

    basis: np.ndarray  # Its columns span them.
    coordinates: np.ndarray  # Takes a deviation to that basis.

    def system(self, a: np.ndarray, b: np.ndarray, c: np.ndarray, dt: float) -> StateSpace:
        d = np.zeros((len(c), b.shape[1]))
        return StateSpace(self.coordinates @ a @ self.basis, self.coordinates @ b, c @ self.basis, d, dt)


def moving_subspace(a: np.ndarray, pushes: np.ndarray, scale: np.ndarray, kept: np.ndarray) -> Subspace:
    """:param pushes: The matrix b, for inputs of their usual size."""
    moving = np.eye(len(a))[:, kept]
    if kept.any():
        # A conserved quantity w·z has w (a - I) = 0 and w b = 0.
        change = np.hstack([((a - np.eye(len(a))) * scale)[:, kept], pushes]) / scale[:, None]
        directions, sizes, _ = scipy.linalg.svd(change[kept], full_matrices=False)
        if 0 < (sizes > 1e-8).sum() < len(sizes):
            moving = moving @ directions[:, sizes > 1e-8]
    return Subspace(scale[:, None] * moving, moving.T / scale)
