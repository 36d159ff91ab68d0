"""
A controller's step in float64, for its slopes.

A network's gains can be large and nearly cancel, so that differences in its own float32 would be mostly rounding.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from sb3_signrl.controllers.activations import SELU_ALPHA, SELU_SCALE
from sb3_signrl.controllers.base import Controller, Parameters
from sb3_signrl.controllers.heads import CLIP, SQUASH


def _elu(x: np.ndarray, alpha: float = 1.0) -> np.ndarray:
    return np.maximum(x, 0.0) + alpha * np.expm1(np.minimum(x, 0.0))


def _hard_sigmoid(x: np.ndarray, alpha: float = 1 / 6) -> np.ndarray:
    return (alpha * x + 0.5).clip(0.0, 1.0)


_OPERATIONS: dict[str, Callable[..., np.ndarray]] = {  # As ONNX defines them.
    "Concat": lambda *parts, axis: np.concatenate(parts, axis=-1),
    "Elu": _elu,
    "Erf": special.erf,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x),
    "Identity": lambda x: x,
    "LeakyRelu": lambda x: np.maximum(x, 0.01 * x),
    "Relu": lambda x: np.maximum(x, 0.0),
    "Selu": lambda x: SELU_SCALE * _elu(x, SELU_ALPHA),
    "Sigmoid": special.expit,
    "Softplus": special.softplus,
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Tanh": np.tanh,
}


class _Evaluator:
    """A graph whose nodes are computed at once, for each row of weights. It is given their places in a row."""

    def __init__(self, weights: np.ndarray) -> None:
        self.weights = weights.astype(float)

    def __call__(self, operation: str, *inputs: Any, **attributes: Any) -> np.ndarray:
        if operation != "Gemm":
            return _OPERATIONS[operation](*inputs, **attributes)
        x, matrix, biases = inputs
        return x @ self.weights.take(matrix.T, axis=1) + self.weights.take(biases[None], axis=1)

    def clamp(self, x: np.ndarray, low: Any, high: Any) -> np.ndarray:
        return np.minimum(np.maximum(x, low), high)


def is_exact(controller: Controller) -> bool:
    """Whether `act_in_doubles` does as it says. If not, it rounds as `Controller.act` does."""
    return controller.is_tuned or (not controller.python_only and controller.head.kind in (SQUASH, CLIP))


def act_in_doubles(
    controller: Controller, parameters: Parameters, observations: np.ndarray, memory: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The actions and the next memory. All signals are [row of the parameters][trial][entry]."""
    n_rows, n_trials, n_inputs = observations.shape
    if controller.is_tuned or not is_exact(controller):  # A fixed law computes in float64 already.
        which = np.arange(n_rows).repeat(n_trials)
        following = memory.reshape(len(which), controller.n_memory).copy()
        actions, _ = controller.act(parameters, observations.reshape(-1, n_inputs), following, which)
        return actions.reshape(n_rows, n_trials, -1), following.reshape(memory.shape)
    g = _Evaluator(parameters.weights)
    inputs = (observations - parameters.mean[:, None]) * parameters.input_scale[:, None]
    outputs, following = controller.graph(g, np.arange(parameters.weights.shape[1]), inputs, memory)
    head = controller.head
    outputs = np.tanh(outputs) if head.kind == SQUASH else outputs
    return g.clamp(head.scale * outputs + head.offset, head.low, head.high), following
