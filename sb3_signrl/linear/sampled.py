"""The nominal plant as functions of z, which is its state and then its integrals."""

from typing import Any

import numpy as np

from sb3_signrl.linear.systems import StateSpace
from signrl_envs import Plant, PlantError
from signrl_envs.ranges import limits, nominal
from signrl_envs.simulation.agreement import verify_once
from signrl_envs.simulation.derivatives import jacobian
from signrl_envs.simulation.simulator import Simulation

_WORTH_COMPILING = 1000  # States times substeps in an episode. Ten such episodes in Python take as long as compiling.


def machine_code(plant: Plant, settings: bytes) -> Any:
    """The plant compiled and checked, or None if it cannot be."""
    try:
        simulation = Simulation(plant, True, settings)
        verify_once(simulation)
    except PlantError:
        return None
    return simulation.code


class SampledPlant:
    """
    One sample at t = 0, without noise, disturbance or delay.

    :param long_runs: Whether it will play whole episodes, for which a large plant is compiled.
    """

    def __init__(self, plant: Plant, long_runs: bool = False) -> None:
        self.plant = plant
        self.n = plant.sizes
        self.low, self.high = plant.action_bounds
        self.span = self.high - self.low
        self.middle = (self.low + self.high) / 2
        quiet = plant.replace(delay=0, sensor_noise=0.0, max_cost=1e30)
        self._limited = Simulation(quiet, compiled=False)
        settings = self._limited.settings()
        self._unlimited = Simulation(quiet.replace(failed=None, done=None), False, settings)
        if long_runs and self.n.states * plant.max_steps * self._limited.lanes.substeps[0] >= _WORTH_COMPILING:
            self._limited.code = machine_code(quiet, settings)
        for simulation in (self._limited, self._unlimited):
            simulation.lanes.process_noise[:] = 0.0
            simulation.advance(lane=0)
        self.reference = self._unlimited.lanes.reference[:, 0].copy()
        self.integral_limits = self._unlimited.lanes.integral_limit
        self.centre = np.append(nominal("start", plant.start), np.zeros(self.n.integrals))
        # Off centre, as an unstable loop may balance exactly on it.
        self.start = np.append((0.25, 0.75) @ limits("start", plant.start), np.zeros(self.n.integrals))
        self.periods = np.array([self._period(i) for i in range(self.n.states)] + [0.0] * self.n.integrals)

    def pin(self, params: Any, reference: Any) -> None:
        """Move to other parameters and another constant set-point, with the same substeps."""
        self.reference = np.array(reference, float)
        for simulation in (self._limited, self._unlimited):
            simulation.lanes.params_range[:] = params
            simulation.lanes.reference_range[:] = reference
            simulation.advance(lane=0)

    def observe(self, z: np.ndarray) -> np.ndarray:
        lanes = self._limited.lanes
        lanes.start_range[:] = z[: self.n.states]
        self._limited.advance(lane=0)
        return np.concatenate([lanes.observation[: self.n.measurements + self.n.errors, 0], z[self.n.states :]])

    def errors(self, z: np.ndarray) -> np.ndarray:
        return self.observe(z)[self.n.measurements :][: self.n.errors]

    def step(self, z: np.ndarray, u: np.ndarray) -> np.ndarray:
        """The next z, whether or not the episode would end."""
        return self._past_limits(z, u)[0]

    def play(self, z: np.ndarray, u: np.ndarray) -> np.ndarray | None:
        """The next z, or None if the episode ends."""
        z = self._advance(self._limited, z, u)
        return z if self._limited.lanes.alive[0] else None

    def cost(self, z: np.ndarray, u: np.ndarray) -> float:
        return self._past_limits(z, u)[1]

    def difference(self, z: np.ndarray, other: np.ndarray) -> np.ndarray:
        """z - other, with wrapped states taken the short way round."""
        turns = np.round((z - other) / np.where(self.periods > 0, self.periods, np.inf))
        return z - other - turns * self.periods

    def scale(self, z: np.ndarray, u: np.ndarray) -> np.ndarray:
        """How far a push of a tenth of each action's range moves each entry of z. It follows the plant's units."""
        pushes = np.diag(np.where(u > self.middle, -0.1, 0.1) * self.span)
        ends = np.array([z] * (1 + len(u)))
        scale = np.zeros(len(z))
        for step in range(max(10, len(z))):
            ends = np.array([self.step(end, action) for end, action in zip(ends, [u, *(u + pushes)], strict=True)])
            moved = np.abs(self.difference(ends[1:], ends[0])).max(axis=0)
            scale = np.fmax(scale, moved * ((step < 10) | (scale == 0)))
        scale = np.maximum(scale, 1e-3 * np.abs(z))
        # What no action moves has no scale of its own.
        return np.where(scale > 1e-12 * scale.max(), scale, 1.0)

    def slopes(self, z: np.ndarray, u: np.ndarray, scale: np.ndarray) -> tuple[StateSpace, bool]:
        """The system from the action to the observation, and whether it holds a quantiser."""
        n = len(z)
        following = self.step(z, u)

        def step(point: np.ndarray) -> np.ndarray:
            # Unwrapped, and at its own size, which tells `jacobian` how much rounding to expect.
            return following + self.difference(self.step(point[:n], point[n:]), following)

        ab, plant_quantised = jacobian(step, np.append(z, u), np.append(scale, self.span / 2))
        c, sensor_quantised = jacobian(self.observe, z, scale)
        system = StateSpace(ab[:, :n], ab[:, n:], c, np.zeros((len(c), len(u))), self.plant.sample_time)
        return system, plant_quantised or sensor_quantised

    def _past_limits(self, z: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, float]:
        """The next z and the cost. Only a sample that ends the episode needs the plant without its limits."""
        for simulation in (self._limited, self._unlimited):
            following = self._advance(simulation, z, u)
            if simulation.lanes.alive[0]:
                break
        return following, -float(simulation.lanes.reward[0])

    def _advance(self, simulation: Simulation, z: np.ndarray, u: np.ndarray) -> np.ndarray:
        lanes = simulation.lanes
        lanes.state[:, 0] = z[: self.n.states]
        lanes.integral[:, 0] = z[self.n.states :]
        lanes.action[:, 0] = u
        lanes.applied[:, 0] = u
        lanes.alive[0] = 1.0
        lanes.total[0] = lanes.step[0] = lanes.failed[0] = 0.0
        simulation.advance()
        return np.concatenate([lanes.state[:, 0], lanes.integral[:, 0]])

    def _period(self, i: int) -> float:
        """The length after which a state wraps, in `constrain` or in `step`; or 0."""
        if not (self.plant.constrain or self.plant.step):
            return 0.0
        axis = np.eye(len(self.start))[i]

        def after(shift: float) -> float:
            return float(self.step(self.start + shift * axis, self.middle)[i])

        near = 0.0
        for far in 2.0 ** np.arange(-10, 24):
            if after(far) < after(near):
                break
            near = far
        else:
            return 0.0
        for _ in range(45):
            middle = (near + far) / 2
            if after(middle) < after(near):
                far = middle
            else:
                near = middle
        jump = after(near) - after(far)
        beyond = far + jump / 4
        repeats = abs(after(beyond) - after(beyond - jump)) < 1e-6 * jump
        return jump if jump > 1e-6 and repeats else 0.0
