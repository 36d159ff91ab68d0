"""SB3 policies. They are ordinary torch modules, whose `predict` runs through the compiled forward pass."""

import copy
import itertools
import math
import threading
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space, maybe_transpose
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, create_mlp
from torch import nn

from sb3_signrl.checks import check_memory
from sb3_signrl.controllers import encoding
from sb3_signrl.controllers.actor import make_actor
from sb3_signrl.controllers.forward import CHOOSE, SQUASH, Architecture
from sb3_signrl.controllers.network import Controllers, Network
from signrl_envs.ranges import check_count


class MlpPolicy(BasePolicy):
    """
    A deterministic feed-forward controller that holds its own observation statistics.

    Continuous actions are tanh scaled to the bounds. A discrete action is the largest output of its group.

    :param net_arch: The sizes of the hidden layers; one layer of 20 by default.
    :param activation_fn: `Tanh` and `ReLU` are compiled. Any other runs through torch.
    :param features_extractor_class: Runs through torch on normalised observations. The swarm trains its weights too.
    """

    default_arch: tuple[int, ...] = (20,)
    default_extractor: type[BaseFeaturesExtractor] = FlattenExtractor
    mean: torch.Tensor
    gain: torch.Tensor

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
        extractor = features_extractor_class or self.default_extractor
        super().__init__(
            observation_space,
            action_space,
            features_extractor_class=extractor,
            features_extractor_kwargs=dict(features_extractor_kwargs or {}),
            normalize_images=normalize_images,
            squash_output=isinstance(action_space, spaces.Box),
        )
        if any(getattr(type(self), name) is not getattr(MlpPolicy, name) for name in ("forward", "_predict")):
            raise ValueError(
                f"`policy` is {type(self).__name__}, whose `forward` would not train. Override `outputs` instead."
            )
        self.net_arch, self.activation_fn = _hidden_sizes(net_arch, self.default_arch), activation_fn
        if not (isinstance(activation_fn, type) and issubclass(activation_fn, nn.Module)):
            raise ValueError(f"`activation_fn` is {activation_fn!r}. Give a class, such as torch.nn.ReLU.")
        self._parts = list(encoding.parts(observation_space))
        head, low, high, n_outputs = encoding.action_head(action_space)
        # SB3's own cannot size a MultiDiscrete of two dimensions, and only flattens anyway.
        flat = spaces.Box(0, 1, (spaces.flatdim(observation_space),))
        self.features_extractor = (
            FlattenExtractor(flat) if extractor is FlattenExtractor else self.make_features_extractor()
        )
        widths = [self.features_extractor.features_dim, *self.net_arch, n_outputs]
        n_weights = sum((a + 1) * b for a, b in itertools.pairwise(widths))
        check_memory(16 * n_weights, f"`net_arch`={self.net_arch}", "Use smaller layers.")
        self.layers = nn.Sequential(*create_mlp(widths[0], n_outputs, self.net_arch, activation_fn))
        self.train(False)

        gain = torch.ones(spaces.flatdim(observation_space), dtype=torch.float64)
        for _, part, place in self._parts:
            gain[place] = 1 / 255 if normalize_images and is_image_space(part) else 1.0
        self.register_buffer("mean", torch.zeros_like(gain))
        self.register_buffer("gain", gain)
        sizes = np.array([len(gain), *self.net_arch, n_outputs], np.int64)
        self._architecture = Architecture(sizes, activation_fn is nn.ReLU, head, low, high, math.inf)
        self._head = _TorchHead(action_space)
        self._lowered: _Lowered | None = None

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

    def lower(self) -> tuple[Network, Controllers]:
        """The network, and its one controller as arrays that share this policy's memory."""
        lowered = self._current()
        return lowered.network, lowered.controller

    def torch_only(self) -> str | None:
        """The name of the part that has no compiled form, if there is one."""
        if type(self).outputs is not MlpPolicy.outputs:
            return f"the policy {type(self).__name__}"
        if not self._only_flattens():
            return f"the features extractor {type(self.features_extractor).__name__}"
        if self.net_arch and self.activation_fn not in (nn.Tanh, nn.ReLU):
            return f"the activation {self.activation_fn.__name__}"
        return None

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """
        The action for one observation or for a batch. There is no randomness, so `deterministic` is ignored.

        An observation that holds NaN or infinity gives NaN actions, or a ValueError if they are whole numbers.
        """
        lowered = self._current()
        if type(observation) is np.ndarray and observation.shape == lowered.flat_shape:
            inputs, batched = observation, False
        else:
            inputs, batched = self._encode(observation)
        if inputs.size == lowered.n_inputs:
            with lowered.actor_lock:
                lowered.actor.inputs[...] = inputs
                finite = lowered.actor.act()
                actions = lowered.actor.action.copy()
        else:
            actions = lowered.network.act(lowered.controller, inputs)[0]
            finite = bool(np.isfinite(inputs).all())
        if not finite:
            sound = np.isfinite(inputs).reshape(-1, lowered.n_inputs).all(axis=1)
            self._check_sound(observation, sound, batched)
            actions.reshape(len(sound), -1)[~sound] = np.nan
        shape = (-1, *lowered.action_shape) if batched else lowered.action_shape
        return lowered.decode(actions.reshape(shape)), state

    def forward(self, observation: Any, deterministic: bool = True) -> torch.Tensor:
        """
        `predict` in torch's own operations, which can be differentiated, compiled and exported.

        An exported graph cannot raise. Where `predict` would, for NaN, it gives one less than the lowest action.
        """
        tensors = {key: torch.as_tensor(observation if key is None else observation[key]) for key, _, _ in self._parts}
        batched = any(tensors[key].dim() > len(part.shape) for key, part, _ in self._parts)
        inputs = torch.cat([_encode_tensor(part, tensors[key]) for key, part, _ in self._parts], dim=1)
        sound = _count(~inputs.isfinite()) == 0
        if not torch.compiler.is_compiling():
            self._check_sound(observation, sound.numpy(), batched)
        actions = self._head(self.outputs(((inputs - self.mean) * self.gain).float()), sound)
        return actions if batched else actions[0]

    def _predict(self, observation: Any, deterministic: bool = True) -> torch.Tensor:
        # SB3 expects a squashed action in [-1, 1] here.
        actions = self(observation)
        return self._head.scale(actions) if self.squash_output else actions

    def _only_flattens(self) -> bool:
        extractor = self.features_extractor
        return type(extractor) in (FlattenExtractor, CombinedExtractor) and not list(extractor.parameters())

    def _check_sound(self, observation: Any, sound: np.ndarray, batched: bool) -> None:
        """Raise if a row is not finite, and the actions have no NaN to say so with."""
        if self._head.dtype.is_floating_point or sound.all():
            return
        where = f" in row {sound.argmin()}" if batched else ""
        raise ValueError(
            f"`observation` holds NaN or infinity{where}: {observation!r}. No action of {self.action_space} "
            "stands for that, so correct the env or the sensor, or replace the value before predicting."
        )

    def _encode(self, observation: Any) -> tuple[np.ndarray, bool]:
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise ValueError("`observation` is the (observation, info) pair that `reset` returns. Pass its first item.")
        arrays = {
            key: maybe_transpose(np.asarray(observation if key is None else observation[key]), part)
            for key, part, _ in self._parts
        }
        batch_shapes = set()
        for key, part, _ in self._parts:
            shape = arrays[key].shape
            if part.shape not in (shape, shape[1:]):
                name = "`observation`" if key is None else f"`observation`[{key!r}]"
                raise ValueError(f"{name} has shape {shape}. Give {part.shape}, or a batch of those.")
            batch_shapes.add(() if shape == part.shape else shape[:1])
        return encoding.encode(self.observation_space, arrays.get(None, arrays)), batch_shapes != {()}

    def _current(self) -> _Lowered:
        if self._lowered is None or not self._lowered.shares_memory():
            self._lowered = _Lowered(self)
        return self._lowered

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_lowered": None}

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = ("net_arch", "activation_fn", "features_extractor_class", "features_extractor_kwargs")
        return super()._get_constructor_parameters() | {name: getattr(self, name) for name in names}


