"""The values of a VectorEnv: arrays with a row for each slot, and dicts of them."""

from collections.abc import Callable
from typing import Any

import numpy as np


def put(batch: Any, slots: np.ndarray, rows: Any) -> None:
    if isinstance(batch, dict):
        for key, part in batch.items():
            put(part, slots, rows[key])
    else:
        batch[slots] = rows


def mapped(function: Callable[[Any], Any], values: Any) -> Any:
    if isinstance(values, dict):
        return {key: mapped(function, value) for key, value in values.items()}
    return function(values)


def info_of(infos: Any, slot: int) -> dict[str, Any]:
    """Gymnasium's infos hold a batch under each key, and under `_key` may say which slots have one."""
    if not isinstance(infos, dict):  # Under DictInfoToList.
        return dict(infos[slot])
    info = {}
    for key, batch in infos.items():
        is_mask = key.startswith("_") and key[1:] in infos
        if is_mask or (f"_{key}" in infos and not infos[f"_{key}"][slot]):
            continue
        if isinstance(batch, dict):
            info[key] = info_of(batch, slot)
        else:
            value = batch[slot] if isinstance(batch, list | tuple) or getattr(batch, "ndim", 0) > 0 else batch
            info[key] = value.item() if isinstance(value, np.generic) else value
    return info
