"""Fits a policy to an existing controller, as a start for the swarm."""

from typing import Any

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from torch.nn import functional

from sb3_signrl import rollout
from sb3_signrl.controllers import encoding
from sb3_signrl.controllers.heads import CHOOSE, SQUASH, Head
from sb3_signrl.loop import Loop
from sb3_signrl.loop.parts import Normalize, Unknown
from sb3_signrl.policies import MlpPolicy
from sb3_signrl.trained.loops import loop_of, parts_to_apply
from sb3_signrl.trained.pilot import Pilot
from signrl_envs.ranges import check_count

_DETOURS = 0.1  # The share of random actions, which show how the controller recovers.


class Teacher:
    """The controller to imitate, acting in each slot of a VecEnv. A model acts through its own loop."""

    def __init__(self, controller: Any, venv: VecEnv) -> None:
        self.venv = venv
        self.is_model = hasattr(controller, "predict")
        self._raw: Any = None  # A VecNormalize that the teacher does not know.
        if not (callable(controller) or self.is_model):
            raise ValueError(
                f"`controller` is {controller!r}. Give a function from observation to action, or an SB3 model."
            )
        self._pilots = [controller] * venv.num_envs
        self.has_statistics = False
        if hasattr(controller, "policy"):
            self._pilots = self._pilots_for(controller)
        elif self.is_model:
            self._pilots = [lambda observation: controller.predict(observation, deterministic=True)[0]] * venv.num_envs

    def _pilots_for(self, model: Any) -> list[Pilot]:
        loop = loop_of(model)
        present = list(rollout.describe(self.venv).parts)
        if present and present[-1].name == "VecNormalize" and not loop.statistics:
            self._raw = unwrap_vec_normalize(self.venv)
            present.pop()
        for part in present:
            if loop.complete and not isinstance(part, Unknown) and Loop(parts=(part,)).absent_from(loop.parts):
                raise ValueError(f"`controller` was trained without the env's {part.name}. Imitate it in its own loop.")
        absent = parts_to_apply(model, present, None, "Wrap this model's env in it too.")
        self.has_statistics = any(isinstance(part, Normalize) for part in present)
        if self.has_statistics:  # The pupil then starts from its teacher's.
            rollout.restore_statistics(loop, self.venv)
        return [Pilot(model, absent, self.venv.observation_space) for _ in range(self.venv.num_envs)]

    def act(self, observations: Any, dones: np.ndarray) -> list[Any]:
        observations = self._raw.get_original_obs() if self._raw else observations
        answers = []
        for slot, pilot in enumerate(self._pilots):
            if dones[slot] and isinstance(pilot, Pilot):
                pilot.reset()
            answers.append(pilot(encoding.row(observations, slot)))
        return answers


def imitate(
    policy: MlpPolicy, access: rollout.Access, teacher: Teacher, n_steps: int, measured: np.ndarray, seed: int
) -> float:
    """
    Returns the share of the teacher's variance that the policy explains, or of its choices that it repeats.

    :param measured: The inputs whose normalisation is to be fitted too.
    """
    check_count("n_steps", n_steps, lowest=2)
    head = policy.lower().controller.head
    rng = np.random.default_rng(seed)
    if access.describe().statistics and not teacher.has_statistics:
        _watch(policy, teacher, n_steps, rng)  # The statistics must settle before the policy is fitted behind them.
    access.call_all("hold_statistics")
    with access.statistics_held():
        inputs, targets = _watch(policy, teacher, n_steps, rng)

    own = policy.lower().parameters
    spread = inputs.std(axis=0)
    own.mean[0, measured] = inputs.mean(axis=0)[measured]
    # A wide scale keeps the hidden units nearly linear, so the fit holds beyond what was seen.
    own.input_scale[0, measured] = np.divide(0.5, spread, out=np.zeros_like(spread), where=spread > 0)[measured]
    normalised = torch.as_tensor((inputs - own.mean) * own.input_scale, dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    for module in policy.modules():
        if isinstance(module, torch.nn.Linear):
            torch.nn.init.xavier_uniform_(module.weight, generator=generator)
            if module.bias is not None:
                torch.nn.init.zeros_(module.bias)
    optimizer = torch.optim.LBFGS(policy.parameters(), max_iter=200, history_size=20, line_search_fn="strong_wolfe")

    def loss() -> Any:
        optimizer.zero_grad()
        decay = 1e-6 * sum(parameter.square().sum() for parameter in policy.parameters())
        value = _mismatch(head, policy.outputs(normalised), targets) + decay
        value.backward()
        return value

    optimizer.step(loss)
    optimizer.zero_grad()
    controller, fitted = policy.lower()
    actions = controller.act(fitted, inputs)[0]
    if head.kind != SQUASH:
        return float(np.mean(actions == targets))
    # The floor is for a teacher that holds an action constant.
    variance = np.maximum(targets.var(axis=0), (0.01 * (head.high - head.low)) ** 2 * (np.ptp(targets, axis=0) == 0))
    return float(1 - np.mean(np.square(actions - targets) / np.maximum(variance, 1e-300)))


def _watch(
    policy: MlpPolicy, teacher: Teacher, n_steps: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Encoded observations, and what the teacher does at each."""
    head = policy.lower().controller.head
    space = policy.action_space
    venv = teacher.venv
    decode = encoding.decoder(space)
    inputs = []
    targets = []
    venv.seed(int(rng.integers(2**31)))
    observations: Any = venv.reset()
    dones = np.ones(venv.num_envs, bool)
    for _ in range(-(-n_steps // venv.num_envs)):
        answers = teacher.act(observations, dones)
        actions = np.array(answers, dtype=float).reshape(venv.num_envs, -1)
        if actions.shape[1] != len(head.low) or not np.isfinite(actions).all():
            raise ValueError(f"`controller` returned {answers[0]!r}. It must return a finite action of {space}.")
        actions = np.clip(actions, head.low, head.high)
        inputs.append(encoding.encode(policy.observation_space, observations))
        targets.append(actions)
        detours = rng.uniform(head.low, head.high, actions.shape)
        taken = np.where(
            rng.random((venv.num_envs, 1)) < _DETOURS, detours if head.kind == SQUASH else detours.round(), actions
        )
        observations, _, dones, _ = venv.step(decode(taken.reshape(-1, *(space.shape or ()))))
    return np.vstack(inputs), np.vstack(targets)


def _mismatch(head: Head, outputs: torch.Tensor, actions: np.ndarray) -> Any:
    if head.kind == CHOOSE:
        groups = outputs.split(head.groups, dim=1)
        return sum(map(functional.cross_entropy, groups, torch.as_tensor(actions - head.low).long().T, strict=True))
    share = torch.as_tensor((actions - head.low) / np.maximum(head.high - head.low, 1e-30), dtype=torch.float32)
    if head.kind == SQUASH:
        # Relative to the controller's own activity, which may be a sliver of the range.
        return functional.mse_loss(outputs.tanh(), 2 * share - 1) / (4 * share.var(dim=0).mean() + 1e-8)
    return functional.binary_cross_entropy_with_logits(outputs, share)
