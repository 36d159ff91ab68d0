"""Records episodes of any SB3 model. On a plant they run through the kernel."""

import contextlib
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_signrl import encoding
from sb3_signrl.lowering import NotLowerable, lower, statistics_of
from sb3_signrl.rollout.base import Rules, Trajectories
from sb3_signrl.rollout.compiled import CompiledBackend
from sb3_signrl.rollout.scene import Unsuitable, describe
from signrl_envs import PlantEnv, PlantError
from signrl_envs.ranges import check_count


def predictor(model: Any, vec_normalize: VecNormalize | None = None) -> Callable[[Any], Any]:
    """The model's deterministic action for a raw observation."""
    normalizer = statistics_of(model, vec_normalize)
    return lambda obs: model.predict(normalizer.normalize_obs(obs) if normalizer else obs, deterministic=True)[0]


def record(
    model: Any,
    env: gym.Env,
    n_episodes: int = 50,
    seed: int = 0,
    vec_normalize: VecNormalize | None = None,
    starts: Any = None,
) -> Trajectories:
    """
    Play episodes with the seeds `seed`, `seed + 1` and so on.

    :param vec_normalize: The statistics that the model was trained with, if it no longer has its env.
    :param starts: A start state for each episode of a plant, in place of random ones.
    """
    check_count("n_episodes", n_episodes)
    check_count("seed", seed, lowest=0)
    for name in ("observation_space", "action_space"):
        ours, theirs = getattr(model, name), getattr(env, name)
        if (type(ours), ours.shape) != (type(theirs), theirs.shape):
            raise ValueError(
                f"`env` has the {name} {theirs}, but the model has {ours}. Give the env that it was trained on."
            )
    seeds = seed + np.arange(n_episodes if starts is None else len(starts))
    if starts is None:
        with contextlib.suppress(NotLowerable, Unsuitable, PlantError):
            return _record_compiled(model, env, seeds, vec_normalize)
    return _record_stepped(predictor(model, vec_normalize), env, seeds, starts)


def _record_compiled(model: Any, env: gym.Env, seeds: np.ndarray, vec_normalize: VecNormalize | None) -> Trajectories:
    scene = describe(env)
    if scene.time_limit is None:
        raise Unsuitable("it has no time limit")
    network, controller = lower(model, vec_normalize)
    return CompiledBackend(scene, network, Rules(horizon=scene.time_limit)).trace(controller, seeds)


def _record_stepped(predict: Callable[[Any], Any], env: gym.Env, seeds: np.ndarray, starts: Any) -> Trajectories:
    def seen(observation: Any) -> tuple[np.ndarray, ...]:
        """The state, the observation, the outputs and the references."""
        flat = encoding.encode(env.observation_space, observation)[0]
        if not isinstance(env.unwrapped, PlantEnv):
            return flat, flat, np.empty(0), np.empty(0)
        lanes = env.unwrapped.simulation.lanes
        return lanes.state[:, 0].copy(), flat, lanes.output[:, 0].copy(), lanes.reference[:, 0].copy()

    signals, outcomes, rules = [], [], Rules()
    for k, seed in enumerate(seeds.tolist()):
        observation, _ = env.reset(seed=seed, options=None if starts is None else {"state": starts[k]})
        states, actions, disturbances, total = [seen(observation)], [], [], 0.0
        for _ in range(rules.max_steps):
            action = predict(observation)[()]
            observation, reward, terminated, truncated, info = env.step(action)
            states.append(seen(observation))
            actions.append(np.ravel(action))
            disturbances.append(np.ravel(info.get("df", np.zeros(np.size(action)))))
            total += float(reward)
            if terminated or truncated:
                break
        else:
            raise ValueError(
                f"An episode of `env` had not ended after {rules.max_steps:,} steps. Wrap it in TimeLimit."
            )
        signals.append((*zip(*states, strict=True), actions, disturbances))
        outcomes.append((total, len(actions), not terminated, info.get("failed", False)))
    true, observed, outputs, references, *inputs = map(_padded, zip(*signals, strict=True))
    return Trajectories(true, observed, *inputs, *map(np.array, zip(*outcomes, strict=True)), outputs, references)  # type: ignore[call-arg]


def _padded(episodes: Any) -> np.ndarray:
    array = np.full((len(episodes), max(map(len, episodes)), len(episodes[0][0])), np.nan)
    for row, episode in zip(array, episodes, strict=True):
        row[: len(episode)] = episode
    return array
