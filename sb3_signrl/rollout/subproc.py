"""Reaches into the workers of a stock SubprocVecEnv, and cleans up when one of them dies."""

import contextlib
import os
import pickle
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from multiprocessing import connection
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_signrl.rollout.host import Host, make_request, open_reply
from sb3_signrl.rollout.workers import Workers

_AGENT = "_signrl_agent"
_PATIENCE = 5.0  # Seconds that a worker has to abandon an episode.


class _Agent:
    """Set as an attribute of a worker's env, and then called through `env_method`."""

    host: Host | None = None
    working = False

    def __call__(self, request: bytes | None) -> bytes | None:
        if self.host is None:
            # `env_method` passes no `self`, but the worker's loop, which is our caller, holds the wrapped env.
            self.host = Host(next(v for v in sys._getframe(1).f_locals.values() if isinstance(v, gym.Env)))
            self.previous_handler = signal.signal(signal.SIGINT, self._interrupt)
        if request is None:
            signal.signal(signal.SIGINT, self.previous_handler)
            delattr(self.host.env, _AGENT)
            return None
        try:
            self.working = True
            reply = self.host.serve(request)
            self.working = False
        except KeyboardInterrupt:
            reply = b""
        return reply

    def _interrupt(self, *_: Any) -> None:
        """Ctrl-C reaches the workers too. It ends the episode in hand, but not the worker."""
        if self.working:
            self.working = False
            raise KeyboardInterrupt


class SubprocWorkers(Workers):
    can_queue = os.name == "posix"

    def __init__(self, venv: SubprocVecEnv) -> None:
        self.venv, self.size = venv, venv.num_envs
        self._busy: dict[Any, int] = {}
        venv.set_attr(_AGENT, _Agent())

    def send(self, workers: Iterable[int], method: str, *arguments: Any) -> None:
        # The message that `env_method` would send, without its wait for the reply.
        message = pickle.dumps(("env_method", (_AGENT, (make_request(method, *arguments),), {})))
        for worker in workers:
            self.venv.remotes[worker].send_bytes(message)
            self._busy[self.venv.remotes[worker]] = worker

    def receive(self) -> tuple[int, Any]:
        remote: Any = connection.wait(self._busy)[0]
        worker, reply = self._busy.pop(remote), remote.recv()
        if not reply:
            raise KeyboardInterrupt
        return worker, open_reply(reply)

    def close(self) -> None:
        try:
            for remote, worker in self._busy.items():
                # A reply left in a pipe would answer the user's next call.
                if not remote.poll(0.5):
                    os.kill(self.venv.processes[worker].pid, signal.SIGINT)
                if not remote.poll(_PATIENCE):
                    raise TimeoutError
                remote.recv()
            self.venv.env_method(_AGENT, None)
        except EOFError, OSError:
            _shut_down(self.venv)


@contextlib.contextmanager
def watching_workers(venv: VecEnv) -> Iterator[None]:
    """Explain the bare EOFError of a dead worker, and leave no process behind and no `close` that hangs."""
    venv = venv.unwrapped
    if not isinstance(venv, SubprocVecEnv):
        yield
        return
    if venv.closed:
        raise ValueError("`env` is a SubprocVecEnv that has been closed. Make a new one and pass it to `set_env`.")
    sentinels = [process.sentinel for process in venv.processes]
    try:
        with _all_killed_if_one_dies(venv.processes):
            yield
    except (EOFError, ConnectionError, KeyboardInterrupt) as error:
        if not venv.closed and (venv.waiting or connection.wait(sentinels, timeout=0.2)):
            _shut_down(venv)
        if isinstance(error, KeyboardInterrupt) or not venv.closed:
            raise
        raise RuntimeError(
            "A worker of the SubprocVecEnv died, so the others were stopped. Its traceback, if it had one, is above. "
            "The model holds its last whole generation: save it, or pass a new VecEnv to `set_env` and go on."
        ) from error


@contextlib.contextmanager
def _all_killed_if_one_dies(processes: list[Any]) -> Iterator[None]:
    """Forked workers hold each other's pipes open, so a read from a dead one would otherwise wait for ever."""

    def watch() -> None:
        if connection.wait([stop, *(process.sentinel for process in processes)]) != [stop]:
            for process in processes:
                process.kill()

    stop, stopper = connection.Pipe(duplex=False)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    with stop, stopper:
        try:
            yield
        finally:
            stopper.send(None)
            watcher.join()


def _shut_down(venv: SubprocVecEnv) -> None:
    for process, remote in zip(venv.processes, venv.remotes, strict=True):
        process.kill()
        process.join()
        remote.close()
    venv.closed = True
