"""
Extended Kalman filters along one log, many side by side, in machine code.

The simulator takes each step. Its lanes hold every filter's state, and the nudged copies that give the Jacobian.
The filters are the last axis of each array, so the loops over them vectorise.
"""

from typing import Any, NamedTuple

import numpy as np

from signrl_envs.compiling.jit import LANES, inline, jit
from signrl_envs.simulation.transition import STEP


class Lanes(NamedTuple):
    """The fields of a `Simulation` that the filters use."""

    state: np.ndarray
    params: np.ndarray
    action: np.ndarray
    observation: np.ndarray
    output: np.ndarray
    step: np.ndarray
    alive: np.ndarray
    failed: np.ndarray
    start_range: np.ndarray
    params_range: np.ndarray


class Models(NamedTuple):
    """What differs between the filters. The noise levels are variances."""

    params: np.ndarray
    delay: np.ndarray  # In samples, with a fraction.
    start: np.ndarray
    start_noise: np.ndarray
    process_noise: np.ndarray
    sensor_noise: np.ndarray
    gap_noise: np.ndarray  # A factor on the variance of each input that is filled in.
    past_noise: np.ndarray  # The same for the inputs before the log.


class Samples(NamedTuple):
    """A log. Row 0 of `inputs` and `input_variance` stands for all time before it."""

    inputs: np.ndarray
    input_variance: np.ndarray
    input_range: np.ndarray
    outputs: np.ndarray
    is_blind: np.ndarray  # Whether the rig gave no output at all in each sample.


class Readout(NamedTuple):
    """The logged signals are `weights @ [measurements, outputs, states] + offsets`."""

    weights: np.ndarray
    offsets: np.ndarray


class Scales(NamedTuple):
    """How far each state and each signal moves in the logs, and the finite difference in each state."""

    states: np.ndarray
    signals: np.ndarray
    nudges: np.ndarray


class Points(NamedTuple):
    """Where the plant is evaluated, as [entry][point]: all filters' estimates, then each nudge of them all."""

    state: np.ndarray
    params: np.ndarray
    action: np.ndarray
    result: np.ndarray  # The next state, then the logged signals.
    failures: np.ndarray


@jit
def run(
    advance: Any,
    address: int,
    lanes: Lanes,
    models: Models,
    log: Samples,
    readout: Readout,
    scales: Scales,
    predictions: np.ndarray,
    deviations: np.ndarray,
    states: np.ndarray,
) -> np.ndarray:
    """
    Predict each output from those before it. Returns each filter's count of diverged steps, or -1 if the plant raised.

    :param advance: The plant's machine code, which takes the `address` of its simulation.
    :param predictions: Filled in, as [filter][sample][signal]; and so are their standard `deviations`.
    :param states: Filled in with the first filter's estimates.
    """
    n, n_filters = models.start.shape
    n_signals = log.outputs.shape[1]
    n_inputs = log.inputs.shape[1]
    n_causes = n + n_inputs  # Of the next state's uncertainty.
    n_points = (1 + n_causes) * n_filters
    points = Points(
        np.zeros((n, n_points)),
        np.zeros((len(models.params), n_points)),
        np.zeros((n_inputs, n_points)),
        np.zeros((n + n_signals, n_points)),
        np.zeros(n_points),
    )
    for point in range(n_points):
        for i in range(len(models.params)):
            points.params[i, point] = models.params[i, point % n_filters]

    mean = np.zeros((n + n_signals, n_filters))  # Of the state and the signals together.
    covariance = np.zeros((n + n_signals, n + n_signals, n_filters))
    for i in range(n):
        for f in range(n_filters):
            mean[i, f] = models.start[i, f]
            covariance[i, i, f] = models.start_noise[i, f]
    input_noise = np.zeros((n_inputs, n_filters))
    jacobian = np.zeros((n + n_signals, n_causes, n_filters))
    product = np.zeros_like(jacobian)
    gain = np.zeros_like(mean)
    last_seen = mean.copy()
    is_lost = np.zeros(n_filters, np.bool_)

    for k in range(len(log.outputs)):
        is_doubted = k > 0 and _set_inputs(points, models, log, k - 1, input_noise)
        n_active = n_causes if is_doubted else n
        _set_states(points, mean, scales.nudges, n_active)
        if _evaluate(advance, address, lanes, points, readout, k, (1 + n_active) * n_filters):
            return np.full(n_filters, -1.0)
        _linearise(points, scales.nudges, n_active, mean, jacobian)
        for i in range(n):
            for f in range(n_filters):
                covariance[i, i, f] += models.process_noise[i, f]
        _propagate(jacobian, input_noise, n, n_active, product, covariance)
        for j in range(n_signals):
            for f in range(n_filters):
                covariance[n + j, n + j, f] = abs(covariance[n + j, n + j, f]) + models.sensor_noise[j, f]
                predictions[f, k, j] = mean[n + j, f]
                deviations[f, k, j] = np.sqrt(covariance[n + j, n + j, f])
            if not np.isnan(log.outputs[k, j]):
                _correct(n + j, log.outputs[k, j], gain, mean, covariance)
        if log.is_blind[k]:
            _give_up(scales, last_seen, is_lost, mean, covariance)
        else:
            _copy(mean, 0, last_seen, 0, n_filters)
            is_lost[:] = False
        for i in range(n):
            states[k, i] = mean[i, 0]
    return points.failures[:n_filters]


