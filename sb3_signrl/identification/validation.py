"""Compares a model's simulation with logs."""

from typing import NamedTuple

import numpy as np

from sb3_signrl.identification.likelihood import Likelihood

LOST = 1.5  # Times a signal's spread. A stable model, however poor, is never much further off than the mean is.
FAR = 20.0  # Times the spread. Errors of this size come from a run-away, and not from a poor model.
NEAR = 0.15  # A prediction is worth scoring if it is expected within this share of the spread.


class Comparison(NamedTuple):
    """
    :param predictions: For each log, as [sample][signal].
    :param horizon: The most samples that any prediction looks ahead, or None for a free simulation of the whole log.
    :param firsts: In each log, the first sample that is scored.
    :param percent: For each signal, 100 (1 - root mean square error / standard deviation in the whole logs).
    :param runs_away: Whether a small error in the start grows beyond the signals, even without disturbances.
    :param expected: For each signal, the share of its spread by which noise and gaps alone put a simulation off.
    """

    predictions: list[np.ndarray]
    horizon: int | None
    firsts: list[int]
    percent: np.ndarray
    runs_away: bool
    expected: np.ndarray

    @property
    def method(self) -> str:
        return f"predicted up to {self.horizon} sample{'s' * (self.horizon > 1)} ahead" if self.horizon else "simulated"


def compare(likelihood: Likelihood, vector: np.ndarray, firsts: list[int]) -> Comparison:
    """A plant that runs away or drifts cannot be simulated for long. It is predicted as far ahead as it can be."""
    spread = likelihood.layout.spread
    lengths = [len(log.outputs) for log in likelihood.logs]
    measured = np.concatenate([log.outputs for log in likelihood.logs])

    def is_lost(predicted: np.ndarray, deviations: np.ndarray) -> bool:
        """A nonlinear model may run off to where it is sure of itself, so its errors count as well."""
        return not (_usual(deviations) < LOST * spread).all() or (_rms(measured - predicted) > FAR * spread).any()

    horizon = None
    predicted, deviations = _predict(likelihood, vector, horizon)
    if is_lost(predicted, deviations):
        horizon = 1
        predicted, deviations = _predict(likelihood, vector, horizon)
        allowed = np.maximum(NEAR * spread, 2 * _usual(deviations))
        most_error = 2 * np.maximum(allowed, _rms(measured - predicted))
        while 4 * horizon < max(lengths):
            further = _predict(likelihood, vector, 2 * horizon)
            errors = np.where(further[1] > 2 * allowed, np.nan, measured - further[0])
            if not (_usual(further[1]) < allowed).all() or (_rms(errors) > most_error).any():
                break
            predicted, deviations = further
            horizon *= 2
        predicted[deviations > 2 * allowed] = np.nan  # After a gap, the filter has had nothing to predict from.

    is_late = np.concatenate([np.arange(length) >= first for length, first in zip(lengths, firsts, strict=True)])
    percent = 100 * (1 - _rms((measured - predicted)[is_late]) / spread)

    calm = vector.copy()
    calm[likelihood.layout.process] = -np.inf
    simulated, doubt = _predict(likelihood, calm, None)
    predictions = np.split(predicted, np.cumsum(lengths)[:-1])
    return Comparison(predictions, horizon, firsts, percent, is_lost(simulated, doubt), _rms(doubt) / spread)


def _predict(likelihood: Likelihood, vector: np.ndarray, horizon: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The predictions of all logs end to end, and the standard deviations that the filter expects of them."""
    parts = []
    for i, log in enumerate(likelihood.logs):
        models = likelihood.layout.models(vector[None], i)
        blocks = np.arange(len(log.outputs)) // (horizon or len(log.outputs))
        part = np.empty((2, *log.outputs.shape))
        for parity in range(2 if horizon else 1):  # The filter sees every other block, and predicts those between.
            is_hidden = blocks % 2 == parity
            outputs = np.where(is_hidden[:, None], np.nan, log.outputs)
            shown = log._replace(outputs=outputs, is_blind=log.is_blind & bool(horizon))
            values, deviations, _ = likelihood.predictor(models, shown)
            part[:, is_hidden] = values[0, is_hidden], deviations[0, is_hidden]
        parts.append(part)
    predicted, deviations = np.concatenate(parts, axis=1)
    return predicted, np.where(np.isnan(predicted + deviations), np.inf, deviations)


def _usual(deviations: np.ndarray) -> np.ndarray:
    """For each signal, a deviation that few samples pass."""
    return np.quantile(deviations, 0.8, axis=0, method="higher")


def _rms(errors: np.ndarray) -> np.ndarray:
    """For each signal, over the samples that have an error."""
    return np.sqrt(np.nansum(errors**2, axis=0) / np.sum(~np.isnan(errors), axis=0))
