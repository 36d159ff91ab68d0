"""Back ends that play episodes, and the choice of the fastest one that is right."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_signrl.controllers.base import Controller
from sb3_signrl.loop.parts import ScaleAction, Unknown
from sb3_signrl.rollout.access import Access, describe, open_access, restore_statistics
from sb3_signrl.rollout.base import Backend, Rules
from sb3_signrl.rollout.compiled import CompiledBackend
from sb3_signrl.rollout.episodes import EpisodesBackend
from sb3_signrl.rollout.ledger import Ledger
from sb3_signrl.rollout.scene import Scene, Unsuitable, under_vec_wrappers
from sb3_signrl.rollout.stepped import SteppedBackend
from sb3_signrl.rollout.wrapped import WrappedBackend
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
    """
    The back end of this name, or for "auto" the fastest that is right, and the reason for it.

    :param on_step: Given if there is a callback that may read each step. The kernel's can be replayed for it.
    """
    backend: Backend | None = None
    reason = "it was asked for"
    try:
        if name in ("auto", "compiled"):
            backend = _compiled(access, controller, rules, n_threads, is_watched=on_step is not None)
            reason = "the env is a plant, and its wrappers are known"
        elif name == "episodes" and not access.has_whole_episodes:
            raise _must_be_stepped(access)
    except Unsuitable as why:
        if name != "auto":
            raise ValueError(f"`backend` is {name!r}, which cannot serve this env: {why}. Use 'auto'.") from None
        reason = str(why)
    takes_episodes = name == "episodes" or (name == "auto" and on_step is None)
    if backend is None and takes_episodes and access.has_whole_episodes and access.workers:
        backend = EpisodesBackend(access.workers, controller, rules)
    with contextlib.closing(backend or SteppedBackend(access, controller, rules, on_step)) as chosen:
        yield chosen, reason


def _must_be_stepped(access: Access) -> Unsuitable:
    return Unsuitable(f"its {type(access.venv).__name__} must see every step")


def _compiled(access: Access, controller: Controller, rules: Rules, n_threads: int, is_watched: bool) -> Backend:
    scene = _common_scene(access, controller)
    needs_ledger = scene.is_recorded or is_watched
    if not (needs_ledger or scene.parts):
        return CompiledBackend(scene, controller, rules, n_threads)
    normalizer = unwrap_vec_normalize(access.venv)
    normalizer = normalizer if normalizer and normalizer.norm_obs else None
    ledger = Ledger(access, scene.time_limit, is_watched) if needs_ledger else None
    return WrappedBackend(scene, controller, rules, n_threads, normalizer, ledger)


def _common_scene(access: Access, controller: Controller) -> Scene:
    if not access.workers:
        raise _must_be_stepped(access)
    if controller.python_only:
        raise Unsuitable(f"{controller.python_only} has no compiled form")
    scenes = access.call_all("scene")
    if reasons := [scene for scene in scenes if isinstance(scene, str)]:
        raise Unsuitable(reasons[0])
    plant = scenes[0].plant
    # A plant that came from another process may read other globals here.
    differ = any((scene.key, scene.parts) != (scenes[0].key, scenes[0].parts) for scene in scenes)
    if differ or fingerprint(plant) != scenes[0].key[0]:
        raise Unsuitable("its slots differ")
    scene = scenes[0]._replace(is_recorded=any(scene.is_recorded for scene in scenes))
    if not access.has_whole_episodes:
        scene = under_vec_wrappers(scene, access.venv)
        if unknown := [part for part in access.describe().parts if isinstance(part, Unknown)]:  # The VecEnv itself.
            raise Unsuitable(f"its {unknown[0].name} must see every step")
    if not _has_spaces_of(scene, controller):
        raise Unsuitable("its spaces are not the plant's")
    return scene


def _has_spaces_of(scene: Scene, controller: Controller) -> bool:
    """The kernel checks no index."""
    actions = scene.plant.action_space()
    if any(isinstance(part, ScaleAction) for part in scene.parts):
        has_actions = (actions.shape, actions.dtype) == (controller.action_space.shape, controller.action_space.dtype)
    else:
        has_actions = actions == controller.action_space
    observation = np.zeros(scene.plant.observation_space().shape or ())
    for part in scene.parts:
        observation = part.observe(observation, {})
    return has_actions and observation.shape == controller.observation_space.shape
