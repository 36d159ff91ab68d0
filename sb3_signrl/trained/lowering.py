"""Any supported SB3 model as a `Controller`, for export and for the kernel."""

from typing import Any

import numpy as np
import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from sb3_signrl.controllers import activations
from sb3_signrl.controllers.base import Lowered, NotLowerable, Parameters
from sb3_signrl.controllers.heads import CHOOSE, CLIP, SQUASH, Head
from sb3_signrl.controllers.network import Layers, Network
from sb3_signrl.controllers.policy import ControllerPolicy

_ACTING = ("forward", "predict", "_predict", "get_distribution", "_get_action_dist_from_latent", "_build_mlp_extractor")


def lower(model: Any) -> Lowered:
    """The deterministic policy of SIGNRL, A2C, PPO or ARS, without its loop."""
    if model.policy is None:
        raise NotLowerable("a Python function")
    if not isinstance(model.policy, ControllerPolicy):
        return _lower_other(model.policy)
    if part := model.policy.lower().controller.python_only:
        raise NotLowerable(part)
    return model.policy.lower()


def _lower_other(policy: Any) -> Lowered:
    modules = _acting_modules(policy)
    extractor = getattr(policy, "pi_features_extractor", policy.features_extractor)
    if type(extractor) is not FlattenExtractor:
        raise NotLowerable(f"the features extractor {type(extractor).__name__}")
    ends_in_tanh = isinstance(modules[-1], nn.Tanh)
    activation = _activation([module for module in modules[: -1 - ends_in_tanh] if type(module) is not nn.Linear])
    layers = [module for module in modules if isinstance(module, nn.Linear)]
    tensors = [t for x in layers for t in (x.weight, torch.zeros(x.out_features) if x.bias is None else x.bias)]
    weights = torch.cat([tensor.detach().cpu().float().ravel() for tensor in tensors]).numpy()
    head = Head.of(policy.action_space)
    if head.kind == CHOOSE:  # SB3 counts choices from 0, whatever the space's `start`.
        head = Head.between(CHOOSE, np.zeros_like(head.low), head.high - head.low)
    elif head.kind == SQUASH and not ends_in_tanh:
        head = head._replace(kind=CLIP) if policy.squash_output else head.clipping()
    sizes = np.array([layers[0].in_features, *(layer.out_features for layer in layers)], np.int64)
    space = policy.observation_space
    input_scale = 1 / 255 if policy.normalize_images and is_image_space(space) else 1.0
    network = Network(space, policy.action_space, head, Layers(sizes), activation=activation)
    return Lowered(network, Parameters(weights[None], np.zeros((1, sizes[0])), np.full((1, sizes[0]), input_scale)))


def _activation(hidden: list[nn.Module]) -> str:
    names = set()
    for module in hidden:
        if not (name := activations.name_of_module(module)):
            raise NotLowerable(f"the activation {module}")
        names.add(name)
    if len(names) > 1:
        raise NotLowerable(f"a network with both {' and '.join(sorted(names))}")
    return names.pop() if names else activations.TANH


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
