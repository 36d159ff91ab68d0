"""Runs the Kalman filters on a plant's compiled simulator."""

import ctypes
from typing import NamedTuple

import numpy as np

from sb3_signrl.identification import gaps, kalman
from sb3_signrl.identification.logs import Channel, Log
from sb3_signrl.identification.readout import readout_of
from signrl_envs import Plant, PlantError
from signrl_envs.compiling.compiler import UNCOMPILED
from signrl_envs.plant import no_cost
from signrl_envs.ranges import nominal
from signrl_envs.simulation.simulator import Simulation

_ADVANCE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
_NUDGE = 1e-4  # As a share of each state's scale.
_WIDE_NUDGE = 0.1
_MOST_DIVERGED = 0.02  # The share of samples in which noise may carry the estimate out of the equations' domain.


class Prediction(NamedTuple):
    """As [model][sample][signal]. The values of a model that diverges are NaN."""

    values: np.ndarray
    deviations: np.ndarray
    states: np.ndarray  # The first model's, as [sample][state].


class Predictor:
    """Predicts each output of a log from the outputs and inputs before it."""

    def __init__(self, plant: Plant, channels: list[Channel], spread: np.ndarray) -> None:
        self.plant = plant
        self._spread = spread
        bare = _bare(plant)
        try:
            self._simulation = Simulation(bare, compiled=True)
        except PlantError as error:
            raise PlantError(str(error).replace(UNCOMPILED, "`fit` needs a plant that compiles.")) from None
        self._simulation.lanes.process_noise[:] = 0.0
        self._lanes = kalman.Lanes(*(getattr(self._simulation.lanes, name) for name in kalman.Lanes._fields))
        self._advance = _ADVANCE(self._simulation.code.address)
        self._readout = readout_of(bare, channels)
        self.substeps = plant.substeps or 1
        self.has_jumps = False  # As dry friction gives. Finite differences must then be wide enough to average them.
        start = np.abs(nominal("start", plant.start))
        self.scale = np.where(start > 0, start, 1.0)  # How far each state moves. The search revises it.

    def prepare(self, log: Log) -> kalman.Samples:
        filled, variance = np.transpose([gaps.fill(u) for u in log.inputs.T], (1, 2, 0))
        inputs = np.vstack([self.plant.initial_action_range.mean(axis=0), filled])
        ends = np.array([inputs.min(axis=0), inputs.max(axis=0)])
        return kalman.Samples(
            inputs=np.ascontiguousarray(inputs.round() if isinstance(self.plant.actions, int) else inputs),
            input_variance=np.ascontiguousarray(np.vstack([np.ptp(ends, axis=0) ** 2, variance])),
            input_range=ends,
            outputs=np.ascontiguousarray(log.outputs),
            is_blind=np.isnan(log.outputs).all(axis=1),
        )

    def __call__(self, models: kalman.Models, log: kalman.Samples) -> Prediction:
        shape = (len(models.delay), *log.outputs.shape)
        found = Prediction(np.empty(shape), np.empty(shape), np.empty((len(log.outputs), len(self.scale))))
        self._simulation.lanes.substeps[:] = self.substeps
        scales = kalman.Scales(self.scale, self._spread, self.scale * (_WIDE_NUDGE if self.has_jumps else _NUDGE))
        address = self._simulation.address
        diverged = kalman.run(self._advance, address, self._lanes, models, log, self._readout, scales, *found)
        if diverged[0] < 0:
            raise PlantError(
                "One of the plant's functions raised an error, such as an index out of range. "
                "To see its traceback, step `plant.make()` with the logged inputs."
            )
        found.values[diverged > _MOST_DIVERGED * len(log.outputs)] = np.nan
        return found


def _bare(plant: Plant) -> Plant:
    """The equations and sensors alone: a log goes on where an episode would end. The filter delays the inputs."""
    return plant.replace(
        cost=no_cost,
        reward=None,
        failed=None,
        done=None,
        specs=(),
        reference=plant.reference if callable(plant.reference) else nominal("reference", plant.reference),
        integral_limits=None,
        observation_bounds=None,
        sensor_noise=0.0,
        delay=0,
        substeps=1,  # With these two given, the simulation does not survey the plant at its guessed parameters.
        max_cost=1.0,
    )
