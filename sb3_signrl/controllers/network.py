"""A feed-forward network. Its weights are in torch's order: for each layer, the [output][input] matrix, then biases."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from sb3_signrl.controllers.activations import ACTIVATIONS, TANH, address_of, values_and_slopes
from sb3_signrl.controllers.base import Activity, Controller, Frame, LinearLaw, Tensor, law
from sb3_signrl.controllers.calls import call
from sb3_signrl.controllers.heads import Head, to_action
from sb3_signrl.controllers.simd import clamp, inline, load, rows_at, single, store, tanh
from signrl_envs.compiling.jit import jit

type Shape = tuple[int, ...]


class Layers(NamedTuple):
    sizes: np.ndarray  # Inputs, hidden layers, outputs.
    activation: int = 0  # Its address, which the `Network` fills in.
    input_limit: float = math.inf  # Normalised inputs are clipped to this, as under VecNormalize.


class Spread(NamedTuple):
    """A factor for a layer's matrix, and one for its biases."""

    matrix: float
    biases: float


# The standard deviations of a wide start: see `_units`.
FIRST_LAYER = Spread(matrix=3.9, biases=5.0)
HIDDEN_LAYER = Spread(matrix=0.5, biases=0.5)
LAST_LAYER = Spread(matrix=0.62, biases=0.63)

FIRST_SCALE_RATES = Spread(matrix=0.28, biases=0.11)
SCALE_RATES = Spread(matrix=0.23, biases=0.2)

NEARLY_LINEAR = 1 / 16  # A signal scaled by this passes through an activation almost unbent.


@dataclasses.dataclass(frozen=True)
class Network(Controller):
    """:param activation: That of the hidden layers, by its name in `ACTIVATIONS`."""

    structure: Any  # `Layers`, or a tuple with the same fields.
    activation: str = dataclasses.field(default=TANH, kw_only=True)

    template = "network.c.jinja"

    def __post_init__(self) -> None:
        vars(self)["structure"] = self.structure._replace(activation=address_of(self.activation))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Another process has other addresses."""
        vars(self).update(state)
        self.__post_init__()

    @functools.cached_property
    def n_scratch(self) -> int:
        return int(self.structure.sizes.sum())

    @functools.cached_property
    def n_layer_weights(self) -> int:
        return sum((n_in + 1) * n_out for n_in, n_out in itertools.pairwise(self.structure.sizes.tolist()))

    def layers(self, weights: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each layer's matrix and biases, as views of one row of weights."""
        layers = []
        for n_in, n_out in itertools.pairwise(self.structure.sizes.tolist()):
            size = n_in * n_out
            layers.append((weights[:size].reshape(n_out, n_in), weights[size : size + n_out]))
            weights = weights[size + n_out :]
        return layers

    def tensors(self, glorot: bool) -> list[Tensor]:
        shapes = [(n_out, n_in) for n_in, n_out in itertools.pairwise(self.structure.sizes.tolist())]
        return [tensor for k in range(len(shapes)) for tensor in self._layer_tensors(shapes, k, glorot)]

    def _layer_tensors(self, shapes: list[Any], k: int, glorot: bool) -> Iterator[Tensor]:
        units = Spread(_glorot(shapes[k]), _glorot(shapes[k])) if glorot else _units(shapes, k)
        rates = FIRST_SCALE_RATES if k == 0 else SCALE_RATES
        yield Tensor(np.zeros(math.prod(shapes[k]), np.float32), units.matrix, rates.matrix, is_matrix=True)
        yield Tensor(np.zeros(shapes[k][0], np.float32), units.biases, rates.biases, is_matrix=False)

    def matrices(self) -> list[np.ndarray]:
        return [np.column_stack(layer) for layer in self.layers(np.arange(self.n_layer_weights))]

    def activity(self, weights: np.ndarray, inputs: np.ndarray, memory: np.ndarray) -> list[Activity]:
        layers = self.layers(weights)
        signals = [inputs]
        slopes = []
        for matrix, biases in layers[:-1]:
            hidden, slope = values_and_slopes(self.activation, signals[-1] @ matrix.T + biases)
            signals.append(hidden)
            slopes.append(slope)
        n_outputs = len(layers[-1][1])
        sensitivities = [np.full(n_outputs, 1 / n_outputs)]
        for (matrix, _), slope in zip(layers[:0:-1], slopes[::-1], strict=True):
            sensitivities.insert(0, np.square(slope).sum(axis=0) / len(slope) * (sensitivities[0] @ np.square(matrix)))
        return list(map(Activity, signals, sensitivities, strict=True))

    def linear_law(self) -> LinearLaw | None:
        """The first units of each hidden layer pass the law on, one for each output."""
        _, *hidden, n_outputs = self.structure.sizes.tolist()
        if min(hidden, default=n_outputs) < n_outputs:
            return None
        weights = np.zeros(self.n_layer_weights, np.float32)
        exits = np.empty(0, int)
        if hidden:
            (_, first_biases), *middle, (last, last_biases) = self.layers(weights)
            rest = ACTIVATIONS[self.activation].straight_at
            (value,), (slope,) = values_and_slopes(self.activation, np.array([rest]))
            first_biases[:n_outputs] = rest
            for matrix, biases in middle:
                np.fill_diagonal(matrix, 1 / slope)
                biases[:n_outputs] = rest - value / slope
            np.fill_diagonal(last, 1 / (slope * NEARLY_LINEAR))
            last_biases -= value / (slope * NEARLY_LINEAR)
            if rest == value == 0:
                exits = self.layers(np.arange(self.n_layer_weights))[-1][0].diagonal().copy()
        return LinearLaw(weights, n_outputs, exits)

    def graph(self, g: Any, weights: np.ndarray, inputs: Any, memory: Any) -> tuple[Any, Any]:
        return self.layers_graph(g, weights, self.limited(g, inputs)), memory

    def limited(self, g: Any, inputs: Any) -> Any:
        limit = self.structure.input_limit
        return g.clamp(inputs, -limit, limit) if limit < math.inf else inputs

    def layers_graph(self, g: Any, weights: np.ndarray, x: Any) -> Any:
        for k, (matrix, biases) in enumerate(self.layers(weights)):
            if k:
                x = ACTIVATIONS[self.activation].graph(g, x)
            x = g("Gemm", x, matrix, biases, transB=1)
        return x

    def centre(self, weights: np.ndarray) -> None:
        biases = self._last_biases(weights)
        biases += biases - _outputs_at_rest(self.structure, weights)

    def uncentre(self, weights: np.ndarray) -> None:
        self._last_biases(weights)[:] = _outputs_at_rest(self.structure, weights)

    def _last_biases(self, weights: np.ndarray) -> np.ndarray:
        return weights[:, self.n_layer_weights - self.structure.sizes[-1] : self.n_layer_weights]

    def input_weights(self, weights: np.ndarray) -> np.ndarray:
        return self.layers(weights)[0][0]

    def with_input_limit(self, limit: float) -> Self:
        limit = min(limit, self.structure.input_limit)
        return dataclasses.replace(self, structure=self.structure._replace(input_limit=limit))


