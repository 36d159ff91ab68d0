"""Any supported SB3 model as a `Network`, for export and for the kernel."""

import math
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_signrl import encoding
from sb3_signrl.baselines import RescaledPolicy
from sb3_signrl.forward import CLIP, SQUASH, Architecture
from sb3_signrl.network import Controllers, Network
from sb3_signrl.policies import MlpPolicy

_ACTING = ("forward", "predict", "_predict", "get_distribution", "_get_action_dist_from_latent", "_build_mlp_extractor")


class NotLowerable(ValueError):
    """The model has a part with no compiled form. The message names it."""


def statistics_of(model: Any, given: VecNormalize | None) -> VecNormalize | None:
    """The VecNormalize that the model's observations must pass through, if any."""
    normalizer = given or getattr(model, "_vec_normalize_env", None)
    if normalizer is not None:
        return normalizer if normalizer.norm_obs else None
    # SB3 leaves this trace of any VecNormalize. Our A2C baseline uses one for rewards only.
    used_one = getattr(model, "_last_original_obs", None) is not None and not isinstance(model.policy, RescaledPolicy)
    if getattr(model, "needs_vec_normalize", used_one):
        raise ValueError(
            "This model was trained under VecNormalize, whose statistics are not in its file. "
            "Pass them as `vec_normalize`, or with --vec-normalize."
        )
    return None


def lower(model: Any, vec_normalize: VecNormalize | None = None) -> tuple[Network, Controllers]:
    """The deterministic policy of SIGNRL, A2C, PPO or ARS, from raw observations to actions."""
    policy = model.policy
    if isinstance(policy, MlpPolicy):
        if part := policy.torch_only():
            raise NotLowerable(part)
        network, controller = policy.lower()[0], policy.lower()[1].take([0])
    else:
        network, controller = _lower_other(policy)
    normalizer = statistics_of(model, vec_normalize)
    if normalizer is None:
        return network, controller
    rms = normalizer.obs_rms
    if isinstance(rms, dict):
        raise NotLowerable("VecNormalize over a Dict")
    if rms.mean.size != network.n_inputs:
        raise NotLowerable(f"a VecNormalize of shape {rms.mean.shape} on {network.n_inputs} inputs")
    if controller.mean.any() or (controller.gain != 1).any():
        raise NotLowerable("a VecNormalize on top of the policy's own normaliser")
    controller.mean[0], controller.gain[0] = rms.mean.ravel(), 1 / np.sqrt(rms.var.ravel() + normalizer.epsilon)
    architecture = network.architecture._replace(input_limit=float(normalizer.clip_obs))
    return Network(network.observation_space, network.action_space, architecture), controller


def _lower_other(policy: Any) -> tuple[Network, Controllers]:
    head, low, high, _ = encoding.action_head(policy.action_space)
    modules = _acting_modules(policy)
    extractor = getattr(policy, "pi_features_extractor", policy.features_extractor)
    if type(extractor) is not FlattenExtractor:
        raise NotLowerable(f"the features extractor {type(extractor).__name__}")
    ends_in_tanh = isinstance(modules[-1], nn.Tanh)
    hidden = {type(module) for module in modules[: -1 - ends_in_tanh]} - {nn.Linear}
    if unknown := hidden - {nn.Tanh, nn.ReLU}:
        raise NotLowerable(f"the activation {unknown.pop().__name__}")
    layers = [module for module in modules if isinstance(module, nn.Linear)]
    tensors = [t for x in layers for t in (x.weight, torch.zeros(x.out_features) if x.bias is None else x.bias)]
    arrays = [tensor.detach().cpu().numpy().astype(float) for tensor in tensors]
    if head == SQUASH and not ends_in_tanh:
        head = CLIP
        if policy.squash_output:  # From [-1, 1] to the bounds, folded into the last layer.
            arrays[-2:] = arrays[-2] * (high - low)[:, None] / 2, arrays[-1] * (high - low) / 2 + (high + low) / 2
    sizes = np.array([layers[0].in_features, *(layer.out_features for layer in layers)], np.int64)
    space = policy.observation_space
    gain = 1 / 255 if policy.normalize_images and is_image_space(space) else 1.0
    weights = np.concatenate([array.ravel() for array in arrays]).astype(np.float32)
    network = Network(space, policy.action_space, Architecture(sizes, nn.ReLU in hidden, head, low, high, math.inf))
    return network, Controllers(weights[None], np.zeros((1, sizes[0])), np.full((1, sizes[0]), gain))


def _acting_modules(policy: Any) -> list[nn.Module]:
    """The modules from features to the action's mean or logits, for policies whose methods we know."""
    if type(policy).__module__ == "sb3_contrib.ars.policies":
        return list(policy.action_net)
    if not isinstance(policy, ActorCriticPolicy) or any(
        getattr(type(policy), m) is not getattr(ActorCriticPolicy, m) for m in _ACTING
    ):
        raise NotLowerable(f"the policy {type(policy).__name__}")
    if policy.use_sde and policy.squash_output:
        raise NotLowerable("squashed gSDE")
    return [*policy.mlp_extractor.policy_net, policy.action_net]
