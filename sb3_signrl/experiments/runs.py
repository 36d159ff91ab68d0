"""A training run in a folder: model.zip, run.json, and on request checkpoints/ and tensorboard/."""

import contextlib
import dataclasses
import io
import itertools
import json
import pickle
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import stable_baselines3
import torch
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_signrl import baselines, saving
from sb3_signrl.budget import DEFAULT_TIMESTEPS
from sb3_signrl.checks import check_choice
from sb3_signrl.experiments import envs
from sb3_signrl.rollout.subproc import watching_workers
from sb3_signrl.signrl import SIGNRL
from signrl_envs.ranges import check_count

SAVED = "The model was saved as it stood."
_PRODUCTS = ("model.zip", "vecnormalize.pkl", "run.json", "checkpoints", "tensorboard")


@dataclass(frozen=True)
class Run:
    env: str = "ContinuousCartPole-v0"
    algo: str = "signrl"
    steps: int = DEFAULT_TIMESTEPS
    seed: int = 0
    n_envs: int | None = None
    vec_env: str = "dummy"
    hyperparams: dict[str, Any] = field(default_factory=dict)
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    checkpoint_every: int | None = None
    tensorboard: bool = False
    normalize: bool = True  # Whether a baseline gets its VecNormalize.

    def __post_init__(self) -> None:
        check_choice("algo", self.algo, baselines.ALGORITHMS)
        check_count("steps", self.steps)
        check_count("seed", self.seed, lowest=0)
        if self.checkpoint_every is not None:
            check_count("checkpoint_every", self.checkpoint_every)

    @classmethod
    def read(cls, folder: Path) -> Run:
        file = folder / "run.json"
        if not file.is_file():
            raise FileNotFoundError(f"There is no run in {str(folder)!r}. Give the folder that `signrl train` wrote.")
        try:
            return cls(**json.loads(file.read_bytes()))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{str(file)!r} is damaged: {error}. Correct it, or start a new run.") from None

    def continued(self, **changes: Any) -> Run:
        """This run with a new budget or new workers. What it is learning cannot change."""
        for name in changes.keys() & {"env", "algo", "seed", "hyperparams", "env_kwargs"}:
            if json.loads(json.dumps(changes[name])) != getattr(self, name):
                raise ValueError(
                    f"`{name}` is {changes[name]!r}, but the run has {getattr(self, name)!r}. Leave it out to resume."
                )
        return dataclasses.replace(self, **changes)

    def make_vec_env(self) -> VecEnv:
        n_envs = baselines.default_n_envs(self.algo) if self.n_envs is None else self.n_envs
        return envs.make_vec_env(self.env, self.env_kwargs, n_envs, self.vec_env)

    def make_model(self, venv: VecEnv) -> Any:
        """`net_arch` and `activation_fn` (by its name in torch.nn) may stand among the hyperparameters."""
        hyperparams = dict(self.hyperparams)
        policy_kwargs = dict(hyperparams.pop("policy_kwargs", {}))
        policy_kwargs |= {key: hyperparams.pop(key) for key in ("net_arch", "activation_fn") if key in hyperparams}
        if isinstance(name := policy_kwargs.get("activation_fn"), str):
            check_choice("activation_fn", name, torch.nn.modules.activation.__all__)
            policy_kwargs["activation_fn"] = getattr(torch.nn, name)
        try:
            venv = baselines.normalized(self.algo, venv) if self.normalize else venv
            return baselines.make_model(self.algo, venv, seed=self.seed, policy_kwargs=policy_kwargs, **hyperparams)
        except (TypeError, AssertionError) as error:
            raise ValueError(
                f"{self.algo} cannot be built on {self.env} with the settings {self.hyperparams}: {error}"
            ) from error


def new_folder(run: Run) -> Path:
    stem = re.sub(r"[^\w.-]", "_", run.env.rpartition(":")[2])
    return next(path for k in itertools.count(1) if not (path := Path("runs", f"{stem}-{run.algo}-{k}")).exists())


