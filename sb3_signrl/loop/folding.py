"""Folds the parts of a loop into a controller, which then goes from the env's observation to the env's action."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from sb3_signrl.controllers import encoding
from sb3_signrl.controllers.base import Controller, Lowered, NotLowerable, Parameters
from sb3_signrl.controllers.heads import Head
from sb3_signrl.loop import parts


def fold(policy: Lowered, loop: Sequence[parts.Part]) -> Lowered:
    """:param loop: From the plant outwards."""
    controller = policy.controller
    parameters = policy.parameters.take([0])
    for part in reversed(loop):
        if controller.is_tuned and isinstance(part, parts.Affine | parts.ScaleAction):
            raise NotLowerable(f"a {part.name} around a law that works in the plant's own units")
        if isinstance(part, parts.Affine):
            controller = _fold_limit(controller, parameters, part)
            fold_lines(controller, parameters, part)
        elif isinstance(part, parts.ScaleAction):
            controller = dataclasses.replace(controller, head=_fold_action(controller.head, part))
        elif isinstance(part, parts.Transpose):
            _fold_transposition(controller, parameters, part)
        elif not isinstance(part, parts.Reshape | parts.Flatten):  # A controller's inputs are flat anyway.
            raise NotLowerable(part.name)
    return Lowered(controller, parameters)


def fold_lines(controller: Controller, parameters: Parameters, part: parts.Affine) -> None:
    """Make the controller's own normaliser do the part's work too, but for its clipping."""
    places = _places(controller)
    for key, (mean, scale) in part.lines.items():
        place = places.get(key)
        if place is None or place.stop - place.start != mean.size:
            raise NotLowerable(f"a {part.name} of shape {mean.shape} on {controller.n_inputs} inputs")
        parameters.mean[0, place] = mean.ravel() + parameters.mean[0, place] / scale.ravel()
        parameters.input_scale[0, place] *= scale.ravel()


def _fold_limit(controller: Controller, parameters: Parameters, part: parts.Affine) -> Controller:
    if part.limit == math.inf:
        return controller
    if parameters.mean.any() or (parameters.input_scale != 1).any():
        raise NotLowerable(f"a {part.name} under the policy's own scaling of its inputs")
    if part.lines.keys() != _places(controller).keys():
        raise NotLowerable(f"a {part.name} over only some keys of a Dict")
    return controller.with_input_limit(part.limit)


def _fold_action(head: Head, part: parts.ScaleAction) -> Head:
    scale, offset = (term.ravel() for term in part.line)
    low, high = (np.ravel(bound).astype(float) for bound in part.plant_bounds)
    return Head(head.kind, low, high, scale * head.scale, scale * head.offset + offset)


def _fold_transposition(controller: Controller, parameters: Parameters, part: parts.Transpose) -> None:
    order = np.arange(controller.n_inputs)
    for key, space, place in encoding.parts(controller.observation_space):
        if (key or parts.WHOLE) in part.keys:
            order[place] = np.moveaxis(order[place].reshape(space.shape), 0, -1).flatten()
    for array in (controller.input_weights(parameters.weights[0]), parameters.mean, parameters.input_scale):
        array[:] = array[:, order]


def _places(controller: Controller) -> dict[str, slice]:
    return {key or parts.WHOLE: place for key, _, place in encoding.parts(controller.observation_space)}
