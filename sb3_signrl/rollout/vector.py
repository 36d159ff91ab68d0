"""Gymnasium's VectorEnv, and so EnvPool, as an SB3 VecEnv."""

import copy
import time
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_signrl.checks import warn
from sb3_signrl.controllers.encoding import row
from sb3_signrl.loop.layers import is_patched, walk
from sb3_signrl.rollout.vector_batches import info_of, mapped
from sb3_signrl.rollout.vector_inside import inside_of
from sb3_signrl.rollout.vector_pool import PoolGate

type Endings = dict[int, dict[str, Any]]
"""The last info of an episode, under SB3's keys, by its slot."""


class GymVecEnv(VecEnv):
    """
    A Gymnasium `VectorEnv` or an EnvPool, for whatever takes an SB3 `VecEnv`. SIGNRL applies it by itself.

    SB3 expects `done` to come with the first observation of the next episode. Under next-step autoreset it therefore
    comes one step late, in a step that ignores the action and pays nothing. As under a `Monitor`, `info["episode"]`
    holds the true return and length.
    """

    def __init__(self, vector_env: VectorEnv) -> None:
        _check(vector_env)
        base = vector_env.unwrapped
        self.vector_env = vector_env
        self.mode = _autoreset_mode(vector_env)
        self.inside = inside_of(base)
        self.is_pool = _is_pool(base)
        # The gate plays on a copy of the pool, which would miss a patch and leave the pool's pictures still.
        self.pool_gate = PoolGate(base) if self.is_pool and not (is_patched(base) or base.render_mode) else None
        self.resetting: Endings = {}  # These slots spend the coming step on their reset.
        n = vector_env.num_envs
        self._all = np.ones(n, bool)
        self._ended = np.zeros(n, bool)
        self._returns = np.zeros(n)
        self._lengths = np.zeros(n, int)
        self._began = time.time()
        super().__init__(n, vector_env.single_observation_space, vector_env.single_action_space)

    def reset(self) -> VecEnvObs:
        options = self._options[0]
        if any(other is not options and other != options for other in self._options):
            raise ValueError("`options` differ between slots, but a VectorEnv takes only one set. Give a single dict.")
        self._finish_autoresets()
        seed = None if self.is_pool else self._seeds[0]  # A pool is seeded when it is made.
        observations, infos = self.vector_env.reset(seed=seed, options=options or None)
        self.reset_infos = [info_of(infos, slot) for slot in range(self.num_envs)]
        self._reset_seeds()
        self._reset_options()
        self.resetting = {}
        self._ended[:] = self._returns[:] = self._lengths[:] = 0
        return mapped(np.array, observations)

    def advance(self, actions: np.ndarray, wanted: np.ndarray) -> tuple[Any, Any, Endings]:
        """
        A step without SB3's list of infos, which can cost more than the step. Its arrays last until the next one.

        :param wanted: The slots whose endings matter.
        """
        observations, rewards, _, endings = self._step(actions, wanted)
        return observations, rewards, endings

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        self._lengths += 1
        self._lengths[list(self.resetting)] -= 1
        observations, rewards, batch, endings = self._step(self._actions, self._all)
        rewards = np.array(rewards)
        self._returns += rewards
        dones = np.zeros(self.num_envs, bool)
        infos = [endings.get(slot) or info_of(batch, slot) for slot in range(self.num_envs)]
        for slot, info in self.resetting.items():
            infos[slot] = {key: value for key, value in info.items() if key not in _ONLY_WITH_DONE}
        for slot, info in endings.items():
            elapsed = round(time.time() - self._began, 6)
            info.setdefault("episode", {"r": self._returns.item(slot), "l": self._lengths.item(slot), "t": elapsed})
            self._returns[slot] = self._lengths[slot] = 0
            dones[slot] = True
        return mapped(np.array, observations), rewards, dones, infos

    def _step(self, actions: np.ndarray, wanted: np.ndarray) -> tuple[Any, Any, Any, Endings]:
        env = self.vector_env
        observations, rewards, terminated, truncated, infos = env.step(actions)
        self._ended = ended = np.asarray(terminated, bool) | np.asarray(truncated, bool)
        endings = {}
        for slot in (ended & wanted).nonzero()[0].tolist():
            endings[slot] = self._last_info(infos, observations, slot) | {"TimeLimit.truncated": not terminated[slot]}
        if self.mode is AutoresetMode.NEXT_STEP:
            endings, self.resetting = self.resetting, endings
        elif self.mode is AutoresetMode.DISABLED and ended.any():
            rewards = np.array(rewards)
            observations, _ = env.reset(options={"reset_mask": ended})
        return observations, rewards, infos, endings

    def _last_info(self, infos: Any, observations: Any, slot: int) -> dict[str, Any]:
        info = info_of(infos, slot)
        if self.mode is AutoresetMode.SAME_STEP:
            if "final_obs" in info:
                info["terminal_observation"] = info.pop("final_obs")
            final = info.pop("final_info", {})
            return info | final
        if "final_obs" in info or "final_observation" in info:
            raise ValueError(
                f"`env` resets in the step that ends an episode, but its autoreset mode is {self.mode.name}. "
                'Set its metadata["autoreset_mode"] to gymnasium.vector.AutoresetMode.SAME_STEP.'
            )
        if self.mode is AutoresetMode.DISABLED and self._has(RecordEpisodeStatistics):
            info.pop("episode", None)  # Gymnasium's wrapper restarts every slot's count when one slot is reset.
        return info | {"terminal_observation": mapped(copy.copy, row(observations, slot))}

    def _finish_autoresets(self) -> None:
        """Without shared memory, an AsyncVectorEnv would still make an autoreset that was due before a `reset`."""
        base = self.vector_env.unwrapped
        if isinstance(base, AsyncVectorEnv) and not base.shared_memory and self.mode is AutoresetMode.NEXT_STEP:
            while self._ended.any():
                _, _, terminated, truncated, _ = base.step(base.action_space.sample())
                self._ended = terminated | truncated

    def _has(self, wrapper_class: type) -> bool:
        return any(isinstance(layer.wrapper, wrapper_class) for layer in walk(self))

    def close(self) -> None:
        self.vector_env.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        frames: Any = self.vector_env.render()
        return list(frames or ())

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """Only by a vector wrapper. It is a Monitor itself."""
        return [wrapper_class is Monitor or self._has(wrapper_class) for _ in self._get_indices(indices)]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Of the envs inside, if they have it. Otherwise each slot gets that of the vector env or of a wrapper."""
        if self.inside and self.inside.has_attr(attr_name):
            return self.inside.get_attr(attr_name, indices)
        return [getattr(self._owner(attr_name), attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if self.inside and (self.inside.has_attr(attr_name) or not self.has_attr(attr_name)):
            self.inside.env_method("set_wrapper_attr", attr_name, value, indices=indices)
        else:
            self._check_all(attr_name, indices)
            setattr(self._owner(attr_name), attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if self.inside and self.inside.has_attr(method_name):
            return self.inside.env_method(method_name, *args, indices=indices, **kwargs)
        self._check_all(method_name, indices)
        return [getattr(self._owner(method_name), method_name)(*args, **kwargs)] * self.num_envs

    def _owner(self, name: str) -> Any:
        wrappers = (layer.wrapper for layer in walk(self) if hasattr(layer.wrapper, name))
        return next(wrappers, self.vector_env.unwrapped)

    def _check_all(self, name: str, indices: VecEnvIndices) -> None:
        if len(set(self._get_indices(indices))) < self.num_envs:
            raise ValueError(f"`indices` is {indices!r}, but `{name}` serves all slots of this env. Leave it out.")


_ONLY_WITH_DONE = ("episode", "terminal_observation", "TimeLimit.truncated")


def as_vec_env(env: Any) -> Any:
    """Any other kind of env is returned as it is."""
    return GymVecEnv(env) if isinstance(env, VectorEnv) or _is_pool(env) else env


def check_open(env: VectorEnv) -> None:
    if env.closed:
        raise ValueError(f"`env`, of the class {type(env.unwrapped).__name__}, has been closed. Make a new one.")


def _is_pool(env: Any) -> bool:
    return hasattr(type(env), "all_env_ids")  # EnvPool is optional, so it is not imported.


def _check(env: Any) -> None:
    if not isinstance(env, VectorEnv):
        raise ValueError(
            f"`env` is a {type(env).__name__}, which is no Gymnasium VectorEnv. "
            "Make it with gymnasium.make_vec or envpool.make_gymnasium."
        )
    check_open(env)
    base: Any = env.unwrapped
    if _is_pool(base) and base.is_async:
        raise ValueError(
            f"`env` is an EnvPool with batch_size={base.config['batch_size']} for {base.num_envs} envs. "
            "Leave `batch_size` out: SIGNRL steps only the slots that have work."
        )
    if _is_pool(base) and (n_players := base.config["max_num_players"]) > 1:
        raise ValueError(f"`env` is an EnvPool with max_num_players={n_players}. Make it with one player.")


def _autoreset_mode(env: VectorEnv) -> AutoresetMode:
    if "autoreset_mode" not in env.metadata:
        warn(
            f'{type(env.unwrapped).__name__} has no metadata["autoreset_mode"], so it is taken to reset a slot in the '
            "step after its episode ends, as Gymnasium does by default. Set it to a gymnasium.vector.AutoresetMode."
        )
    return AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
