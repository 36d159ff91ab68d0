"""The policies that SIGNRL trains."""

import itertools
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, create_mlp
from torch import nn

from sb3_signrl.checks import check_memory
from sb3_signrl.controllers import activations, torch_ops
from sb3_signrl.controllers.heads import Head
from sb3_signrl.controllers.network import Layers, Network
from sb3_signrl.controllers.pid import N_WEIGHTS, Loops, Pid
from sb3_signrl.controllers.policy import ControllerPolicy
from sb3_signrl.controllers.recurrent import FilteredLayers, Recurrent, usual_n_memory
from sb3_signrl.controllers.torch_network import Body, TorchNetwork
from sb3_signrl.controllers.user_law import UserLaw
from signrl_envs.ranges import check_count

_SMALLEST_IMAGE = 36  # Pixels a side, for SB3's NatureCNN.


class MlpPolicy(ControllerPolicy):
    """
    A deterministic feed-forward controller that holds its own observation statistics.

    Continuous actions are tanh scaled to the bounds. A discrete action is the largest output of its group.

    :param net_arch: The sizes of the hidden layers; one layer of 20 by default.
    :param activation_fn: Torch's common ones are compiled. Any other runs through torch.
    :param features_extractor_class: Runs through torch on normalised observations. The swarm trains its weights too.
    """

    default_arch: tuple[int, ...] = (20,)
    default_extractor: type[BaseFeaturesExtractor] = FlattenExtractor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] = nn.Tanh,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
    ) -> None:
        default = FlattenExtractor if _has_small_image(observation_space) else self.default_extractor
        extractor = features_extractor_class or default
        super().__init__(
            observation_space,
            action_space,
            features_extractor_class=extractor,
            features_extractor_kwargs=dict(features_extractor_kwargs or {}),
            normalize_images=normalize_images,
        )
        if any(getattr(type(self), name) is not getattr(MlpPolicy, name) for name in ("forward", "_predict")):
            raise ValueError(
                f"`policy` is {type(self).__name__}, whose `forward` would not train. Override `outputs` instead."
            )
        self.net_arch = _hidden_sizes(net_arch, self.default_arch)
        self.activation_fn = activation_fn
        if not (isinstance(activation_fn, type) and issubclass(activation_fn, nn.Module)):
            raise ValueError(f"`activation_fn` is {activation_fn!r}. Give a class, such as torch.nn.ReLU.")
        self._head = torch_ops.TorchHead(Head.of(action_space), action_space)
        n_outputs = sum(self._head.groups)
        # SB3's own cannot size a MultiDiscrete of two dimensions, and only flattens anyway.
        flat = spaces.Box(0, 1, (spaces.flatdim(observation_space),))
        self.features_extractor = (
            FlattenExtractor(flat) if extractor is FlattenExtractor else self.make_features_extractor()
        )
        widths = [int(width) for width in (self.features_extractor.features_dim, *self.net_arch, n_outputs)]
        n_weights = sum((a + 1) * b for a, b in itertools.pairwise(widths))  # NumPy's integers would overflow.
        check_memory(16 * n_weights, f"`net_arch`={self.net_arch}", "Use smaller layers.")
        self.layers = nn.Sequential(*create_mlp(widths[0], n_outputs, self.net_arch, activation_fn))
        self.train(False)
        self._initial = self.parameters_to_vector()

    def outputs(self, inputs: torch.Tensor) -> torch.Tensor:
        """The last layer's values for a batch of flat, normalised observations."""
        if self._only_flattens():
            return self.layers(inputs)
        shaped = {
            key: inputs[:, place].reshape(-1, *part.shape)
            if isinstance(part, spaces.Box | spaces.MultiBinary)
            else inputs[:, place]
            for key, part, place in self._parts
        }
        return self.layers(self.features_extractor(shaped.get(None, shaped)))

    def make_controller(self) -> Network:
        sizes = np.array([len(self.mean), *self.net_arch, sum(self._head.groups)], np.int64)
        spaces = (self.observation_space, self.action_space)
        fields = (*spaces, Head.of(self.action_space), Layers(sizes))
        if self.torch_only():
            return TorchNetwork(*fields, Body(self), self._initial)
        return Network(*fields, activation=activations.name_of(self.activation_fn) or activations.TANH)

    def torch_only(self) -> str | None:
        """The name of the part that has no compiled form, if there is one."""
        if type(self).outputs is not MlpPolicy.outputs:
            return f"the policy {type(self).__name__}"
        if not self._only_flattens():
            return f"the features extractor {type(self.features_extractor).__name__}"
        if self.net_arch and not activations.name_of(self.activation_fn):
            return f"the activation {self.activation_fn.__name__}"
        return None

    def forward(self, observation: Any, deterministic: bool = True) -> torch.Tensor:
        """
        `predict` in torch's own operations, which can be differentiated, compiled and exported.

        An exported graph cannot raise. Where `predict` would, for NaN, it gives one less than the lowest action.
        """
        tensors = {key: torch.as_tensor(observation if key is None else observation[key]) for key, _, _ in self._parts}
        batched = any(tensors[key].dim() > len(part.shape) for key, part, _ in self._parts)
        inputs = torch.cat([torch_ops.encode(part, tensors[key]) for key, part, _ in self._parts], dim=1)
        sound = torch_ops.count(~inputs.isfinite()) == 0
        if not torch.compiler.is_compiling():
            self._check_sound(observation, sound.numpy(), batched)
        actions = self._head(self.outputs(((inputs - self.mean) * self.gain).float()), sound)
        return actions if batched else actions[0]

    def _predict(self, observation: Any, deterministic: bool = True) -> torch.Tensor:
        # SB3 expects a squashed action in [-1, 1] here.
        actions = self(observation)
        return self._head.to_unit_range(actions) if self.squash_output else actions

    def _only_flattens(self) -> bool:
        extractor = self.features_extractor
        return type(extractor) in (FlattenExtractor, CombinedExtractor) and not list(extractor.parameters())

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = ("net_arch", "activation_fn", "features_extractor_class", "features_extractor_kwargs")
        return super()._get_constructor_parameters() | {name: getattr(self, name) for name in names}


