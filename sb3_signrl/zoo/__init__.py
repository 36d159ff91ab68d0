"""SIGNRL in RL Baselines3 Zoo, which has no plugin discovery. Needs the `zoo` extra."""

from pathlib import Path
from typing import Any

from sb3_signrl.checks import import_extra
from sb3_signrl.signrl import SIGNRL

HYPERPARAMS_FILE = Path(__file__).with_name("signrl.yml")


def convert_params(sampled: dict[str, Any]) -> dict[str, Any]:
    """From a trial's parameters to the constructor's."""
    params = dict(sampled)
    units = params.pop("hidden_units")
    params["policy_kwargs"] = {"net_arch": [units] if units else []}
    return params


def sample_params(trial: Any, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    """An Optuna sampler, with the signature that the Zoo expects."""
    trial.suggest_int("n_particles", 8, 128, log=True)
    trial.suggest_categorical("n_eval_episodes", [None, 1, 2, 4, 8])
    trial.suggest_float("inertia", 0.0, 0.5)
    trial.suggest_float("social", 1.4, 2.6)
    trial.suggest_float("turbulence", 0.2, 3.0, log=True)
    trial.suggest_categorical("hidden_units", [0, 8, 20, 64])
    return convert_params(trial.params)


def register() -> None:
    """Make `--algo signrl` known to the Zoo's scripts in this process."""
    import_extra("rl_zoo3", "zoo").ALGOS["signrl"] = SIGNRL
    tuning = import_extra("rl_zoo3.hyperparams_opt", "zoo")
    tuning.HYPERPARAMS_SAMPLER["signrl"] = sample_params
    tuning.HYPERPARAMS_CONVERTER["signrl"] = convert_params
