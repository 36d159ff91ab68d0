"""
Stands by a plant's env while the kernel plays in its place.

It shows a callback the state of the kernel's step, and notices what the callback changes.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from sb3_signrl.loop.layers import Role, walk
from signrl_envs.compiling.compiler import is_built_in
from signrl_envs.simulation.probing import Watcher

SHOWN = ("state", "params", "applied", "felt")
"""The signals of a simulation that its env gives out or draws."""


class Sighting(NamedTuple):
    """:param need: What the callback did that only real steps can serve, if anything."""

    has_changed: bool = False
    need: str | None = None


class Feed:
    """What the lookouts of this process share."""

    def __init__(self) -> None:
        self.steps: Any = None  # The `Steps` that the callback is walking through.
        self.watched: list[Any] = []  # Plants' functions. Those that several slots share need only one watcher.

    @property
    def moment(self) -> Any:
        return self.steps and (self.steps, self.steps.tick)


class _Lanes(SimpleNamespace):
    """
    A simulation's lanes. Those that are shown take the kernel's values when they are first used in a tick.

    :param feed: None in another process, which cannot know the tick.
    """

    def __init__(self, lanes: SimpleNamespace, feed: Feed | None, slot: int) -> None:
        super().__init__(**vars(lanes))
        self._real = lanes
        self._feed = feed
        self._slot = slot
        self._forget()

    def need(self) -> str | None:
        """Since the last call."""
        self._check_state()
        need = self._need
        self._forget()
        return need

    def _forget(self) -> None:
        self._need: str | None = None
        self._given_state: np.ndarray | None = None
        self._shown_at: dict[str, Any] = {}

    def _is_current(self, name: str) -> bool:
        moment = self._feed and self._feed.moment
        was_current = name in self._shown_at and self._shown_at[name] == moment
        self._shown_at[name] = moment
        return was_current

    def _show(self, name: str) -> np.ndarray:
        field = getattr(self._real, name)
        if self._is_current(name):
            return field
        self._check_state()
        if self._feed and self._feed.steps:
            field[:, 0] = self._feed.steps.read(name)[self._slot]
        if name == "state":
            self._given_state = field[:, 0].copy()
            if not self._feed:
                self._need = "uses the state of an env in another process"
        return field

    def _check_state(self) -> None:
        if self._given_state is not None and self._given_state.tobytes() != self._real.state[:, 0].tobytes():
            self._need = "sets the env's state"

    @property
    def seed(self) -> np.ndarray:
        """`reset` sets this. For the rest of the tick, the env then plays a real episode."""
        if not self._is_current("seed"):
            self._check_state()
            self._shown_at |= dict.fromkeys(SHOWN, self._shown_at["seed"])
        self._given_state = None
        return self._real.seed

    state, params, applied, felt = (property(lambda self, name=name: self._show(name)) for name in SHOWN)  # type: ignore[misc]


class _Edits(dict[str, Any]):
    """An env's `edits`, which counts the changes of each setting."""

    def __init__(self, edits: dict[str, Any]) -> None:
        super().__init__(edits)
        self.counts: Counter[str] = Counter()

    def __setitem__(self, name: str, value: Any) -> None:
        self.counts[name] += repr(value) != repr(self.get(name))
        super().__setitem__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Lookout:
    def __init__(self, env: Any, feed: Feed | None, slot: int) -> None:
        self.env = env
        self.base = base = env.unwrapped
        watched = feed.watched if feed else []
        self._watcher = None
        if not is_built_in(base.plant) and base.plant.functions not in watched:
            self._watcher = Watcher(base.plant)
            watched.append(base.plant.functions)
        self._lanes = _Lanes(base.simulation.lanes, feed, slot)
        self._edits = _Edits(base.edits)
        self._outline = self._outline_now()

    @contextlib.contextmanager
    def posted(self) -> Iterator[Lookout]:
        with mock.patch.object(self.base.simulation, "lanes", self._lanes):
            self.base.edits = self._edits
            try:
                yield self
            finally:
                self.base.edits = dict(self._edits)

    def report(self) -> Sighting:
        """What has happened since the last one."""
        need = self._lanes.need()
        for name, count in self._edits.counts.items():
            if count > 1:
                need = f"changes `{name}` more than once in a generation"
        self._edits.counts.clear()
        earlier, self._outline = self._outline, self._outline_now()
        is_edited = self._watcher is not None and self._watcher.has_changed()
        return Sighting(is_edited or earlier != self._outline, need)

    def _outline_now(self) -> list[Any]:
        base = self.base
        return [base.simulation.settings(), base.render_mode, list(vars(base)), *outline(self.env)]


def outline(env: Any) -> list[Any]:
    """Changes with what the wrappers of an env or a VecEnv do. The kernel reads a VecNormalize for itself."""
    facts: list[Any] = []
    for layer in walk(env):
        facts += [layer.name, layer.role]
        if layer.role is Role.TIME_LIMIT:
            facts.append(layer.time_limit)
        elif layer.role is Role.DISTURBANCE:
            facts.append(layer.wrapper.events.tobytes())
        elif layer.role is Role.PART and layer.name != "VecNormalize":
            facts += [layer.part(), getattr(layer.wrapper, "update_running_mean", None)]
    return facts
