"""One controller acting on one observation at a time, with as little overhead as Python allows."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.experimental import structref

from sb3_signrl.controllers.forward import Architecture, forward
from sb3_signrl.controllers.network import Controllers, Network
from sb3_signrl.controllers.tally import count_step, count_steps
from signrl_envs.compiling.jit import jit


@structref.register
class _BundleType(types.StructRef):
    pass


class _Bundle(structref.StructRefProxy):
    """Arguments handed to Numba once. Unpacking them on every call would cost more than the network does."""


structref.define_proxy(_Bundle, _BundleType, ["contents"])


@jit
def _bundle(
    net: Architecture, c: Controllers, row: int, tally: np.ndarray, inputs: np.ndarray, action: np.ndarray
) -> Any:
    values = np.empty(net.sizes.sum(), np.float32)
    return _Bundle((net, c.weights[row], c.mean[row], c.gain[row], tally, inputs, values, action))


@functools.partial(jit, nogil=False)
def _act(bundle: Any) -> bool:
    net, weights, mean, gain, tally, inputs, values, action = bundle.contents
    saturation = forward(net, weights, mean, gain, inputs, values, action)
    if len(tally):
        count_step(tally, inputs, saturation, 1.0)
    return math.isfinite(inputs.sum() + action.sum())


@functools.cache
def _entry_point(bundle_type: Any) -> Any:
    """`_act` without Numba's check of its argument's type, which takes a third of the call."""
    return _act.compile((bundle_type,))


class Actor(NamedTuple):
    """Write to `inputs` and call `act`, which fills `action` and says if both are finite."""

    inputs: np.ndarray
    action: np.ndarray
    act: Callable[[], bool]


def make_actor(network: Network, controllers: Controllers, row: int, tally: np.ndarray | None = None) -> Actor:
    """The actor reads the controller's arrays in place, and counts each step into `tally`."""
    inputs, action = np.empty(network.n_inputs), np.empty(len(network.architecture.low))
    if network.body is None:
        counts = np.empty(0) if tally is None else tally
        bundle = _bundle(network.architecture, controllers, row, counts, inputs, action)
        return Actor(inputs, action, functools.partial(_entry_point(bundle._numba_type_), bundle))

    def act() -> bool:
        action[None], saturation = network.act(controllers, inputs[None], np.array([row]))
        if tally is not None:
            count_steps(tally[None], np.zeros(1, np.int64), inputs[None], saturation)
        return math.isfinite(inputs.sum() + action.sum())

    return Actor(inputs, action, act)
