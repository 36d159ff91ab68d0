"""The worker's side of the `episodes` back end: it holds one env, and plays whole episodes on it."""

import array
import contextlib
import math
import random
import time
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

import cloudpickle
import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor

from sb3_signrl.controllers import encoding
from sb3_signrl.controllers.actor import Actor, make_actor
from sb3_signrl.controllers.base import Controller, Parameters
from sb3_signrl.controllers.tally import empty_tallies
from sb3_signrl.loop.describing import describe_env
from sb3_signrl.loop.layers import normalizers, walk
from sb3_signrl.loop.parts import Normalize
from sb3_signrl.loop.record import Loop
from sb3_signrl.loop.statistics import held, set_moments
from sb3_signrl.loop.watching import Watch, watching
from sb3_signrl.rollout import scene
from sb3_signrl.rollout.base import Episodes, Jobs, Rules, Stop, logged_part
from sb3_signrl.rollout.gate import gated
from sb3_signrl.rollout.ledger import Entry, recorders_of
from sb3_signrl.rollout.lookout import Feed, Lookout, Sighting
from sb3_signrl.rollout.queue import Queue
from sb3_signrl.rollout.shell import Shell
from signrl_envs import Plant, PlantEnv


class Host:
    def __init__(self, env: gym.Env) -> None:
        self.env = env
        self._watches: list[Watch] = []
        self._lookout: Lookout | None = None
        self._recorders = recorders_of(env)
        self._undo = contextlib.ExitStack()
        self._undo_gate = contextlib.ExitStack()

    def open(self) -> None:
        """Watch the user's own wrappers, and let a strict Monitor accept a reset in mid-episode. Until `close`."""
        self.close()
        for layer in walk(self.env):
            if isinstance(layer.wrapper, Monitor) and not layer.wrapper.allow_early_resets:
                self._undo.enter_context(mock.patch.object(layer.wrapper, "allow_early_resets", True))
        self._watches = self._undo.enter_context(watching(self.env))

    def set_gate(self, is_on: bool) -> None:
        self._undo_gate.close()
        if is_on:
            self._undo_gate.enter_context(gated(self.env))

    def close(self) -> None:
        self.set_gate(False)
        self._undo.close()

    def scene(self, unwatched: bool = False) -> scene.Scene | str:
        """The env as the kernel needs it, or the reason that the kernel cannot run it."""
        try:
            return scene.describe_wrapped(self.env, unwatched)
        except scene.Unsuitable as why:
            return str(why)

    def find_recorders(self) -> None:
        self._recorders = recorders_of(self.env)

    def record(self, entries: list[Entry]) -> None:
        for recorder in self._recorders:
            recorder.record(entries)

    def post_lookout(self, feed: Feed | None, slot: int) -> None:
        """Until `close`."""
        self._lookout = self._undo.enter_context(Lookout(self.env, feed, slot).posted()) if self.plant() else None

    def look_out(self) -> Sighting:
        return self._lookout.report() if self._lookout else Sighting()

    def plant(self) -> Plant | None:
        return self.env.unwrapped.plant if isinstance(self.env.unwrapped, PlantEnv) else None

    def loop(self) -> Loop:
        return describe_env(self.env, self._watches)

    def set_statistics(self, parts: list[Normalize]) -> None:
        for wrapper, part in zip(normalizers(self.env), parts, strict=False):
            set_moments(wrapper, part.moments)

    def hold_statistics(self) -> None:
        for wrapper in normalizers(self.env):
            self._undo.enter_context(held(wrapper))

    def prepare(self, controller: Controller, rules: Rules, queue: Queue | None = None) -> None:
        self.controller = controller
        self.rules = rules
        self.queue = queue
        space = controller.action_space
        # Looking a choice up is quicker than converting it.
        self._choices = {}
        if isinstance(space, gym.spaces.Discrete):
            values = int(space.start) + np.arange(int(space.n))
            self._choices = {float(value): value for value in values.astype(space.dtype)}

    def run(self, parameters: Parameters, jobs: Jobs, shared: bool = False) -> tuple[list[int], Episodes] | None:
        """
        Play these episodes, or if `shared` those that the queue hands out.

        Returns their places and results, or None if the time ran out or they were called off.
        """
        which, seeds, marks = jobs
        sums = np.empty((len(seeds), 2))
        tallies = empty_tallies(marks, parameters.mean.shape[1], self.controller.n_memory)
        shell = Shell(self.env)
        played = []
        infos = []
        with _global_generators_restored(), contextlib.suppress(Stop):
            for k in self.queue.draw(len(seeds)) if self.queue and shared else range(len(seeds)):
                actor = make_actor(self.controller, parameters, int(which[k]), tallies[k])
                rewards, info = self._play(shell, actor, int(seeds[k]))
                sums[k] = _returns(rewards, self.rules.gamma)
                played.append(k)
                infos.append(info)
            return played, Episodes(sums[played, 0], sums[played, 1], tallies[played], infos)
        return None

    def _play(self, shell: Shell, actor: Actor, seed: int) -> tuple[list[float], dict[str, Any]]:
        # An env that draws from the global generators then gives common starts too.
        random.seed(seed)
        np.random.seed(seed)
        observation, _ = self.env.reset(seed=seed)

        # This loop is all that SIGNRL adds to the simulator's own time, so it uses only local names.
        space = self.controller.observation_space
        step = shell.core.step
        choices = self._choices
        inputs, _, action, act = actor
        is_box = isinstance(space, gym.spaces.Box)
        shaped_inputs = inputs.reshape(space.shape) if is_box else inputs
        read = encoding.reader(self.controller.action_space, action)
        choice = action.data
        stored = array.array("d")  # It converts NumPy's numbers faster than `float` does.
        called_off = self.queue.called_off if self.queue else (False,)
        deadline = self.rules.deadline
        for _ in range(shell.time_limit(self.rules.max_steps)):
            if called_off[0] or (deadline and time.time() > deadline):
                raise Stop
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
    python = random.getstate()
    numpy = np.random.get_state(legacy=False)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
