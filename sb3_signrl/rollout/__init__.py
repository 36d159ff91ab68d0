"""Back ends that play episodes, and the choice of the fastest one that is right."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_signrl.network import Network
from sb3_signrl.rollout.base import Backend, Rules
from sb3_signrl.rollout.compiled import CompiledBackend
from sb3_signrl.rollout.episodes import EpisodesBackend
from sb3_signrl.rollout.scene import Scene, Unsuitable
from sb3_signrl.rollout.stepped import SteppedBackend
from sb3_signrl.rollout.subproc import SubprocWorkers
from sb3_signrl.rollout.workers import LocalWorkers, Workers
from signrl_envs.compiler import fingerprint

BACKENDS = ("auto", "compiled", "episodes", "stepped")


@contextlib.contextmanager
def open_backend(
    name: str,
    venv: VecEnv,
    network: Network,
    rules: Rules,
    n_threads: int,
    on_step: Callable[[dict[str, Any]], None] | None,
) -> Iterator[tuple[Backend, str]]:
    """The back end of this name, or for "auto" the fastest that is right, and the reason for it."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_early_resets_allowed(venv))
        backend: Backend = SteppedBackend(venv, network, rules, on_step)
        reason, workers = "it was asked for", None
        try:
            if name != "stepped":
                workers = stack.enter_context(contextlib.closing(_connect(venv)))
            if workers and name != "episodes":
                scene = _common_scene(workers, network)
                backend = CompiledBackend(scene, network, rules, stack.enter_context(ThreadPoolExecutor()), n_threads)
                stack.enter_context(_calling_at(rules.deadline, backend.stop))
                reason = "the env is an unmodified plant"
        except Unsuitable as why:
            if name != "auto":
                raise ValueError(f"`backend` is {name!r}, which cannot serve this env: {why}. Use 'auto'.") from None
            reason = str(why)
        if workers and backend.name == "stepped":
            backend = EpisodesBackend(workers, network, rules)
        yield backend, reason
        if backend.name == "episodes":
            venv.reset()  # The VecEnv's own idea of its envs is out of date.


def has_whole_episodes(venv: VecEnv) -> bool:
    """Whether the envs can be reached directly, with no step of this VecEnv left out."""
    stock = type(venv) in (DummyVecEnv, SubprocVecEnv) or "connect_workers" in vars(type(venv))
    return stock and not {"step", "step_async", "step_wait", "reset"} & vars(venv).keys()


def identify(venv: VecEnv) -> dict[str, Any]:
    """The `env_info` of the first env, or nothing if it cannot be reached."""
    if not has_whole_episodes(venv.unwrapped):
        return {}
    with contextlib.closing(_connect(venv.unwrapped)) as workers:
        workers.send([0], "identify")
        info = workers.receive()[1]
    reshaped = venv.observation_space != venv.unwrapped.observation_space
    return {"dt": info.get("dt")} if reshaped else info


def _connect(venv: Any) -> Workers:
    if not has_whole_episodes(venv):
        raise Unsuitable(f"its {type(venv).__name__} must see every step")
    if isinstance(venv, DummyVecEnv):
        return LocalWorkers(venv)
    return SubprocWorkers(venv) if isinstance(venv, SubprocVecEnv) else venv.connect_workers()


def _common_scene(workers: Workers, network: Network) -> Scene:
    if network.body is not None:
        raise Unsuitable("the policy runs through torch")
    scenes = workers.call_all("describe")
    if isinstance(reason := next((scene for scene in scenes if isinstance(scene, str)), None), str):
        raise Unsuitable(reason)
    if len({scene.key for scene in scenes}) > 1 or (
        workers.concurrent and fingerprint(scenes[0].plant) != scenes[0].key[0]
    ):
        raise Unsuitable("its slots differ")
    plant = scenes[0].plant
    if (plant.observation_space().shape, plant.action_space()) != (
        network.observation_space.shape,
        network.action_space,
    ):
        raise Unsuitable("its spaces are not the plant's")
    return scenes[0]


@contextlib.contextmanager
def _calling_at(deadline: float | None, function: Callable[[], None]) -> Iterator[None]:
    """The kernel cannot read the clock, so a thread does."""
    if deadline is None:
        yield
        return
    timer = threading.Timer(min(deadline - time.time(), threading.TIMEOUT_MAX), function)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextlib.contextmanager
def _early_resets_allowed(venv: VecEnv) -> Iterator[None]:
    """Every episode starts with a seeded reset, which a strict Monitor would refuse."""
    base, flag = venv.unwrapped, "allow_early_resets"
    strict = []
    if has_whole_episodes(base) and base.has_attr(flag):
        strict = [slot for slot, allowed in enumerate(base.get_attr(flag)) if not allowed]
    if strict:
        base.env_method("set_wrapper_attr", flag, True, indices=strict)
    try:
        yield
    finally:
        # Workers that were lost, or interrupted in mid-step, cannot answer.
        if strict and not (getattr(base, "closed", False) or getattr(base, "waiting", False)):
            base.env_method("set_wrapper_attr", flag, False, indices=strict)
