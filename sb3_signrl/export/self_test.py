"""The inputs that exported C checks itself on, and the actions that it must give."""

import numpy as np

from sb3_signrl.export.description import Description
from signrl_envs.simulation.integrals import bound_side, integrate, is_blocked

_N_VECTORS = 4
_N_STEPS = 16
# The inputs' distances from their mean grow, so that some are likely to move the action and not saturate it.
_NORMALISED_DISTANCES = (0.01, 1.0)
_RAW_DISTANCES = (1e-4, 1e4)  # A tuned law has no record of its inputs' scale.


def vectors(description: Description) -> tuple[np.ndarray, np.ndarray]:
    """Rows of observations and actions. With memory, the measurements and actions of successive steps."""
    controller = description.controller
    if controller.n_memory:
        measurements = _inputs(description, _N_STEPS)[:, : description.n_measured]
        return measurements, _actions_in_turn(description, measurements)
    observations = _inputs(description, _N_VECTORS)
    return observations, controller.act(description.parameters, observations)[0]


def _inputs(description: Description, n: int) -> np.ndarray:
    _, mean, scale = description.parameters
    nearest, farthest = _RAW_DISTANCES if description.controller.is_tuned else _NORMALISED_DISTANCES
    draws = np.random.default_rng(0).normal(size=(n, mean.size)) * np.geomspace(nearest, farthest, n)[:, None]
    return (mean + draws / np.where(scale > 0, scale, 1.0)).astype(np.float32)


def _actions_in_turn(description: Description, measurements: np.ndarray) -> np.ndarray:
    controller = description.controller
    limits = description.integral_limits
    memory = np.zeros((1, controller.n_memory))
    integrals = np.zeros(len(limits))
    side = np.zeros(controller.n_actions)
    actions = []
    for measurement in measurements.astype(float):
        for i, error in enumerate(measurement[len(measurement) - len(limits) :]):
            blocked = is_blocked(side, description.directions[i], error).all()
            integrals[i] = integrate(integrals[i], error, description.dt or 1, limits[i], blocked)
        (action,), _ = controller.act(description.parameters, np.append(measurement, integrals)[None], memory)
        side = bound_side(action, controller.head.low, controller.head.high)
        actions.append(action)
    return np.array(actions)
