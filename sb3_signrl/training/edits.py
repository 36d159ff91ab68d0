"""What a user's callback changes during training: the policy's weights, the hyperparameters, or the env."""

import contextlib
import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

from sb3_signrl.controllers.base import Parameters
from sb3_signrl.rollout import Access
from sb3_signrl.rollout.lookout import Feed, Sighting, outline
from sb3_signrl.search.settings import Settings

_hyperparameters = operator.attrgetter(*(field.name for field in dataclasses.fields(Settings)))


class ModelEdits:
    """:param model: The SIGNRL that learns."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._set_policy: Parameters | None = None

    @contextlib.contextmanager
    def noting_policy(self) -> Iterator[None]:
        """Keep a copy of the policy's parameters if they are set, since the champion will be written over them."""
        before = self._policy().take([0])
        yield
        if any(a.tobytes() != b.tobytes() for a, b in zip(self._policy(), before, strict=True)):
            self._set_policy = self._policy().take([0])

    def restore_policy(self) -> None:
        if self._set_policy:
            self._policy().put(0, self._set_policy)
            self._set_policy = None

    def are_settings_edited(self, settings: Settings) -> bool:
        return _hyperparameters(self.model) != _hyperparameters(settings)

    def _policy(self) -> Parameters:
        return self.model.policy.lower().parameters


class EnvEdits:
    """:param model: The SIGNRL that learns."""

    def __init__(self, model: Any, access: Access) -> None:
        self.model = model
        self.access = access
        self.feed = Feed()
        self._outline: list[Any] | None = None

    def watch(self) -> None:
        """Needed only where the kernel plays in the env's place."""
        workers = self.access.workers
        if self._outline is not None or not workers:
            return
        with self.access.statistics_held():
            self.access.venv.reset()  # Gymnasium refuses to draw an env that was never reset.
        for slot in range(workers.size):
            workers.send([slot], "post_lookout", None if workers.concurrent else self.feed, slot)
            workers.receive()
        self._outline = outline(self.access.venv)

    def report(self) -> Sighting:
        """What has been done to the env since the last one."""
        if self.model.env is not self.access.venv:
            raise ValueError(
                "A callback gave the model another `env` during `learn`. "
                "Let it return False instead, then call `set_env` and `learn(reset_num_timesteps=False)`."
            )
        if self._outline is None:
            return Sighting()
        earlier, self._outline = self._outline, outline(self.access.venv)
        changes, needs = zip(*self.access.call_all("look_out"), strict=True)
        if self.feed.steps and (name := self.feed.steps.edited()):
            needs += (f"edits `{name}`",)
        return Sighting(any(changes) or earlier != self._outline, next(filter(None, needs), None))
