"""The compiled forward pass, for one observation or for a pack of them."""

import functools
from typing import Any, NamedTuple

import numpy as np

from sb3_signrl.controllers.simd import double, if_greater, load, single, store
from signrl_envs.compiling import jit
from signrl_envs.simulation.integrals import SATURATION

inline = functools.partial(jit.inline, fastmath={"contract", "reassoc"}, _nrt=False)

# How outputs become an action: tanh scaled to the bounds, clipped to them, the largest of a group, or the sign.
SQUASH, CLIP, CHOOSE, THRESHOLD = range(4)

# A minimax fit of tanh(x) / x as a ratio of polynomials in x * x, highest power first. Error below 1e-6.
_NUMERATOR = tuple(np.array([1.199357e-05, 0.00300215935, 0.129729289, 1.0], np.float32))
_DENOMINATOR = tuple(np.array([2.64295439e-07, 0.000245963335, 0.0240236741, 0.46306215, 1.0], np.float32))
_TANH_LIMIT = np.float32(7.5)


class Architecture(NamedTuple):
    """All of a network but its weights."""

    sizes: np.ndarray  # Inputs, hidden layers, outputs.
    relu: bool  # Otherwise tanh.
    head: int
    low: np.ndarray  # For each action. A group of choices has one output for each value from low to high.
    high: np.ndarray
    input_limit: float  # Normalised inputs are clipped to this, as under VecNormalize.


@inline
def clamp(x: Any, low: Any, high: Any) -> Any:
    x = if_greater(x, high, high, x)
    return if_greater(low, x, low, x)


@inline
def tanh(x: Any) -> Any:
    x = clamp(x, -_TANH_LIMIT, _TANH_LIMIT)
    q, p, d = x * x, _NUMERATOR, _DENOMINATOR
    return x * (((p[0] * q + p[1]) * q + p[2]) * q + p[3]) / ((((d[0] * q + d[1]) * q + d[2]) * q + d[3]) * q + d[4])


@inline
def to_action(net: Architecture, values: np.ndarray, first: int, action: np.ndarray) -> Any:
    """Map the outputs that begin at values[first] to an action. Returns the share of it that is saturated."""
    zero = if_greater(load(values, first), 0.0, 0.0, 0.0)  # A number or a pack, as the values are.
    saturated = zero
    for i in range(len(net.low)):
        low, high, y = net.low[i], net.high[i], load(values, first)
        first += 1
        if net.head == SQUASH:
            y = tanh(y)
            saturated = saturated + if_greater(y * y, (1 - SATURATION) ** 2, 1 / len(net.low), 0.0)
            store(action, i, clamp(double(y) * ((high - low) / 2) + (high + low) / 2, low, high))
        elif net.head == CLIP:
            store(action, i, clamp(double(y), low, high))
        elif net.head == THRESHOLD:
            store(action, i, if_greater(y, 0.0, 1.0, 0.0))
        else:
            choice = zero
            for option in range(1, int(high - low) + 1):
                rival = load(values, first)
                first += 1
                choice, y = if_greater(rival, y, option, choice), if_greater(rival, y, rival, y)
            store(action, i, double(choice) + low)
    return saturated


@inline
def run_layers(net: Architecture, weights: np.ndarray, values: np.ndarray) -> int:
    """
    Fill `values`, which begins with the inputs, layer by layer. Returns where the outputs begin.

    :param weights: In torch's order: for each layer, its [output][input] matrix and then its biases.
    """
    sizes = net.sizes
    source = matrix = 0
    for layer in range(1, len(sizes)):
        n_in, n_out = sizes[layer - 1], sizes[layer]
        for j in range(n_out):
            row = matrix + j * n_in
            total = load(weights, row) * load(values, source) + load(weights, matrix + n_in * n_out + j)
            for i in range(1, n_in):
                total = total + load(weights, row + i) * load(values, source + i)
            if layer < len(sizes) - 1:
                total = if_greater(np.float32(0), total, 0.0, total) if net.relu else tanh(total)
            store(values, source + n_in + j, total)
        source, matrix = source + n_in, matrix + (n_in + 1) * n_out
    return source


@inline
def forward(
    net: Architecture,
    weights: np.ndarray,
    mean: np.ndarray,
    gain: np.ndarray,
    observation: np.ndarray,
    values: np.ndarray,
    action: np.ndarray,
) -> Any:
    """
    Fill `action`, and return the share of it that is saturated.

    :param values: Room for every unit of the network, in float32.
    """
    sizes, limit = net.sizes, np.float32(net.input_limit)
    for i in range(sizes[0]):
        # In float64 up to here: float32 cannot tell 1e5 + 0.003 from 1e5.
        store(values, i, clamp(single((load(observation, i) - load(mean, i)) * load(gain, i)), -limit, limit))
    return to_action(net, values, run_layers(net, weights, values), action)
