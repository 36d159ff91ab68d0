"""
Torch's activations, with their default settings, in compiled code, C and ONNX.

A network runs tanh itself, and calls any other by its address. So each costs only its own short compilation.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core.ccallback import CFunc
from torch import nn

from sb3_signrl.controllers.calls import c_function, pointer_to
from sb3_signrl.controllers.simd import clamp, if_greater, inline, load, store, tanh
from signrl_envs.compiling.jit import LANES

TANH = "Tanh"
SELU_SCALE = 1.0507009873554805
SELU_ALPHA = 1.6732632423543772
_ROOT_HALF = math.sqrt(0.5)
_LOWEST_EXPONENT = -17.0  # Below it, exp(x) - 1 rounds to -1.
_NUDGE = 2.0**-6  # For a slope by differences in float32.

# Highest power first.
_EXPM1 = tuple(1 / math.factorial(k) for k in range(7, 0, -1))
_ATANH = tuple(1 / k for k in range(13, 0, -2))
_ERFC = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)  # Abramowitz and Stegun, 7.1.26.


@inline
def _polynomial(coefficients: tuple[float, ...], x: Any) -> Any:
    value = coefficients[0] * x + coefficients[1]
    for i in range(2, len(coefficients)):
        value = value * x + coefficients[i]
    return value


@inline
def _size(x: Any) -> Any:
    return if_greater(x, 0.0, x, 0.0 - x)


@inline
def _expm1(x: Any) -> Any:
    """exp(x) - 1 for x up to 0, within 2e-7: a series for x / 32, and then five doublings."""
    small = clamp(x, _LOWEST_EXPONENT, 0.0) * (1 / 32)
    value = small * _polynomial(_EXPM1, small)
    for _ in range(5):
        value = value * (value + 2.0)
    return if_greater(_LOWEST_EXPONENT, x, -1.0, value)


@inline
def _decay(x: Any) -> Any:
    """exp(-|x|)"""
    return 1.0 + _expm1(0.0 - _size(x))


@inline
def _relu(x: Any) -> Any:
    return if_greater(0.0, x, 0.0, x)


@inline
def _elu(x: Any) -> Any:
    return if_greater(x, 0.0, x, _expm1(x))


@inline
def _hard_sigmoid(x: Any) -> Any:
    return clamp(x * (1 / 6) + 0.5, 0.0, 1.0)


@inline
def _sigmoid(x: Any) -> Any:
    decay = _decay(x)
    return if_greater(x, 0.0, 1.0, decay) / (1.0 + decay)


@inline
def _softplus(x: Any) -> Any:
    """log(1 + z) is 2 atanh(z / (2 + z))."""
    decay = _decay(x)
    ratio = decay / (2.0 + decay)
    return _relu(x) + 2.0 * ratio * _polynomial(_ATANH, ratio * ratio)


@inline
def _gelu(x: Any) -> Any:
    t = 1.0 / (1.0 + 0.3275911 * _ROOT_HALF * _size(x))
    tail = 0.5 * t * _polynomial(_ERFC, t) * _decay(0.5 * x * x)
    return x * if_greater(x, 0.0, 1.0 - tail, tail)


@inline
def _mish(x: Any) -> Any:
    """x tanh(softplus(x)) is x n / (n + 2), with n = exp(x) (exp(x) + 2). Above 0, both are divided by exp(2x)."""
    decay = _decay(x)
    n = if_greater(x, 0.0, 1.0 + 2.0 * decay, decay * (decay + 2.0))
    return x * n / (n + if_greater(x, 0.0, 2.0 * decay * decay, 2.0))


class Activation(NamedTuple):
    function: Callable[[Any], Any]  # In compiled code, of a number or a pack.
    c: str  # An expression of {x}.
    graph: Callable[[Any, Any], Any]  # From an ONNX graph and a node of it, the next node.
    straight_at: float  # An input about which it is nearly a line.


def _node(operation: str) -> Callable[[Any, Any], Any]:
    return lambda g, x: g(operation, x)


def _c_clamp(value: str, low: float, high: float) -> str:
    return f"fminf(fmaxf({value}, {low}f), {high}f)"


_C_HARD_SIGMOID = _c_clamp("{x} / 6.0f + 0.5f", 0.0, 1.0)
_C_SOFTPLUS = "fmaxf({x}, 0.0f) + log1pf(expf(-fabsf({x})))"
_ELU = Activation(lambda x: _elu(x), "{x} > 0.0f ? {x} : expm1f({x})", _node("Elu"), 1.0)

ACTIVATIONS = {
    TANH: Activation(lambda x: tanh(x), "tanhf({x})", _node("Tanh"), 0.0),
    "CELU": _ELU,
    "ELU": _ELU,
    "GELU": Activation(
        lambda x: _gelu(x),
        f"0.5f * {{x}} * (1.0f + erff({_ROOT_HALF:.8f}f * {{x}}))",
        lambda g, x: 0.5 * x * (1.0 + g("Erf", _ROOT_HALF * x)),
        math.sqrt(2),
    ),
    "Hardsigmoid": Activation(
        lambda x: _hard_sigmoid(x), _C_HARD_SIGMOID, lambda g, x: g("HardSigmoid", x, alpha=1 / 6), 0.0
    ),
    "Hardswish": Activation(lambda x: x * _hard_sigmoid(x), "{x} * " + _C_HARD_SIGMOID, _node("HardSwish"), 4.0),
    "Hardtanh": Activation(
        lambda x: clamp(x, -1.0, 1.0), _c_clamp("{x}", -1.0, 1.0), lambda g, x: g.clamp(x, -1.0, 1.0), 0.0
    ),
    "Identity": Activation(lambda x: x, "1.0f * {x}", _node("Identity"), 0.0),
    "LeakyReLU": Activation(
        lambda x: if_greater(x, 0.0, x, 0.01 * x), "{x} > 0.0f ? {x} : 0.01f * {x}", _node("LeakyRelu"), 1.0
    ),
    "LogSigmoid": Activation(
        lambda x: 0.0 - _softplus(0.0 - x),
        "fminf({x}, 0.0f) - log1pf(expf(-fabsf({x})))",
        lambda g, x: -g("Softplus", -x),
        -4.0,
    ),
    "Mish": Activation(
        lambda x: _mish(x), f"{{x}} * tanhf({_C_SOFTPLUS})", lambda g, x: x * g("Tanh", g("Softplus", x)), 1.49
    ),
    "ReLU": Activation(lambda x: _relu(x), "{x} < 0.0f ? 0.0f : {x}", _node("Relu"), 1.0),
    "ReLU6": Activation(
        lambda x: clamp(x, 0.0, 6.0), _c_clamp("{x}", 0.0, 6.0), lambda g, x: g.clamp(x, 0.0, 6.0), 1.0
    ),
    "SELU": Activation(
        lambda x: SELU_SCALE * if_greater(x, 0.0, x, SELU_ALPHA * _expm1(x)),
        f"{SELU_SCALE:.8f}f * ({{x}} > 0.0f ? {{x}} : {SELU_ALPHA:.8f}f * expm1f({{x}}))",
        _node("Selu"),
        1.0,
    ),
    "SiLU": Activation(lambda x: x * _sigmoid(x), "{x} / (1.0f + expf(-{x}))", lambda g, x: x * g("Sigmoid", x), 2.4),
    "Sigmoid": Activation(lambda x: _sigmoid(x), "1.0f / (1.0f + expf(-{x}))", _node("Sigmoid"), 0.0),
    "Softplus": Activation(lambda x: _softplus(x), _C_SOFTPLUS, _node("Softplus"), 4.0),
    "Softsign": Activation(lambda x: x / (1.0 + _size(x)), "{x} / (1.0f + fabsf({x}))", _node("Softsign"), 0.0),
    "Tanhshrink": Activation(lambda x: x - tanh(x), "{x} - tanhf({x})", lambda g, x: x - g("Tanh", x), 4.0),
}
"""By the name of torch's class."""


