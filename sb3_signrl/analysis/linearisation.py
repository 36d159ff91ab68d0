"""The loop's equilibrium, and its linear model there."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from sb3_signrl.analysis.feedback import Feedback
from sb3_signrl.linear.systems import LinearLoop, StateSpace, Subspace, moving_subspace
from signrl_envs.simulation.derivatives import coarse_jacobian, jacobian
from signrl_envs.simulation.integrals import is_saturated


@dataclass(frozen=True)
class Linearisation:
    """
    The deviations from (z, u) follow dz' = a dz + b du, with du = -gains dz.

    :param cyclic: The entries of z on which nothing depends.
    :param constant: The entries of z that depend on nothing, such as a controller's flag.
    :param plant_subspace: That of the plant's entries alone.
    """

    z: np.ndarray
    u: np.ndarray
    a: np.ndarray
    b: np.ndarray
    gains: np.ndarray
    scale: np.ndarray
    cyclic: np.ndarray
    constant: np.ndarray
    subspace: Subspace
    plant_subspace: Subspace
    model: LinearLoop
    quantised: bool


def cyclic_states(loop: Feedback, points: np.ndarray) -> np.ndarray:
    """The entries of z on which no action, error, cost or other state depends, such as a rotor's angle."""
    plant = loop.plant

    def effects(z: np.ndarray, u: np.ndarray) -> np.ndarray:
        x = z[: loop.n]
        return np.concatenate([loop.change(z, u), loop.act(z)[0], plant.errors(x), [plant.cost(x, u)]])

    periods = np.append(plant.periods, np.zeros(loop.control.n_memory))
    cyclic = np.ones(points.shape[1], bool)
    for z in points:
        u = loop.act(z)[0]
        usual = effects(z, u)
        for i in np.flatnonzero(cyclic):
            is_integral = plant.n.states <= i < loop.n
            for shift in np.array([0.37, -1.9]) * (periods[i] or 1 + abs(z[i])):
                axis = np.eye(len(z))[i]
                rounding = 1e-12 * np.abs(usual)
                rounding[i] += np.inf if is_integral else 1e-10 * abs(shift)  # An integral stops at its limit.
                cyclic[i] &= (np.abs(effects(z + shift * axis, u) - usual) <= rounding).all()
    return cyclic & ~cyclic.all()


def linearise(loop: Feedback, z: np.ndarray, cyclic: np.ndarray) -> Linearisation | None:
    """None where the loop has no slope."""
    plant = loop.plant
    n = loop.n
    dt = plant.plant.sample_time
    x = z[:n]
    u = loop.act(z)[0]
    scale, y_scale = loop.scales(z, u)
    (plant_a, plant_b, plant_c, _, _), plant_quantised = plant.slopes(x, u, scale[:n])
    law, law_quantised = _controller(loop, z, np.append(y_scale, scale[n:]))

    a = np.block([[plant_a, np.zeros((n, len(law.a)))], [law.b @ plant_c, law.a]])
    b = np.vstack([plant_b, np.zeros((len(law.a), len(u)))])
    gains = -np.hstack([law.d @ plant_c, law.c])
    if not all(np.isfinite(matrix).all() for matrix in (a, b, gains)):
        return None
    cyclic = cyclic & ~gains.any(axis=0)  # Saturation may have hidden a gain.
    constant = np.append(np.zeros(n, bool), ~np.hstack([law.a, law.b]).any(axis=1))
    kept = ~cyclic & ~constant
    subspace = moving_subspace(a, b * plant.span / 10, scale, kept)
    plant_subspace = moving_subspace(plant_a, plant_b * plant.span / 10, scale[:n], kept[:n])
    law_subspace = moving_subspace(law.a, law.b * y_scale, scale[n:], kept[n:])
    delay = int(plant.plant.delay)  # type: ignore[arg-type]
    model = LinearLoop(
        plant=plant_subspace.system(plant_a, plant_b, plant_c, dt),
        controller=law_subspace.system(law.a, law.b, law.c, dt)._replace(d=law.d),
        delay=delay,
        open_loop=subspace.system(a, b, gains, dt).delayed(delay),
    )
    quantised = plant_quantised or law_quantised
    return Linearisation(z, u, a, b, gains, scale, cyclic, constant, subspace, plant_subspace, model, quantised)


