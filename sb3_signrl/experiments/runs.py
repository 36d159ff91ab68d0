"""The settings of a training run, which its folder holds as run.json."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.vec_env import VecEnv

from sb3_signrl import baselines
from sb3_signrl.checks import check_choice
from sb3_signrl.controllers import pid
from sb3_signrl.experiments import envs
from sb3_signrl.structured import PID
from signrl_envs.ranges import check_count

BASELINE_STEPS = 3_000_000
_POLICY_NAMES = {"linear": "LinearPolicy", "recurrent": "RecurrentPolicy"}  # Each algorithm has its own MLP.


@dataclass(frozen=True)
class Run:
    env: str = "ContinuousCartPole-v0"
    algo: str = "signrl"
    steps: int | None = None  # In all. Without a limit, SIGNRL decides when to stop.
    seed: int = 0
    n_envs: int | None = None
    vec_env: str = "dummy"
    hyperparams: dict[str, Any] = field(default_factory=dict)
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    checkpoint_every: int | None = None
    tensorboard: bool = False
    normalize: bool = True  # Whether a baseline gets its VecNormalize.
    id: str | None = None  # Its models carry this. Runs of earlier releases have none.
    policy: str | None = None  # None is the `policy` among the hyperparameters, or else "mlp".

    def __post_init__(self) -> None:
        check_choice("algo", self.algo, baselines.ALGORITHMS)
        self._check_policy()
        if self.steps is not None:
            check_count("steps", self.steps)
        elif self.algo in ("a2c", "ars"):  # They cannot tell when to stop.
            object.__setattr__(self, "steps", BASELINE_STEPS)
        check_count("seed", self.seed, lowest=0)
        if self.checkpoint_every is not None:
            check_count("checkpoint_every", self.checkpoint_every)

    def _check_policy(self) -> None:
        if self.policy is None:
            return
        check_choice("policy", self.policy, baselines.POLICIES["signrl"])
        if self.policy not in (own := baselines.POLICIES[self.algo]):
            raise ValueError(
                f"`policy` is {self.policy!r}, which {self.algo} lacks. Choose {' or '.join(own)}, or --algo signrl."
            )
        if "policy" in self.hyperparams:
            raise ValueError(
                f"`policy` is both {self.policy!r} and {self.hyperparams['policy']!r}. "
                "Leave out --policy or --set policy."
            )

    @property
    def policy_in_use(self) -> str:
        return self.policy or self.hyperparams.get("policy", "mlp")

    @classmethod
    def read(cls, folder: Path) -> Run:
        file = folder / "run.json"
        if not file.is_file():
            raise FileNotFoundError(f"There is no run in {str(folder)!r}. Give the folder that `signrl train` wrote.")
        try:
            return cls(**json.loads(file.read_bytes()))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{str(file)!r} is damaged. Correct it, or start a new run. {error}") from None

    def continued(self, **changes: Any) -> Run:
        """This run with a new budget or new workers. What it is learning cannot change."""
        fixed = {"algo", "policy", "seed", "hyperparams", "env_kwargs"}
        if not envs.is_same(changes.get("env", self.env), self.env):
            fixed.add("env")
        for name in changes.keys() & fixed:
            own = self.policy_in_use if name == "policy" else getattr(self, name)
            if json.loads(json.dumps(changes[name])) != own:
                raise ValueError(f"`{name}` is {changes[name]!r}, but the run has {own!r}. Leave it out to resume.")
        return dataclasses.replace(self, **changes)

    def stamp(self, loop: dict[str, Any]) -> list[Any]:
        """Marks a model as this run's, for as long as it is not trained on another env."""
        kwargs = dict(loop.get("kwargs", {}))
        kwargs.pop("max_episode_steps", None)  # Training may correct it, once it has seen actions repeated.
        return [self.id, loop.get("env"), kwargs]

    def made(self, attributes: dict[str, Any]) -> bool:
        """Whether the model file with these attributes comes from this run."""
        if self.id or "run_stamp" in attributes:
            return attributes.get("run_stamp") == self.stamp(attributes.get("loop") or {})
        # Earlier releases wrote no stamp, and no record of the loop.
        mark = {"a2c": "gae_lambda", "ars": "n_delta"}.get(self.algo, "format_version")
        env = attributes.get("env_info", {}).get("id")
        same_env = env is None or ":" in self.env or env == self.env
        return mark in attributes and "loop" not in attributes and attributes.get("seed") == self.seed and same_env

    def make_vec_env(self) -> VecEnv:
        n_envs = baselines.default_n_envs(self.algo) if self.n_envs is None else self.n_envs
        return envs.make_vec_env(self.env, self.env_kwargs, n_envs, self.vec_env)

    def make_model(self, venv: VecEnv) -> Any:
        """The hyperparameters may hold `net_arch`, `activation_fn` (by its name in torch.nn) and PID's arguments."""
        hyperparams = dict(self.hyperparams)
        if self.policy == "pid":
            hyperparams["policy"] = PID(**{name: hyperparams.pop(name) for name in pid.NAMES if name in hyperparams})
        elif self.policy in _POLICY_NAMES:
            hyperparams["policy"] = _POLICY_NAMES[self.policy]
        policy_kwargs = dict(hyperparams.pop("policy_kwargs", {}))
        policy_kwargs |= {key: hyperparams.pop(key) for key in ("net_arch", "activation_fn") if key in hyperparams}
        if isinstance(name := policy_kwargs.get("activation_fn"), str):
            check_choice("activation_fn", name, torch.nn.modules.activation.__all__)
            policy_kwargs["activation_fn"] = getattr(torch.nn, name)
        try:
            venv = baselines.normalized(self.algo, venv) if self.normalize else venv
            return baselines.make_model(self.algo, venv, seed=self.seed, policy_kwargs=policy_kwargs, **hyperparams)
        except (TypeError, AssertionError) as error:
            raise ValueError(f"{self.algo} cannot be built on {self.env} with {self.hyperparams}: {error}") from error
