"""Estimates a plant's parameters from logs, by the prediction-error method on its compiled simulator."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from sb3_signrl.checks import check_number
from sb3_signrl.identification.estimation import estimate
from sb3_signrl.identification.logs import read_logs
from sb3_signrl.identification.result import Fit
from sb3_signrl.identification.unknowns import Parameters, Wanted
from signrl_envs import Plant

__all__ = ["Fit", "fit"]


def fit(
    plant: Plant,
    inputs: Any,
    outputs: Any,
    params: Wanted = None,
    *,
    signals: Sequence[str] | None = None,
    holdout: float = 0.25,
) -> Fit:
    """
    Estimate the plant's parameters, and the state at the start of each log.

    A log has a row for each sample, `dt` apart, and NaN in any gap. `inputs[k]` is applied after `outputs[k]` is read,
    so it first shows in `outputs[k + 1]`. There may be one more output than inputs.

    :param plant: Its equations, with a guess for each parameter. A `Uniform` counts as its middle.
    :param inputs: The commands, before the delay: an array, Series or DataFrame. Or a list of them, one for each log.
    :param outputs: The measurements in the same form: what `observe` returns, which by default is the state.
    :param params: The names to fit, among which may be "delay". By default all of `plant.params`.
        Or a dict from each name to a guess, to a `Uniform` that bounds it, or to None.
    :param signals: The name of the measurement, output or state in each column of `outputs`, if they are not the
        measurements and the columns do not have these names.
    :param holdout: The share at the end of each log on which a model is scored that was fitted to the rest.
        The estimates that are returned use all of the logs.
    """
    if not isinstance(plant, Plant):
        raise ValueError(f"`plant` is {plant!r}. Give a Plant. That of an env is `env.unwrapped.plant`.")
    check_number("holdout", holdout, highest=0.5)
    parameters = Parameters(plant, params)
    logs, channels = read_logs(plant, inputs, outputs, signals)
    with np.errstate(all="ignore"):  # The search tries models that diverge.
        found = estimate(plant, parameters, logs, channels, holdout)
    for note in found.notes:
        warnings.warn(note, stacklevel=2)
    return found
