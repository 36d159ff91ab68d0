"""
The exact discrete form of a linear model whose inputs are held between samples, dead time included.

The formulas are those of Åström and Wittenmark, Computer-Controlled Systems.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from signrl_envs.lti.reading import Model, balanced
from signrl_envs.plant import MAX_DELAY
from signrl_envs.validation import MAX_STATES

_WHOLE = 1e-9  # A dead time this close to a whole number of samples is one, as 0.3 / 0.1 should be.
_NEAR_CIRCLE = 1e-5  # Rounding moves a repeated pole at 1 by less than this.
_HIDDEN = 1e-11
_NEGLIGIBLE = 1e-100  # Such coefficients, which stiff models have, would make slow subnormal numbers.


class Sampled(NamedTuple):
    """
    x' = a x + b u and y = c x, where the actions in u arrive `delay` samples late.

    :param held: As [state][input], what each state takes from inputs that have been constant.
        Those that the model did not have are past inputs, newest first.
    """

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    held: np.ndarray
    delay: int


def sample_time(model: Model, dt: Any) -> float | None:
    """None for a discrete model whose time is counted in samples."""
    if model.dt is None and dt is None:
        raise ValueError("`dt` is None, but `system` is continuous. Give the controller's sample time.")
    if model.dt is None or model.dt is True:
        return dt
    if dt is not None and not np.isclose(dt, model.dt, rtol=_WHOLE, atol=0):
        raise ValueError(
            f"`dt` is {dt!r}, but `system` is sampled every {model.dt:g}. Leave `dt` out, or give the continuous model."
        )
    return float(model.dt)


def in_samples(time: Any, dt: float) -> np.ndarray:
    samples = np.asarray(time, float) / dt
    return np.where(np.abs(samples - samples.round()) < _WHOLE, samples.round(), samples)


def sample(model: Model, dt: float, lags: np.ndarray, n_actions: int) -> Sampled:
    """
    :param lags: Each channel's dead time, in samples.
    :param n_actions: The first inputs. The plant's `delay` takes the whole samples that all of theirs share.
    """
    inputs = np.arange(len(lags)) % model.n_inputs
    moves = model.b.any(axis=0)
    feeds = model.d.any(axis=0)
    whole = np.floor(lags).astype(int)
    fraction = lags - whole
    # The controller measures before it acts, so no output can show an input sooner than one sample later.
    shown = np.maximum(np.ceil(lags).astype(int), 1)

    is_action = inputs < n_actions
    delay = int(min(np.append(whole[moves & is_action], shown[feeds & is_action] - 1), default=0))
    whole -= delay * is_action
    shown -= delay * is_action
    oldest = np.maximum(moves * (whole + (fraction > 0)), feeds * shown)
    depths = [int(oldest[inputs == j].max()) for j in range(model.n_inputs)]
    n = len(model.a)
    size = n + sum(depths)
    if delay > MAX_DELAY or size > MAX_STATES:
        raise ValueError(
            f"`system` has {n} states, and `dead_time` is up to {lags.max():g} samples of `dt`={dt:g}. A plant holds "
            f"{MAX_DELAY} samples that all inputs share. The rest are states, of which it holds {MAX_STATES}. "
            "Lengthen `dt`, or reduce the model."
        )

    # The columns are the states and then the inputs. past[j][k] is that of input j, k samples ago.
    firsts = n + np.cumsum([0, *depths])
    past = [[size + j, *range(firsts[j], firsts[j + 1])] for j in range(model.n_inputs)]
    ab = np.zeros((size, size + model.n_inputs))
    c = np.pad(model.c, ((0, 0), (0, size - n)))
    held = np.zeros((size, model.n_inputs))
    for j, columns in enumerate(past):
        ab[columns[1:], columns[:-1]] = 1.0
        held[columns[1:], j] = 1.0
    phi, gamma = (model.a, model.b) if model.dt else _hold(model.a, model.b, dt)
    ab[:n, :n] = phi
    for k in np.flatnonzero(moves):
        # The newer input acts for the end of the sample, and the older one for the rest.
        newer = _hold(model.a, model.b, (1 - fraction[k]) * dt)[1][:, k] if fraction[k] else gamma[:, k]
        ab[:n, past[inputs[k]][whole[k]]] += newer
        if fraction[k]:
            ab[:n, past[inputs[k]][whole[k] + 1]] += gamma[:, k] - newer
    for k in np.flatnonzero(feeds):
        c[:, past[inputs[k]][shown[k]]] += model.d[:, k]
    ab[np.abs(ab) < _NEGLIGIBLE] = 0.0
    sampled = Sampled(ab[:, :size], ab[:, size:], c, held, delay)
    return sampled if model.is_state_space else _without_hidden_modes(sampled)


def _hold(a: np.ndarray, b: np.ndarray, time: float) -> tuple[np.ndarray, np.ndarray]:
    """Φ and Γ of a zero-order hold, from one matrix exponential."""
    n, m = b.shape
    matrix, units = balanced(np.block([[a, b], [np.zeros((m, n + m))]]) * time)
    with np.errstate(all="ignore"):
        both = (scipy.linalg.expm(matrix) * units[:, None] / units)[:n]
    if not np.isfinite(both).all():
        raise ValueError(f"`system` is so unstable that it overflows within `dt`={time:g}. Shorten `dt`.")
    return both[:, :n], both[:, n:]


def _without_hidden_modes(system: Sampled) -> Sampled:
    """
    Transfer functions that share a pole get a copy each, which no controller could stabilise.

    Copies of stable poles do no harm, and are kept: in a stiff model they are hard to tell from real ones.
    """
    a, b, c, held, delay = system
    for is_dual in (False, True):
        hidden = _unseen_modes(a.T, b.T) if is_dual else _unseen_modes(a, c)
        if hidden.size:
            kept = scipy.linalg.null_space(hidden.T)
            a, b, c, held = kept.T @ a @ kept, kept.T @ b, c @ kept, kept.T @ held
    return Sampled(a, b, c, held, delay)


def _unseen_modes(a: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Columns that span the states which neither decay nor show in the outputs."""
    t, z, n = scipy.linalg.schur(a, sort=lambda real, imaginary: np.hypot(real, imaginary) > 1 - _NEAR_CIRCLE)
    unseen = z[:, :n]
    change = t[:n, :n] - np.eye(n)
    c = c[c.any(axis=1)]
    shown = c / np.linalg.norm(c, axis=1, keepdims=True) @ unseen
    while unseen.size:  # The staircase algorithm: a state is seen if it moves one that is.
        _, sizes, directions = scipy.linalg.svd(shown)
        seen, rest = np.vsplit(directions, [np.count_nonzero(sizes > _HIDDEN)])
        if not len(seen):
            break
        shown = seen @ change @ rest.T
        change = rest @ change @ rest.T
        unseen = unseen @ rest.T
    return unseen
