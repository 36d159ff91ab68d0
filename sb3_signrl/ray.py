"""A VecEnv on Ray actors. Needs the `ray` extra."""

import copy
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import CloudpickleWrapper, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_signrl.checks import import_extra
from sb3_signrl.rollout.host import Host, make_request, open_reply
from sb3_signrl.rollout.workers import Workers

ray: Any = import_extra("ray", "ray")

_ATTEMPTS = 3  # A call that loses this many actors is probably what kills them.
# When a node runs short of memory Ray kills an actor, and reports that with an error of another family.
_LOST = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError)


def start_local_ray() -> None:
    """Start Ray on this machine alone: on loopback, with no dashboard and no usage statistics."""
    private = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        mock.patch.dict(os.environ, private),
        # Otherwise Ray swaps the loopback address for one that the network can reach.
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and statistics off, this process would query cloud metadata services.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1")


def _writable[T](received: T) -> T:
    """Arrays that come through Ray are read-only views of its store. Envs and wrappers edit theirs in place."""
    return copy.deepcopy(received)


class _Actor:
    """One env. A DummyVecEnv around it gives exactly SB3's stepping."""

    def __init__(self, make_env: CloudpickleWrapper, edits: list[tuple[Any, ...]]) -> None:
        self.venv = DummyVecEnv([make_env.var])
        self.host = Host(self.venv.envs[0])
        for edit in edits:
            self.call(*edit)

    def call(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return getattr(self.venv, method)(*_writable(args), **_writable(kwargs))

    def reset(self, seed: int | None, options: dict[str, Any]) -> tuple[Any, ...]:
        if seed is not None:
            self.venv.seed(seed)
        self.venv.set_options(_writable(options))
        return self.venv.reset(), self.venv.reset_infos[0]

    def step(self, action: np.ndarray) -> tuple[Any, ...]:
        return *self.venv.step(_writable(action)[None]), self.venv.reset_infos[0]

    def serve(self, request: bytes, preparation: bytes | None = None) -> bytes:
        if preparation:
            self.host.serve(preparation)
        return self.host.serve(request)

    def close(self) -> None:
        self.venv.close()


class RayVecEnv(VecEnv):
    """
    A VecEnv with one Ray actor for each env. Any SB3 algorithm can use it.

    It joins the cluster that this process is connected to, or else the one at `address` or `RAY_ADDRESS`.
    With none of these it starts a local Ray. SIGNRL replaces a lost actor and runs its episodes again.

    :param env_fns: Each makes an env, in its actor.
    :param address: As for `ray.init`, such as "auto".
    :param actor_options: As for `ray.remote`, such as `{"num_cpus": 1}`.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gym.Env]],
        address: str | None = None,
        actor_options: dict[str, Any] | None = None,
    ) -> None:
        if not env_fns:
            raise ValueError(f"`env_fns` is {env_fns!r}. Give at least one function that makes an env.")
        if not ray.is_initialized():
            if address := address or os.environ.get("RAY_ADDRESS"):
                ray.init(address=address)
            else:
                start_local_ray()
        self._actor_class = ray.remote(_Actor).options(**{"scheduling_strategy": "SPREAD", **(actor_options or {})})
        # The wrapper pickles a function whole, so the arrays that it holds arrive writable.
        self._env_fns = [CloudpickleWrapper(make_env) for make_env in env_fns]
        self.num_envs = len(env_fns)
        self._edits: list[dict[Any, tuple[Any, ...]]] = [{} for _ in env_fns]
        self.actors = [self._actor_class.remote(make_env, []) for make_env in self._env_fns]
        spaces = (self.get_attr(name, 0)[0] for name in ("observation_space", "action_space"))
        super().__init__(len(env_fns), *spaces)

    def connect_workers(self) -> Workers:
        """SIGNRL's way of running whole episodes in the actors."""
        return _RayWorkers(self)

    def replace_actor(self, index: int) -> None:
        """Make the env anew, with the attributes that have been set on it since."""
        ray.kill(self.actors[index])
        self.actors[index] = self._actor_class.remote(self._env_fns[index], list(self._edits[index].values()))

    def reset(self) -> VecEnvObs:
        results = self._gather(None, lambda i: self.actors[i].reset.remote(self._seeds[i], self._options[i]))
        observations, infos = zip(*results, strict=True)
        self.reset_infos = list(infos)
        self._reset_seeds()
        self._reset_options()
        return _join(observations)

    def step_async(self, actions: np.ndarray) -> None:
        self._steps = [
            actor.step.remote(np.asarray(action)) for actor, action in zip(self.actors, actions, strict=True)
        ]

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos, reset_infos = zip(*_writable(ray.get(self._steps)), strict=True)
        self.reset_infos = list(reset_infos)
        return _join(observations), _join(rewards), _join(dones), [info for (info,) in infos]

    def close(self) -> None:
        actors, self.actors = self.actors, []
        if actors and ray.is_initialized():
            ray.wait([actor.close.remote() for actor in actors], num_returns=len(actors), timeout=10)
            for actor in actors:
                ray.kill(actor)

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self._call(None, "get_images")

    def has_attr(self, attr_name: str) -> bool:
        return all(self._gather(None, lambda i: self.actors[i].call.remote("has_attr", (attr_name,), {})))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._call(indices, "get_attr", attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._gather(indices, lambda i: self.actors[i].call.remote("set_attr", (attr_name, value), {}))
        for i in self._get_indices(indices):
            self._edits[i]["set_attr", attr_name] = ("set_attr", (attr_name, value), {})

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        results = self._call(indices, "env_method", method_name, *args, **kwargs)
        for i in self._get_indices(indices) if method_name == "set_wrapper_attr" else ():
            self._edits[i][method_name, args[:1]] = ("env_method", (method_name, *args), kwargs)
        return results

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self._call(indices, "env_is_wrapped", wrapper_class)

    def _call(self, indices: VecEnvIndices, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return [
            result for (result,) in self._gather(indices, lambda i: self.actors[i].call.remote(method, args, kwargs))
        ]

    def _gather(self, indices: VecEnvIndices, start: Callable[[int], Any]) -> list[Any]:
        """Run a call on each actor, once more on a new one if the actor is lost."""
        if not self.actors:
            raise ValueError("This RayVecEnv has been closed. Make a new one.")
        results = []
        for i, call in [(i, start(i)) for i in self._get_indices(indices)]:
            try:
                results.append(ray.get(call))
            except _LOST:
                self.replace_actor(i)
                results.append(ray.get(start(i)))
        return _writable(results)


def _join(batches: Sequence[Any]) -> Any:
    if isinstance(batches[0], dict):
        return {key: _join([batch[key] for batch in batches]) for key in batches[0]}
    if isinstance(batches[0], tuple):
        return tuple(map(_join, zip(*batches, strict=True)))
    return np.concatenate(batches)


class _RayWorkers(Workers):
    def __init__(self, venv: RayVecEnv) -> None:
        self.venv = venv
        self.size = venv.num_envs
        self._calls: dict[Any, tuple[int, bytes, int]] = {}
        self._preparations: dict[int, bytes] = {}
        self._prepared_actors: dict[int, Any] = {}

    def send(self, workers: Iterable[int], method: str, *arguments: Any) -> None:
        request = make_request(method, *arguments)
        for worker in workers:
            if method == "prepare":
                self._preparations[worker] = request
                self._prepared_actors[worker] = self.venv.actors[worker]
            self._start(worker, request, attempt=1)

    def _start(self, worker: int, request: bytes, attempt: int) -> None:
        # Any use of the VecEnv, such as a callback's, may have replaced the actor since it was prepared.
        actor = self.venv.actors[worker]
        preparation = None if self._prepared_actors.get(worker) is actor else self._preparations.get(worker)
        self._prepared_actors[worker] = actor
        self._calls[actor.serve.remote(request, preparation)] = worker, request, attempt

    def receive(self) -> tuple[int, Any]:
        while True:
            call = ray.wait(list(self._calls))[0][0]
            worker, request, attempt = self._calls.pop(call)
            try:
                return worker, open_reply(ray.get(call))
            except _LOST as error:
                if attempt == _ATTEMPTS:
                    raise RuntimeError(
                        f"Env {worker} lost its Ray actor {attempt} times on the same episodes, so they are probably "
                        "the cause. Run the env in a DummyVecEnv to see how it fails, and how much memory it takes."
                    ) from error
                self.venv.replace_actor(worker)
                self._start(worker, request, attempt + 1)

    def close(self) -> None:
        # An actor takes calls in order, so one stuck in an abandoned episode would block every later call.
        if self._calls:
            for call in ray.wait(list(self._calls), num_returns=len(self._calls), timeout=5)[1]:
                self.venv.replace_actor(self._calls[call][0])
        self._calls.clear()
        if self.venv.actors:
            self.call_all("close")