class LinearPolicy(MlpPolicy):
    """No hidden layer: state feedback with a bias, squashed to the action's bounds."""

    default_arch = ()


class MultiInputPolicy(MlpPolicy):
    """`MlpPolicy` for Dict observations. Images pass through SB3's CNN, unless one is too small for it."""

    default_extractor = CombinedExtractor


class FlatPolicy(ControllerPolicy):
    """A policy that may have a memory, and holds its weights as one tensor. It acts only through `predict`."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, **settings: Any) -> None:
        super().__init__(observation_space, action_space)
        self.settings = settings
        origin = [tensor.origin for tensor in self.make_controller().tensors(glorot=False)]
        self.weights = nn.Parameter(torch.from_numpy(np.concatenate([np.empty(0, np.float32), *origin])))

    def _predict(self, observation: Any, deterministic: bool = True) -> torch.Tensor:
        raise TypeError(f"A {type(self).__name__} has no form in torch. Call `predict`, or `export` it.")

    forward = _predict

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {"observation_space": self.observation_space, "action_space": self.action_space, **self.settings}


class RecurrentPolicy(FlatPolicy):
    """
    A linear filter of the observations, and a network that sees both. `predict` passes its memory on as `state`.

    :param net_arch: The sizes of the hidden layers; one layer of 12 by default. With none, it is a linear controller.
    :param n_memory: The order of the filter. By default up to four for each observed value.
    :param activation_fn: One of torch's common ones.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        net_arch: list[int] | None = None,
        n_memory: int | None = None,
        activation_fn: type[nn.Module] = nn.Tanh,
    ) -> None:
        n_inputs = spaces.flatdim(observation_space)
        n_memory = usual_n_memory(n_inputs) if n_memory is None else n_memory
        check_count("n_memory", n_memory)
        if not activations.name_of(activation_fn):
            names = ", ".join(activations.ACTIVATIONS)
            raise ValueError(f"`activation_fn` is {activation_fn!r}. Give one of these classes of torch.nn: {names}.")
        n_outputs = sum(Head.of(action_space).groups)
        net_arch = _hidden_sizes(net_arch, (max(12, 2 * n_outputs),))
        self._sizes = [n_inputs + int(n_memory), *net_arch, n_outputs]
        n_weights = sum((a + 1) * b for a, b in itertools.pairwise(self._sizes)) + 2 * self._sizes[0] ** 2
        check_memory(16 * n_weights, f"`net_arch`={net_arch} with `n_memory`={n_memory}", "Use smaller ones.")
        settings = {"net_arch": net_arch, "n_memory": n_memory, "activation_fn": activation_fn}
        super().__init__(observation_space, action_space, **settings)

    def make_controller(self) -> Recurrent:
        layers = FilteredLayers(np.array(self._sizes, np.int64))
        activation = activations.name_of(self.settings["activation_fn"])
        assert activation
        head = Head.of(self.action_space)
        return Recurrent(self.observation_space, self.action_space, head, layers, activation=activation)


class PidPolicy(FlatPolicy):
    """The policy of a `PID`, which supplies its settings."""

    def make_controller(self) -> Pid:
        s = self.settings
        measurement, scale, offset = np.array(s["sensors"], float).T.copy()
        errors = s["first_error"] + np.arange(len(scale))
        loops = Loops(
            errors, measurement.astype(np.int64), scale, offset, np.array(s["initial_action"], float), s["dt"]
        )
        head = Head.of(self.action_space).clipping()
        n_inputs = spaces.flatdim(self.observation_space)
        places = np.append(errors, loops.measurement)
        sizes = {len(scale), len(loops.initial_action), len(s["bounds"]) / N_WEIGHTS}
        if sizes != {len(head.low)} or places.min() < 0 or places.max() >= n_inputs:  # Compiled code checks no index.
            raise ValueError(f"The PID's settings, {s}, do not fit its spaces. Make it with `PID()`.")
        return Pid(self.observation_space, self.action_space, head, loops, s["bounds"])


class LawPolicy(FlatPolicy):
    """The policy of a `ControlLaw`, which supplies its settings."""

    def make_controller(self) -> UserLaw:
        s = self.settings
        return UserLaw.of(self.observation_space, self.action_space, s["law"], s["params"], s["n_memory"], s["dt"])


def _has_small_image(space: spaces.Space) -> bool:
    parts = space.values() if isinstance(space, spaces.Dict) else ()
    return any(is_image_space(part) and min(part.shape[1:]) < _SMALLEST_IMAGE for part in parts)  # type: ignore[index]


def _hidden_sizes(net_arch: Any, default: tuple[int, ...]) -> list[int]:
    if isinstance(net_arch, dict):  # A2C's form. There is no critic here.
        net_arch = net_arch.get("pi", [])
    if not isinstance(net_arch, list | tuple | None):
        raise ValueError(f"`net_arch` is {net_arch!r}. Give a list of layer sizes, such as [20].")
    for size in net_arch or ():
        check_count("net_arch", size)
    return list(default if net_arch is None else net_arch)
