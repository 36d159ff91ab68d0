"""Reaches into the workers of a stock SubprocVecEnv, and cleans up when one of them dies."""

import contextlib
import os
import pickle
import signal
import threading
from collections.abc import Iterable, Iterator
from multiprocessing import connection
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_signrl.rollout.host import Host, make_request, open_reply
from sb3_signrl.rollout.workers import Workers

_AGENT = "_signrl_agent"
_CLOSED = "signrl: closed"
_PATIENCE = 5.0  # Seconds that a worker has to finish its step, after an error or Ctrl-C.


class _Agent:
    """Serves requests in a worker. It is an attribute of the worker's env, and is called through `env_method`."""

    def __init__(self, env: gym.Env) -> None:
        self.host = Host(env)
        self.working = False
        self.previous_handler = signal.signal(signal.SIGINT, self._interrupt)

    def __call__(self, request: bytes | None) -> bytes | str:
        if request is None:
            self.host.close()
            signal.signal(signal.SIGINT, self.previous_handler)
            delattr(self.host.env, _AGENT)
            return _CLOSED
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


def _attach(env: gym.Env) -> None:
    delattr(gym.Env, _attach.__name__)
    setattr(env, _AGENT, _Agent(env))


class _Hook:
    """Unpickled in a worker, it gives envs the method `_attach` for one call. Only a method is handed the env."""

    def __reduce__(self) -> tuple[Any, ...]:
        return setattr, (gym.Env, _attach.__name__, _attach)


class SubprocWorkers(Workers):
    can_queue = os.name == "posix"  # Elsewhere a mapped file cannot be deleted.

    def __init__(self, venv: SubprocVecEnv) -> None:
        self.venv = venv
        self.size = venv.num_envs
        self._busy: dict[Any, int] = {}
        venv.set_attr(_AGENT, _Hook())
        venv.env_method(_attach.__name__)

    def send(self, workers: Iterable[int], method: str, *arguments: Any) -> None:
        message = _message(make_request(method, *arguments))
        for worker in workers:
            self.venv.remotes[worker].send_bytes(message)
            self._busy[self.venv.remotes[worker]] = worker

    def receive(self) -> tuple[int, Any]:
        remote: Any = connection.wait(self._busy)[0]
        worker = self._busy.pop(remote)
        reply = remote.recv()
        if not reply:
            raise KeyboardInterrupt
        return worker, open_reply(reply)

    def close(self) -> None:
        try:
            for remote in self.venv.remotes:
                remote.send_bytes(_message(None))
            for remote in self.venv.remotes:
                reply = None
                while not (isinstance(reply, str) and reply == _CLOSED):  # Earlier replies would answer the next call.
                    if not remote.poll(_PATIENCE):
                        raise TimeoutError
                    reply = remote.recv()
            self.venv.waiting = False
        except EOFError, OSError, pickle.UnpicklingError:
            _shut_down(self.venv)


def _message(request: bytes | None) -> bytes:
    """What `env_method` would send. Sending it ourselves avoids its wait for the reply."""
    return pickle.dumps(("env_method", (_AGENT, (request,), {})))


@contextlib.contextmanager
def watching_workers(venv: VecEnv) -> Iterator[None]:
    """Explain the bare EOFError of a dead worker, and leave no process behind and no `close` that hangs."""
    venv = venv.unwrapped
    if not isinstance(venv, SubprocVecEnv):
        yield
        return
    if venv.closed:
        raise ValueError("`env` is a SubprocVecEnv that has been closed. Make a new one and pass it to `set_env`.")
    kind = getattr(venv, "stands_for", "SubprocVecEnv")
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
            f"A worker of the {kind} died, so the others were stopped. Its traceback, if it had one, is above. "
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
