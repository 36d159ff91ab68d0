"""Takes a trained controller out of Python: to C for a microcontroller, or to ONNX."""

import os
from pathlib import Path
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecNormalize

from sb3_signrl.checks import check_choice
from sb3_signrl.export import c, onnx
from sb3_signrl.export.description import Description
from sb3_signrl.saving import write_atomically

__all__ = ["export"]


def export(
    model: Any,
    out: str | os.PathLike,
    format: str = "c",
    prefix: str = "policy",
    env: gym.Env | None = None,
    vec_normalize: VecNormalize | None = None,
) -> list[Path]:
    """
    Write the model's deterministic policy, with all of its loop, and return the files.

    :param model: A SIGNRL model, or an A2C or PPO model with an MLP. A `ControlLaw` gives only its parameters, in C.
    :param out: The folder to write to.
    :param format: "c" or "onnx".
    :param prefix: Names the files and the C symbols, so that several policies link together.
    :param env: The env that it was trained on, with its wrappers, for a model that has no record of its loop.
    :param vec_normalize: The model's statistics, if they are neither in its file nor in its env.
    """
    check_choice("format", format, ("c", "onnx"))
    c.check_prefix(prefix)
    files = (c if format == "c" else onnx).render(Description.of(model, env, vec_normalize), prefix)
    for name, content in files.items():
        write_atomically(Path(out, name), content)
    return [Path(out, name) for name in files]
