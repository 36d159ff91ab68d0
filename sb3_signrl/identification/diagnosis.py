"""Says in words what the logs cannot tell, and what is suspect in a fit."""

import numpy as np

from sb3_signrl.identification.unknowns import DELAY

VAGUE = 0.5  # A standard error of this share of a parameter's size tells next to nothing.
POOR_FIT = 50.0  # Percent.
OUTLIER = 8.0  # Standard deviations.


def undetermined(
    names: list[str], values: np.ndarray, sizes: np.ndarray, covariance: np.ndarray, flat: np.ndarray
) -> tuple[tuple[str, ...], list[str]]:
    """
    The parameters that the logs cannot tell, and a sentence for each group of them.

    :param sizes: What each standard error is large or small against.
    :param flat: A row for each change of the parameters that changes no prediction.
    """
    is_flat = flat.any(axis=0)
    notes = [_trade(names, values, direction, "changes no prediction") for direction in flat]

    errors = np.sqrt(np.diag(covariance))
    is_vague = (errors > VAGUE * sizes) & ~is_flat
    left = is_vague.copy()
    while left.any():
        i = np.argmax(errors / sizes * left)
        group = is_vague & (np.abs(covariance[i]) > 0.95 * errors[i] * errors)
        notes.append(_trade(names, values, covariance[i] * group, "changes the predictions by less than the noise"))
        left &= ~group
    return tuple(name for name, flag in zip(names, is_flat | is_vague, strict=True) if flag), notes


def _trade(names: list[str], values: np.ndarray, direction: np.ndarray, effect: str) -> str:
    places = np.flatnonzero(direction)
    group = [names[i] for i in places]
    if len(group) == 1:
        return (
            f"{group[0]} cannot be told from the data: a change in it {effect}. "
            "Leave it out of `params`, or add a log in which it matters."
        )
    moves = direction[places] / direction[places[0]]
    shares = moves * values[places[0]] / values[places]
    if np.allclose(2 * shares, np.round(2 * shares), atol=0.02) and np.abs(shares).min() > 0.4:  # A power law.
        changes = [f"{name} by {share:+.2g}%" for name, share in zip(group, shares, strict=True)]
    else:
        changes = [
            f"{name} by {move:+.3g}" for name, move in zip(group, moves * 0.01 * abs(values[places[0]]), strict=True)
        ]
    return (
        f"{_listed(group)} cannot be told apart: changing {_listed(changes)} {effect}. "
        "Leave one that you know out of `params`, or log another signal."
    )


def _listed(items: list[str]) -> str:
    return f"{', '.join(items[:-1])} and {items[-1]}"


def misfit(
    name: str, percent: float, held_out: float, noise_share: float, whiteness: float, errors: np.ndarray
) -> list[str]:
    """
    What is suspect in the predictions of one signal.

    :param percent: Its fit on all the data; `held_out` is that on the held-out part.
    :param noise_share: Its noise, over its standard deviation.
    :param errors: Standardised.
    """
    notes = []
    poor = min(POOR_FIT, 100 * (1 - 2 * noise_share))  # Noise lowers the fit too, and says nothing against the model.
    if percent < poor or (whiteness < 0.5 and noise_share > 1e-4):
        notes.append(
            f"The model does not explain {name} down to white noise; its fit is {percent:.0f}%. Look at `plot()`, and "
            f"check the equations, the units, the parameters that are not fitted, and whether to fit {DELAY!r}."
        )
    elif held_out < poor:
        notes.append(
            f"The fit of {name} is {percent:.0f}% on all the data, but {held_out:.0f}% on the held-out end. That end "
            "shows something that the rest does not, so nothing has checked the model on it. Add another log."
        )
    if n_outliers := np.sum(np.abs(errors) > OUTLIER * max(1.0, np.median(np.abs(errors)))):
        notes.append(
            f"{n_outliers} sample(s) of {name} lie more than {OUTLIER:g} standard deviations from their prediction. "
            "If they are glitches, set them to NaN."
        )
    return notes
