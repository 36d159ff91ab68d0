"""Values of the parameters from which to descend."""

import numpy as np

from sb3_signrl.identification.unknowns import Parameters

N_DRAWS = 32

_FACTORS = np.outer([1, -1], [0.01, 0.1, 0.3, 0.6, 1, 1.6, 3, 10, 100]).reshape(-1, 1)


def groups(parameters: Parameters, best: np.ndarray, round_: int, rng: np.random.Generator) -> list[np.ndarray]:
    """
    Groups of candidates, each as [candidate][parameter]. Later rounds draw them further from the guess.

    The best of each group gets a descent. In one ranking, all places would go to models that hardly move at all.
    """
    shape = (N_DRAWS, len(best))
    decades = (1 + round_ / 2) * np.where(parameters.has_size, 1, 3)

    def sizes() -> np.ndarray:
        return parameters.size * 10 ** rng.uniform(-decades, decades, shape)

    # A parameter that divides changes its sign through infinity, and those that it divides go along.
    together = np.abs(best) > 3 * parameters.size
    changes = [*np.eye(len(best), dtype=bool), together, np.ones(len(best), bool)]
    neighbours = np.concatenate([best * np.where(changed, _FACTORS, 1) for changed in changes])
    found = [
        sizes() * np.where(parameters.guess < 0, -1, 1),
        sizes(),  # Most physical constants are positive.
        sizes() * rng.choice([-1, 1], shape),
        neighbours[~np.isclose(neighbours, best, atol=0).all(axis=1)],
    ]
    return [_allowed(parameters, values, rng) for values in found]


def _allowed(parameters: Parameters, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A value beyond its bounds is drawn between them instead."""
    values = np.where(parameters.is_positive, np.abs(values), values)
    is_bounded = np.isfinite(parameters.high)
    low, high = np.where(is_bounded, [parameters.low, parameters.high], 0.0)
    between = rng.uniform(low, high, values.shape)
    return np.where(is_bounded & ~((low < values) & (values < high)), between, values)
