"""A saved model, and the env that it was trained on."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import stable_baselines3
from stable_baselines3.common.vec_env import VecNormalize

from sb3_signrl import saving
from sb3_signrl.checks import import_extra
from sb3_signrl.experiments import envs
from sb3_signrl.experiments.folders import statistics_file
from sb3_signrl.experiments.runs import Run
from sb3_signrl.loop import plain
from sb3_signrl.loop.describing import describe_env
from sb3_signrl.signrl import SIGNRL
from sb3_signrl.trained.loops import needs_statistics, saved_loop
from signrl_envs import DisturbanceWrapper


class Saved(NamedTuple):
    model: Any
    vec_normalize: VecNormalize | None
    env: str | None
    env_kwargs: dict[str, Any]
    schedule: Sequence[Any] = ()

    def make_env(self, **kwargs: Any) -> gym.Env:
        if self.env is None:
            raise ValueError("The model does not say which env it was trained on. Pass --env.")
        env = envs.make_env(self.env, **{**self.env_kwargs, **kwargs})
        return DisturbanceWrapper(env, self.schedule) if self.schedule else env

    def check_plant(self, chosen: bool) -> None:
        """Stop if the plant is not the one that was trained on, or only warn if the user has `chosen` it."""
        if not chosen:
            envs.check_not_moved(self.env or "", "Pass --env with its new path.")
        with self.make_env() as env:
            changes = saved_loop(self.model).changes_to(describe_env(env))
        if not changes:
            return
        message = f"{self.env} is not the plant that the model was trained on: {'; '.join(changes)}."
        if not chosen:
            raise ValueError(f"{message} Undo the edit, or pass --env {self.env} to evaluate on it as it is.")
        warnings.warn(message, stacklevel=2)


def load(
    path: Path,
    env: str | None = None,
    env_kwargs: dict[str, Any] | None = None,
    statistics: Path | None = None,
    without: Sequence[str] = (),
    trusted: bool = False,
) -> Saved:
    """
    A model from a file or a run's folder. `env`, `env_kwargs` and `statistics` override what is known of it.

    :param without: Wrappers to leave out of its loop.
    """
    path = path / "model.zip" if path.is_dir() else path
    model = open_model(path, trusted=trusted)
    loop = saved_loop(model)
    folder = path.parent.parent if path.parent.name == "checkpoints" else path.parent
    run = Run.read(folder) if (folder / "run.json").is_file() else None
    if run and run.made(saving.read_model(path)[1]):
        saved = Saved(model, None, run.env, run.env_kwargs)
    else:
        # Only a registered id: any other name could make us import a module of the file's choice.
        known = loop.env if isinstance(loop.env, str) and ":" not in loop.env else None
        saved = Saved(model, None, known, plain.from_data(loop.kwargs), plain.from_data(loop.schedule))
    if env and not (saved.env and envs.is_same(envs.absolute(env), saved.env)):
        saved = Saved(model, None, env, {})

    beside = statistics_file(path)
    if statistics is None and not loop.complete and beside.is_file() and needs_statistics(model) is not False:
        statistics = beside
        if needs_statistics(model) is None:
            warnings.warn(f"Using {str(beside)!r}. Move it away if it is not this model's.", stacklevel=2)
    normalizer = saving.read_statistics(statistics, trusted) if statistics else None
    if without:
        model.loop = loop.without(*without)
    return Saved(model, normalizer, env or saved.env, saved.env_kwargs | (env_kwargs or {}), saved.schedule)


def open_model(path: Path, env: Any = None, trusted: bool = False) -> Any:
    """A model of SIGNRL, ARS, RecurrentPPO or one of SB3's own algorithms."""
    stream, attributes = saving.read_model(path)
    if "format_version" in attributes:
        return SIGNRL.load(path, env, trusted=trusted)
    cls = _class_of(attributes)
    objects = saving.custom_objects(cls, attributes, trusted=trusted)
    return cls.load(stream, env, device="cpu", custom_objects=objects)


def _class_of(attributes: dict[str, Any]) -> Any:
    """SB3's files do not name their algorithm, but each has an attribute of its own."""
    for mark, name in {"n_delta": "ARS", "_last_lstm_states": "RecurrentPPO"}.items():
        if mark in attributes:
            return getattr(import_extra("sb3_contrib", "contrib"), name)
    marks = {"clip_range": "PPO", "exploration_fraction": "DQN", "target_entropy": "SAC", "policy_delay": "TD3"}
    name = next((name for mark, name in marks.items() if mark in attributes), "A2C")
    return getattr(stable_baselines3, name)
