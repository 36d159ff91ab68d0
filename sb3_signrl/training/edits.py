"""What a user's callback changes during training: the policy's weights, the hyperparameters, or the env."""

import dataclasses
import operator
from typing import Any

from sb3_signrl.controllers.base import Parameters
from sb3_signrl.rollout import Access
from sb3_signrl.rollout.lookout import Sighting, outline
from sb3_signrl.search.settings import Settings

_hyperparameters = operator.attrgetter(*(field.name for field in dataclasses.fields(Settings)))


class Edits:
    """:param model: The SIGNRL that learns."""

    def __init__(self, model: Any, access: Access) -> None:
        self.model = model
        self.access = access
        self._outline: list[Any] | None = None

    def policy(self, before: Parameters) -> Parameters | None:
        """A copy of the policy's parameters, if they have been set."""
        now = self.model.policy.lower().parameters
        return now.take([0]) if any(a.tobytes() != b.tobytes() for a, b in zip(now, before, strict=True)) else None

    def are_settings_edited(self, settings: Settings) -> bool:
        return _hyperparameters(self.model) != _hyperparameters(settings)

    def watch_env(self) -> None:
        """Needed only where the kernel plays in its place."""
        if self._outline is None:
            self.access.call_all("post_lookout")
            self._outline = outline(self.access.venv)

    def env(self) -> Sighting:
        """What has been done to it since the last call."""
        if self.model.env is not self.access.venv:
            raise ValueError(
                "A callback gave the model another `env` during `learn`. "
                "Let it return False instead, then call `set_env` and `learn(reset_num_timesteps=False)`."
            )
        if self._outline is None:
            return Sighting()
        earlier, self._outline = self._outline, outline(self.access.venv)
        changes, needs = zip(*self.access.call_all("look_out"), strict=True)
        return Sighting(any(changes) or earlier != self._outline, next(filter(None, needs), None))
