"""Sine and cosine to double precision in plain arithmetic: a call to libm stops vectorisation."""

import math

import numpy as np

from signrl_envs.compiling.jit import inline

# Pi in three parts, of which the first two are short enough that a multiple of them is exact.
_PI = (3.1415926534682512, 1.2154201012607932e-10, 4.044532497591901e-21)
_TAYLOR = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(10, 0, -1))


def _shifted_sine(x: float, half_turns: float, turns: float) -> float:
    r = x - half_turns * _PI[0] - half_turns * _PI[1] - half_turns * _PI[2]
    # Beyond 1e15 no digit of the angle is left. Stay within [-1, 1] there all the same.
    r = 1.6 if r > 1.6 else r
    r = -1.6 if r < -1.6 else r
    square = r * r
    series = 0.0
    for coefficient in _TAYLOR:
        series = (series + coefficient) * square
    value = r + r * series
    return value if turns == np.floor(turns) else -value


_sine = inline(_shifted_sine, fastmath={"contract"})


@inline
def sin(x: float) -> float:
    k = np.rint(x * (1 / math.pi))
    return _sine(x, k, 0.5 * k)


@inline
def cos(x: float) -> float:
    k = np.rint(x * (1 / math.pi) + 0.5)
    return _sine(x, k - 0.5, 0.5 * k)