def _inlined(function: Any) -> Any:
    """The steps of `run` allocate nothing, so they need not count references to their many arrays."""
    return inline(function, _nrt=False)


@_inlined
def _set_inputs(points: Points, models: Models, log: Samples, k: int, noise: np.ndarray) -> bool:
    """Apply the delayed input k, and return whether any filter is in doubt of it."""
    n = len(points.state)
    n_inputs, n_filters = noise.shape
    is_doubted = False
    for f in range(n_filters):
        whole = int(models.delay[f])
        share = models.delay[f] - whole  # Of the sample, for which the older input still acts.
        newer = max(k + 1 - whole, 0)
        older = max(newer - 1, 0)
        newer_level = models.gap_noise[f] if newer else models.past_noise[f]
        older_level = models.gap_noise[f] if older else models.past_noise[f]
        for j in range(n_inputs):
            u = log.inputs[newer, j] + share * (log.inputs[older, j] - log.inputs[newer, j])
            for copy in range(1 + n + n_inputs):
                points.action[j, copy * n_filters + f] = u
            variance = (1 - share) ** 2 * newer_level * log.input_variance[newer, j]
            variance += share**2 * older_level * log.input_variance[older, j]
            noise[j, f] = 0.0
            if variance > 0:
                # A chord across the logged range, since a slope says nothing in a dead zone or of a choice.
                low = log.input_range[0, j]
                high = log.input_range[1, j]
                far = low if u - low > high - u else high
                points.action[j, (1 + n + j) * n_filters + f] = far
                noise[j, f] = variance / (far - u) ** 2
                is_doubted = True
    return is_doubted


@_inlined
def _set_states(points: Points, mean: np.ndarray, nudges: np.ndarray, n_causes: int) -> None:
    n_filters = mean.shape[1]
    for i in range(len(nudges)):
        for copy in range(1 + n_causes):
            nudge = nudges[i] if copy == 1 + i else 0.0
            row = points.state[i, copy * n_filters :]
            for f in range(n_filters):
                row[f] = mean[i, f] + nudge


@_inlined
def _copy(source: np.ndarray, first: int, target: np.ndarray, place: int, count: int) -> None:
    for i in range(len(source)):
        taken = source[i, first:]
        given = target[i, place:]
        for lane in range(count):
            given[lane] = taken[lane]


@_inlined
def _evaluate(advance: Any, address: int, lanes: Lanes, points: Points, readout: Readout, k: int, count: int) -> bool:
    """Bring the first `count` points to sample k, and return whether the plant raised an error."""
    for first in range(0, count, LANES):
        n_lanes = min(count - first, LANES)
        if k == 0:
            for lane in range(n_lanes):
                for end in range(2):
                    for i in range(len(points.state)):
                        lanes.start_range[end, i] = points.state[i, first + lane]
                    for i in range(len(points.params)):
                        lanes.params_range[end, i] = points.params[i, first + lane]
                if advance(address, lane, LANES):
                    return True
        else:
            _copy(points.state, first, lanes.state, 0, n_lanes)
            _copy(points.params, first, lanes.params, 0, n_lanes)
            _copy(points.action, first, lanes.action, 0, n_lanes)
            for lane in range(LANES):
                lanes.step[lane] = k - 1
                lanes.alive[lane] = 1.0
            if advance(address, STEP, n_lanes):
                return True
        _copy(lanes.state, 0, points.result, first, n_lanes)
        _read(lanes, readout, points.result[len(points.state) :], first, n_lanes)
        for lane in range(n_lanes):
            points.failures[first + lane] += lanes.failed[lane]
    return False


