"""One controller acting on one observation at a time, with as little overhead as Python allows."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.experimental import structref

from sb3_signrl.controllers.base import Controller, Frame, Parameters, step
from sb3_signrl.controllers.heads import Head
from sb3_signrl.controllers.tally import count_step, count_steps
from signrl_envs.compiling.jit import jit


@structref.register
class _BundleType(numba.types.StructRef):
    pass


class _Bundle(structref.StructRefProxy):
    """Arguments handed to Numba once. Unpacking them on every call would cost more than a network does."""


structref.define_proxy(_Bundle, _BundleType, ["contents"])


@jit
def _bundle(structure: Any, head: Head, frame: Frame, tally: np.ndarray) -> Any:
    return _Bundle((structure, head, frame, tally))


@functools.partial(jit, nogil=False)
def _act(bundle: Any) -> bool:
    structure, head, frame, tally = bundle.contents
    saturation = step(structure, head, frame)
    if len(tally):
        count_step(tally, frame.observation, frame.memory, saturation, 1.0)
    return math.isfinite(frame.observation.sum() + frame.action.sum())


@functools.cache
def _entry_point(bundle_type: Any) -> Any:
    """`_act` without Numba's check of its argument's type, which takes a third of the call."""
    return _act.compile((bundle_type,))


class Actor(NamedTuple):
    """Write to `observation` and call `act`, which fills `action`, updates `memory` and says if all is finite."""

    observation: np.ndarray
    memory: np.ndarray
    action: np.ndarray
    act: Callable[[], bool]


def make_actor(controller: Controller, parameters: Parameters, row: int, tally: np.ndarray | None = None) -> Actor:
    """At the start of an episode. It reads the parameters in place, and counts each step into `tally`."""
    frame = controller.frame(parameters, row)
    observation, memory, action = frame.observation, frame.memory, frame.action
    if not controller.python_only:
        bundle = _bundle(controller.structure, controller.head, frame, np.empty(0) if tally is None else tally)
        return Actor(observation, memory, action, functools.partial(_entry_point(bundle._numba_type_), bundle))

    def act() -> bool:
        action[None], saturation = controller.act(parameters, observation[None], memory[None], np.array([row]))
        if tally is not None:
            count_steps(tally[None], np.zeros(1, np.int64), observation[None], memory[None], saturation)
        return math.isfinite(observation.sum() + action.sum())

    return Actor(observation, memory, action, act)
