"""
Integrals of the tracking error, with anti-windup by conditional integration.

An integral may not grow while every action rests on a bound that its error does not point away from.
The three rules use only operators, so that export can write the same ones in C and ONNX.
"""

from typing import Any

from signrl_envs.compiling.jit import also_compiled

SATURATION = 0.02
"""An action this close to a bound, as a share of half its range, is saturated: tanh never quite arrives."""


@also_compiled
def bound_side(action: Any, low: Any, high: Any) -> Any:
    """1 on the upper bound, -1 on the lower, and 0 between them."""
    offset = 2.0 * action - (high + low)
    reach = (1.0 - SATURATION) * (high - low)
    return 1.0 * (offset >= reach) - 1.0 * (offset <= -reach)


def is_saturated(action: Any, low: Any, high: Any) -> Any:
    return bound_side(action, low, high) != 0.0


@also_compiled
def is_blocked(side: Any, direction: Any, error: Any) -> Any:
    """
    Whether an action can do no more about an error.

    :param direction: 1 if raising the action raises the output, -1 if it lowers it, and 0 if neither.
    """
    return (side != 0.0) & (side * direction * error >= 0.0)


@also_compiled
def winds_up(blocked: Any, before: Any, after: Any) -> Any:
    return blocked & (abs(after) > abs(before))


@also_compiled
def integrate(integral: float, error: float, dt: float, limit: float, blocked: bool) -> float:
    """Add one sample. The integral stays within its limit."""
    proposed = min(max(integral + dt * error, -limit), limit)
    return integral if winds_up(blocked, integral, proposed) else proposed
