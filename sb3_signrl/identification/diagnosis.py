"""Says in words what the logs cannot tell, and what is suspect in a fit."""

import numpy as np

from sb3_signrl.identification.likelihood import Likelihood
from sb3_signrl.identification.uncertainty import Uncertainty
from sb3_signrl.identification.unknowns import DELAY, Parameters
from sb3_signrl.identification.validation import Comparison

VAGUE = 0.5  # A standard error of this share of a parameter's size tells next to nothing.
POOR_FIT = 50.0  # Percent.
FAIR_FIT = 80.0  # A lower one is suspect too, unless gaps in the inputs explain it.
OUTLIER = 8.0  # Standard deviations.
EXACT = 1e-4  # Errors below this share of a signal are those of rounding and integration.

_CHECK = "check the equations, the units, any offset, and the parameters that are not fitted."


def undetermined(parameters: Parameters, values: np.ndarray, doubt: Uncertainty) -> tuple[tuple[str, ...], list[str]]:
    """The parameters that the logs cannot tell, and a sentence for each group of them. The delay comes last."""
    names = [*parameters.names, DELAY]
    covariance, flat, _ = doubt
    # An estimate near 0 is well determined if its error is small against the size that was to be expected.
    expected = np.append(parameters.size * np.where(parameters.has_size, 0.2, 20.0), 10.0)
    sizes = np.maximum(np.abs(values), expected)
    is_flat = flat.any(axis=0)
    notes = [_trade(names, values, direction, "has no effect on any prediction") for direction in flat]

    errors = np.sqrt(np.diag(covariance))
    is_vague = (errors > VAGUE * sizes) & ~is_flat
    left = is_vague.copy()
    while left.any():
        i = np.argmax(errors / sizes * left)
        group = is_vague & (np.abs(covariance[i]) > 0.95 * errors[i] * errors)
        notes.append(_trade(names, values, covariance[i] * group, "has less effect than the noise"))
        left &= ~group
    return tuple(name for name, flag in zip(names, is_flat | is_vague, strict=True) if flag), notes


def _trade(names: list[str], values: np.ndarray, direction: np.ndarray, effect: str) -> str:
    places = np.flatnonzero(direction)
    group = [names[i] for i in places]
    if len(group) == 1:
        return (
            f"{group[0]} cannot be told from the data: it {effect}. "
            "Leave it out of `params`, or add a log in which it matters."
        )
    shares = direction[places] / values[places]
    shares /= shares[0]
    if np.allclose(2 * shares, np.round(2 * shares), atol=0.02) and np.abs(shares).min() > 0.4:  # A power law.
        amounts = [f"{share:+.2g}%" for share in shares]
    else:
        step = 10 ** np.round(np.log10(0.01 * abs(values[places[0]]) or 1.0))
        amounts = [f"{move:+.3g}" for move in direction[places] / direction[places[0]] * step]
    changes = [f"{name} by {amount}" for name, amount in zip(group, amounts, strict=True)]
    return (
        f"{_listed(group)} cannot be told apart: changing {_listed(changes)} {effect}. "
        "Leave one that you know out of `params`, or log another signal."
    )


def _listed(items: list[str]) -> str:
    return f"{', '.join(items[:-1])} and {items[-1]}"


def misfits(
    signals: list[str],
    likelihood: Likelihood,
    vector: np.ndarray,
    doubt: Uncertainty,
    whole: Comparison,
    held_out: Comparison,
) -> list[str]:
    """What is suspect in the predictions."""
    layout = likelihood.layout
    noise_shares = np.exp(vector[layout.sensor]) / layout.spread
    errors, deviations = likelihood.errors(vector[None])[0]
    notes = []
    if whole.horizon and not whole.runs_away:
        notes.append(
            "The model follows the log only with the help of large disturbances, so it is scored "
            f"{whole.horizon} sample(s) ahead. If the rig had none, {_CHECK}"
        )
    for j, name in enumerate(signals):
        is_own = likelihood.columns == j
        is_exact = np.median(deviations[is_own]) < EXACT
        poor = min(POOR_FIT, 100 * (1 - 2 * noise_shares[j]))  # Noise lowers the fit too, through no fault of a model.
        poor = max(poor, min(FAIR_FIT, 100 * (1 - 3 * whole.expected[j])))
        if not whole.percent[j] >= poor or (doubt.whiteness[j] < 0.5 and not is_exact):
            notes.append(
                f"The model does not explain {name} down to white noise; its fit is {whole.percent[j]:.0f}%. "
                f"Look at `plot()`, and {_CHECK}"
            )
        elif held_out.percent[j] < poor:
            notes.append(
                f"The fit of {name} is {whole.percent[j]:.0f}% on all the data, but {held_out.percent[j]:.0f}% on the "
                "held-out end. That end shows something that the rest does not. Add another log to check the model."
            )
        if not is_exact and (n_outliers := np.sum(np.abs(errors[is_own]) > OUTLIER)):
            notes.append(
                f"{n_outliers} sample(s) of {name} lie more than {OUTLIER:g} standard deviations from their "
                "prediction. If they are glitches, set them to NaN."
            )
    return notes
