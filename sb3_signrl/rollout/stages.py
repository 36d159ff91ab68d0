"""
The parts of a loop in machine code. They wrap a compiled plant as their wrappers do its env, so the kernel is the same.

    the policy's action -> stages -> plant -> stages -> the policy's observation
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numba.core.ccallback import CFunc

from sb3_signrl.controllers.calls import c_function, call, pointer_to
from sb3_signrl.controllers.simd import clamp, inline, load, single, store
from sb3_signrl.loop import parts
from signrl_envs.compiling import jit
from signrl_envs.compiling.jit import LANES
from signrl_envs.simulation.simulator import Simulation, aligned_zeros
from signrl_envs.simulation.transition import STEP

# A stage makes a frame of clip((source - mean) * scale), and keeps the latest frames in its target, oldest first.
_STAGE = np.dtype(
    [(address, np.int64) for address in ("source", "target", "line")]
    + [(count, np.int64) for count in ("size", "n_frames", "repeats_first")]
)
_WRAPPED = np.dtype([(name, np.int64) for name in ("code", "record", "stages", "n_acting", "n_stages")])


def unstaged(loop: Sequence[parts.Part]) -> parts.Part | None:
    """The first of these parts, from a plant outwards, that has no stage."""
    is_flat = True
    for part in loop:
        interleaves = isinstance(part, parts.Stack) and part.axis != 0 and not is_flat
        if interleaves or not isinstance(part, parts.ScaleAction | parts.Affine | parts.Stack | parts.Reshape):
            return part
        is_flat = len(part.shape) == 1 if isinstance(part, parts.Reshape) else is_flat
        is_flat &= not isinstance(part, parts.Frames)
    return None


class Stages:
    """
    A simulation behind the parts of a loop. `code` and `record` stand in for the simulation's own.

    :param loop: From the plant outwards.
    :param normalizing: The `line_of` its VecNormalize, if it has one. It is read in place.
    """

    def __init__(self, simulation: Simulation, loop: Sequence[parts.Part], normalizing: np.ndarray) -> None:
        self.action = simulation.lanes.action
        self.observation = simulation.lanes.observation
        self.unnormalized: np.ndarray | None = None  # What a VecNormalize sees.
        self._memory: list[np.ndarray] = []  # The stages hold only addresses.
        acting: list[tuple[int, ...]] = []
        observing = []
        for part in loop:
            if isinstance(part, parts.ScaleAction):
                scale, offset = (term.ravel() for term in part.line)
                target, self.action = self.action, aligned_zeros(self.action.shape, float)
                acting.insert(0, self._stage(self.action, target, _line(-offset / scale, scale)))
            elif isinstance(part, parts.Stack):
                line = _line(np.zeros(len(self.observation)), np.ones(len(self.observation)))
                observing.append(self._observe(line, part.count, part.repeats_first))
            elif part.name == "VecNormalize":
                self.unnormalized = self.observation
                observing.append(self._observe(normalizing))
            elif isinstance(part, parts.Affine):
                observing.append(self._observe(_line(*part.lines[parts.WHOLE], part.limit)))
        stages = np.array(acting + observing, _STAGE)
        fields = (simulation.code.address, simulation.address, stages.ctypes.data, len(acting), len(stages))
        wrapped = np.array([fields], _WRAPPED)
        self._memory += [stages, wrapped]
        self.code = _compiled().address
        self.record = wrapped.ctypes.data

    def _observe(self, line: np.ndarray, n_frames: int = 1, repeats_first: bool = False) -> tuple[int, ...]:
        source = self.observation
        self.observation = aligned_zeros((n_frames * len(source), LANES), float)
        return self._stage(source, self.observation, line, repeats_first)

    def _stage(
        self, source: np.ndarray, target: np.ndarray, line: np.ndarray, repeats_first: bool = False
    ) -> tuple[int, ...]:
        self._memory += [source, target, line]
        addresses = (array.ctypes.data for array in (source, target, line))
        return *addresses, len(source), len(target) // len(source), repeats_first


def line_of(normalizer: Any) -> np.ndarray:
    """What a live VecNormalize does now."""
    running = normalizer.obs_rms
    return _line(running.mean, 1 / np.sqrt(running.var + normalizer.epsilon), normalizer.clip_obs)


def _line(mean: np.ndarray, scale: np.ndarray, limit: float = math.inf) -> np.ndarray:
    """The means, then the scales, then the limit."""
    return np.concatenate((mean.ravel(), scale.ravel(), (limit,)), dtype=float)


@inline
def _mapped(value: Any, line: np.ndarray, i: int) -> Any:
    """Wrappers pass on float32."""
    return single(clamp((value - line[i]) * line[len(line) // 2 + i], -line[-1], line[-1]))


@inline
def _step(source: np.ndarray, target: np.ndarray, line: np.ndarray) -> None:
    newest = len(target) - len(source)
    for i in range(newest):
        store(target, i, load(target, i + len(source)))
    for i in range(len(source)):
        store(source, i, single(load(source, i)))
        store(target, newest + i, _mapped(load(source, i), line, i))


@inline
def _start(source: np.ndarray, target: np.ndarray, line: np.ndarray, lane: int, repeats_first: int) -> None:
    newest = len(target) - len(source)
    for i in range(len(source)):
        source[i, lane] = single(source[i, lane])
        target[newest + i, lane] = first = _mapped(source[i, lane], line, i)
        for earlier in range(i, newest, len(source)):
            target[earlier, lane] = first if repeats_first else 0.0


@jit.inline
def _run(stages: np.ndarray, lane: int) -> None:
    for stage in stages:
        source = numba.carray(pointer_to(stage.source), (stage.size, LANES), np.float64)
        target = numba.carray(pointer_to(stage.target), (stage.size * stage.n_frames, LANES), np.float64)
        line = numba.carray(pointer_to(stage.line), 2 * stage.size + 1, np.float64)
        if lane == STEP:
            _step(source, target, line)
        else:
            _start(source, target, line, lane, stage.repeats_first)


def _advance(pointer: Any, lane: int, n_lanes: int) -> int:
    """As a plant's own."""
    wrapped = numba.carray(pointer, 1)[0]
    stages = numba.carray(pointer_to(wrapped.stages), wrapped.n_stages, _STAGE)
    if lane == STEP:
        _run(stages[: wrapped.n_acting], lane)
    raised = call(wrapped.code, (wrapped.record, lane, n_lanes))
    _run(stages[wrapped.n_acting :], lane)
    return raised


@functools.cache
def _compiled() -> CFunc:
    return c_function(_advance, (numba.types.CPointer(numba.from_dtype(_WRAPPED)), numba.int64, numba.int64))
