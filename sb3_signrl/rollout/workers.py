"""Ways to reach the `Host` of each env of a VecEnv."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_signrl.rollout.host import Host


class Workers(ABC):
    """Each worker takes one call at a time."""

    size: int
    concurrent = True
    can_queue = False  # Only processes of one machine can share a queue.

    @abstractmethod
    def send(self, workers: Iterable[int], method: str, *arguments: Any) -> None:
        """Start a call of a method of each of these workers' `Host`."""

    @abstractmethod
    def receive(self) -> tuple[int, Any]:
        """Wait for any call to end, and return its worker and its result."""

    @abstractmethod
    def close(self) -> None:
        """Abandon the calls in hand, close each `Host`, and leave the VecEnv usable."""

    def call_all(self, method: str, *arguments: Any) -> list[Any]:
        self.send(range(self.size), method, *arguments)
        results = dict(self.receive() for _ in range(self.size))
        return [results[worker] for worker in range(self.size)]


class LocalWorkers(Workers):
    """The envs of a DummyVecEnv, used where they are: nothing is copied or pickled."""

    concurrent = False

    def __init__(self, venv: DummyVecEnv) -> None:
        self.hosts = [Host(env) for env in venv.envs]
        self.size = len(self.hosts)
        self._results: list[tuple[int, Any]] = []

    def send(self, workers: Iterable[int], method: str, *arguments: Any) -> None:
        self._results += [(worker, getattr(self.hosts[worker], method)(*arguments)) for worker in workers]

    def receive(self) -> tuple[int, Any]:
        return self._results.pop()

    def close(self) -> None:
        for host in self.hosts:
            host.close()
