"""An env's arguments as plain data, so that a model file can hold them without a pickle."""

import dataclasses
from typing import Any

import numpy as np

from signrl_envs import Impulse, Noise, Step, Uniform

_KINDS = {kind.__name__: kind for kind in (Uniform, Impulse, Step, Noise)}
_KIND = ":kind:"


def to_data(value: Any) -> Any:
    """Raises a `TypeError` for any other value."""
    if isinstance(value, np.ndarray):
        return {_KIND: "array", "object": value.tolist(), "dtype": value.dtype.name}
    if isinstance(value, np.generic):
        return to_data(value.item())
    if isinstance(value, list | tuple):
        return [to_data(item) for item in value]
    if type(value) in _KINDS.values():
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {_KIND: type(value).__name__, **to_data(fields)}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: to_data(item) for key, item in value.items()}
    if type(value) in (bool, int, float, str, type(None)):
        return value
    raise TypeError(f"{value!r} is not plain data.")


def from_data(data: Any) -> Any:
    if isinstance(data, list):
        return [from_data(item) for item in data]
    if not isinstance(data, dict):
        return data
    fields = {key: from_data(item) for key, item in data.items() if key != _KIND}
    makers: dict[str, Any] = {**_KINDS, "array": np.array}
    return makers[data[_KIND]](**fields) if _KIND in data else fields
