"""The record of a loop, and its form in a model file."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sb3_signrl.loop.parts import KINDS, Normalize, Part, Repeat, Unknown

LOST_STATISTICS = Unknown("VecNormalize", "observations")
"""Stands for statistics that a model needs, and that its file does not hold."""


@dataclass(frozen=True)
class Loop:
    """
    All that lay between a policy and its plant in training.

    :param env: A Gymnasium id, if one makes the env.
    :param kwargs: Its arguments, as `plain.to_data` gives them.
    :param schedule: The disturbances, likewise.
    :param dt: The env's own sample time, if it has one.
    :param inputs: The names of a plant's observations.
    :param actions: The names of its actions, if it gives any.
    :param integral_limits: A plant's last observations are integrals, and those before them their errors.
    :param directions: For each integral, the sign of each action's effect on its output.
    :param fingerprint: A plant's settings as text, and under "equations" a digest of its functions and all they read.
    :param parts: From the plant outwards.
    :param returns: The statistics by which a `VecNormalize` scaled the rewards.
    :param complete: False for a model whose file does not list its parts.
    """

    env: str | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    schedule: list[Any] = field(default_factory=list)
    dt: float | None = None
    inputs: list[str] = field(default_factory=list)
    actions: list[str] = field(default_factory=list)
    integral_limits: list[float] = field(default_factory=list)
    directions: list[list[float]] = field(default_factory=list)
    fingerprint: dict[str, str] = field(default_factory=dict)
    parts: tuple[Part, ...] = ()
    returns: dict[str, Any] | None = None
    complete: bool = True

    @property
    def statistics(self) -> list[Normalize]:
        return [part for part in self.parts if isinstance(part, Normalize)]

    @property
    def known_parts(self) -> list[Part]:
        """Those that certainly change the loop. A user's own wrapper may prove to change nothing."""
        return [part for part in self.parts if not isinstance(part, Unknown)]

    def without(self, *names: str) -> Loop:
        """The loop less the wrappers of these names: for one that only served training, or that you supply yourself."""
        known = [part.name for part in self.parts]
        if unknown := set(names) - set(known):
            raise ValueError(f"The loop has no part named {min(unknown)!r}. Its parts are {known}.")
        return dataclasses.replace(self, parts=tuple(part for part in self.parts if part.name not in names))

    def absent_from(self, present: Sequence[Part]) -> list[Part]:
        """The parts that an env with the `present` ones lacks. They can then be applied outside it."""
        others = list(present)
        absent: list[Part] = []
        for part in self.parts:
            twin = next((other for other in others if _is_twin(part, other)), None)
            if twin is None:
                absent.append(part)
                continue
            others.remove(twin)
            if inside := next((other for other in absent if _channels(other) & _channels(part)), None):
                raise ValueError(f"The model was trained with {inside.name} inside {part.name}. Wrap `env` in both.")
        return absent

    def changes_to(self, other: Loop) -> list[str]:
        """How a plant differs from the one that was trained on, in words. Empty if it does not, or is no plant."""
        if not self.fingerprint:
            return []
        if not other.fingerprint:
            return ["it is no plant"]
        changes = []
        for name in {**self.fingerprint, **other.fingerprint}:
            then = self.fingerprint.get(name, "not set")
            now = other.fingerprint.get(name, "not set")
            if then != now and name != "equations":
                changes.append(f"`{name}` was {then} and is {now}")
            elif then != now and then.partition(":")[0] == now.partition(":")[0]:  # Only one Python's digests compare.
                changes.append("its functions, or values that they read, were edited")
        return changes

    def to_data(self) -> dict[str, Any]:
        parts = [{"kind": type(part).__name__, **dataclasses.asdict(part)} for part in self.parts]
        return vars(self) | {"parts": parts}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Loop:
        fields = [dict(part) for part in data["parts"]]
        return dataclasses.replace(cls(**data), parts=tuple(KINDS[part.pop("kind")](**part) for part in fields))

    @classmethod
    def from_env_info(cls, info: dict[str, Any], needs_vec_normalize: bool) -> Loop:
        """The little that files of formats 1 and 2 say."""
        facts = {name: info[name] for name in ("kwargs", "dt", "inputs", "integral_limits") if name in info}
        return cls(env=info.get("id"), parts=(LOST_STATISTICS,) if needs_vec_normalize else (), complete=False, **facts)


def n_repeats(parts: Sequence[Part]) -> int:
    """The plant's samples for each of the policy's."""
    return math.prod(part.count for part in parts if isinstance(part, Repeat))


def refusal(part: Part, remedy: str) -> ValueError:
    changes = f"changes {part.changes}" if isinstance(part, Unknown) and part.changes else "may change the loop"
    return ValueError(
        f"The model was trained under {part.name}, which {changes} and cannot be applied here. {remedy} "
        f'To leave it out, set `model.loop = sb3_signrl.loop_of(model).without("{part.name}")` '
        f"or pass --without {part.name}."
    )


def _is_twin(one: Part, other: Part) -> bool:
    return one.name == other.name or (type(one) is type(other) and not isinstance(one, Unknown))


def _channels(part: Part) -> set[str]:
    """Parts on different channels give the same result in either order."""
    if isinstance(part, Unknown):
        return {"actions", "observations"} & set(part.changes.split() or ("actions", "observations"))
    if isinstance(part, Repeat):
        return set()
    return {"observations"} if type(part).act is Part.act else {"actions"}