class LinearPolicy(MlpPolicy):
    """No hidden layer: state feedback with a bias, squashed to the action's bounds."""

    default_arch = ()


class MultiInputPolicy(MlpPolicy):
    """`MlpPolicy` for Dict observations."""

    default_extractor = CombinedExtractor


def _hidden_sizes(net_arch: Any, default: tuple[int, ...]) -> list[int]:
    if isinstance(net_arch, dict):  # A2C's form. There is no critic here.
        net_arch = net_arch.get("pi", [])
    if not isinstance(net_arch, list | tuple | None):
        raise ValueError(f"`net_arch` is {net_arch!r}. Give a list of layer sizes, such as [20].")
    for size in net_arch or ():
        check_count("net_arch", size)
    return list(default if net_arch is None else net_arch)


def _count(flags: torch.Tensor) -> torch.Tensor:
    """In each row. Unlike `all` and `any`, a sum converts to ONNX's opset 17, which SB3's guide asks for."""
    return flags.sum(dim=1, keepdim=True)


def _encode_tensor(space: Any, values: torch.Tensor) -> torch.Tensor:
    """`encoding.encode` in torch, for a space that is not a Dict. A choice outside its space becomes NaN."""
    if is_image_space(space) and values.shape[-3:] != space.shape:
        values = values.movedim(-1, -3)  # As SB3's `maybe_transpose`.
    n_rows = values.shape[0] if values.dim() > len(space.shape) else 1
    rows = values.double().reshape(n_rows, math.prod(space.shape))
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return rows
    groups = []
    starts = np.ravel(space.start).tolist()
    for i, count in enumerate(encoding.choice_counts(space).tolist()):
        one_hot = rows[:, i : i + 1] == torch.arange(starts[i], starts[i] + count).double()
        groups.append(one_hot.double().masked_fill(_count(one_hot) == 0, math.nan))
    return torch.cat(groups, dim=1)


