"""The description of a controller that back ends, `predict`, analysis and export all share."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_signrl.controllers.forward import Architecture, forward, to_action
from sb3_signrl.controllers.simd import store
from signrl_envs.compiling.jit import LANES, jit


class Controllers(NamedTuple):
    """A row for each controller. Its inputs are (observation - mean) * gain."""

    weights: np.ndarray  # float32
    mean: np.ndarray  # float64
    gain: np.ndarray  # float64

    def take(self, rows: np.ndarray | list[int]) -> Controllers:
        return Controllers(self.weights[rows], self.mean[rows], self.gain[rows])

    def put(self, row: int, one: Controllers) -> None:
        self.weights[row], self.mean[row], self.gain[row] = one.weights[0], one.mean[0], one.gain[0]


@dataclass(frozen=True)
class Network:
    """
    What a set of controllers have in common.

    :param body: For layers that have no compiled form: maps weights and normalised inputs to outputs.
    """

    observation_space: spaces.Space
    action_space: spaces.Space
    architecture: Architecture
    body: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None

    @property
    def n_inputs(self) -> int:
        return int(self.architecture.sizes[0])

    def layers(self, weights: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each layer's [output][input] matrix and biases, as views of one controller's weights."""
        layers = []
        for n_in, n_out in itertools.pairwise(self.architecture.sizes):
            matrix, biases, weights = np.split(weights, [n_in * n_out, (n_in + 1) * n_out])
            layers.append((matrix.reshape(n_out, n_in), biases))
        return layers

    def act(
        self, controllers: Controllers, inputs: np.ndarray, which: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """
        The flat float64 action for each row of encoded observations, and the share of it that is saturated.

        :param which: The controller for each row. The first by default.
        """
        inputs = np.ascontiguousarray(inputs, dtype=float)
        if inputs.shape[1:] != (self.n_inputs,):
            raise ValueError(f"`inputs` has shape {inputs.shape}. Give rows of {self.n_inputs} values.")
        actions, saturation = np.empty((len(inputs), len(self.architecture.low))), np.empty(len(inputs))
        if self.body is None and which is None and len(inputs) >= LANES // 4:
            _act_in_packs(self.architecture, controllers, inputs, actions, saturation)
            return actions, saturation
        which = np.zeros(len(inputs), np.int64) if which is None else which
        if self.body is None:
            _act_in_turn(self.architecture, controllers, which, inputs, actions, saturation)
            return actions, saturation
        outputs = np.empty((len(inputs), self.architecture.sizes[-1]), np.float32)
        for c in np.unique(which):
            rows = which == c
            outputs[rows] = self.body(
                controllers.weights[c], (inputs[rows] - controllers.mean[c]) * controllers.gain[c]
            )
        _to_actions(self.architecture, outputs, actions, saturation)
        return actions, saturation


@jit
def _act_in_turn(
    net: Architecture,
    c: Controllers,
    which: np.ndarray,
    inputs: np.ndarray,
    actions: np.ndarray,
    saturation: np.ndarray,
) -> None:
    values = np.empty(net.sizes.sum(), np.float32)
    for row, k in enumerate(which):
        saturation[row] = forward(net, c.weights[k], c.mean[k], c.gain[k], inputs[row], values, actions[row])


@jit
def _act_in_packs(
    net: Architecture, c: Controllers, inputs: np.ndarray, actions: np.ndarray, saturation: np.ndarray
) -> None:
    values, share = np.empty((net.sizes.sum(), LANES), np.float32), np.empty((1, LANES))
    observation, action = np.zeros((inputs.shape[1], LANES)), np.empty((actions.shape[1], LANES))
    for first in range(0, len(inputs), LANES):
        lanes = range(min(LANES, len(inputs) - first))
        for k in lanes:
            for i in range(len(observation)):
                observation[i, k] = inputs[first + k, i]
        store(share, 0, forward(net, c.weights[0], c.mean[0], c.gain[0], observation, values, action))
        for k in lanes:
            saturation[first + k] = share[0, k]
            for i in range(len(action)):
                actions[first + k, i] = action[i, k]


@jit
def _to_actions(net: Architecture, outputs: np.ndarray, actions: np.ndarray, saturation: np.ndarray) -> None:
    for row in range(len(outputs)):
        saturation[row] = to_action(net, outputs[row], 0, actions[row])
