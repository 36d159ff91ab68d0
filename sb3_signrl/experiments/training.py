"""Trains a run in a folder: model.zip, run.json, and on request checkpoints/ and tensorboard/."""

import contextlib
import dataclasses
import io
import json
import pickle
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from sb3_signrl import baselines, rollout, saving
from sb3_signrl.experiments import envs
from sb3_signrl.experiments.folders import Folder, statistics_file
from sb3_signrl.experiments.interrupts import Interrupts
from sb3_signrl.experiments.runs import Run
from sb3_signrl.experiments.saved import open_model
from sb3_signrl.loop.describing import with_vec_wrappers
from sb3_signrl.loop.record import Loop
from sb3_signrl.rollout.subproc import watching_workers
from sb3_signrl.signrl import SIGNRL
from sb3_signrl.trained.loops import loop_of
from sb3_signrl.training.choosing import need_of_memory

SAVED = "The model was saved as it stood."


def train(
    run: Run,
    path: Path,
    resume: bool = False,
    overwrite: bool = False,
    progress_bar: bool = False,
    trusted: bool = False,
    announce: Callable[[str], None] = print,
) -> Any:
    """
    Train to `run.steps` in all, if it is set. However training ends, Ctrl-C included, what was learnt is saved.

    :param announce: Is told if the run gets a policy with memory, and why.
    """
    if resume:
        envs.check_not_moved(run.env, "Give its new path before --resume.")
    else:
        run = dataclasses.replace(run, id=uuid.uuid4().hex)
    interrupts = Interrupts()
    with interrupts.handled(), contextlib.closing(run.make_vec_env()) as venv, watching_workers(venv):
        if not resume:
            run = _with_policy(run, venv, announce)
        file = _furthest(run, path) if resume else None
        model = _resumed(run, file, venv, trusted) if file else _new_model(run, venv)
        model.tensorboard_log = str(path / "tensorboard") if run.tensorboard else None
        settings = json.dumps(dataclasses.asdict(run), indent=2).encode()
        inner = rollout.describe(venv)
        model.run_stamp = run.stamp(inner.to_data())
        saver = _Saver(model, venv, inner, Folder(path, settings, resume, overwrite), interrupts)
        # SIGNRL plays an unfinished generation again, so a resumed run ends where an unbroken one would.
        done = model.search_state.steps if isinstance(model, SIGNRL) else model.num_timesteps
        remaining = None if run.steps is None else run.steps - done
        try:
            if remaining is None or remaining > 0:
                callbacks = [saver.checkpoints(run.checkpoint_every)] if run.checkpoint_every else []
                model.learn(remaining, callbacks, reset_num_timesteps=False, progress_bar=progress_bar)
            interrupts.held = True
            saver.write(path / "model.zip", ask_envs=True)
        except BaseException as error:
            interrupts.held = True
            if saver.has_trained() or (isinstance(error, KeyboardInterrupt) and not saver.folder.held_a_run):
                # Workers may be dead, or owe a reply.
                saver.write(path / "model.zip", ask_envs=isinstance(venv, DummyVecEnv))
                error.add_note(SAVED)
            else:
                saver.folder.restore()
            raise
        try:
            interrupts.release()
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(SAVED)
            raise
    return model


def _with_policy(run: Run, venv: VecEnv, announce: Callable[[str], None]) -> Run:
    """The run with its policy settled. Only SIGNRL chooses one."""
    if run.algo != "signrl" or run.policy or "policy" in run.hyperparams:
        return run
    reason = need_of_memory(venv)
    if reason:
        announce(f"Using the recurrent policy, as this plant may need a memory: {reason}. --policy chooses another.")
    return dataclasses.replace(run, policy="recurrent" if reason else "mlp")


