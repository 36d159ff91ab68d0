"""
PID loops with two degrees of freedom, after Åström and Hägglund. Loop i takes output i to its set-point with action i.

`pid_step` is the discrete form. It uses only operators and `if_greater`, so export can write it in C and ONNX.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sb3_signrl.controllers.base import Frame, law
from sb3_signrl.controllers.heads import Head, on_bound
from sb3_signrl.controllers.simd import double, if_greater, inline, load, store
from sb3_signrl.controllers.tuned import FINEST, Tuned, sinh
from signrl_envs.compiling.jit import inline as inline_exactly

NAMES = ("kp", "ki", "kd", "filter_time", "set_point_weight")  # The weights of one loop.
KP, KI, KD, FILTER_TIME, SET_POINT_WEIGHT = range(5)
N_WEIGHTS = len(NAMES)
N_MEMORY = 5  # For one loop.

# Unbounded, ki and kd are searched as multiples of kp, and all in samples, so that no unit of the plant's matters.
_FINEST_RATIOS = {KI: 1e-4, KD: 0.5}
_COORDINATES = {KI: (5.0, 1.5), KD: (1.5, 1.5), FILTER_TIME: (0.5, 1.5)}  # Origin and unit.


class Loops(NamedTuple):
    """The arrays have an entry for each loop. Its output is scale * observation[measurement] + offset."""

    error: np.ndarray  # Its place in the observation.
    measurement: np.ndarray
    scale: np.ndarray
    offset: np.ndarray
    initial_action: np.ndarray
    dt: float


def make_pid_step(if_greater: Callable[..., Any]) -> Callable[..., Any]:
    """
    The step's local variables keep their names in the exported C.

    :param if_greater: From (a, b, yes, no), `yes` where a > b and `no` elsewhere.
    """

    def pid_step(y: Any, e: Any, gains: Any, memory: Any, u0: Any, low: Any, high: Any, dt: Any) -> Any:
        """From the measured output and the error, the action and the next memory."""
        kp, ki, kd, filter_time, weight = gains
        started, integral, lost, y_before, slope = memory
        unweighted = kp * (1.0 - weight)
        i_term = if_greater(started, 0.5, integral, u0 + unweighted * y)  # As if it had been at rest.
        y_last = if_greater(started, 0.5, y_before, y)
        next_slope = (filter_time * slope + (y - y_last)) / (filter_time + dt)
        wanted = kp * e + (i_term - unweighted * (y + e)) - kd * next_slope
        u = if_greater(wanted, high, high, if_greater(low, wanted, low, wanted))
        increment = ki * dt * e
        change = if_greater(increment * (wanted - u), 0.0, 0.0, increment) + lost  # Anti-windup.
        next_integral = i_term + change
        # The rounding is carried forward, so that small errors still add up in float32.
        return u, (started * 0.0 + 1.0, next_integral, change - (next_integral - i_term), y, next_slope)

    return pid_step


class Pid(Tuned):
    structure: Loops
    template = "pid.c.jinja"

    @property
    def n_memory(self) -> int:
        return N_MEMORY * self.n_actions

    def unbounded(self, i: int) -> tuple[float, float]:
        is_ratio = i % N_WEIGHTS == FILTER_TIME or self._is_ratio(i)
        return _COORDINATES[i % N_WEIGHTS] if is_ratio else super().unbounded(i)

    def centre(self, weights: np.ndarray) -> None:
        coordinates = weights.astype(float)
        super().centre(weights)
        for i, bounds in enumerate(self.bounds):
            if self._is_ratio(i):
                weights[:, i] = self._ratio_unit(weights, i) * sinh(coordinates[:, i])
            elif i % N_WEIGHTS == FILTER_TIME and not bounds:
                weights[:, i] = self.structure.dt * np.abs(sinh(coordinates[:, i]))

    def uncentre(self, weights: np.ndarray) -> None:
        values = weights.astype(float)
        super().uncentre(weights)
        for i, bounds in enumerate(self.bounds):
            if self._is_ratio(i):
                weights[:, i] = np.arcsinh(values[:, i] / self._ratio_unit(values, i))
            elif i % N_WEIGHTS == FILTER_TIME and not bounds:
                weights[:, i] = np.arcsinh(values[:, i] / self.structure.dt)

    def _is_ratio(self, i: int) -> bool:
        return i % N_WEIGHTS in (KI, KD) and not self.bounds[i] and self.bounds[i - i % N_WEIGHTS] != [0.0, 0.0]

    def _ratio_unit(self, weights: np.ndarray, i: int) -> np.ndarray:
        role = i % N_WEIGHTS
        kp = weights[:, i - role].astype(float)
        time = 1 / self.structure.dt if role == KI else self.structure.dt
        return np.where(kp == 0, FINEST, kp) * _FINEST_RATIOS[role] * time

    def tuned(self, weights: np.ndarray) -> dict[str, Any]:
        values = self.values(weights)
        return {name: values[i] if self.n_actions == 1 else values[i::N_WEIGHTS] for i, name in enumerate(NAMES)}

    def graph(self, g: Any, weights: np.ndarray, inputs: Any, memory: Any) -> tuple[Any, Any]:
        """All loops at once, so the memory is [entry][loop]. A sensor's offset changes no action, and is left out."""
        loops = self.structure
        y = g("Gather", inputs, loops.measurement, axis=1) * loops.scale
        e = g("Gather", inputs, loops.error, axis=1)
        gains = weights.reshape(self.n_actions, N_WEIGHTS).T
        entries = g.split(memory, [self.n_actions] * N_MEMORY)
        pid_step = make_pid_step(g.if_greater)
        u, entries = pid_step(y, e, gains, entries, loops.initial_action, self.head.low, self.head.high, loops.dt)
        return u, g("Concat", *entries, axis=1)


_pid_step = inline_exactly(make_pid_step(if_greater))


@inline
def _five(field: np.ndarray, first: int) -> tuple[Any, ...]:
    return (
        double(load(field, first)),
        double(load(field, first + 1)),
        double(load(field, first + 2)),
        double(load(field, first + 3)),
        double(load(field, first + 4)),
    )


@law(Loops)
def _step(structure: Loops, head: Head, frame: Frame) -> Any:
    loops = structure
    saturated = if_greater(load(frame.observation, 0), 0.0, 0.0, 0.0)
    for i in range(len(loops.error)):
        y = loops.scale[i] * load(frame.observation, loops.measurement[i]) + loops.offset[i]
        e = load(frame.observation, loops.error[i])
        gains = _five(frame.weights, N_WEIGHTS * i)
        memory = _five(frame.memory, N_MEMORY * i)
        u, memory = _pid_step(y, e, gains, memory, loops.initial_action[i], head.low[i], head.high[i], loops.dt)
        for j in range(N_MEMORY):
            store(frame.memory, N_MEMORY * i + j, memory[j])
        store(frame.action, i, u)
        saturated = saturated + on_bound(head, i, u)
    return saturated
