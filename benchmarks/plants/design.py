"""The linear-quadratic regulator, for the conventional controllers."""

import numpy as np
from scipy.linalg import expm, solve_discrete_are


def riccati_gains(a, b, q, r):
    """The K of u = -K x that minimises the sum of x'Qx + u'Ru, where the next state is A x + B u."""
    p = solve_discrete_are(a, b, q, r)
    return np.linalg.solve(r + b.T @ p @ b, b.T @ p @ a)


def sampled(dynamics, n_states, n_inputs, dt):
    """A and B of `dynamics(x, u)`, linearised at the origin, with the input held for `dt`."""
    size = n_states + n_inputs
    delta = 1e-6
    rates = np.zeros((size, size))
    for k, nudge in enumerate(delta * np.eye(size)):
        above = dynamics(nudge[:n_states], nudge[n_states:])
        below = dynamics(-nudge[:n_states], -nudge[n_states:])
        rates[:n_states, k] = np.subtract(above, below) / (2 * delta)
    transition = expm(rates * dt)
    return transition[:n_states, :n_states], transition[:n_states, n_states:]


def lqr(dynamics, dt, state_weights, input_weights):
    """The gains for `dynamics(x, u)` about the origin, with diagonal weights."""
    a, b = sampled(dynamics, len(state_weights), len(input_weights), dt)
    return riccati_gains(a, b, np.diag(state_weights), np.diag(input_weights))
