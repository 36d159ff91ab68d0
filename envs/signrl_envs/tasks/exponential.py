"""The exponential, tanh and the logarithm in plain arithmetic, within a few units in the last place."""

import functools
import math

import numpy as np

from signrl_envs.compiling import jit

_inline = functools.partial(jit.inline, fastmath={"contract"})

# Log 2 in two parts, of which the first is short enough that a multiple of it is exact.
_LOG_2 = (0.6931471803691238, 1.9082149292705877e-10)
_FRACTION_BITS = 52
_BIAS = 1023
_SMALLEST_NORMAL = 2.0 ** (1 - _BIAS)
_BITS_OF_ROOT_HALF = int(np.float64(math.sqrt(0.5)).view(np.int64))

# Highest power first.
_EXP_EVEN = tuple(1 / math.factorial(k) for k in range(12, 0, -2))
_EXP_ODD = tuple(1 / math.factorial(k) for k in range(13, 1, -2))
_ATANH = tuple(2 / k for k in range(21, 1, -2))


@_inline
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    value = coefficients[0]
    for coefficient in coefficients[1:]:
        value = value * x + coefficient
    return value


@_inline
def _power_of_two(k: float) -> float:
    """For a whole k from -1022 to 1023. Adding 2**52 moves an integer into a float's last bits."""
    exponent = np.float64(k + (2.0**_FRACTION_BITS + _BIAS)).view(np.int64)
    return np.int64(exponent << _FRACTION_BITS).view(np.float64)


@_inline
def _reduce(x: float) -> tuple[float, float]:
    """The whole k and the small excess for which exp(x) = 2**k * (1 + excess)."""
    k = np.rint(x * (1 / math.log(2.0)))
    r = x - k * _LOG_2[0] - k * _LOG_2[1]
    square = r * r
    # The processor works on the two halves of the series at the same time.
    series = _polynomial(_EXP_EVEN, square) + r * _polynomial(_EXP_ODD, square)
    return k, r + square * series


@_inline
def exp(x: float) -> float:
    # Beyond these the result is infinity or 0 already.
    x = 710.0 if x > 710.0 else x
    x = -746.0 if x < -746.0 else x
    k, excess = _reduce(x)
    half = np.floor(0.5 * k)  # 2**k itself may be out of range.
    return (1.0 + excess) * _power_of_two(half) * _power_of_two(k - half)


@_inline
def tanh(x: float) -> float:
    size = 20.0 if abs(x) > 20.0 else abs(x)  # From here on the result rounds to 1.
    k, excess = _reduce(2.0 * size)
    scale = _power_of_two(k)
    expm1 = scale * excess + (scale - 1.0)
    return math.copysign(expm1 / (expm1 + 2.0), x)


@_inline
def log(x: float) -> float:
    """As in C: minus infinity at 0, and NaN below it."""
    is_subnormal = x < _SMALLEST_NORMAL
    bits = np.float64(x * 2.0**_FRACTION_BITS if is_subnormal else x).view(np.int64)
    # x = 2**k * (1 + f), with 1 + f between the roots of 1/2 and 2.
    exponent = (bits - _BITS_OF_ROOT_HALF) >> _FRACTION_BITS
    f = np.int64(bits - (exponent << _FRACTION_BITS)).view(np.float64) - 1.0
    k = float(np.int32(exponent)) - (_FRACTION_BITS if is_subnormal else 0)
    # log(1 + f) = 2 atanh(s), written as f less a small term.
    s = f / (2.0 + f)
    square = s * s
    small = s * (f - square * _polynomial(_ATANH, square))
    value = k * _LOG_2[0] + (f - (small - k * _LOG_2[1]))
    value = value if x < math.inf else x
    value = -math.inf if x == 0.0 else value
    return math.nan if x < 0.0 else value
