"""The `stepped` back end: ordinary `VecEnv.step`, in waves of one episode for each slot."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_signrl.controllers import encoding
from sb3_signrl.controllers.base import Controller, Parameters
from sb3_signrl.controllers.tally import Moments, count_steps, empty_tallies, pool
from sb3_signrl.loop import statistics
from sb3_signrl.rollout import gate
from sb3_signrl.rollout.access import Access
from sb3_signrl.rollout.base import Backend, Episodes, Jobs, Rules, dealing_order, logged_part


class SteppedBackend(Backend):
    """
    :param on_step: Receives the variables of each real step, under A2C's names.
    """

    name = "stepped"

    def __init__(
        self, access: Access, controller: Controller, rules: Rules, on_step: Callable[[dict[str, Any]], None] | None
    ) -> None:
        self.access = access
        self.venv = access.venv
        self.controller = controller
        self.rules = rules
        self.on_step = on_step
        self.normalizer = unwrap_vec_normalize(self.venv)
        access.call_all("set_gate", True)
        # VecNormalize's statistics are updated from the tallies, which must then be of what it sees.
        self.raw_space = (
            self.normalizer.venv.observation_space if self.normalizer and self.normalizer.norm_obs else None
        )
        self.n_tallied = len(encoding.measured_inputs(self.raw_space)) if self.raw_space else controller.n_inputs

    def run(self, parameters: Parameters, jobs: Jobs) -> Episodes:
        which, seeds, marks = jobs
        n = len(seeds)
        tallies = empty_tallies(marks, self.n_tallied, self.controller.n_memory)
        episodes = Episodes(np.zeros(n), np.zeros(n), tallies, [{} for _ in range(n)])
        order = dealing_order(seeds)
        for first in range(0, n, self.venv.num_envs):
            self._wave(parameters, which, seeds, order[first : first + self.venv.num_envs], episodes)
        return episodes

    def commit(self, episodes: Episodes) -> None:
        if not (self.normalizer and self.raw_space and self.normalizer.training):
            return
        zeros = np.zeros(self.n_tallied)
        n, mean, variance = pool(episodes.tallies, episodes.returns, Moments(0.0, zeros, zeros), reach=zeros)
        running = self.normalizer.obs_rms
        for key, part, place in encoding.parts(self.raw_space):
            rms = running.get(key) if isinstance(running, dict) else running
            if rms is not None and n:
                rms.update_from_moments(mean[place].reshape(part.shape), variance[place].reshape(part.shape), n)

    def _wave(
        self, parameters: Parameters, which: np.ndarray, seeds: np.ndarray, jobs: np.ndarray, episodes: Episodes
    ) -> None:
        venv = self.venv
        controller = self.controller
        decode = encoding.decoder(controller.action_space)
        shape = (venv.num_envs, *(controller.action_space.shape or ()))
        if self.access.workers:
            waiting = [None] * (venv.num_envs - len(jobs))
            venv.set_options([{gate.SEED: seed} for seed in seeds[jobs].tolist() + waiting])
        else:
            venv.seed(int(seeds[jobs[0]]))
        with self._normalizer_held():
            observations = venv.reset()
        # A slot whose episode is over repeats its last action, and nothing of it is counted.
        actions = np.tile(np.clip(0.0, controller.head.low, controller.head.high), (venv.num_envs, 1))
        slots = np.arange(len(jobs))
        memories = np.zeros((len(jobs), controller.n_memory))
        discount = 1.0
        for _ in range(self.rules.max_steps):
            self.rules.check_time()
            inputs = encoding.encode(controller.observation_space, observations)[slots]
            memory = memories[slots]
            chosen, saturation = controller.act(parameters, inputs, memory, which[jobs])
            memories[slots] = memory
            if self.normalizer and self.raw_space:
                inputs = encoding.encode(self.raw_space, self.normalizer.old_obs)[slots]
            count_steps(episodes.tallies, jobs, inputs, memory, saturation)
            if not np.isfinite(inputs.sum() + chosen.sum()):
                sound = np.isfinite(inputs.sum(axis=1) + chosen.sum(axis=1))
                episodes.returns[jobs[~sound]] = episodes.totals[jobs[~sound]] = np.nan
                slots, jobs, chosen = slots[sound], jobs[sound], chosen[sound]
                if not len(slots):
                    return
            actions[slots] = chosen
            sent = decode(actions.reshape(shape))
            with self._normalizer_held():
                observations, rewards, dones, infos = venv.step(sent)
            # DummyVecEnv rounds rewards to float32 and SubprocVecEnv does not. Rounding both makes them agree.
            scored = rewards[slots].astype(np.float32).astype(float)
            episodes.returns[jobs] += discount * scored
            episodes.totals[jobs] += scored
            discount *= self.rules.gamma
            if self.on_step:
                self.on_step(
                    {
                        "new_obs": observations,
                        "actions": sent,
                        "clipped_actions": sent,
                        "rewards": rewards,
                        "dones": dones,
                        "infos": infos,
                    }
                )
            over = np.asarray(dones, dtype=bool)[slots]
            if over.any():
                for slot, job in zip(slots[over], jobs[over], strict=True):
                    terminal_reward = None if infos[slot].get("TimeLimit.truncated") else float(rewards[slot])
                    episodes.infos[job] = logged_part(infos[slot], terminal_reward)  # type: ignore[index]
                slots, jobs = slots[~over], jobs[~over]
                if not len(slots):
                    return
        self.rules.check_cut()

    def _normalizer_held(self) -> contextlib.AbstractContextManager[None]:
        """Particles are compared on true rewards and on statistics that stay put for the generation."""
        return statistics.held(self.normalizer) if self.normalizer else contextlib.nullcontext()
