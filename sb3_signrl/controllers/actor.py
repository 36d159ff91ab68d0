"""Controllers acting step by step, alone or side by side, with as little overhead as Python allows."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.experimental import structref

from sb3_signrl.controllers.base import Controller, Frame, Parameters, step
from sb3_signrl.controllers.simd import from_lane, store, to_lane
from sb3_signrl.controllers.tally import count_step, count_steps
from signrl_envs.compiling.jit import LANES, inline, jit
from signrl_envs.simulation.simulator import aligned_zeros

IDLE = -1
_MOST_PACKED = 2048  # Weights. A pack of more outgrows the cache, and costs a lone env too much.


@structref.register
class _BundleType(numba.types.StructRef):
    pass


class _Bundle(structref.StructRefProxy):
    """Arguments handed to Numba once. Unpacking them on every call would cost more than a network does."""


structref.define_proxy(_Bundle, _BundleType, ["contents"])


@jit
def _bundle(contents: tuple[Any, ...]) -> Any:
    return _Bundle(contents)


@functools.cache
def _entry_point(function: Any, bundle_type: Any) -> Any:
    """The function without Numba's check of its argument's type, which takes a third of the call."""
    return function.compile((bundle_type,))


def bind(function: Any, *contents: Any) -> Callable[[], Any]:
    """A quick way to call a compiled function again and again. It finds the arguments in `bundle.contents`."""
    bundle = _bundle(contents)
    return functools.partial(_entry_point(function, bundle._numba_type_), bundle)


@functools.partial(jit, nogil=False)
def _act(bundle: Any) -> bool:
    structure, head, frame, tally = bundle.contents
    saturation = step(structure, head, frame)
    if len(tally):
        count_step(tally, frame.observation, frame.memory, saturation, 1.0)
    return math.isfinite(frame.observation.sum() + frame.action.sum())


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
        compiled = bind(_act, controller.structure, controller.head, frame, np.empty(0) if tally is None else tally)
        return Actor(observation, memory, action, compiled)

    def act() -> bool:
        action[None], saturation = controller.act(parameters, observation[None], memory[None], np.array([row]))
        if tally is not None:
            count_steps(tally[None], np.zeros(1, np.int64), observation[None], memory[None], saturation)
        return math.isfinite(observation.sum() + action.sum())

    return Actor(observation, memory, action, act)


class Team(NamedTuple):
    """An `Actor` for each row. `which` names its row of the parameters, and a row that is IDLE is left as it is."""

    which: np.ndarray
    observations: np.ndarray
    memory: np.ndarray
    actions: np.ndarray
    saturation: np.ndarray
    act: Callable[[], None]


def make_team(controller: Controller, parameters: Parameters, size: int) -> Team:
    which = np.full(size, IDLE)
    observations = np.zeros((size, parameters.mean.shape[1]))
    memory = np.zeros((size, controller.n_memory))
    actions = np.zeros((size, controller.n_actions))
    saturation = np.zeros(size)
    rows = (which, observations, memory, actions, saturation)

    def act() -> None:
        busy = np.flatnonzero(which != IDLE)
        own = memory[busy]
        actions[busy], saturation[busy] = controller.act(parameters, observations[busy], own, which[busy])
        memory[busy] = own

    if controller.python_only or parameters.weights.shape[1] > _MOST_PACKED:
        return Team(*rows, act)
    n_packs = math.ceil(size / LANES)
    single = controller.frame(parameters)
    packs = Frame(*(aligned_zeros((n_packs, len(field), LANES), field.dtype) for field in single))
    loaded = np.full(size, IDLE)
    share = np.zeros((1, LANES))
    contents = (controller.structure, controller.head, parameters, packs, loaded, share, rows)
    return Team(*rows, bind(_act_in_packs, *contents))


@functools.partial(jit, nogil=False)
def _act_in_packs(bundle: Any) -> None:
    """Each row has a lane of its own, which keeps its weights from step to step."""
    structure, head, p, packs, loaded, share, (which, observations, memory, actions, saturation) = bundle.contents
    for n, first in enumerate(range(0, len(which), LANES)):
        rows = range(first, min(first + LANES, len(which)))
        if which[first : first + LANES].max() == IDLE:
            continue
        frame = _nth(packs, n)
        for lane, i in enumerate(rows):
            if which[i] not in (IDLE, loaded[i]):
                loaded[i] = k = which[i]
                to_lane(p.weights[k], frame.weights, lane)
                to_lane(p.mean[k], frame.mean, lane)
                to_lane(p.input_scale[k], frame.input_scale, lane)
            to_lane(observations[i], frame.observation, lane)
            to_lane(memory[i], frame.memory, lane)
        store(share, 0, step(structure, head, frame))
        for lane, i in enumerate(rows):
            if which[i] != IDLE:
                saturation[i] = share[0, lane]
                from_lane(frame.action, lane, actions[i])
                from_lane(frame.memory, lane, memory[i])


@inline  # Not that of `simd`, which counts no references and so must not return arrays.
def _nth(packs: Frame, n: int) -> Frame:
    weights, mean, input_scale, observation, memory, scratch, action = packs
    return Frame(weights[n], mean[n], input_scale[n], observation[n], memory[n], scratch[n], action[n])