@_inlined
def _read(lanes: Lanes, readout: Readout, signals: np.ndarray, first: int, n_lanes: int) -> None:
    for j in range(len(signals)):
        signal = signals[j, first:]
        for lane in range(n_lanes):
            signal[lane] = readout.offsets[j]
        column = 0
        for field in (lanes.observation, lanes.output, lanes.state):
            for i in range(len(field)):
                weight = readout.weights[j, column + i]
                for lane in range(n_lanes if weight else 0):
                    signal[lane] += weight * field[i, lane]
            column += len(field)


@_inlined
def _linearise(points: Points, nudges: np.ndarray, n_causes: int, mean: np.ndarray, jacobian: np.ndarray) -> None:
    n_rows, n_filters = mean.shape
    for i in range(n_rows):
        for f in range(n_filters):
            mean[i, f] = points.result[i, f]
        for j in range(n_causes):
            per_nudge = 1 / nudges[j] if j < len(nudges) else 1.0  # An input's noise is in units of its chord.
            nudged = points.result[i, (1 + j) * n_filters :]
            for f in range(n_filters):
                jacobian[i, j, f] = (nudged[f] - mean[i, f]) * per_nudge


@_inlined
def _propagate(
    jacobian: np.ndarray, input_noise: np.ndarray, n: int, n_causes: int, product: np.ndarray, covariance: np.ndarray
) -> None:
    """P = J diag(P, U) J'."""
    n_rows, _, n_filters = jacobian.shape
    for i in range(n_rows):
        for j in range(n):
            for f in range(n_filters):
                product[i, j, f] = jacobian[i, 0, f] * covariance[0, j, f]
            for c in range(1, n):
                for f in range(n_filters):
                    product[i, j, f] += jacobian[i, c, f] * covariance[c, j, f]
        for j in range(n, n_causes):
            for f in range(n_filters):
                product[i, j, f] = jacobian[i, j, f] * input_noise[j - n, f]
    for i in range(n_rows):
        for j in range(i + 1):
            for f in range(n_filters):
                covariance[i, j, f] = product[i, 0, f] * jacobian[j, 0, f]
            for c in range(1, n_causes):
                for f in range(n_filters):
                    covariance[i, j, f] += product[i, c, f] * jacobian[j, c, f]
            for f in range(n_filters if j < i else 0):
                covariance[j, i, f] = covariance[i, j, f]


@_inlined
def _correct(row: int, measured: float, gain: np.ndarray, mean: np.ndarray, covariance: np.ndarray) -> None:
    """Condition on one signal: K = P c / S, x += K e, P -= K c' P. The signal's own row is spent, and left."""
    n_rows, n_filters = mean.shape
    for i in range(n_rows):
        if i == row:
            continue
        for f in range(n_filters):
            gain[i, f] = covariance[row, i, f] / covariance[row, row, f]
            mean[i, f] += gain[i, f] * (measured - mean[row, f])
        for j in range(n_rows):
            for f in range(n_filters):
                covariance[i, j, f] -= gain[i, f] * covariance[row, j, f]


@_inlined
def _give_up(
    scales: Scales, last_seen: np.ndarray, is_lost: np.ndarray, mean: np.ndarray, covariance: np.ndarray
) -> None:
    """
    In a long gap, an unstable model would run to where no measurement could bring it back.

    So a filter that knows less of a signal than its spread waits where it last saw the plant, and doubts every state.
    """
    n = len(scales.states)
    for f in range(len(is_lost)):
        for j in range(len(scales.signals)):
            is_lost[f] |= not covariance[n + j, n + j, f] < scales.signals[j] ** 2
        for i in range(n if is_lost[f] else 0):
            mean[i, f] = last_seen[i, f]
            for j in range(n):
                covariance[i, j, f] = (2 * scales.states[i]) ** 2 if i == j else 0.0
