"""
Integrals of the tracking error, with anti-windup by conditional integration.

An integral may not grow while every action rests on a bound that its error does not point away from.
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable

SATURATION = 0.02
"""An action this close to a bound, as a share of half its range, is saturated: tanh never quite arrives."""


@register_jitable
def is_saturated(action: Any, low: Any, high: Any) -> Any:
    return abs(2.0 * action - (high + low)) >= (1.0 - SATURATION) * (high - low)


@register_jitable
def bound_side(action: Any, low: Any, high: Any) -> Any:
    """1 on the upper bound, -1 on the lower, and 0 between them."""
    return np.copysign(1.0, 2.0 * action - (high + low)) * is_saturated(action, low, high)


@register_jitable
def is_blocked(side: Any, direction: Any, error: Any) -> Any:
    """
    Whether an action can do no more about an error.

    :param direction: 1 if raising the action raises the output, -1 if it lowers it, and 0 if neither.
    """
    return (side != 0.0) & (side * direction * error >= 0.0)


@register_jitable
def integrate(integral: float, error: float, dt: float, limit: float, blocked: bool) -> float:
    """Add one sample. The integral stays within its limit."""
    proposed = min(max(integral + dt * error, -limit), limit)
    return integral if blocked and abs(proposed) > abs(integral) else proposed
