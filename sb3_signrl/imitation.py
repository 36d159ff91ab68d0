"""Fits a policy to an existing controller, as a start for the swarm."""

from typing import Any

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv
from torch.nn import functional

from sb3_signrl import encoding
from sb3_signrl.forward import CHOOSE, SQUASH, Architecture
from sb3_signrl.policies import MlpPolicy
from signrl_envs.ranges import check_count

_DETOURS = 0.1  # The share of random actions, which show how the controller recovers.


def imitate(policy: MlpPolicy, venv: VecEnv, controller: Any, n_steps: int, measured: np.ndarray, seed: int) -> None:
    """:param measured: The inputs whose normalisation is to be fitted too."""
    check_count("n_steps", n_steps, lowest=2)
    if not (callable(controller) or hasattr(controller, "predict")):
        raise ValueError(
            f"`controller` is {controller!r}. Give a function from observation to action, or an SB3 model."
        )
    net = policy.lower()[0].architecture
    inputs, targets = _watch(policy, venv, controller, n_steps, np.random.default_rng(seed))

    own = policy.lower()[1]
    spread = inputs.std(axis=0)
    own.mean[0, measured] = inputs.mean(axis=0)[measured]
    # A wide scale keeps the hidden units nearly linear, so the fit holds beyond what was seen.
    own.gain[0, measured] = np.divide(0.5, spread, out=np.zeros_like(spread), where=spread > 0)[measured]
    normalised = torch.as_tensor((inputs - own.mean) * own.gain, dtype=torch.float32)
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
        value = _mismatch(net, policy.outputs(normalised), targets) + decay
        value.backward()
        return value

    optimizer.step(loss)
    optimizer.zero_grad()


def _watch(
    policy: MlpPolicy, venv: VecEnv, controller: Any, n_steps: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Encoded observations, and what the controller does at each."""
    net, space = policy.lower()[0].architecture, policy.action_space
    inputs, targets, decode = [], [], encoding.decoder(space)
    venv.seed(int(rng.integers(2**31)))
    observations: Any = venv.reset()
    for _ in range(-(-n_steps // venv.num_envs)):
        if hasattr(controller, "predict"):
            answers = controller.predict(observations, deterministic=True)[0]
        elif isinstance(observations, dict):
            answers = [controller({k: v[slot] for k, v in observations.items()}) for slot in range(venv.num_envs)]
        else:
            answers = [controller(observation) for observation in observations]
        actions = np.array(answers, dtype=float).reshape(venv.num_envs, -1)
        if actions.shape[1] != len(net.low) or not np.isfinite(actions).all():
            raise ValueError(f"`controller` returned {answers[0]!r}. It must return a finite action of {space}.")
        actions = np.clip(actions, net.low, net.high)
        inputs.append(encoding.encode(policy.observation_space, observations))
        targets.append(actions)
        detours = rng.uniform(net.low, net.high, actions.shape)
        taken = np.where(
            rng.random((venv.num_envs, 1)) < _DETOURS, detours if net.head == SQUASH else detours.round(), actions
        )
        observations = venv.step(decode(taken.reshape(-1, *(space.shape or ()))))[0]
    return np.vstack(inputs), np.vstack(targets)


def _mismatch(net: Architecture, outputs: torch.Tensor, actions: np.ndarray) -> Any:
    if net.head == CHOOSE:
        groups = outputs.split((net.high - net.low + 1).astype(int).tolist(), dim=1)
        return sum(map(functional.cross_entropy, groups, torch.as_tensor(actions - net.low).long().T, strict=True))
    share = torch.as_tensor((actions - net.low) / np.maximum(net.high - net.low, 1e-30), dtype=torch.float32)
    if net.head == SQUASH:
        # Relative to the controller's own activity, which may be a sliver of the range.
        return functional.mse_loss(outputs.tanh(), 2 * share - 1) / (4 * share.var(dim=0).mean() + 1e-8)
    return functional.binary_cross_entropy_with_logits(outputs, share)
