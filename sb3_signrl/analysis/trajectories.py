"""Records episodes of any controller. On a plant they run through the kernel."""

import contextlib
import itertools
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_signrl.controllers import encoding
from sb3_signrl.controllers.base import NotLowerable
from sb3_signrl.loop.folding import fold
from sb3_signrl.rollout.base import Rules, Trajectories
from sb3_signrl.rollout.compiled import CompiledBackend
from sb3_signrl.rollout.scene import Unsuitable, describe
from sb3_signrl.rollout.vector import as_vec_env
from sb3_signrl.trained.lowering import lower
from sb3_signrl.trained.models import as_model
from sb3_signrl.trained.pilot import Pilot, predictor, statistics_held
from signrl_envs import PlantEnv, PlantError
from signrl_envs.ranges import check_count


def record(
    model: Any,
    env: gym.Env | VecEnv,
    n_episodes: int = 50,
    seed: int = 0,
    vec_normalize: VecNormalize | None = None,
    starts: Any = None,
) -> Trajectories:
    """
    Play episodes with the seeds `seed`, `seed + 1` and so on.

    :param model: An SB3 model; a `PID` or `ControlLaw` whose parameters are all numbers; a function of the
        observation; or a class of such functions, which is made anew for each episode.
    :param env: Parts of the model's loop that it lacks are applied around the model, or refused by name.
    :param vec_normalize: The model's statistics, if they are neither in its file nor in its env.
    :param starts: A start state for each episode of a plant, in place of random ones.
    """
    check_count("n_episodes", n_episodes)
    check_count("seed", seed, lowest=0)
    env = as_vec_env(env)
    model = as_model(model, env)
    pilot = predictor(model, env, vec_normalize)
    seeds = seed + np.arange(n_episodes if starts is None else len(starts))
    if starts is None and isinstance(env, gym.Env):
        with contextlib.suppress(NotLowerable, Unsuitable, PlantError):
            return _record_compiled(pilot, env, seeds)
    with statistics_held(model, env, vec_normalize):
        return record_stepped(pilot, _FirstSlot(env) if isinstance(env, VecEnv) else env, seeds, starts)


def _record_compiled(pilot: Pilot, env: gym.Env, seeds: np.ndarray) -> Trajectories:
    scene = describe(env)
    if scene.time_limit is None:
        raise Unsuitable("it has no time limit")
    controller, parameters = fold(lower(pilot.model), pilot.parts)
    return CompiledBackend(scene, controller, Rules(horizon=scene.time_limit)).trace(parameters, seeds)


class _FirstSlot(gym.Env):
    """A VecEnv as one env. Its other slots get the same actions."""

    def __init__(self, venv: VecEnv) -> None:
        self.venv = venv
        self.observation_space = venv.observation_space
        self.action_space = venv.action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        self.venv.seed(seed)
        self.venv.set_options(options)
        return encoding.row(self.venv.reset(), 0), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        observations, rewards, dones, infos = self.venv.step(np.array([action] * self.venv.num_envs))
        if 0 in getattr(self.venv.unwrapped, "resetting", ()):  # A GymVecEnv's `done` comes a step late.
            observations, _, dones, infos = self.venv.step(np.array([action] * self.venv.num_envs))
        observation = encoding.row(observations, 0)
        last = infos[0].get("terminal_observation")
        if last is not None and np.shape(last) == np.shape(observation):  # Not every wrapper converts it.
            observation = last
        truncated = bool(dones[0] and infos[0].get("TimeLimit.truncated"))
        return observation, rewards[0], bool(dones[0]) and not truncated, truncated, infos[0]


def record_stepped(
    pilot: Pilot, env: gym.Env, seeds: np.ndarray, starts: Any = None, plant_actions: bool = False
) -> Trajectories:
    """:param plant_actions: Keep the actions that a plant is given, after any wrappers, in place of the pilot's."""

    def reaching_plant() -> np.ndarray:
        lanes = env.unwrapped.simulation.lanes  # type: ignore[attr-defined]
        return lanes.action[:, 0].clip(*lanes.action_range)

    def seen(observation: Any) -> tuple[np.ndarray, ...]:
        """The state, the observation, the outputs and the references."""
        flat = encoding.encode(env.observation_space, observation)[0]
        if not isinstance(env.unwrapped, PlantEnv):
            return flat, flat, np.empty(0), np.empty(0)
        lanes = env.unwrapped.simulation.lanes
        return lanes.state[:, 0].copy(), flat, lanes.output[:, 0].copy(), lanes.reference[:, 0].copy()

    signals = []
    outcomes = []
    max_steps = Rules().max_steps
    for k, seed in enumerate(seeds.tolist()):
        observation, _ = env.reset(seed=seed, options=None if starts is None else {"state": starts[k]})
        states = [seen(observation)]
        actions = []
        disturbances = []
        total = 0.0
        for step in itertools.islice(pilot.play(env, observation), max_steps):
            states.append(seen(step.observation))
            actions.append(reaching_plant() if plant_actions else step.action.ravel())
            disturbances.append(np.ravel(step.info.get("df", np.zeros(step.action.size))))
            total += float(step.reward)
        if not (step.terminated or step.truncated):
            raise ValueError(f"An episode of `env` had not ended after {max_steps:,} steps. Wrap it in TimeLimit.")
        signals.append((*zip(*states, strict=True), actions, disturbances))
        outcomes.append((total, len(actions), not step.terminated, step.info.get("failed", False)))
    true, observed, outputs, references, *inputs = map(_padded, zip(*signals, strict=True))
    return Trajectories(true, observed, *inputs, *map(np.array, zip(*outcomes, strict=True)), outputs, references)  # type: ignore[call-arg]


def _padded(episodes: Any) -> np.ndarray:
    array = np.full((len(episodes), max(map(len, episodes)), len(episodes[0][0])), np.nan)
    for row, episode in zip(array, episodes, strict=True):
        row[: len(episode)] = episode
    return array
