"""The types that a file may hold, and how they are built from plain data."""

import importlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

KIND = ":kind:"


class Refused(Exception):
    """A file holds something that is not on the lists. The message names it."""


def _names(modules: dict[str, str]) -> set[str]:
    return {f"{module}.{name}" for module, names in modules.items() for name in names.split()}


_SB3 = "stable_baselines3"

RECORDS = _names(
    {
        "gymnasium.spaces.box": "Box",
        "gymnasium.spaces.dict": "Dict",
        "gymnasium.spaces.discrete": "Discrete",
        "gymnasium.spaces.multi_binary": "MultiBinary",
        "gymnasium.spaces.multi_discrete": "MultiDiscrete",
        "gymnasium.spaces.tuple": "Tuple",
        f"{_SB3}.common.noise": "NormalActionNoise OrnsteinUhlenbeckActionNoise VectorizedActionNoise",
        f"{_SB3}.common.running_mean_std": "RunningMeanStd",
        f"{_SB3}.common.utils": "ConstantSchedule FloatSchedule LinearSchedule",
        f"{_SB3}.common.vec_env.vec_normalize": "VecNormalize",
    }
)
"""Classes whose instances are filled in with attributes. No constructor is called."""

VALUES = _names({f"{_SB3}.common.type_aliases": "TrainFreq TrainFrequencyUnit"})
"""Classes whose constructors only store their arguments."""

CLASSES = _names(
    {
        "sb3_signrl.policies": "LawPolicy LinearPolicy MlpPolicy MultiInputPolicy PidPolicy RecurrentPolicy",
        "sb3_signrl.baselines": "RescaledPolicy",
        f"{_SB3}.common.buffers": "DictReplayBuffer DictRolloutBuffer ReplayBuffer RolloutBuffer",
        f"{_SB3}.common.policies": "ActorCriticCnnPolicy ActorCriticPolicy MultiInputActorCriticPolicy",
        f"{_SB3}.common.sb2_compat.rmsprop_tf_like": "RMSpropTFLike",
        f"{_SB3}.common.torch_layers": "CombinedExtractor FlattenExtractor NatureCNN",
        f"{_SB3}.dqn.policies": "CnnPolicy DQNPolicy MultiInputPolicy",
        f"{_SB3}.sac.policies": "CnnPolicy MultiInputPolicy SACPolicy",
        f"{_SB3}.td3.policies": "CnnPolicy MultiInputPolicy TD3Policy",
        "sb3_contrib.ars.policies": "ARSLinearPolicy ARSPolicy",
        "sb3_contrib.common.recurrent.policies": (
            "RecurrentActorCriticCnnPolicy RecurrentActorCriticPolicy RecurrentMultiInputActorCriticPolicy"
        ),
        "torch.nn.modules.activation": " ".join(torch.nn.modules.activation.__all__),
        "torch.nn.modules.linear": "Identity",
        "torch.optim.adam": "Adam",
        "torch.optim.adamw": "AdamW",
        "torch.optim.rmsprop": "RMSprop",
        "torch.optim.sgd": "SGD",
    }
)
"""Classes that a file may name, as in `policy_kwargs`, but hold no instance of."""

_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")}


def build(data: Any) -> Any:
    """The object that plain data describes. A dict in it names a kind, and holds the arguments of its builder."""
    if isinstance(data, list):
        return [build(item) for item in data]
    if not isinstance(data, dict):
        return data
    if data[KIND] not in _BUILDERS:
        raise Refused(data[KIND])
    return _BUILDERS[data[KIND]](**{key: build(item) for key, item in data.items() if key != KIND})


def plain_dtype(name: str) -> np.dtype:
    """Numbers and text only: the bytes of an array of objects would be read as pointers."""
    dtype = np.dtype(name)
    if dtype.kind not in "biufU":
        raise Refused(f"a NumPy array of dtype {dtype.name}")
    return dtype


def check_no_method(cls: type, names: Iterable[str]) -> None:
    for name in names:
        if name.startswith("__") or callable(getattr(cls, name, None)):
            raise Refused(f"a replacement for {cls.__name__}.{name}")


def _find(name: str, allowed: set[str]) -> Any:
    if name not in allowed:
        raise Refused(name)
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(module), attribute)


def _record(name: str, state: dict[str, Any]) -> Any:
    cls = _find(name, RECORDS)
    check_no_method(cls, state)
    record = object.__new__(cls)
    if hasattr(cls, "__setstate__"):
        record.__setstate__(state)
    else:
        vars(record).update(state)
    return record


def _generator(state: dict[str, Any]) -> np.random.Generator:
    bits: Any = _BIT_GENERATORS[state["bit_generator"]]()
    bits.state = state
    return np.random.Generator(bits)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda items: tuple(items),
    "set": lambda items: set(items),
    "dict": lambda items: dict(items),
    "ordered dict": lambda items: OrderedDict(items),
    "deque": lambda items, maxlen: deque(items, maxlen),
    "path": lambda parts: Path(*parts),
    "dtype": plain_dtype,
    "scalar": lambda dtype, value: plain_dtype(dtype).type(value),
    "array": lambda dtype, shape, values: np.resize(np.array(values, plain_dtype(dtype)), shape),
    "generator": _generator,
    "class": lambda name: _find(name, CLASSES),
    "value": lambda name, args: _find(name, VALUES)(*args),
    "record": _record,
}
