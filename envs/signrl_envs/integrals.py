"""Integrals of the tracking error, with anti-windup."""

from typing import Any

from numba.extending import register_jitable

SATURATION = 0.02
"""An action this close to a bound, as a share of half its range, is saturated: tanh never quite arrives."""


@register_jitable
def is_saturated(action: Any, low: Any, high: Any) -> Any:
    return abs(2.0 * action - (high + low)) >= (1.0 - SATURATION) * (high - low)


@register_jitable
def integrate(integral: float, error: float, dt: float, limit: float, saturated: bool) -> float:
    """Add one sample. The integral stays within its limit, and does not grow while every action is saturated."""
    proposed = min(max(integral + dt * error, -limit), limit)
    return integral if saturated and abs(proposed) > abs(integral) else proposed