def _new_model(run: Run, venv: VecEnv) -> Any:
    """SIGNRL's warning of a policy without memory gets the command's own remedy."""
    with warnings.catch_warnings(record=True) as caught:
        model = run.make_model(venv)
    options = "--policy recurrent, or --policy pid"
    remedy = f"Try {options}." if run.algo == "signrl" else f"Try --algo signrl with {options}."
    for warning in caught:
        message = str(warning.message).replace('Try "RecurrentPolicy", or PID().', remedy)
        warnings.warn_explicit(message, warning.category, warning.filename, warning.lineno)
    return model


class _Saver:
    """Saves the model with its loop in one step, at checkpoints and when asked."""

    def __init__(self, model: Any, venv: VecEnv, inner: Loop, folder: Folder, interrupts: Interrupts) -> None:
        self.model = model
        self.folder = folder
        self._venv = venv
        self._interrupts = interrupts
        self._updates_at_start = model._n_updates
        self._inner = inner  # The loop inside the model's own VecEnv wrappers.

    @property
    def num_timesteps(self) -> int:
        return self.model.num_timesteps

    def has_trained(self) -> bool:
        return self.model._n_updates > self._updates_at_start

    def checkpoints(self, every: int) -> CheckpointCallback:
        """SB3's callback, with this object as its model. A subclass would force SIGNRL's slowest back end."""
        n_envs = self._venv.num_envs
        callback: Any = CheckpointCallback(max(1, every // n_envs), str(self.folder.path / "checkpoints"), "model")
        callback.n_calls = self.num_timesteps // n_envs
        callback.init_callback = lambda _: setattr(callback, "model", self)
        return callback

    def save(self, file: str | Path) -> None:
        """Save, unless an untrained model would take the place of an earlier run."""
        if self.has_trained() or not self.folder.held_a_run:
            self._interrupts.held = True
            self.write(Path(file), ask_envs=True)
            self._interrupts.release()

    def write(self, file: Path, ask_envs: bool) -> None:
        model: Any = self.model
        if not isinstance(model, SIGNRL):  # SIGNRL records its own loop.
            if ask_envs:
                self._inner = rollout.describe(self._venv)
            model.loop = with_vec_wrappers(self._inner, model.env).to_data()
        model.save(content := io.BytesIO())
        files = {file: content.getvalue()}
        if normalizer := model.get_vec_normalize_env():
            files[statistics_file(file)] = pickle.dumps(normalizer)
        self.folder.write(files)


def _resumed(run: Run, file: Path, venv: VecEnv, trusted: bool) -> Any:
    trained = loop_of(open_model(file, trusted=trusted))
    if changes := trained.changes_to(rollout.describe(venv)):
        raise ValueError(
            f"{run.env} is not the plant that the run was trained on: {'; '.join(changes)}. "
            "Undo the edit, or start a new run."
        )
    if run.normalize:
        venv = baselines.normalized(run.algo, venv)
    if isinstance(venv, VecNormalize) and not trained.complete:
        normalizer = saving.read_statistics(statistics_file(file), trusted)
        normalizer.set_venv(venv.venv)
        venv = normalizer
    model = open_model(file, venv, trusted)
    if trained.complete and not isinstance(model, SIGNRL):
        rollout.restore_statistics(trained, model.env)
    if run.algo == "ars":  # Its own `load` would restart the search from new weights.
        model.weights = torch.as_tensor(model.policy.parameters_to_vector())
    return model


def _furthest(run: Run, folder: Path) -> Path | None:
    """The run's furthest intact model, or None if it was killed before it saved one."""
    final = folder / "model.zip"
    progress = {}
    for file in [*folder.glob("model.zip"), *folder.glob("checkpoints/model_*_steps.zip")]:
        try:
            attributes = saving.read_model(file)[1]
        except ValueError:
            continue
        if run.made(attributes):
            progress[file] = attributes["num_timesteps"]
        elif file == final:
            raise ValueError(f"{str(final)!r} is not this run's model, and resuming would replace it. Move it away.")
    if not progress and final.exists():
        saving.read_model(final)  # Raises, rather than train over a damaged file.
    return max(progress, key=progress.__getitem__, default=None)
