"""A block of lanes and the code that advances it."""

import functools
import math
import weakref
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from signrl_envs import transition
from signrl_envs.compiler import UNCOMPILED, PlantError, compile_plant
from signrl_envs.interpreter import interpreted
from signrl_envs.plant import Plant
from signrl_envs.ranges import limits
from signrl_envs.transition import STEP

_PROBE_LANES, _PROBE_STEPS = 4, 200
_verified: weakref.WeakSet[Any] = weakref.WeakSet()


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line, so that no SIMD load straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    skip = -raw.ctypes.data % 64
    return raw[skip : skip + size].view(dtype).reshape(shape)


class Simulation:
    """
    Up to `LANES` episodes of a plant, side by side.

    :param compiled: Whether to run machine code, or the plant's functions as they are written.
        Or the `code` of another simulation of this plant.
    """

    def __init__(self, plant: Plant, compiled: Any, record: np.ndarray | None = None) -> None:
        self.plant, self._estimated_for = plant, ""
        self.record = aligned_zeros((1,), transition.record_type(plant))
        self.address = self.record.ctypes.data
        self.lanes = SimpleNamespace(**{name: self.record[name][0] for name in self.record.dtype.names or ()})
        self.code: Any = compile_plant(plant) if compiled is True else compiled or None
        if self.code is None:
            functions = {role: interpreted(function, role) for role, function in plant.functions.items()}
            self._interpret = transition.build(plant, functions, lambda function: function)
        if record is None:
            self.configure(plant)
        else:
            self.record[:] = record

    def __reduce__(self) -> tuple[Any, ...]:
        return Simulation, (self.plant, self.code is not None, self.record)

    def configure(self, plant: Plant) -> None:
        """Take on the settings of a plant that has the same functions."""
        lanes, sizes = self.lanes, plant.sizes
        start = limits("start", plant.start, self.plant.sizes.states)
        max_cost = plant.max_cost or estimate_max_cost(plant)
        self.plant = plant
        lanes.start_range[:] = start
        lanes.params_range[:] = limits("params", list(plant.params.values()))
        lanes.reference_range[:] = 0.0 if callable(plant.reference) else limits("reference", plant.reference)
        lanes.action_range[:] = plant.action_bounds
        lanes.delay_range[:] = limits("delay", plant.delay, 1)
        lanes.sensor_noise[:] = limits("sensor_noise", plant.sensor_noise, len(lanes.sensor_noise))[1]
        if sizes.integrals:
            lanes.integral_limit[:] = limits("integral_limits", plant.integral_limits, sizes.integrals)[1]
        lanes.dt[:], lanes.substeps[:] = plant.sample_time, plant.substeps
        lanes.horizon[:], lanes.max_cost[:], lanes.process_noise[:] = plant.max_steps, max_cost, 1.0

    def refresh(self, fingerprint: str) -> None:
        """Estimate `max_cost` again if the plant's functions or their globals may have been edited."""
        if self.plant.max_cost is None and fingerprint != self._estimated_for:
            self.lanes.max_cost[:], self._estimated_for = estimate_max_cost(self.plant), fingerprint

    def settings(self) -> bytes:
        """All that `configure` sets."""
        return self.record.view(np.uint8)[self.record.dtype.fields["start_range"][1] :].tobytes()  # type: ignore[index]

    def advance(self, lane: int = STEP, n_lanes: int = 1) -> None:
        """Take a step in the first `n_lanes` lanes, or start the given lane from its seed."""
        if self.code is None:
            with np.errstate(all="ignore"):
                self._interpret(self.lanes, lane, n_lanes)
        elif self.code.ctypes(self.address, lane, n_lanes):
            raise raised_in_machine_code()


def raised_in_machine_code() -> PlantError:
    return PlantError(
        "One of the plant's functions raised an error, such as an index out of range. "
        'To see its traceback, pass backend="episodes" to SIGNRL.'
    )


def _probe(simulation: Simulation, n_steps: int) -> Iterator[int]:
    """Set random actions, held for longer in each lane, and yield what the caller is to `advance`."""
    lanes, rng = simulation.lanes, np.random.default_rng(0)
    low, high = simulation.plant.action_bounds
    lanes.seed[:] = np.arange(len(lanes.seed))
    yield from range(_PROBE_LANES)
    for step in range(n_steps):
        for lane in range(_PROBE_LANES):
            if step % 6**lane == 0:
                action = np.clip(rng.uniform(1.2 * low - 0.2 * high, 1.2 * high - 0.2 * low), low, high)
                lanes.action[:, lane] = action.round() if isinstance(simulation.plant.actions, int) else action
        if lanes.alive.any():
            yield STEP


def estimate_max_cost(plant: Plant) -> float:
    """A hundred times the worst cost of a step under random actions, leaving out runs that blow up."""
    simulation = Simulation(plant.replace(max_cost=1e100), compiled=False)
    lanes, n_steps = simulation.lanes, min(plant.max_steps, 5 * _PROBE_STEPS)
    costs = []
    for lane in _probe(simulation, n_steps):
        simulation.advance(lane, _PROBE_LANES)
        costs.append(np.abs(lanes.reward[lanes.failed == 0]).max())
    early = max(costs[: _PROBE_LANES + 5 + n_steps // 20]) or math.inf
    # The upper bound keeps the penalty within float32, in which SB3 stores rewards.
    return min(100 * min(max(costs), 10 * early) or 1.0, 1e36 / plant.max_steps)


def verify_once(compiled: Simulation) -> None:
    """Raise a `PlantError` unless each compiled step of a few episodes gives what Python gives."""
    if compiled.code in _verified:
        return
    python = Simulation(compiled.plant, compiled=False, record=compiled.record)
    signals = {"state": "the next state", "reward": "the reward", "alive": "the end", "observation": "the observation"}
    close = functools.partial(np.allclose, rtol=1e-7, equal_nan=True)
    for lane in _probe(compiled, min(compiled.plant.max_steps, _PROBE_STEPS)):
        python.record[:] = compiled.record
        python.advance(lane, _PROBE_LANES)
        compiled.advance(lane, _PROBE_LANES)
        for name, meaning in signals.items():
            expected, found = (getattr(s.lanes, name)[..., :_PROBE_LANES] for s in (python, compiled))
            if not close(found, expected, atol=1e-12 * np.abs(np.nan_to_num(expected)).max()):
                raise PlantError(
                    f"Compiled, this plant gives another value for {meaning} at step {python.lanes.step.max():.0f}: "
                    f"{found.T.tolist()} instead of {expected.T.tolist()}. {UNCOMPILED}"
                )
    _verified.add(compiled.code)
