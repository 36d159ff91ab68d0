"""The steps of a fit, from checked logs to its result."""

import math

import numpy as np

from sb3_signrl.identification import diagnosis
from sb3_signrl.identification.logs import Channel, Log
from sb3_signrl.identification.predictor import Predictor
from sb3_signrl.identification.result import Fit
from sb3_signrl.identification.search import Search
from sb3_signrl.identification.uncertainty import Uncertainty, uncertainty
from sb3_signrl.identification.unknowns import DELAY, Layout, Parameters
from sb3_signrl.identification.validation import Comparison, compare
from signrl_envs import Plant


def estimate(plant: Plant, parameters: Parameters, logs: list[Log], channels: list[Channel], holdout: float) -> Fit:
    layout = Layout(parameters, plant.sizes.states, len(logs), _spread(logs, channels))
    _check_count(layout, logs)
    search = Search(Predictor(plant, channels, layout.spread), layout, logs)
    vector = search.with_likelier_past(search.run())
    doubt = _uncertainty(search, vector)

    delay = vector[layout.delay[0]]
    is_between_samples = abs(delay - round(delay)) > max(3 * math.sqrt(doubt.covariance[-1, -1]), 0.05)
    if search.has_fractions and not is_between_samples:
        before = parameters.values(vector[layout.params])
        vector = search.with_whole_delay(vector)
        # The nearest whole delay may be the wrong one, so the move that it brings is in doubt too.
        move = np.append(parameters.values(vector[layout.params]) - before, 0.0)
        doubt = doubt._replace(covariance=doubt.covariance + np.outer(move, move))

    names = [*parameters.names, DELAY]
    values = np.append(parameters.values(vector[layout.params]), delay)
    notes = []
    if is_between_samples:
        notes.append(f"The dead time is {delay:.2f} samples. The fitted plant has the nearest whole number.")
    if (better := search.better_delay(vector)) is not None:
        notes.append(
            f"A delay of about {better:.0f} sample(s) explains the log far better than the plant's {delay:.0f}. "
            f"Add {DELAY!r} to `params`, and check that inputs[k] was applied after outputs[k] was read."
        )

    whole = compare(search.exact, vector, [0] * len(logs))
    held_out = _held_out(search, vector, holdout) if holdout else None
    signals = [channel.signal.name for channel in channels]
    notes += diagnosis.misfits(signals, search.exact, vector, doubt, whole, held_out or whole)
    undetermined, reasons = diagnosis.undetermined(parameters, values, doubt)
    notes += reasons  # Last, since a wrong model also leaves parameters in doubt.

    is_flat = doubt.flat.any(axis=0)
    covariance = np.where(is_flat | is_flat[:, None], np.nan, doubt.covariance)
    covariance[is_flat, is_flat] = np.inf
    bounds = np.column_stack([[parameters.low, parameters.high], parameters.delay_bounds])
    order = [names.index(name) for name in parameters.order]
    params = {names[i]: round(values[i]) if names[i] == DELAY else float(values[i]) for i in order}
    return Fit(
        plant=plant.replace(**params),
        params=params,
        standard_errors={names[i]: math.sqrt(covariance[i, i]) for i in order},
        covariance=covariance[np.ix_(order, order)],
        undetermined=undetermined,
        initial_states=vector[layout.starts],
        noise=dict(zip(signals, np.exp(vector[layout.sensor]).tolist(), strict=True)),
        notes=tuple(notes),
        _estimates={names[i]: (values[i], bounds[0, i], bounds[1, i]) for i in order},
        _logs=logs,
        _channels=channels,
        _whole=whole,
        _held_out=held_out,
    )


def _uncertainty(search: Search, vector: np.ndarray) -> Uncertainty:
    """In the parameters' own units. The last place is the delay's, which has no error if it is not fitted."""
    layout = search.layout
    wanted = np.concatenate([layout.params, layout.delay[: search.has_fractions]])
    others = np.concatenate([layout.starts.ravel(), search.noise, layout.start_noise])
    found = uncertainty(search.exact, vector, wanted, others)
    slopes = np.append(layout.parameters.slopes(vector[layout.params]), 1.0)
    padding = (0, len(slopes) - len(wanted))
    return found._replace(
        covariance=np.pad(found.covariance, padding) * np.outer(slopes, slopes),
        flat=np.pad(found.flat, [(0, 0), padding]) * slopes,
    )


def _spread(logs: list[Log], channels: list[Channel]) -> np.ndarray:
    outputs = np.concatenate([log.outputs for log in logs])
    for channel, span in zip(channels, np.nanmax(outputs, axis=0) - np.nanmin(outputs, axis=0), strict=True):
        if span == 0:
            raise ValueError(
                f"`outputs` holds one constant value for {channel.signal.name}. Give a log in which it moves, "
                "or set it to NaN."
            )
    return np.nanstd(outputs, axis=0)


def _check_count(layout: Layout, logs: list[Log]) -> None:
    n_values = sum(np.sum(~np.isnan(log.outputs)) for log in logs)
    n_unknowns = len(layout.parameters.order) + layout.starts.size + len(layout.sensor)
    if n_values < 2 * n_unknowns:
        raise ValueError(
            f"`outputs` holds {n_values} values, too few for {n_unknowns} unknowns with the initial state and the "
            f"noise. Give at least {2 * n_unknowns}, or fit fewer `params`."
        )


def _held_out(search: Search, vector: np.ndarray, holdout: float) -> Comparison:
    """Fit again without the end of each log, and compare that model with the end."""
    firsts = [int(len(log.inputs) * (1 - holdout)) for log in search.logs]
    heads = [log.head(first) for log, first in zip(search.logs, firsts, strict=True)]
    return compare(search.exact, search.on(heads).polish(vector, search.model), firsts)
