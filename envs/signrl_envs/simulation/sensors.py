"""
Finds which measurement senses each output, so that one sensor gives both the measurement and the error.

A measurement senses a signal if it is a linear function of it, but for quantising and saturation.
"""

from typing import NamedTuple

import numpy as np

from signrl_envs.simulation.probing import Case, Probe


class Sensor(NamedTuple):
    """The signal reads as scale * measurements[measurement] + offset."""

    measurement: int = -1
    scale: float = 1.0
    offset: float = 0.0


class Wiring(NamedTuple):
    outputs: list[Sensor]
    states: list[Sensor]  # An output with no sensor is computed from the states as these give them.
    needs: np.ndarray  # Whether each output with no sensor depends on each state.

    @property
    def own_sensors(self) -> np.ndarray:
        """Whether each output needs a sensor beyond the measurements."""
        unmeasured = np.array([sensor.measurement < 0 for sensor in self.states], bool)
        unwired = np.array([sensor.measurement < 0 for sensor in self.outputs], bool)
        return (self.needs & unmeasured).any(axis=1) | (unwired & ~self.needs.any(axis=1))

    def noise(self, given: np.ndarray) -> np.ndarray:
        """The noise to add to each measurement and error. An error's own counts only where it inherits none."""
        noise = given.copy()
        measured, errors = np.split(noise, [len(noise) - len(self.outputs)])
        for i, sensor in enumerate(self.outputs):
            if sensor.measurement >= 0:
                measured[sensor.measurement] = measured[sensor.measurement] or errors[i] / abs(sensor.scale)
                errors[i] = 0.0
        noisy = np.array([sensor.measurement >= 0 and measured[sensor.measurement] > 0 for sensor in self.states], bool)
        errors[(self.needs & noisy).any(axis=1) & ~self.own_sensors] = 0.0
        return noise


def find_wiring(probe: Probe) -> Wiring:
    n = probe.plant.sizes
    if not n.errors:
        return Wiring([], [], np.zeros((0, 0), bool))
    cases = [case.at(probe.call("constrain", case)) for case in probe.scattered()]
    outputs = np.array([probe.call("output", case) for case in cases])
    # The second view leaves out a sensor's own uncertain gain or bias, which must then reach the error too.
    views = [_view(probe, cases), _view(probe, [case._replace(p=probe.nominal.p) for case in cases])]
    output_sensors = [_sensor_of(signal, views) for signal in outputs.T]

    needs = np.zeros((n.errors, n.states), bool)
    for i in range(n.states):
        for k in range(1, 9):
            x = list(cases[k].x)
            x[i] = cases[k - 1].x[i]
            needs[:, i] |= np.abs(probe.call("output", cases[k].at(x)) - outputs[k]) > 0
    needs[[sensor.measurement >= 0 for sensor in output_sensors]] = False
    states = np.array([case.x for case in cases])
    state_sensors = [_sensor_of(states[:, i], views) if needs[:, i].any() else Sensor() for i in range(n.states)]
    return Wiring(output_sensors, state_sensors, needs)


def _view(probe: Probe, cases: list[Case]) -> tuple[np.ndarray, np.ndarray]:
    """The measurements in each case, and whether each is quantised: a slight move then leaves it as it is."""
    seen = np.array([probe.call("observe", case) for case in cases])
    nudged = np.array([probe.call("observe", case.at(x * (1 + 1e-11) for x in case.x)) for case in cases])
    return seen, ((seen == nudged) | np.isnan(seen)).mean(axis=0) > 0.9


def _sensor_of(signal: np.ndarray, views: list[tuple[np.ndarray, np.ndarray]]) -> Sensor:
    for seen, quantised in views:
        for i, readings in enumerate(seen.T):
            if line := _line(signal, readings, quantised[i]):
                return Sensor(i, *line)
    return Sensor()


def _line(signal: np.ndarray, readings: np.ndarray, quantised: bool) -> tuple[float, float] | None:
    """The scale and offset that turn the readings into the signal, if any do."""
    finite = np.isfinite(signal) & np.isfinite(readings)
    levels = np.unique(readings[finite])
    if len(levels) < 4:
        return None
    unsaturated = finite & (levels[0] < readings) & (readings < levels[-1])
    signal = signal[unsaturated]
    readings = readings[unsaturated]
    if np.ptp(signal) == 0:
        return None
    slack = 1e-6 * (np.abs(readings) + np.median(np.abs(readings)))
    if quantised:
        slack += 1.1 * np.diff(levels).min()
    if (np.abs(readings - signal) <= slack).all():
        return 1.0, 0.0
    centred = signal - signal.mean()
    slope = centred @ readings / (centred @ centred)
    intercept = readings.mean() - slope * signal.mean()
    if slope == 0 or (np.abs(readings - slope * signal - intercept) > slack).any():
        return None
    if quantised and abs(intercept) <= slack.min():  # A counter of steps starts at zero.
        intercept = 0.0
    return float(1 / slope), float(-intercept / slope)