def _glorot(shape: Shape) -> float:
    size = math.prod(shape)
    return math.sqrt(2 / (size / shape[0] + size / shape[1]))


def _units(shapes: list[Shape], k: int) -> Spread:
    """
    With few inputs, a swarm can afford to search sharply bent functions. With many, it does better among
    nearly linear ones: small first weights, which the last layer makes up for.
    """
    n_inputs = math.prod(shapes[0][1:])
    straightness = min(max(n_inputs, 2), 16)
    glorot = _glorot(shapes[k])
    if k == 0:
        return Spread(*(factor / (straightness * math.sqrt(n_inputs)) for factor in FIRST_LAYER))
    if k == len(shapes) - 1:
        return Spread(LAST_LAYER.matrix * math.sqrt(straightness) * glorot, LAST_LAYER.biases * glorot)
    return Spread(*(factor * glorot for factor in HIDDEN_LAYER))


@inline
def load_inputs(frame: Frame, limit: float) -> None:
    """Put the normalised observation at the start of the scratch memory."""
    for i in range(len(frame.observation)):
        # In float64 up to here: float32 cannot tell 1e5 + 0.003 from 1e5.
        value = single((load(frame.observation, i) - load(frame.mean, i)) * load(frame.input_scale, i))
        store(frame.scratch, i, clamp(value, -np.float32(limit), np.float32(limit)))


@inline
def run_layers(layers: Any, weights: np.ndarray, values: np.ndarray) -> int:
    """Fill `values`, which begins with the inputs, layer by layer. Returns where the outputs begin."""
    sizes = layers.sizes
    source = matrix = 0
    for layer in range(1, len(sizes)):
        n_in, n_out = sizes[layer - 1], sizes[layer]
        is_hidden = layer < len(sizes) - 1
        for j in range(n_out):
            row = matrix + j * n_in
            total = load(weights, row) * load(values, source) + load(weights, matrix + n_in * n_out + j)
            for i in range(1, n_in):
                total = total + load(weights, row + i) * load(values, source + i)
            if is_hidden and not layers.activation:
                total = tanh(total)
            store(values, source + n_in + j, total)
        source += n_in
        if is_hidden and layers.activation:
            call(layers.activation, rows_at(values, source, n_out))
        matrix += (n_in + 1) * n_out
    return source


@law(Layers)
def _step(structure: Layers, head: Head, frame: Frame) -> Any:
    load_inputs(frame, structure.input_limit)
    return to_action(head, frame.scratch, run_layers(structure, frame.weights, frame.scratch), frame.action)


@jit
def _outputs_at_rest(layers: Any, weights: np.ndarray) -> np.ndarray:
    """For inputs of zero, and each row of weights."""
    values = np.zeros(layers.sizes.sum(), np.float32)
    outputs = np.empty((len(weights), layers.sizes[-1]), np.float32)
    for k in range(len(weights)):
        first = run_layers(layers, weights[k], values)
        for j in range(outputs.shape[1]):
            outputs[k, j] = values[first + j]
    return outputs
