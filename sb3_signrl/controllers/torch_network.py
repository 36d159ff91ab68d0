"""A network with parts that only torch can run, such as a features extractor."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sb3_signrl.controllers.base import Parameters, Tensor
from sb3_signrl.controllers.heads import Head, to_action
from sb3_signrl.controllers.network import SCALE_RATES, Network
from sb3_signrl.controllers.policy import seat
from signrl_envs.compiling.jit import jit

_NUDGE = 0.02  # The unit of a tensor such as LayerNorm's scale, which belongs near its initial value.


class Body:
    """Runs a private copy of a policy with any given weights."""

    def __init__(self, policy: Any) -> None:
        self.policy = copy.deepcopy(policy).train(False)
        self.weights = seat(list(self.policy.parameters()), np.float32)

    def __reduce__(self) -> tuple[Any, ...]:
        return Body, (self.policy,)

    def __call__(self, weights: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        self.weights[0] = weights
        with torch.no_grad():
            return self.policy.outputs(torch.from_numpy(inputs.astype(np.float32))).numpy()


@dataclass(frozen=True)
class TorchNetwork(Network):
    """:param initial: The weights that the policy was made with."""

    body: Body
    initial: np.ndarray

    @property
    def python_only(self) -> str:
        return self.body.policy.torch_only()

    @property
    def n_layer_weights(self) -> int:
        return len(self.initial)

    def matrices(self) -> list[np.ndarray]:
        return []

    def tensors(self, glorot: bool) -> list[Tensor]:
        policy = self.body.policy
        matrices = [tensor for tensor in policy.parameters() if tensor.ndim > 1]
        layers = {id(matrix): k for k, matrix in enumerate(matrices)}
        for module in policy.modules():  # A bias belongs to the matrix beside it.
            own = list(module.parameters(recurse=False))
            if matrix := next((id(tensor) for tensor in own if tensor.ndim > 1), None):
                layers |= {id(tensor): layers[matrix] for tensor in own if tensor.ndim <= 1}
        ends = np.cumsum([tensor.numel() for tensor in policy.parameters()])
        tensors = []
        for tensor, initial in zip(policy.parameters(), np.split(self.initial, ends[:-1]), strict=True):
            if id(tensor) in layers:
                pair = list(self._layer_tensors([matrix.shape for matrix in matrices], layers[id(tensor)], glorot))
                tensors.append(pair[tensor.ndim <= 1]._replace(origin=np.zeros_like(initial)))
            else:
                tensors.append(Tensor(initial, _NUDGE, SCALE_RATES.biases, is_matrix=False))
        return tensors

    def act(
        self,
        parameters: Parameters,
        observations: np.ndarray,
        memory: np.ndarray | None = None,
        which: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        n = len(observations)
        which = np.zeros(n, np.int64) if which is None else which
        outputs = np.empty((n, self.structure.sizes[-1]), np.float32)
        for k in np.unique(which):
            inputs = (observations[which == k] - parameters.mean[k]) * parameters.input_scale[k]
            outputs[which == k] = self.body(parameters.weights[k], inputs)
        actions = np.empty((n, self.n_actions))
        return actions, _to_actions(self.head, outputs, actions)


@jit
def _to_actions(head: Head, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
    return np.array([to_action(head, outputs[row], 0, actions[row]) for row in range(len(outputs))])
