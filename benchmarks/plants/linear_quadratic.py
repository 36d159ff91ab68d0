"""Random linear plants with a quadratic cost, for which the Riccati controller is the optimum."""

from types import SimpleNamespace

import numpy as np
from scipy.linalg import expm

from benchmarks.plants.design import riccati_gains
from sb3_signrl import Plant, Uniform

DT = 0.1
GROWTH_RATE = 0.1  # Of the most unstable mode, which grows by e² in an episode.
INPUT_WEIGHT = 1.0
N_STEPS = 200


def make(n_states, n_inputs, seed):
    """An object with `plant`, `make_env` and `Conventional`, as the other plants' modules have."""
    a, b = _matrices(n_states, n_inputs, np.random.default_rng(seed))
    gains = riccati_gains(a, b, np.eye(n_states), INPUT_WEIGHT * np.eye(n_inputs))
    states = [f"x[{i}]" for i in range(n_states)]
    inputs = [f"u[{i}]" for i in range(n_inputs)]
    rows = [_weighted_sum(row, states + inputs) for row in np.hstack([a, b])]
    squares = [f"{name} ** 2" for name in states + inputs]
    weights = DT * np.array([1.0] * n_states + [INPUT_WEIGHT] * n_inputs)

    # Written out term by term, the equations allocate no arrays, unlike `A @ x + B @ u`.
    plant = Plant(
        step=eval(f"lambda x, u: ({', '.join(rows)},)", {}),
        cost=eval(f"lambda x, u: {_weighted_sum(weights, squares)}", {}),
        start=[Uniform(-1, 1)] * n_states,
        actions=[(-peak, peak) for peak in _peak_inputs(a, b, gains).tolist()],
        dt=DT,
        max_steps=N_STEPS,
    )

    class Conventional:
        """LQR."""

        def __call__(self, observation):
            return -gains @ observation

    return SimpleNamespace(plant=plant, make_env=plant.make, Conventional=Conventional, a=a, b=b, gains=gains)


def _matrices(n_states, n_inputs, rng):
    """A and B, sampled from a continuous plant with Gaussian entries. Such a pair is almost surely controllable."""
    a = rng.standard_normal((n_states, n_states)) / np.sqrt(n_states)
    b = rng.standard_normal((n_states, n_inputs))
    a += (GROWTH_RATE - np.linalg.eigvals(a).real.max()) * np.eye(n_states)
    rates = np.vstack([np.hstack([a, b]), np.zeros((n_inputs, n_states + n_inputs))])
    transition = expm(rates * DT)
    return transition[:n_states, :n_states], transition[:n_states, n_states:]


def _peak_inputs(a, b, gains):
    """The most that the optimal law asks of each input, from the worst corner of the starts."""
    responses = [gains @ np.linalg.matrix_power(a - b @ gains, k) for k in range(N_STEPS)]
    return np.abs(responses).sum(axis=2).max(axis=0)


def _weighted_sum(weights, terms):
    return " + ".join(f"{weight!r} * {term}" for weight, term in zip(weights.tolist(), terms, strict=True))
