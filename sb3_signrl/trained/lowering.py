"""Any supported SB3 model as a `Network`, for export and for the kernel."""

import math
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from sb3_signrl.controllers import encoding
from sb3_signrl.controllers.forward import CHOOSE, CLIP, SQUASH, Architecture
from sb3_signrl.controllers.network import Controllers, Network
from sb3_signrl.loop.folding import NotLowerable
from sb3_signrl.policies import MlpPolicy

_ACTING = ("forward", "predict", "_predict", "get_distribution", "_get_action_dist_from_latent", "_build_mlp_extractor")


def lower(model: Any) -> tuple[Network, Controllers]:
    """The deterministic policy of SIGNRL, A2C, PPO or ARS, without its loop."""
    policy = model.policy
    if not isinstance(policy, MlpPolicy):
        return _lower_other(policy)
    if part := policy.torch_only():
        raise NotLowerable(part)
    return policy.lower()


def _lower_other(policy: Any) -> tuple[Network, Controllers]:
    head, low, high, _ = encoding.action_head(policy.action_space)
    if head == CHOOSE:  # SB3 counts choices from 0, whatever the space's `start`.
        low, high = low - low, high - low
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
