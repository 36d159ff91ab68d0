"""
A linear filter in front of a network.

    memory' = F [inputs, memory] + f
    outputs = network([inputs, memory'])

F can hold any linear filter of its order. It starts as a stable bank that splits each input into bands of frequency,
from which a derivative, a lead or a lag is a linear law. Its weights follow the network's.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from sb3_signrl.controllers.base import Activity, Controller, Frame, LinearLaw, Tensor, law
from sb3_signrl.controllers.heads import Head, to_action
from sb3_signrl.controllers.network import Network, load_inputs, run_layers
from sb3_signrl.controllers.simd import clamp, load, single, store

MEMORY_LIMIT = 1e4  # A filter that training has made unstable stays finite.
FASTEST_RATE = 0.9  # The share of its input that the fastest band takes in at each step.
LONE_RATE = 0.5  # The same, for an input that has only one band.
BAND_RATIO = 3.0
USUAL_RATE = 0.1  # In radians a sample. A band above this holds little of a signal, and is amplified.


class FilteredLayers(NamedTuple):
    sizes: np.ndarray  # Inputs and memory together, hidden layers, outputs.
    activation: int = 0
    input_limit: float = math.inf


def usual_n_memory(n_inputs: int) -> int:
    """Fewer bands for more inputs, since a step costs the square of the memory."""
    n_bands = 4 if n_inputs <= 2 else 3 if n_inputs <= 3 else 2 if n_inputs <= 8 else 1
    return min(n_bands * n_inputs, 32)


class Recurrent(Network):
    structure: Any
    template = "recurrent.c.jinja"

    @property
    def n_memory(self) -> int:
        return int(self.structure.sizes[0]) - self.n_inputs

    def filter(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """F and f, as views of one row of weights."""
        own = weights[self.n_layer_weights :]
        return own[: -self.n_memory].reshape(self.n_memory, -1), own[-self.n_memory :]

    def bank(self) -> tuple[np.ndarray, np.ndarray]:
        """
        The first F, and the rate of each of its rows.

        Each band is a first-order lag of what the slower bands have left of its input.
        """
        n = self.n_inputs
        matrix = np.zeros((self.n_memory, n + self.n_memory))
        rates = np.empty(self.n_memory)
        signals = np.eye(n + self.n_memory)
        for i in range(min(n, self.n_memory)):
            rows = range(i, self.n_memory, n)
            fastest = FASTEST_RATE if len(rows) > 1 else LONE_RATE
            rest = signals[i]
            amplification = 1.0
            for k, row in enumerate(rows):
                rates[row] = rate = fastest / BAND_RATIO ** (len(rows) - 1 - k)
                matrix[row] = rate * amplification * rest + (1 - rate) * signals[n + row]
                rest = rest - matrix[row] / amplification
                amplification = max(rate / USUAL_RATE, 1.0)
        return matrix, rates

    def tensors(self, glorot: bool) -> list[Tensor]:
        """A wide start leaves the filter as it is."""
        return [*super().tensors(glorot), Tensor(self._first_filter(), unit=0.0, scale_rate=0.0, is_matrix=True)]

    def linear_law(self) -> LinearLaw | None:
        linear = super().linear_law()
        return linear and linear._replace(weights=np.append(linear.weights, self._first_filter()))

    def _first_filter(self) -> np.ndarray:
        return np.append(self.bank()[0], np.zeros(self.n_memory)).astype(np.float32)

    def matrices(self) -> list[np.ndarray]:
        n_weights = self.n_layer_weights + len(self._first_filter())
        return [*super().matrices(), np.column_stack(self.filter(np.arange(n_weights)))]

    def activity(self, weights: np.ndarray, inputs: np.ndarray, memory: np.ndarray) -> list[Activity]:
        signals = np.hstack([inputs, memory])
        layers = super().activity(weights, signals, memory)
        on_outputs = layers[0].sensitivity @ np.square(self.layers(weights)[0][0][:, self.n_inputs :])
        # A row is also held to small changes of its own signal, which keeps an unused one stable.
        on_itself = 1 / (np.square(memory).mean(axis=0) + 1e-4)
        leaks = 1 - np.diagonal(self.filter(weights)[0], self.n_inputs)  # A change adds up until it leaks away.
        return [*layers, Activity(signals, (on_outputs + on_itself) / (np.square(leaks) + 1e-4))]

    def graph(self, g: Any, weights: np.ndarray, inputs: Any, memory: Any) -> tuple[Any, Any]:
        inputs = self.limited(g, inputs)
        following = g("Gemm", g("Concat", inputs, memory, axis=1), *self.filter(weights), transB=1)
        following = g.clamp(following, -MEMORY_LIMIT, MEMORY_LIMIT)
        return self.layers_graph(g, weights, g("Concat", inputs, following, axis=1)), following

    input_weights = Controller.input_weights


@law(FilteredLayers)
def _step(structure: FilteredLayers, head: Head, frame: Frame) -> Any:
    weights = frame.weights
    signals = frame.scratch
    n_inputs = len(frame.observation)
    n_memory = len(frame.memory)
    width = n_inputs + n_memory
    load_inputs(frame, structure.input_limit)
    for j in range(n_memory):
        store(signals, n_inputs + j, single(load(frame.memory, j)))
    biases = len(weights) - n_memory
    for j in range(n_memory):
        row = biases - (n_memory - j) * width
        total = load(weights, biases + j)
        for i in range(width):
            total = total + load(weights, row + i) * load(signals, i)
        store(frame.memory, j, clamp(total, -np.float32(MEMORY_LIMIT), np.float32(MEMORY_LIMIT)))
    for j in range(n_memory):
        store(signals, n_inputs + j, single(load(frame.memory, j)))
    return to_action(head, signals, run_layers(structure, weights, signals), frame.action)
