"""Back ends that play episodes, and the choice of the fastest one that is right."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from sb3_signrl.controllers.base import Controller
from sb3_signrl.rollout.access import Access, describe, open_access, restore_statistics
from sb3_signrl.rollout.base import Backend, Rules
from sb3_signrl.rollout.compiled import CompiledBackend
from sb3_signrl.rollout.episodes import EpisodesBackend
from sb3_signrl.rollout.scene import Scene, Unsuitable
from sb3_signrl.rollout.stepped import SteppedBackend
from signrl_envs.compiling.compiler import fingerprint

__all__ = ["Access", "describe", "open_access", "open_backend", "restore_statistics"]


@contextlib.contextmanager
def open_backend(
    name: str,
    access: Access,
    controller: Controller,
    rules: Rules,
    n_threads: int,
    on_step: Callable[[dict[str, Any]], None] | None,
) -> Iterator[tuple[Backend, str]]:
    """The back end of this name, or for "auto" the fastest that is right, and the reason for it."""
    backend: Backend | None = None
    reason = "it was asked for"
    try:
        if name != "stepped" and not access.has_whole_episodes:
            raise Unsuitable(f"its {type(access.venv).__name__} must see every step")
        if name in ("auto", "compiled"):
            backend = CompiledBackend(_common_scene(access, controller), controller, rules, n_threads)
            reason = "the env is an unmodified plant"
    except Unsuitable as why:
        if name != "auto":
            raise ValueError(f"`backend` is {name!r}, which cannot serve this env: {why}. Use 'auto'.") from None
        reason = str(why)
    if backend is None and name != "stepped" and access.has_whole_episodes and access.workers:
        backend = EpisodesBackend(access.workers, controller, rules)
    with contextlib.closing(backend or SteppedBackend(access, controller, rules, on_step)) as chosen:
        yield chosen, reason


def _common_scene(access: Access, controller: Controller) -> Scene:
    if controller.python_only:
        raise Unsuitable(f"{controller.python_only} has no compiled form")
    scenes = access.call_all("scene")
    if reasons := [scene for scene in scenes if isinstance(scene, str)]:
        raise Unsuitable(reasons[0])
    plant = scenes[0].plant
    # A plant that came from another process may read other globals here.
    if len({scene.key for scene in scenes}) > 1 or fingerprint(plant) != scenes[0].key[0]:
        raise Unsuitable("its slots differ")
    if (
        plant.observation_space().shape != controller.observation_space.shape
        or plant.action_space() != controller.action_space
    ):
        raise Unsuitable("its spaces are not the plant's")
    return scenes[0]
