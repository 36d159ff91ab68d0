"""The worker's side of the `episodes` back end: it holds one env, and plays whole episodes on it."""

import contextlib
import math
import random
import traceback
from collections.abc import Iterator
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np

from sb3_signrl import encoding
from sb3_signrl.actor import make_actor
from sb3_signrl.network import Controllers, Network
from sb3_signrl.rollout import scene
from sb3_signrl.rollout.base import Episodes, Rules, logged_part
from sb3_signrl.rollout.env_info import env_info
from sb3_signrl.tally import empty_tallies


class Host:
    def __init__(self, env: gym.Env) -> None:
        self.env = env

    def describe(self) -> scene.Scene | str:
        """The env as the kernel needs it, or the reason that the kernel cannot run it."""
        try:
            return scene.describe(self.env)
        except scene.Unsuitable as why:
            return str(why)

    def identify(self) -> dict[str, Any]:
        return env_info(self.env)

    def prepare(self, network: Network, rules: Rules) -> None:
        self.network, self.rules = network, rules
        space = network.action_space
        self._decode = encoding.decoder(space)
        # Looking a choice up is quicker than converting it.
        values = np.arange(space.start, space.start + space.n) if isinstance(space, gym.spaces.Discrete) else ()
        self._choices = {float(value): value for value in values}

    def run(self, controllers: Controllers, which: np.ndarray, seeds: np.ndarray) -> Episodes:
        sums, tallies, infos = np.empty((len(seeds), 2)), empty_tallies(len(seeds), self.network.n_inputs), []
        with _global_generators_restored():
            for k, (row, seed) in enumerate(zip(which.tolist(), seeds.tolist(), strict=True)):
                self.rules.check_time()
                sums[k, 0], sums[k, 1], info = self._play(make_actor(self.network, controllers, row, tallies[k]), seed)
                infos.append(logged_part(info))
        return Episodes(sums[:, 0], sums[:, 1], tallies, infos)

    def _play(self, act: Any, seed: int) -> tuple[float, float, dict[str, Any]]:
        # An env that draws from the global generators then gives common starts too.
        random.seed(seed)
        np.random.seed(seed)
        observation, info = self.env.reset(seed=seed)

        # This loop is all that SIGNRL adds to the simulator's own time, so it uses only local names.
        space, step, decode, gamma = self.network.observation_space, self.env.step, self._decode, self.rules.gamma
        inputs, action = np.empty(self.network.n_inputs), np.empty(len(self.network.architecture.low))
        is_box = isinstance(space, gym.spaces.Box)
        shaped_inputs = inputs.reshape(space.shape) if is_box else inputs
        shaped_action = action.reshape(self.network.action_space.shape)
        choices = self._choices
        discounted = total = 0.0
        weight = 1.0
        for _ in range(self.rules.max_steps):
            shaped_inputs[...] = observation if is_box else encoding.encode(space, observation)
            if not act(inputs, action):
                return math.nan, math.nan, {}
            observation, reward, terminated, truncated, info = step(
                choices[action.item()] if choices else decode(shaped_action)
            )
            reward = float(reward)
            total += reward
            discounted += weight * reward
            weight *= gamma
            if terminated or truncated:
                break
        else:
            self.rules.check_cut()
        return discounted, total, info

    def serve(self, request: bytes) -> bytes:
        """Call a method for another process. An error goes back as a value, for raising it would kill the worker."""
        try:
            method, arguments = cloudpickle.loads(request)
            return cloudpickle.dumps((getattr(self, method)(*arguments), None))
        except BaseException as error:
            where = "In the worker process:\n" + traceback.format_exc()
            try:
                sendable = cloudpickle.loads(cloudpickle.dumps(error))
            except Exception:
                sendable = RuntimeError(f"{type(error).__name__}: {error}")
            return cloudpickle.dumps((sendable, where))


def make_request(method: str, *arguments: Any) -> bytes:
    return cloudpickle.dumps((method, arguments))


def open_reply(reply: bytes) -> Any:
    """The result of `Host.serve`, or its error with the worker's traceback."""
    value, where = cloudpickle.loads(reply)
    if where is not None:
        value.add_note(where)
        raise value
    return value


@contextlib.contextmanager
def _global_generators_restored() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
