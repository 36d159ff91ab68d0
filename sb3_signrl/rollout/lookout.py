"""Notices what a callback does to a plant's env while the kernel plays in its place."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

from sb3_signrl.loop.layers import Role, walk
from signrl_envs.compiling.compiler import is_built_in
from signrl_envs.simulation.probing import Watcher


class Sighting(NamedTuple):
    """:param need: What the callback did that only real steps can serve, if anything."""

    has_changed: bool = False
    need: str | None = None


class _Lanes(SimpleNamespace):
    """Notes the first use of these two. `reset` sets the seed, and the state is then that of a real episode."""

    first_use: str | None = None

    def _use(self, name: str) -> Any:
        self.first_use = self.first_use or name
        return vars(self)[name]

    seed = property(lambda self: self._use("seed"))
    state = property(lambda self: self._use("state"))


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
    def __init__(self, env: Any) -> None:
        self.env = env
        self.base = base = env.unwrapped
        self._watcher = None if is_built_in(base.plant) else Watcher(base.plant)
        self._lanes = _Lanes(**vars(base.simulation.lanes))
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
        need = None
        if self._lanes.first_use == "state":
            need = "reads, draws or sets the env's state"
        for name, count in self._edits.counts.items():
            if count > 1:
                need = f"changes `{name}` more than once in a generation"
        self._lanes.first_use = None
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
