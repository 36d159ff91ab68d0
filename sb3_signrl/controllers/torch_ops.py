"""Encoding and heads in torch's own operations, so that a policy's `forward` can be differentiated and exported."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_signrl.controllers.encoding import choice_counts
from sb3_signrl.controllers.heads import CHOOSE, SQUASH, THRESHOLD, Head


def count(flags: torch.Tensor) -> torch.Tensor:
    """In each row. Unlike `all` and `any`, a sum converts to ONNX's opset 17, which SB3's guide asks for."""
    return flags.sum(dim=1, keepdim=True)


def encode(space: Any, values: torch.Tensor) -> torch.Tensor:
    """For a space that is not a Dict. A choice outside its space becomes NaN."""
    if is_image_space(space) and values.shape[-3:] != space.shape:
        values = values.movedim(-1, -3)  # As SB3's `maybe_transpose`.
    n_rows = values.shape[0] if values.dim() > len(space.shape) else 1
    rows = values.double().reshape(n_rows, math.prod(space.shape))
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return rows
    groups = []
    starts = np.ravel(space.start).tolist()
    for i, size in enumerate(choice_counts(space).tolist()):
        one_hot = rows[:, i : i + 1] == torch.arange(starts[i], starts[i] + size).double()
        groups.append(one_hot.double().masked_fill(count(one_hot) == 0, math.nan))
    return torch.cat(groups, dim=1)


class TorchHead:
    def __init__(self, head: Head, space: Any) -> None:
        self.kind = head.kind
        self.low, self.high, self.scale, self.offset = map(torch.from_numpy, head[1:])
        self.groups = head.groups
        self.shape = space.shape
        self.dtype = torch.from_numpy(np.empty(0, space.dtype)).dtype

    def __call__(self, outputs: torch.Tensor, sound: torch.Tensor) -> torch.Tensor:
        """:param sound: Whether each row's observation was finite."""
        if self.kind == CHOOSE:
            choices = [group.argmax(dim=1) for group in outputs.split(self.groups, dim=1)]
            actions = self.low + torch.stack(choices, dim=1).double()
        elif self.kind == THRESHOLD:
            actions = (outputs > 0).double()
        else:
            outputs = outputs.tanh() if self.kind == SQUASH else outputs
            actions = (self.offset + self.scale * outputs.double()).clamp(self.low, self.high)
        if self.dtype.is_floating_point:
            actions = actions.masked_fill(~sound, math.nan)
        else:
            actions = torch.where(sound, actions.round(), self.low - 1).long()
        return actions.to(self.dtype).reshape(-1, *self.shape)

    def to_unit_range(self, actions: torch.Tensor) -> torch.Tensor:
        low = self.low.reshape(self.shape)
        width = (self.high - self.low).reshape(self.shape)
        return (2 * (actions.double() - low) / width.masked_fill(width == 0, 1.0) - 1).float()