def _controller(loop: Feedback, z: np.ndarray, scale: np.ndarray) -> tuple[StateSpace, bool]:
    """
    The controller with all of its memory, and whether it holds a quantiser.

    :param scale: Of the observation, and then of the memory.
    """
    plant = loop.plant
    y = plant.observe(z[: loop.n])
    memory = z[loop.n :]
    point = np.append(y, memory)

    def act(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return loop.control.act(point[: len(y)], point[len(y) :])

    quantised = False
    if loop.control.is_float64:
        slopes, quantised = jacobian(lambda point: np.concatenate(act(point)), point, scale)
    else:
        slopes = coarse_jacobian(lambda point: act(point)[0], point, 1e-3 * plant.span)
        if len(memory):
            # A network's filter is linear, so long steps are exact. Slow poles need that precision.
            change = 0.1 * (1 + np.abs(memory))
            slopes = np.vstack([slopes, coarse_jacobian(lambda point: act(point)[1], point, change)])
    of_action, of_memory = np.vsplit(slopes, [len(plant.span)])
    d, c = np.hsplit(of_action, [len(y)])
    b, a = np.hsplit(of_memory, [len(y)])
    return StateSpace(a, b, c, d, plant.plant.sample_time), quantised


def equilibrium(loop: Feedback, z: np.ndarray, cyclic: np.ndarray) -> Linearisation | None:
    """Newton's method from z, which keeps conserved quantities as they are. None unless it ends inside all bounds."""
    plant = loop.plant

    def drift(point: np.ndarray) -> np.ndarray:
        return loop.change(point) * ~cyclic

    def refined(point: np.ndarray, linear: Linearisation) -> np.ndarray:
        """After further steps on the same slopes, which cost far less than new ones, for as long as they pay."""
        change = drift(point)
        while True:
            trial = point + linear.subspace.basis @ newton_step(linear, change)[0]
            left = drift(trial)
            if not np.linalg.norm(left / linear.scale) < np.linalg.norm(change / linear.scale) / 2:
                return point
            point = trial
            change = left

    shortest = 1e-6 if loop.control.is_float64 else 1e-4  # Shorter steps would follow the rounding.
    for _ in range(20):
        linear = linearise(loop, z, cyclic)
        if linear is None:
            return None
        cyclic = linear.cyclic
        basis = linear.subspace.basis
        change = drift(z)
        residual = np.linalg.norm(change / linear.scale)
        newton, unexplained = newton_step(linear, change)
        for damping in 0.5 ** np.arange(12):
            trial = z + damping * basis @ newton
            if np.abs(newton).max() > shortest and np.linalg.norm(drift(trial) / linear.scale) < residual:
                z = refined(trial, linear)
                break
        else:
            # A policy's float32 leaves a residual, but none that a small step could not explain.
            solved = np.abs(newton).max() < 1e-2 and np.abs(unexplained).max() < 1e-7
            bounded = is_saturated(linear.u, plant.low, plant.high).any() or at_integral_limit(loop, z * ~cyclic)
            return linear if solved and not bounded else None
    return None


def newton_step(linear: Linearisation, change: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The step that stops this change of z in a sample, in the subspace's basis; and the scaled change left."""
    weights = ~linear.cyclic / linear.scale
    slope = weights[:, None] * ((linear.a - linear.b @ linear.gains - np.eye(len(change))) @ linear.subspace.basis)
    step = -scipy.linalg.pinv(slope, atol=1e-8) @ (weights * change)
    return step, slope @ step + weights * change


def at_integral_limit(loop: Feedback, z: np.ndarray) -> bool:
    return bool((np.abs(z[loop.plant.n.states : loop.n]) >= 0.999 * loop.plant.integral_limits).any())
