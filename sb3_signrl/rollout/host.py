"""The worker's side of the `episodes` back end: it holds one env, and plays whole episodes on it."""

import array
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
from sb3_signrl.actor import Actor, make_actor
from sb3_signrl.network import Controllers, Network
from sb3_signrl.rollout import scene
from sb3_signrl.rollout.base import Episodes, Rules, logged_part
from sb3_signrl.rollout.env_info import env_info
from sb3_signrl.rollout.queue import Queue
from sb3_signrl.rollout.shell import Shell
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

    def prepare(self, network: Network, rules: Rules, queue: Queue | None = None) -> None:
        self.network, self.rules, self.queue = network, rules, queue
        space = network.action_space
        # Looking a choice up is quicker than converting it.
        values = np.arange(space.start, space.start + space.n) if isinstance(space, gym.spaces.Discrete) else ()
        self._choices = {float(value): value for value in values}

    def run(
        self, controllers: Controllers, which: np.ndarray, seeds: np.ndarray, shared: bool = False
    ) -> tuple[list[int], Episodes]:
        """Play these episodes, or if `shared` those that the queue hands out. Returns their places and results."""
        sums, tallies = np.empty((len(seeds), 2)), empty_tallies(len(seeds), self.network.n_inputs)
        shell, played, infos = Shell(self.env), [], []
        with _global_generators_restored():
            for k in self.queue.draw(len(seeds)) if self.queue and shared else range(len(seeds)):
                self.rules.check_time()
                actor = make_actor(self.network, controllers, int(which[k]), tallies[k])
                rewards, info = self._play(shell, actor, int(seeds[k]))
                sums[k] = _returns(rewards, self.rules.gamma)
                played.append(k)
                infos.append(info)
        return played, Episodes(sums[played, 0], sums[played, 1], tallies[played], infos)

    def _play(self, shell: Shell, actor: Actor, seed: int) -> tuple[list[float], dict[str, Any]]:
        # An env that draws from the global generators then gives common starts too.
        random.seed(seed)
        np.random.seed(seed)
        observation, _ = self.env.reset(seed=seed)

        # This loop is all that SIGNRL adds to the simulator's own time, so it uses only local names.
        space, step, choices = self.network.observation_space, shell.core.step, self._choices
        inputs, action, act = actor
        is_box = isinstance(space, gym.spaces.Box)
        shaped_inputs = inputs.reshape(space.shape) if is_box else inputs
        read, choice = encoding.reader(self.network.action_space, action), action.data
        stored = array.array("d")  # It converts NumPy's numbers faster than `float` does.
        for _ in range(shell.time_limit(self.rules.max_steps)):
            shaped_inputs[...] = observation if is_box else encoding.encode(space, observation)
            if not act():
                return [math.nan], {}
            observation, reward, terminated, truncated, info = step(choices[choice[0]] if choices else read())
            stored.append(reward)
            if terminated or truncated:
                break
        rewards = stored.tolist()
        *_, terminated, truncated, info = shell.catch_up(rewards, (observation, reward, terminated, truncated, info))
        if not (terminated or truncated):
            self.rules.check_cut()
        return rewards, logged_part(info, rewards[-1] if terminated else None)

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


def _returns(rewards: list[float], gamma: float) -> tuple[float, float]:
    """Discounted, and undiscounted."""
    total = sum(rewards)
    return total if gamma == 1 else sum([reward * gamma**t for t, reward in enumerate(rewards)]), total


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
