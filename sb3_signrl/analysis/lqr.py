"""LQR's gains for a plant's own cost, to set beside a controller's."""

from typing import Any

import numpy as np
import scipy.linalg

from sb3_signrl.analysis.linearisation import Linearisation
from sb3_signrl.linear.sampled import SampledPlant
from signrl_envs.simulation.derivatives import hessian, jacobian


def lqr(plant: SampledPlant, linear: Linearisation, q: Any, r: Any) -> tuple[np.ndarray | None, list[str]]:
    """The gains on the plant's own entries of z, or None; and notes on how they were found."""
    n = len(plant.start)
    m = len(linear.u)
    weights, note = _weights(plant, linear)
    for name, given, place, size in (("q", q, slice(n), n), ("r", r, slice(n, None), m)):
        if given is not None:
            if np.shape(np.atleast_2d(given)) != (size, size):
                raise ValueError(f"`{name}` has shape {np.shape(given)}. Give a {size} by {size} matrix.")
            weights[place] = 0.0
            weights[:, place] = 0.0
            weights[place, place] = given
            note = "LQR uses the given weights."
    if not np.isfinite(weights).all():
        return None, ["The cost is not quadratic here (abs() is not), so it gives LQR no weights. Pass `q` and `r`."]

    a = linear.model.plant.a
    b = linear.model.plant.b
    basis, coordinates = linear.plant_subspace
    q = basis.T @ weights[:n, :n] @ basis
    cross = basis.T @ weights[:n, n:]
    r = weights[n:, n:]
    try:
        p = scipy.linalg.solve_discrete_are(a, b, (q + q.T) / 2, r, s=cross)
        gains = np.linalg.solve(r + b.T @ p @ b, b.T @ p @ a + cross.T)
    except np.linalg.LinAlgError, ValueError:
        return None, ["LQR has no solution for this plant and these weights. Pass `q` and `r`."]
    notes = [note]
    if plant.plant.delay:
        notes.append("LQR's gains ignore the delay.")
    if plant.plant.asks_for("u_prev"):
        notes.append("LQR's gains ignore the cost of moves: it takes `u_prev` to equal `u`.")
    return gains @ coordinates, notes


def _weights(plant: SampledPlant, linear: Linearisation) -> tuple[np.ndarray, str]:
    """The matrix [[Q, N], [N', R]], and where it comes from."""
    n = len(plant.start)
    m = len(linear.u)
    identity = np.eye(n + m), "LQR uses Q = I and R = I unless `q` and `r` are given."
    if not plant.plant.cost:
        return identity
    scale = np.append(linear.scale[:n], plant.span / 2)
    weights = hessian(lambda v: plant.cost(v[:n], v[n:]), np.append(linear.z[:n], linear.u), scale) / 2
    if (np.diag(weights)[n:] <= 0).any():
        return identity
    # The cost never sees the integrals. Weigh each as the error that builds it over a tenth of an episode.
    duration = 0.1 * plant.plant.max_steps * plant.plant.sample_time
    if plant.n.integrals:
        for i, row in enumerate(jacobian(plant.errors, linear.z[:n], linear.scale[:n])[0], start=plant.n.states):
            weights[i, i] = row @ weights[:n, :n] @ row / (row @ row * duration) ** 2 if row.any() else np.nan
    return weights, "LQR uses the curvature of the plant's own cost."
