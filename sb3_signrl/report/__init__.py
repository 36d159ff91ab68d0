"""One self-contained HTML page on a controller, for the person who signs it off."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecNormalize

from sb3_signrl.report import page, sections
from sb3_signrl.report.page import Block, Section, Verdict
from sb3_signrl.report.study import Study
from sb3_signrl.saving import write_atomically
from signrl_envs.plant import UNNAMED, Plant

__all__ = ["Verdict", "report"]


def report(
    controller: Any,
    env: Plant | gym.Env,
    out: str | os.PathLike = "report.html",
    baseline: Any = None,
    seed: int = 2**31,
    vec_normalize: VecNormalize | None = None,
    title: str | None = None,
) -> Verdict:
    """
    Write the page, and return its verdict. A section that does not apply says why.

    :param controller: An SB3 model; a `PID` or `ControlLaw` whose parameters are all numbers; or a function.
    :param env: A plant, or any Gymnasium env.
    :param baseline: Another controller, which plays the same episodes.
    :param seed: Of the first episode. SIGNRL trains on seeds below the default.
    :param vec_normalize: The controller's statistics, if they are neither in its file nor in its env.
    :param title: By default, the env's id, if it has one of its own.
    """
    if not isinstance(env, Plant | gym.Env):
        raise ValueError(f"`env` is {env!r}. Give a Plant or one Gymnasium env, such as gym.make('Pendulum-v1').")
    env = env.make() if isinstance(env, Plant) else env
    study = Study(controller, env, baseline, seed, vec_normalize)
    parts = [_section(name, write, study) for name, write in sections.SECTIONS.items()]
    verdict = sections.verdict(study)
    name = env.spec.id if env.spec else type(env.unwrapped).__name__
    title = title or ("" if name == UNNAMED else name)
    write_atomically(out, page.render(title, verdict, parts).encode())
    return verdict


def _section(title: str, write: Callable[[Study], Iterable[Block]], study: Study) -> Section:
    """An analysis that cannot take this loop refuses with a `ValueError`, which says why."""
    try:
        return Section(title, list(write(study)))
    except ValueError as refusal:
        return Section(title, reason=str(refusal))
