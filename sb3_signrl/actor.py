"""One controller acting on one observation at a time, with as little overhead as Python allows."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.experimental import structref

from sb3_signrl.forward import Architecture, forward
from sb3_signrl.network import Controllers, Network
from sb3_signrl.tally import count_step, count_steps
from signrl_envs.jit import jit


@structref.register
class _BundleType(types.StructRef):
    pass


class _Bundle(structref.StructRefProxy):
    """Arguments handed to Numba once. Unpacking them on every call would cost more than the network does."""


structref.define_proxy(_Bundle, _BundleType, ["contents"])


@jit
def _bundle(net: Architecture, controllers: Controllers, row: int, tally: np.ndarray) -> Any:
    return _Bundle((net, controllers.weights[row], controllers.mean[row], controllers.gain[row], tally))


@functools.partial(jit, nogil=False)
def _act(bundle: Any, inputs: np.ndarray, action: np.ndarray) -> bool:
    net, weights, mean, gain, tally = bundle.contents
    saturation = forward(net, weights, mean, gain, inputs, np.empty(net.sizes.sum(), np.float32), action)
    if len(tally):
        count_step(tally, inputs, saturation, 1.0)
    return math.isfinite(inputs.sum() + action.sum())


@functools.cache
def _entry_point(bundle_type: Any) -> Any:
    """`_act` without Numba's check of its arguments' types, which takes a third of the call."""
    return _act.compile((bundle_type, types.float64[::1], types.float64[::1]))


def make_actor(
    network: Network, controllers: Controllers, row: int, tally: np.ndarray | None = None
) -> Callable[[np.ndarray, np.ndarray], bool]:
    """
    A function of (inputs, action), both contiguous float64, that fills the action and says if both are finite.

    It reads the controller's arrays in place, and counts each step into `tally`.
    """
    if network.body is None:
        counts = np.empty(0) if tally is None else tally
        bundle = _bundle(network.architecture, controllers, row, counts)
        return functools.partial(_entry_point(bundle._numba_type_), bundle)

    def act(inputs: np.ndarray, action: np.ndarray) -> bool:
        action[None], saturation = network.act(controllers, inputs[None], np.array([row]))
        if tally is not None:
            count_steps(tally[None], np.zeros(1, np.int64), inputs[None], saturation)
        return math.isfinite(inputs.sum() + action.sum())

    return act
