"""Reaches the envs inside a VecEnv, wherever they live, and describes the loop that they are part of."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers.vector import NormalizeObservation
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecNormalize

from sb3_signrl.loop import statistics
from sb3_signrl.loop.describing import describe_env, with_vec_wrappers
from sb3_signrl.loop.layers import is_patched, walk
from sb3_signrl.loop.parts import Unknown
from sb3_signrl.loop.record import Loop
from sb3_signrl.loop.watching import Watch, watching
from sb3_signrl.rollout.subproc import SubprocWorkers, watching_workers
from sb3_signrl.rollout.vector import GymVecEnv, check_open
from sb3_signrl.rollout.vector_inside import is_altered
from sb3_signrl.rollout.workers import LocalWorkers, Workers
from signrl_envs import Plant

_TRIAL_STEPS = 200


@dataclasses.dataclass
class Access:
    """:param workers: None for a kind of VecEnv whose envs cannot be reached."""

    venv: VecEnv
    workers: Workers | None
    watches: list[Watch]
    _inside: Loop = dataclasses.field(default_factory=Loop)

    @property
    def has_whole_episodes(self) -> bool:
        """Whether the envs can be played directly, with no step of the VecEnv left out."""
        return self.workers is not None and not any(walk(self.venv)) and self._altered_holder() is None

    @property
    def vector(self) -> GymVecEnv | None:
        """What holds the env, if it is a Gymnasium VectorEnv."""
        base = self.venv.unwrapped
        return base if isinstance(base, GymVecEnv) else None

    @property
    def is_native(self) -> bool:
        """Whether it is a VectorEnv that simulates all slots at once, rather than separate envs."""
        return self.vector is not None and self.workers is None

    def call_all(self, method: str, *arguments: Any) -> list[Any]:
        return self.workers.call_all(method, *arguments) if self.workers else []

    def plant(self) -> Plant | None:
        """That of the first env, if it has one."""
        if not self.workers:
            return None
        self.workers.send([0], "plant")
        return self.workers.receive()[1]

    def describe(self, ask_workers: bool = True) -> Loop:
        """The loop of the first env, with all that has been seen of it so far."""
        if self.workers and (ask_workers or not self.workers.concurrent):
            self.workers.send([0], "loop")
            self._inside = self.workers.receive()[1]
        loop = _describe_native(self.vector) if self.vector and self.is_native else self._inside
        if (holder := self._altered_holder()) is not None:
            loop = dataclasses.replace(loop, parts=(*loop.parts, Unknown(type(holder).__name__)))
        return with_vec_wrappers(loop, self.venv, self.watches)

    def _altered_holder(self) -> Any:
        """What holds the separate envs, if it may do more than step them."""
        base = self.venv.unwrapped
        if self.vector and is_altered(self.vector.vector_env.unwrapped):
            return self.vector.vector_env.unwrapped
        return base if self.workers and not _is_stock(base) else None

    @contextlib.contextmanager
    def statistics_held(self) -> Iterator[None]:
        """Any wrapper that normalises the whole batch learns nothing. A VecNormalize passes on true rewards."""
        with contextlib.ExitStack() as stack:
            for wrapper in _wrappers(self.venv, VecNormalize | NormalizeObservation):
                stack.enter_context(statistics.held(wrapper))
            yield


@contextlib.contextmanager
def open_access(venv: VecEnv) -> Iterator[Access]:
    """Until this ends, users' own wrappers are watched and strict Monitors allow early resets."""
    base = venv.unwrapped
    with contextlib.ExitStack() as stack:
        holder = base
        if isinstance(base, GymVecEnv):
            check_open(base.vector_env)
            holder = base.inside or base
            if base.pool_gate:  # Beneath the watches, which must see what it passes on.
                stack.enter_context(base.pool_gate.installed())
        stack.enter_context(watching_workers(holder))
        workers = _connect(holder)
        if workers:
            stack.callback(workers.close)
            workers.call_all("open")
        yield Access(venv, workers, stack.enter_context(watching(venv)))


def describe(venv: VecEnv, trial: bool = False) -> Loop:
    """:param trial: Take random steps if that is the only way to learn what a wrapper does."""
    with open_access(venv) as access:
        loop = access.describe()
        if not (trial and any(isinstance(part, Unknown) for part in loop.parts)):
            return loop
        space = venv.action_space
        with access.statistics_held():
            venv.reset()
            for _ in range(_TRIAL_STEPS):
                venv.step(np.array([space.sample() for _ in range(venv.num_envs)]))
        # The trial has moved any statistics inside the envs.
        access.call_all("set_statistics", [part for part in loop.statistics if part.name != "VecNormalize"])
        return access.describe()


def restore_statistics(loop: Loop, venv: VecEnv) -> None:
    """Put a model's statistics into the env's normalising wrappers of the same kind."""
    outer = iter([part for part in loop.statistics if part.name == "VecNormalize"])
    for wrapper in _wrappers(venv, VecNormalize):
        if loop.returns:
            statistics.fill(wrapper.ret_rms, loop.returns)
        if wrapper.norm_obs and (part := next(outer, None)):
            statistics.set_moments(wrapper, part.moments)
            wrapper.epsilon = part.epsilon
            wrapper.clip_obs = part.limit
    if inner := [part for part in loop.statistics if part.name != "VecNormalize"]:
        with open_access(venv) as access:
            access.call_all("set_statistics", inner)
        for wrapper, part in zip(_wrappers(venv, NormalizeObservation)[::-1], inner[::-1], strict=False):
            statistics.set_moments(wrapper, part.moments)


def _wrappers(venv: VecEnv, kind: Any) -> list[Any]:
    """From the inside outwards."""
    return [layer.wrapper for layer in walk(venv) if isinstance(layer.wrapper, kind)][::-1]


def _describe_native(vector: GymVecEnv) -> Loop:
    """Its id and arguments are recorded if they make a single env too. An EnvPool's are not Gymnasium's."""
    loop = Loop() if vector.is_pool else describe_env(vector.vector_env.unwrapped)  # type: ignore[arg-type]
    if loop.env is None or gym.registry[loop.env].entry_point is None:
        return Loop(dt=loop.dt)
    kwargs = {name: value for name, value in loop.kwargs.items() if name not in ("num_envs", "vectorization_mode")}
    if kwargs.get("max_episode_steps") == gym.registry[loop.env].max_episode_steps:
        kwargs.pop("max_episode_steps", None)
    return dataclasses.replace(loop, kwargs=kwargs)


def _is_stock(base: VecEnv) -> bool:
    """Whether it steps its envs and does nothing more."""
    for kind in type(base).__mro__:
        if kind in (DummyVecEnv, SubprocVecEnv, GymVecEnv) or "connect_workers" in vars(kind):
            return not is_patched(base)
        if {"step", "step_async", "step_wait", "reset"} & vars(kind).keys():
            break
    return False


def _connect(base: Any) -> Workers | None:
    if isinstance(base, DummyVecEnv):
        return LocalWorkers(base)
    if isinstance(base, SubprocVecEnv):
        return SubprocWorkers(base)
    return base.connect_workers() if hasattr(type(base), "connect_workers") else None