def train(run: Run, folder: Path, resume: bool = False, overwrite: bool = False, progress_bar: bool = False) -> Any:
    """Train until `run.steps` in all. However training ends, Ctrl-C included, the model is saved."""
    earlier = [folder / name for name in _PRODUCTS if (folder / name).exists()]
    if earlier and not (resume or overwrite):
        raise FileExistsError(f"{str(folder)!r} already holds a run. Pass --resume, --overwrite or another --out.")
    with contextlib.closing(run.make_vec_env()) as venv, watching_workers(venv):
        model = (_resumed(run, folder, venv) if resume else None) or run.make_model(venv)
        for path in () if resume else earlier:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        saving.write_atomically(folder / "run.json", json.dumps(dataclasses.asdict(run), indent=2).encode())
        model.tensorboard_log = str(folder / "tensorboard") if run.tensorboard else None
        callbacks = []
        if run.checkpoint_every:
            period = max(1, run.checkpoint_every // venv.num_envs)
            callbacks.append(CheckpointCallback(period, str(folder / "checkpoints"), "model", save_vecnormalize=True))
            callbacks[0].n_calls = model.num_timesteps // venv.num_envs
        # SIGNRL plays an unfinished generation again, so a resumed run ends where an unbroken one would.
        done = model.search_state.steps if isinstance(model, SIGNRL) else model.num_timesteps
        try:
            if done < run.steps:
                model.learn(run.steps - done, callbacks, reset_num_timesteps=False, progress_bar=progress_bar)
        except BaseException as error:
            _save(model, folder)
            error.add_note(SAVED)
            raise
        _save(model, folder)
    return model


def _save(model: Any, folder: Path) -> None:
    model.save(content := io.BytesIO())
    if model.get_vec_normalize_env():
        saving.write_atomically(folder / "vecnormalize.pkl", pickle.dumps(model.get_vec_normalize_env()))
    saving.write_atomically(folder / "model.zip", content.getvalue())


def _resumed(run: Run, folder: Path, venv: VecEnv) -> Any:
    """The furthest intact model of the run, or None if it was killed before it saved one."""
    progress = {}
    for file in [*folder.glob("model.zip"), *folder.glob("checkpoints/model_*_steps.zip")]:
        with contextlib.suppress(ValueError):
            progress[file] = saving.read_model(file)[1]["num_timesteps"]
    if not progress:
        if (folder / "model.zip").exists():
            saving.read_model(folder / "model.zip")  # Raises, rather than train over a damaged file.
        return None
    file = max(progress, key=progress.__getitem__)
    if _statistics_file(file).exists():
        venv = VecNormalize.load(str(_statistics_file(file)), venv)
    model = baselines.algorithm_class(run.algo).load(file, venv, device="cpu")
    if run.algo == "ars":  # Its own `load` would restart the search from new weights.
        model.weights = torch.as_tensor(model.policy.parameters_to_vector())
    return model


def _statistics_file(model: Path) -> Path:
    checkpoint = re.fullmatch(r"(.*)_(\d+_steps)\.zip", model.name)
    return model.with_name(f"{checkpoint[1]}_vecnormalize_{checkpoint[2]}.pkl" if checkpoint else "vecnormalize.pkl")


class Saved(NamedTuple):
    """A model, and what is known of its env."""

    model: Any
    vec_normalize: VecNormalize | None
    env: str | None
    env_kwargs: dict[str, Any]

    def make_env(self, **kwargs: Any) -> gym.Env:
        if self.env is None:
            raise ValueError("The model does not say which env it was trained on. Pass --env.")
        return envs.make_env(self.env, **{**self.env_kwargs, **kwargs})


def load(
    path: Path, env: str | None = None, env_kwargs: dict[str, Any] | None = None, statistics: Path | None = None
) -> Saved:
    """A SIGNRL, ARS or core SB3 model from a file or a run's folder. The other arguments override what the run says."""
    path = path / "model.zip" if path.is_dir() else path
    stream, attributes = saving.read_model(path)
    model = _class_of(attributes).load(stream, device="cpu")
    folder = path.parent.parent if path.parent.name == "checkpoints" else path.parent
    info = getattr(model, "env_info", {})
    known = info.get("id"), info.get("kwargs", {})
    if (folder / "run.json").is_file():
        known = (run := Run.read(folder)).env, run.env_kwargs
    if statistics is None and _statistics_file(path).is_file():
        statistics = _statistics_file(path)
    try:
        normalizer = pickle.loads(statistics.read_bytes()) if statistics else None
    except pickle.UnpicklingError, EOFError:
        normalizer = None
    if statistics and not isinstance(normalizer, VecNormalize):
        raise ValueError(f"{str(statistics)!r} is not a VecNormalize file. Give one that `VecNormalize.save` wrote.")
    kwargs = known[1] if env in (None, known[0]) else {}
    return Saved(model, normalizer, env or known[0], kwargs | (env_kwargs or {}))


def _class_of(attributes: dict[str, Any]) -> Any:
    if "format_version" in attributes or "n_delta" in attributes:
        return baselines.algorithm_class("ars" if "n_delta" in attributes else "signrl")
    marks = {"clip_range": "PPO", "exploration_fraction": "DQN", "target_entropy": "SAC", "policy_delay": "TD3"}
    return getattr(stable_baselines3, next((name for key, name in marks.items() if key in attributes), "A2C"))