def name_of(kind: Any) -> str | None:
    """That of a class of torch, if it is one of these."""
    return next((name for name in ACTIVATIONS if kind is getattr(nn, name)), None)


def name_of_module(module: nn.Module) -> str | None:
    """As `name_of`, if the module has its class's default settings."""

    def settings(one: nn.Module) -> dict[str, Any]:
        return {key: value for key, value in vars(one).items() if key[0] != "_" and key not in ("inplace", "training")}

    name = name_of(type(module))
    return name if name and settings(module) == settings(type(module)()) else None


def address_of(name: str) -> int:
    """Of the C function (values, n) that applies it to n float32 in place. 0 for tanh."""
    return 0 if name == TANH else _compiled(name).address


def values_and_slopes(name: str, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """At a kink, the slope is that on its left."""
    if name == TANH:
        values = np.tanh(x)
        return values, 1 - np.square(values)
    both = np.array([x, x - _NUDGE], np.float32)
    _compiled(name).ctypes(both.ctypes.data, both.size)
    values, before = both.astype(float)
    return values, (values - before) / _NUDGE


activate: Any  # Bound anew for each activation, in a copy of `_apply`.


def _apply(address: int, n: int) -> int:
    packs = numba.carray(pointer_to(address), (n // LANES, LANES), np.float32)
    for i in range(len(packs)):
        store(packs, i, activate(load(packs, i)))  # noqa: F821
    values = numba.carray(pointer_to(address), n, np.float32)
    for i in range(packs.size, n):
        values[i] = activate(np.float64(values[i]))  # noqa: F821
    return 0


@functools.cache
def _compiled(name: str) -> CFunc:
    return c_function(_apply, (numba.int64, numba.int64), name, activate=inline(ACTIVATIONS[name].function))
