"""The loop's equilibrium, and its linear model there."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from sb3_signrl.analysis.sampled import SampledPlant
from sb3_signrl.analysis.wrappers import Control
from signrl_envs.simulation.derivatives import coarse_jacobian, jacobian
from signrl_envs.simulation.integrals import is_saturated


@dataclass(frozen=True)
class Linearisation:
    """
    The deviations from (z, u) follow dz' = a dz + b du, with du = -gains dz.

    :param cyclic: The entries of z on which nothing depends.
    :param basis: Its columns span the deviations that bear on stability: not cyclic, and changing nothing conserved.
    :param coordinates: Takes a deviation to that basis.
    """

    z: np.ndarray
    u: np.ndarray
    a: np.ndarray
    b: np.ndarray
    gains: np.ndarray
    scale: np.ndarray
    cyclic: np.ndarray
    basis: np.ndarray
    coordinates: np.ndarray
    quantised: bool

    def reduced(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """a, b and the gains, in the basis."""
        return self.coordinates @ self.a @ self.basis, self.coordinates @ self.b, self.gains @ self.basis

    def poles(self, delay: int) -> np.ndarray:
        """Largest first. The commands in transit are further states, oldest first."""
        a, b, gains = self.reduced()
        n, m = b.shape
        if delay:
            loop = np.eye(n + delay * m, k=m)
            loop[:n] = np.hstack([a, b, np.zeros((n, (delay - 1) * m))])
            loop[-m:, :n] = -gains
        else:
            loop = a - b @ gains
        poles = np.linalg.eigvals(loop).astype(complex)
        return poles[np.argsort(-np.abs(poles))]


def cyclic_states(plant: SampledPlant, control: Control, points: np.ndarray) -> np.ndarray:
    """The entries of z on which no action, error, cost or other state depends, such as a rotor's angle."""

    def effects(z: np.ndarray, u: np.ndarray) -> np.ndarray:
        change = plant.difference(plant.step(z, u), z)
        return np.concatenate([change, control(plant.observe(z)), plant.errors(z), [plant.cost(z, u)]])

    cyclic = np.ones(points.shape[1], bool)
    for z in points:
        u = control(plant.observe(z))
        usual = effects(z, u)
        for i in np.flatnonzero(cyclic):
            for shift in np.array([0.37, -1.9]) * (plant.periods[i] or 1 + abs(z[i])):
                axis = np.eye(len(z))[i]
                rounding = 1e-12 * np.abs(usual)
                rounding[i] += 1e-10 * abs(shift) if i < plant.n.states else np.inf  # An integral stops at its limit.
                cyclic[i] &= (np.abs(effects(z + shift * axis, u) - usual) <= rounding).all()
    return cyclic & ~cyclic.all()


def linearise(plant: SampledPlant, control: Control, z: np.ndarray, cyclic: np.ndarray) -> Linearisation | None:
    """None where the loop has no slope."""
    n = len(z)
    u = control(plant.observe(z))
    scale = plant.scale(z, u)
    following = plant.step(z, u)

    def step(point: np.ndarray) -> np.ndarray:
        # Unwrapped, and at its own size, which tells `jacobian` how much rounding to expect.
        return following + plant.difference(plant.step(point[:n], point[n:]), following)

    ab, plant_quantised = jacobian(step, np.append(z, u), np.append(scale, plant.span / 2))
    c, sensor_quantised = jacobian(plant.observe, z, scale)
    gains = -coarse_jacobian(control, plant.observe(z), 1e-3 * plant.span) @ c
    if not (np.isfinite(ab).all() and np.isfinite(gains).all()):
        return None
    cyclic = cyclic & ~gains.any(axis=0)  # Saturation may have hidden a gain.

    # A conserved quantity w·z has w (a - I) = 0 and w b = 0.
    change = (ab - np.eye(*ab.shape)) * np.append(scale, plant.span / 10) / scale[:, None]
    directions, sizes, _ = scipy.linalg.svd(change[~cyclic], full_matrices=False)
    moving = np.eye(n)[:, ~cyclic]
    if 0 < (sizes > 1e-8).sum() < len(sizes):
        moving = moving @ directions[:, sizes > 1e-8]
    basis = scale[:, None] * moving
    quantised = plant_quantised or sensor_quantised
    return Linearisation(z, u, ab[:, :n], ab[:, n:], gains, scale, cyclic, basis, moving.T / scale, quantised)


def equilibrium(plant: SampledPlant, control: Control, z: np.ndarray, cyclic: np.ndarray) -> Linearisation | None:
    """Newton's method from z, which keeps conserved quantities as they are. None unless it ends inside all bounds."""

    def drift(point: np.ndarray) -> np.ndarray:
        return plant.difference(plant.step(point, control(plant.observe(point))), point) * ~cyclic

    for _ in range(20):
        linear = linearise(plant, control, z, cyclic)
        if linear is None:
            return None
        cyclic = linear.cyclic
        slope = (linear.a - linear.b @ linear.gains - np.eye(len(z))) @ linear.basis
        slope = slope * (~cyclic / linear.scale)[:, None]
        residual = drift(z) / linear.scale
        newton = -scipy.linalg.pinv(slope, atol=1e-8) @ residual
        for damping in 0.5 ** np.arange(12):
            trial = z + damping * linear.basis @ newton
            if np.linalg.norm(drift(trial) / linear.scale) < np.linalg.norm(residual) and np.abs(newton).max() > 1e-6:
                z = trial
                break
        else:
            # A policy's float32 leaves a residual, but none that a small step could not explain.
            solved = np.abs(newton).max() < 1e-2 and np.abs(slope @ newton + residual).max() < 1e-7
            bounded = is_saturated(linear.u, plant.low, plant.high).any() or at_integral_limit(plant, z * ~cyclic)
            return linear if solved and not bounded else None
    return None


def at_integral_limit(plant: SampledPlant, z: np.ndarray) -> bool:
    return bool((np.abs(z[plant.n.states :]) >= 0.999 * plant.integral_limits).any())