class _TorchHead:
    """`forward.to_action` and `encoding.decoder` in torch."""

    def __init__(self, space: Any) -> None:
        self.kind, low, high, _ = encoding.action_head(space)
        self.low = torch.from_numpy(low)
        self.high = torch.from_numpy(high)
        self.counts = encoding.choice_counts(space).tolist() if self.kind == CHOOSE else []
        self.shape = space.shape
        self.dtype = torch.from_numpy(np.empty(0, space.dtype)).dtype

    def __call__(self, outputs: torch.Tensor, sound: torch.Tensor) -> torch.Tensor:
        if self.kind == SQUASH:
            middle = (self.high + self.low) / 2
            half_range = (self.high - self.low) / 2
            actions = (middle + half_range * outputs.tanh().double()).clamp(self.low, self.high)
        elif self.kind == CHOOSE:
            choices = [group.argmax(dim=1) for group in outputs.split(self.counts, dim=1)]
            actions = self.low + torch.stack(choices, dim=1).double()
        else:
            actions = (outputs > 0).double()
        if self.dtype.is_floating_point:
            actions = actions.masked_fill(~sound, math.nan)
        else:
            actions = torch.where(sound, actions.round(), self.low - 1).long()
        return actions.to(self.dtype).reshape(-1, *self.shape)

    def scale(self, actions: torch.Tensor) -> torch.Tensor:
        """From the bounds to [-1, 1]."""
        low = self.low.reshape(self.shape)
        width = (self.high - self.low).reshape(self.shape)
        return (2 * (actions.double() - low) / width.masked_fill(width == 0, 1.0) - 1).float()


class _Lowered:
    """
    A policy as arrays. Its tensors are re-seated on them, so an edit on either side shows on the other
    and nothing is copied per generation or per prediction.
    """

    def __init__(self, policy: MlpPolicy) -> None:
        space = policy.observation_space
        body = _TorchBody(policy) if policy.torch_only() else None
        self.network = Network(space, policy.action_space, policy._architecture, body)
        self.controller = Controllers(
            _seat(list(policy.parameters()), np.float32),
            _seat([policy.mean], np.float64),
            _seat([policy.gain], np.float64),
        )
        holders: list[Any] = [holder for module in policy.modules() for holder in (module._parameters, module._buffers)]
        self._seats = [
            (h, name, tensor.data_ptr()) for h in holders for name, tensor in h.items() if tensor is not None
        ]
        self.actor, self.actor_lock = make_actor(self.network, self.controller, 0), threading.Lock()
        self.decode = encoding.decoder(policy.action_space)
        self.n_inputs = self.network.n_inputs
        self.flat_shape = (self.n_inputs,) if isinstance(space, spaces.Box) and len(space.shape) == 1 else None
        self.action_shape = policy.action_space.shape or ()

    def shares_memory(self) -> bool:
        """False once something, such as `load_from_vector`, has given a tensor new memory."""
        return all([holder[name].data_ptr() == address for holder, name, address in self._seats])  # noqa: C419


def _seat(tensors: list[Any], dtype: Any) -> np.ndarray:
    flat = np.concatenate([tensor.detach().cpu().numpy().ravel() for tensor in tensors], dtype=dtype)
    start = 0
    for tensor in tensors:
        tensor.data = torch.from_numpy(flat[start : start + tensor.numel()]).view(tensor.shape)
        start += tensor.numel()
    return flat[None]


class _TorchBody:
    """Runs a private copy of the policy with any given weights."""

    def __init__(self, policy: MlpPolicy) -> None:
        self.policy = copy.deepcopy(policy).train(False)
        self.weights = _seat(list(self.policy.parameters()), np.float32)

    def __reduce__(self) -> tuple[Any, ...]:
        return _TorchBody, (self.policy,)

    def __call__(self, weights: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        self.weights[0] = weights
        with torch.no_grad():
            return self.policy.outputs(torch.from_numpy(inputs.astype(np.float32))).numpy()
