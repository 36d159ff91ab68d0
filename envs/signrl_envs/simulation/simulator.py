"""The memory of several episodes of a plant, and the code that advances them."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from signrl_envs.compiling.compiler import PlantError, compile_plant
from signrl_envs.plant import Plant
from signrl_envs.ranges import limits
from signrl_envs.simulation import transition
from signrl_envs.simulation.calibration import calibrate
from signrl_envs.simulation.equations import as_python
from signrl_envs.simulation.transition import STEP

_CACHE_LINE = 64
LONGEST_EPISODE = 100_000
"""An env cannot see the time limit that wraps it. So a failure is charged as if at least this many steps were left."""


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line, so that no SIMD load straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _CACHE_LINE, np.uint8)
    skip = -raw.ctypes.data % _CACHE_LINE
    return raw[skip : skip + size].view(dtype).reshape(shape)


class Simulation:
    """
    Up to `LANES` episodes of a plant, side by side.

    :param compiled: Whether to run machine code, or the plant's functions as they are written.
        Or the `code` of another simulation of this plant.
    :param settings: Those of another simulation of this plant, to save finding them again.
    """

    def __init__(self, plant: Plant, compiled: Any, settings: bytes | None = None) -> None:
        self.plant = plant
        self.record = aligned_zeros((1,), transition.record_type(plant))
        self.address = self.record.ctypes.data
        self.lanes = SimpleNamespace(**{name: self.record[name][0] for name in self.record.dtype.names or ()})
        self.code: Any = compile_plant(plant) if compiled is True else (compiled or None)
        if self.code is None:
            self._interpret = transition.build(plant, as_python(plant))
        if settings is None:
            self.configure(plant)
        else:  # They are the end of the record, or all of it.
            self.record.view(np.uint8)[-len(settings) :] = np.frombuffer(settings, np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        return Simulation, (self.plant, self.code is not None, self.record.tobytes())

    @property
    def own_sensors(self) -> np.ndarray:
        """Whether each error comes from a sensor of its own, rather than from the measurements."""
        return calibrate(self.plant).wiring.own_sensors

    def configure(self, plant: Plant) -> None:
        """Take on the settings of a plant that has the same functions."""
        lanes = self.lanes
        start = limits("start", plant.start, self.plant.sizes.states)
        found = calibrate(plant)
        self.plant = plant
        lanes.start_range[:] = start
        lanes.params_range[:] = limits("params", list(plant.params.values()))
        lanes.reference_range[:] = 0.0 if callable(plant.reference) else limits("reference", plant.reference)
        lanes.action_range[:] = plant.action_bounds
        lanes.initial_action_range[:] = plant.initial_action_range
        lanes.delay_range[:] = limits("delay", plant.delay, 1)
        lanes.bounces[:] = np.array(found.bounces)[:, None]
        lanes.sensor_noise[:] = found.wiring.noise(plant.noise_levels)
        lanes.output_sensors[:] = np.reshape(found.wiring.outputs, (-1, 3))
        lanes.state_sensors[:] = np.reshape(found.wiring.states, (-1, 3))
        lanes.estimates[:] = (lanes.state_sensors[:, 0] >= 0).any()
        if plant.sizes.integrals:
            lanes.integral_limit[:] = limits("integral_limits", plant.integral_limits, plant.sizes.integrals)[1]
        lanes.direction[:] = found.direction
        lanes.dt[:] = plant.sample_time
        lanes.substeps[:] = found.substeps
        lanes.horizon[:] = max(plant.max_steps, LONGEST_EPISODE)
        lanes.max_cost[:] = found.max_cost
        lanes.crash_cost[:] = found.crash_cost
        lanes.process_noise[:] = 1.0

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
