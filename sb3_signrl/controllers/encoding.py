"""Gymnasium's spaces as flat vectors: observations in, actions out."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

SUPPORTED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def parts(space: spaces.Space) -> Iterator[tuple[Any, Any, slice]]:
    """The key (None outside a Dict), the space and the place in the flat vector of each part of an observation."""
    start = 0
    for key, part in space.items() if isinstance(space, spaces.Dict) else [(None, space)]:
        if not isinstance(part, SUPPORTED):
            raise ValueError(
                f"`env` observes {part}. Use Box, Discrete, MultiDiscrete or MultiBinary, or a flat Dict of them; "
                "gymnasium.wrappers.FlattenObservation converts most others."
            )
        size = spaces.flatdim(part)
        yield key, part, slice(start, start + size)
        start += size


def choice_counts(space: Any) -> np.ndarray:
    """The size of each group of a Discrete or MultiDiscrete, in a type that sums do not overflow."""
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)


def encode(space: Any, observations: Any) -> np.ndarray:
    """One row of float64 for each observation of a batch. Choices become one-hot."""
    if isinstance(space, spaces.Dict):
        return np.hstack([encode(part, observations[key]) for key, part in space.items()])
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return np.array(observations, dtype=float, order="C").reshape(-1, spaces.flatdim(space))
    counts = choice_counts(space)
    choices = np.reshape(observations, (-1, len(counts))).astype(float) - np.ravel(space.start)
    if not ((choices >= 0) & (choices < counts)).all():  # NaN fails this too.
        raise ValueError(f"The observation {observations!r} lies outside its space, {space}. Correct one of the two.")
    rows = np.zeros((len(choices), counts.sum()))
    np.put_along_axis(rows, choices.astype(np.int64) + counts.cumsum() - counts, 1.0, axis=1)
    return rows


def row(observations: Any, index: int) -> Any:
    """One observation of a VecEnv's batch."""
    if isinstance(observations, dict):
        return {key: part[index] for key, part in observations.items()}
    return observations[index]


def measured_inputs(space: spaces.Space) -> np.ndarray:
    """Which inputs have units of their own, and so need normalising. Pixels and choices do not."""
    flags = [[isinstance(p, spaces.Box) and not is_image_space(p)] * spaces.flatdim(p) for _, p, _ in parts(space)]
    return np.concatenate(flags)


def decoder(space: Any) -> Callable[[np.ndarray], Any]:
    """A function that copies float64 actions, already in the space's shape, to its type."""
    dtype = space.dtype
    if isinstance(space, spaces.Box) and dtype.kind != "f":
        return lambda actions: np.asarray(actions.round()).astype(dtype)  # `round` makes a scalar of shape ().
    return operator.methodcaller("astype", dtype)


def reader(space: Any, action: np.ndarray) -> Callable[[], Any]:
    """A function that decodes whatever the flat array `action` then holds."""
    shaped = action.reshape(space.shape)
    # A bound method takes half the time, and this runs at every step.
    return partial(shaped.astype, space.dtype) if space.dtype.kind == "f" else partial(decoder(space), shaped)
