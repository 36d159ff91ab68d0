"""Compares a model's simulation with logs."""

from typing import NamedTuple

import numpy as np

from sb3_signrl.identification.likelihood import Likelihood

LOST = 1.5  # Times a signal's spread. A stable model, however poor, is never much further off than the mean is.


class Comparison(NamedTuple):
    """
    :param predictions: For each log, as [sample][signal].
    :param horizon: The most samples that any prediction looks ahead, or None for a free simulation of the whole log.
    :param firsts: In each log, the first sample that is scored.
    :param percent: For each signal, 100 (1 - root mean square error / standard deviation in the whole logs).
    :param runs_away: Whether a small error in the start grows beyond the signals, even without disturbances.
    """

    predictions: list[np.ndarray]
    horizon: int | None
    firsts: list[int]
    percent: np.ndarray
    runs_away: bool

    @property
    def method(self) -> str:
        return f"predicted up to {self.horizon} sample{'s' * (self.horizon > 1)} ahead" if self.horizon else "simulated"


def compare(likelihood: Likelihood, vector: np.ndarray, firsts: list[int]) -> Comparison:
    """A plant that runs away or drifts cannot be simulated for long. It is predicted as far ahead as it can be."""
    spread = likelihood.layout.spread
    horizon = None
    predictions, doubt = _predict(likelihood, vector, horizon)
    if not (doubt < LOST * spread).all():
        horizon = 1
        predictions, least = _predict(likelihood, vector, horizon)
        while 4 * horizon < max(map(len, predictions)):
            further, doubt = _predict(likelihood, vector, 2 * horizon)
            if not (doubt < np.maximum(0.2 * spread, 2 * least)).all():
                break
            predictions = further
            horizon *= 2

    scored = zip(likelihood.logs, predictions, firsts, strict=True)
    pairs = np.concatenate([np.array([log.outputs, predicted])[:, first:] for log, predicted, first in scored], axis=1)
    is_measured = ~np.isnan(pairs[0])
    squares = np.where(is_measured, pairs[0] - pairs[1], 0.0) ** 2
    percent = 100 * (1 - np.sqrt(squares.sum(axis=0) / is_measured.sum(axis=0)) / spread)
    calm = vector.copy()
    calm[likelihood.layout.process] = -np.inf
    runs_away = not (_predict(likelihood, calm, None)[1] < LOST * spread).all()
    return Comparison(predictions, horizon, firsts, percent, runs_away)


def _predict(likelihood: Likelihood, vector: np.ndarray, horizon: int | None) -> tuple[list[np.ndarray], np.ndarray]:
    """The predictions, and the standard deviation that the filter expects of each signal's."""
    predictions = []
    variances = []
    for i, log in enumerate(likelihood.logs):
        models = likelihood.layout.models(vector[None], i)
        blocks = np.arange(len(log.outputs)) // (horizon or len(log.outputs))
        predicted = np.empty_like(log.outputs)
        for parity in range(2 if horizon else 1):  # The filter sees every other block, and predicts those between.
            is_hidden = blocks % 2 == parity
            found = likelihood.predictor(
                models, log._replace(outputs=np.where(is_hidden[:, None], np.nan, log.outputs))
            )
            predicted[is_hidden] = found.values[0, is_hidden]
            variances.append(np.where(np.isnan(found.values), np.inf, found.deviations**2)[0, is_hidden])
        predictions.append(predicted)
    return predictions, np.sqrt(np.concatenate(variances).mean(axis=0))
