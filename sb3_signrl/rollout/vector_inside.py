"""The envs inside a SyncVectorEnv or an AsyncVectorEnv, in the form of the SB3 VecEnv that would hold them."""

import pickle
from multiprocessing.connection import Connection
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from gymnasium.vector.async_vector_env import AsyncState
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_signrl.loop.layers import is_patched

_STEPPING = ("step", "step_async", "step_wait", "reset", "reset_async", "reset_wait")


def inside_of(base: VectorEnv) -> VecEnv | None:
    """For reaching the envs, and never for stepping them. None if there are none to reach."""
    if isinstance(base, SyncVectorEnv):
        return DummyVecEnv([lambda env=env: env for env in base.envs])  # type: ignore[misc]
    if isinstance(base, AsyncVectorEnv) and base.worker is None:
        return _AsyncInside(base)
    return None


def is_altered(base: VectorEnv) -> bool:
    """Whether it holds separate envs, and may do more than step them."""
    for stock in (SyncVectorEnv, AsyncVectorEnv):
        if isinstance(base, stock):
            overrides = any(getattr(type(base), name, None) is not getattr(stock, name, None) for name in _STEPPING)
            return overrides or is_patched(base) or getattr(base, "worker", None) is not None
    return False


class _Pipe:
    """Translates between a SubprocVecEnv and a worker of an AsyncVectorEnv."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self.fileno = pipe.fileno
        self.poll = pipe.poll
        self.close = pipe.close

    def send(self, message: tuple[str, Any]) -> None:
        match message:
            case "env_method", call:
                self._pipe.send(("_call", call))
            case "get_attr", name:
                self._pipe.send(("_call", ("get_wrapper_attr", (name,), {})))
            case "has_attr", name:
                self._pipe.send(("_call", ("has_wrapper_attr", (name,), {})))
            case "set_attr", assignment:
                self._pipe.send(("_setattr", assignment))
            case _:
                raise NotImplementedError(f"A worker of an AsyncVectorEnv has no command like {message[0]!r}.")

    def send_bytes(self, message: bytes) -> None:
        self.send(pickle.loads(message))

    def recv(self) -> Any:
        value, is_alive = self._pipe.recv()
        if not is_alive:
            raise EOFError("A worker of the AsyncVectorEnv raised an error, and has ended.")
        return value


class _AsyncInside(SubprocVecEnv):
    stands_for = "AsyncVectorEnv"  # In errors.

    def __init__(self, base: AsyncVectorEnv) -> None:
        self._base = base
        self.num_envs = base.num_envs
        self.remotes: Any = [_Pipe(pipe) for pipe in base.parent_pipes]
        self.processes = base.processes

    @property
    def closed(self) -> bool:
        return self._base.closed

    @closed.setter
    def closed(self, is_closed: bool) -> None:
        self._base.closed = is_closed

    @property
    def waiting(self) -> bool:
        return self._base._state is not AsyncState.DEFAULT

    @waiting.setter
    def waiting(self, is_waiting: bool) -> None:
        self._base._state = AsyncState.WAITING_STEP if is_waiting else AsyncState.DEFAULT
