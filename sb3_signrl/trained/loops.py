"""The loop that a model was trained in, from its record, its env or the little that an old file says."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_signrl import rollout
from sb3_signrl.loop.layers import normalizing
from sb3_signrl.loop.parts import Part, Unknown
from sb3_signrl.loop.record import LOST_STATISTICS, Loop, refusal


def loop_of(model: Any, vec_normalize: VecNormalize | None = None) -> Loop:
    """
    The record of all that lay between the policy of any SB3 model and its env.

    :param vec_normalize: The statistics that it was trained with, if they are neither in its file nor in its env.
    """
    loop = saved_loop(model)
    if not loop.complete and getattr(model, "env", None) is not None:
        live = rollout.describe(model.env)
        loop = live if live.statistics or not loop.parts else loop
    if vec_normalize is None or not vec_normalize.norm_obs:
        if vec_normalize is None and not loop.complete and needs_statistics(model):
            raise ValueError(
                "This model was trained under VecNormalize, whose statistics are not in its file. "
                "Pass them as `vec_normalize`, or with --vec-normalize."
            )
        return loop
    if any(part.name == "VecNormalize" for part in loop.statistics):
        return loop  # Statistics belong to one model, and these are its own.
    if loop.complete or (hasattr(model, "loop") and not loop.parts):
        raise ValueError("`vec_normalize` is given, but this model was not trained under VecNormalize. Leave it out.")
    return dataclasses.replace(loop, parts=(normalizing(vec_normalize),))


def needs_statistics(model: Any) -> bool | None:
    """Whether a model with no complete record was trained under VecNormalize, or None if its file does not tell."""
    if hasattr(model, "loop"):
        return LOST_STATISTICS in saved_loop(model).parts
    if isinstance(model, OffPolicyAlgorithm):
        return None
    # SB3 leaves this trace of any VecNormalize. Our A2C baseline uses one for rewards only.
    return getattr(model, "_last_original_obs", None) is not None and type(model.policy).__name__ != "RescaledPolicy"


def parts_to_apply(model: Any, present: Sequence[Part], vec_normalize: VecNormalize | None, remedy: str) -> list[Part]:
    """The parts of the model's loop that are not `present` already. One that cannot be applied is refused."""
    loop = loop_of(model, vec_normalize)
    absent = loop.absent_from(present)
    if Unknown in map(type, absent) and not saved_loop(model).complete and model.env is not None:
        # Only SIGNRL watches its wrappers as it trains. This trial resets the env, which SB3 must be told.
        model.set_env(model.env, force_reset=True)
        absent = rollout.describe(model.env, trial=True).absent_from(present)
    for part in absent:
        if isinstance(part, Unknown):
            raise refusal(part, remedy)
    return absent


def saved_loop(model: Any) -> Loop:
    """What the model itself records, which may be incomplete."""
    saved = getattr(model, "loop", None) or Loop(complete=False)
    return saved if isinstance(saved, Loop) else Loop.from_data(saved)
