"""A controller as an SB3 policy: an ordinary torch module, whose `predict` runs compiled code."""

import functools
import threading
from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space, maybe_transpose

from sb3_signrl.controllers import encoding
from sb3_signrl.controllers.actor import Actor, make_actor
from sb3_signrl.controllers.base import Controller, Lowered, Parameters


class ControllerPolicy(BasePolicy):
    """Its torch parameters, in order, are the controller's weights."""

    mean: torch.Tensor
    gain: torch.Tensor  # The input scale. Model files know it by this name.

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, **kwargs: Any) -> None:
        super().__init__(observation_space, action_space, squash_output=isinstance(action_space, spaces.Box), **kwargs)
        self._parts = list(encoding.parts(observation_space))
        self._arrays: _Arrays | None = None
        input_scale = torch.ones(spaces.flatdim(observation_space), dtype=torch.float64)
        for _, part, place in self._parts:
            input_scale[place] = 1 / 255 if self.normalize_images and is_image_space(part) else 1.0
        self.register_buffer("mean", torch.zeros_like(input_scale))
        self.register_buffer("gain", input_scale)

    @abstractmethod
    def make_controller(self) -> Controller:
        """Its structure, without torch."""

    def lower(self) -> Lowered:
        """Its controller, and its parameters as arrays that share this policy's memory."""
        return self._current().lowered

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

        :param state: For a policy with memory, the state that the last call returned. None starts an episode.
        :param episode_start: The rows of a batch whose memory is to start anew.
        """
        arrays = self._current()
        controller, parameters = arrays.lowered
        if type(observation) is np.ndarray and observation.shape == arrays.flat_shape:
            inputs, batched = observation, False
        else:
            inputs, batched = self._encode(observation)
        if inputs.size == arrays.n_inputs and not arrays.n_memory:
            with arrays.actor_lock:
                arrays.actor.observation[...] = inputs
                finite = arrays.actor.act()
                actions = arrays.actor.action.copy()
        else:
            inputs = inputs.reshape(-1, arrays.n_inputs)
            before = _memory(state, episode_start, (len(inputs), arrays.n_memory))
            memory = before.copy()
            actions = controller.act(parameters, inputs, memory)[0]
            finite = bool(np.isfinite(inputs).all())
            if arrays.n_memory:  # A faulty observation leaves the memory as it was, as in the exported code.
                state = (np.where(np.isfinite(inputs).all(axis=1, keepdims=True), memory, before),)
        if not finite:
            sound = np.isfinite(inputs).reshape(-1, arrays.n_inputs).all(axis=1)
            self._check_sound(observation, sound, batched)
            actions.reshape(len(sound), -1)[~sound] = np.nan
        shape = (-1, *arrays.action_shape) if batched else arrays.action_shape
        return arrays.decode(actions.reshape(shape)), state

    def _check_sound(self, observation: Any, sound: np.ndarray, batched: bool) -> None:
        """Raise if a row is not finite, and the actions have no NaN to say so with."""
        if np.dtype(self.action_space.dtype).kind == "f" or sound.all():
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
        batched = False
        for key, part, _ in self._parts:
            shape = arrays[key].shape
            if part.shape not in (shape, shape[1:]):
                name = "`observation`" if key is None else f"`observation`[{key!r}]"
                raise ValueError(f"{name} has shape {shape}. Give {part.shape}, or a batch of those.")
            batched |= shape != part.shape
        return encoding.encode(self.observation_space, arrays.get(None, arrays)), batched

    def _current(self) -> _Arrays:
        if self._arrays is None or not self._arrays.shares_memory():
            self._arrays = _Arrays(self)
        return self._arrays

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_arrays": None}


def _memory(state: Any, episode_start: Any, shape: tuple[int, int]) -> np.ndarray:
    if state is None or not shape[1]:
        return np.zeros(shape)
    if np.shape(state) != (1, *shape):
        raise ValueError(
            f"`state` has shape {np.shape(state)}, and {shape[0]} observation(s) need {(1, *shape)}. "
            "Pass the state that the last `predict` returned, or None at the start."
        )
    memory = np.array(state[0], float)
    if episode_start is not None:
        memory[np.broadcast_to(np.asarray(episode_start, bool), shape[:1])] = 0.0
    return memory


class _Arrays:
    """A policy as arrays. Its tensors are re-seated on them, so an edit on either side shows on the other."""

    def __init__(self, policy: ControllerPolicy) -> None:
        controller = policy.make_controller()
        weights = seat(list(policy.parameters()), np.float32)
        self.lowered = Lowered(controller, Parameters(weights, seat([policy.mean], float), seat([policy.gain], float)))
        # Torch's public accessors would take longer than a prediction does.
        holders: list[Any] = [holder for module in policy.modules() for holder in (module._parameters, module._buffers)]
        self._seats = [(h, name, t.data_ptr()) for h in holders for name, t in h.items() if t is not None]
        self.actor_lock = threading.Lock()
        self.decode = encoding.decoder(policy.action_space)
        self.n_inputs = controller.n_inputs
        self.n_memory = controller.n_memory
        space = policy.observation_space
        self.flat_shape = (self.n_inputs,) if isinstance(space, spaces.Box) and len(space.shape) == 1 else None
        self.action_shape = policy.action_space.shape or ()

    @functools.cached_property
    def actor(self) -> Actor:
        """Made when it is first needed, since training on the kernel need not wait for it to compile."""
        return make_actor(*self.lowered, 0)

    def shares_memory(self) -> bool:
        """False once something, such as `load_from_vector`, has given a tensor new memory."""
        return all([holder[name].data_ptr() == address for holder, name, address in self._seats])  # noqa: C419


def seat(tensors: list[Any], dtype: Any) -> np.ndarray:
    """Move the tensors' memory into one row of an array."""
    flat = np.concatenate([tensor.detach().cpu().numpy().ravel() for tensor in tensors], dtype=dtype)
    start = 0
    for tensor in tensors:
        tensor.data = torch.from_numpy(flat[start : start + tensor.numel()]).view(tensor.shape)
        start += tensor.numel()
    return flat[None]
