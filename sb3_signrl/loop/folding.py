"""Folds the parts of a loop into a network, which then goes from the env's observation to the env's action."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from sb3_signrl.controllers import encoding
from sb3_signrl.controllers.forward import CLIP
from sb3_signrl.controllers.network import Controllers, Network
from sb3_signrl.loop import parts


class NotLowerable(ValueError):
    """The model or its loop has a part with no compiled form. The message names it."""


def fold(network: Network, controller: Controllers, loop: Sequence[parts.Part]) -> tuple[Network, Controllers]:
    """:param loop: From the plant outwards."""
    controller = controller.take([0])
    for part in reversed(loop):
        if isinstance(part, parts.Affine):
            network = _fold_limit(network, controller, part)
            fold_lines(network, controller, part)
        elif isinstance(part, parts.ScaleAction):
            network = _fold_action(network, controller, part)
        elif isinstance(part, parts.Transpose):
            _fold_transposition(network, controller, part)
        elif not isinstance(part, parts.Reshape | parts.Flatten):  # A network's inputs are flat anyway.
            raise NotLowerable(part.name)
    return network, controller


def fold_lines(network: Network, controller: Controllers, part: parts.Affine) -> None:
    """Make the controller's own normaliser do the part's work too, but for its clipping."""
    places = _places(network)
    for key, (mean, gain) in part.lines.items():
        place = places.get(key)
        if place is None or place.stop - place.start != mean.size:
            raise NotLowerable(f"a {part.name} of shape {mean.shape} on {network.n_inputs} inputs")
        controller.mean[0, place] = mean.ravel() + controller.mean[0, place] / gain.ravel()
        controller.gain[0, place] *= gain.ravel()


def _fold_limit(network: Network, controller: Controllers, part: parts.Affine) -> Network:
    if part.limit == math.inf:
        return network
    if controller.mean.any() or (controller.gain != 1).any():
        raise NotLowerable(f"a {part.name} under the policy's own scaling of its inputs")
    if part.lines.keys() != _places(network).keys():
        raise NotLowerable(f"a {part.name} over only some keys of a Dict")
    limit = min(network.architecture.input_limit, part.limit)
    return dataclasses.replace(network, architecture=network.architecture._replace(input_limit=limit))


def _fold_action(network: Network, controller: Controllers, part: parts.ScaleAction) -> Network:
    net = network.architecture
    scale, offset = (term.ravel() for term in part.line)
    if net.head == CLIP:  # A squashed output follows its bounds by itself.
        matrix, biases = network.layers(controller.weights[0])[-1]
        matrix *= scale[:, None]
        biases[:] = scale * biases + offset
    low, high = (np.ravel(bound).astype(float) for bound in part.plant_bounds)
    return dataclasses.replace(network, architecture=net._replace(low=low, high=high))


def _fold_transposition(network: Network, controller: Controllers, part: parts.Transpose) -> None:
    order = np.arange(network.n_inputs)
    for key, space, place in encoding.parts(network.observation_space):
        if (key or parts.WHOLE) in part.keys:
            order[place] = np.moveaxis(order[place].reshape(space.shape), 0, -1).flatten()
    for array in (network.layers(controller.weights[0])[0][0], controller.mean, controller.gain):
        array[:] = array[:, order]


def _places(network: Network) -> dict[str, slice]:
    return {key or parts.WHOLE: place for key, _, place in encoding.parts(network.observation_space)}
