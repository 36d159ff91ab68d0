"""What the `policy` argument stands for on a given env."""

from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from sb3_signrl import rollout
from sb3_signrl.checks import warn
from sb3_signrl.controllers.tuned import Tuned
from sb3_signrl.loop import Loop
from sb3_signrl.loop.parts import Stack
from sb3_signrl.structured import PID, ControlLaw, check_env
from signrl_envs.simulation.observability import why_memory


def structured_policy(structure: PID | ControlLaw, venv: VecEnv, policy_kwargs: Any) -> tuple[type, dict[str, Any]]:
    if policy_kwargs:
        raise ValueError(
            f"`policy_kwargs` is {policy_kwargs!r}. Give its settings to {type(structure).__name__} itself."
        )
    with rollout.open_access(venv) as access:
        return structure.policy(access.plant(), access.describe(), venv.action_space)


def check_loop(controller: Tuned, loop: Loop) -> None:
    """For an env that is given later."""
    check_env("PID or ControlLaw", loop, controller.action_space)
    if loop.dt not in (None, controller.structure.dt):
        raise ValueError(
            f"`env` has dt={loop.dt}, but the controller was made for {controller.structure.dt}. "
            "Make a new model on this env; `model.tuned` has the old parameters."
        )


def need_of_memory(venv: VecEnv) -> str | None:
    """Why the env's plant needs a policy with memory, or None."""
    with rollout.open_access(venv) as access:
        plant = access.plant()
        reason = why_memory(plant) if plant else None
        return None if reason and any(isinstance(part, Stack) for part in access.describe().parts) else reason


def warn_if_memory_is_needed(name: str, venv: VecEnv) -> None:
    if reason := need_of_memory(venv):
        warn(f'{name} has no memory, and this plant may need one: {reason}. Try "RecurrentPolicy", or PID().')
