"""The `stepped` back end: all slots of a vectorised env step together, and each plays one episode after another."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_signrl.checks import warn
from sb3_signrl.controllers import encoding
from sb3_signrl.controllers.base import Controller, Parameters
from sb3_signrl.controllers.tally import Moments, pool
from sb3_signrl.loop import statistics
from sb3_signrl.loop.layers import is_patched
from sb3_signrl.rollout import gate
from sb3_signrl.rollout.access import Access
from sb3_signrl.rollout.base import Backend, Episodes, Jobs, Rules, dealing_order
from sb3_signrl.rollout.vector import Endings, GymVecEnv
from sb3_signrl.rollout.vector_slots import Slots

_TYPICAL_RUN = 4  # By this one, the search has settled on its number of episodes.
_MOSTLY_IDLE = 4  # Slots for each episode.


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
        self.pool_gate = access.vector.pool_gate if access.vector else None
        access.call_all("set_gate", True)
        # VecNormalize's statistics are updated from the tallies, which must then be of what it sees.
        self.raw_space = (
            self.normalizer.venv.observation_space if self.normalizer and self.normalizer.norm_obs else None
        )
        self.n_tallied = len(encoding.measured_inputs(self.raw_space)) if self.raw_space else controller.n_inputs
        self._n_runs = 0

    def run(self, parameters: Parameters, jobs: Jobs) -> Episodes:
        n_slots = self.venv.num_envs
        self._warn_of_idle_slots(len(jobs.seeds), len(parameters.weights))
        n_raw = self.n_tallied if self.raw_space else None
        slots = Slots(n_slots, self.controller, parameters, jobs, self.rules, n_raw)
        seeds = jobs.seeds
        waiting = dealing_order(seeds)
        if self.pool_gate:
            seeds = self.pool_gate.numbers(seeds)
            waiting = waiting[seeds[waiting].argsort(kind="stable")]
        while len(waiting):
            # Only a reset of all slots can end an episode at a horizon, so those episodes start together.
            queues = self._deal(waiting[:n_slots] if self.rules.horizon else waiting, seeds)
            slots.begin(queues)
            self._play(slots)
            waiting = waiting[slots.episodes.lengths[waiting] == 0]
        return slots.episodes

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

    def _warn_of_idle_slots(self, n_jobs: int, n_controllers: int) -> None:
        n_slots = self.venv.num_envs
        self._n_runs += 1
        if self._n_runs == _TYPICAL_RUN and n_slots > _MOSTLY_IDLE * n_jobs and not self.pool_gate:
            warn(
                f"`env` steps all of its {n_slots:,} slots, but a generation has only {n_jobs} episodes. Use fewer "
                f"slots, or fill them with n_eval_episodes={n_slots // (n_controllers + 3)} and train for more steps."
            )

    def _deal(self, jobs: np.ndarray, seeds: np.ndarray) -> list[Iterator[int]]:
        """Seed the coming reset, and return each slot's jobs."""
        n_slots = self.venv.num_envs
        seed = int(seeds[jobs[0]])
        self.venv.seed(seed)
        if not (self.access.workers or self.pool_gate):
            return [iter(jobs.tolist())] * n_slots
        # A gate must know its next seed before its episode ends, so each slot's jobs are fixed beforehand.
        hands = [jobs[slot::n_slots] for slot in range(n_slots)]
        self.venv.set_options({gate.SEEDS: {seed + slot: seeds[hand].tolist() for slot, hand in enumerate(hands)}})
        return [iter(hand.tolist()) for hand in hands]

    def _play(self, slots: Slots) -> None:
        """From a reset, until no slot has a job."""
        n_slots = self.venv.num_envs
        space = self.controller.observation_space
        is_box = isinstance(space, spaces.Box)
        inputs = slots.observations.reshape(n_slots, *space.shape) if is_box else slots.observations  # type: ignore[misc]
        actions = slots.actions.reshape(n_slots, *(self.controller.action_space.shape or ()))
        decode = encoding.decoder(self.controller.action_space)
        vector = self.access.vector
        is_direct = type(self.venv) is GymVecEnv and not is_patched(self.venv) and not self.on_step
        step = vector.advance if vector and is_direct else self._step
        with self._normalizer_held():
            observations = self.venv.reset()
        while True:
            self.rules.check_time()
            inputs[...] = observations if is_box else encoding.encode(space, observations)
            if self.normalizer and self.raw_space:
                slots.raw[...] = encoding.encode(self.raw_space, self.normalizer.old_obs)
            if not slots.act():
                return
            observations, slots.rewards[...], endings = step(decode(actions), slots.wanted)
            slots.score(endings, vector.resetting if vector else {})

    def _step(self, actions: np.ndarray, wanted: np.ndarray) -> tuple[Any, Any, Endings]:
        """As `GymVecEnv.advance`, but through SB3's wrappers and past the callback."""
        with self._normalizer_held():
            observations, rewards, dones, infos = self.venv.step(actions)
        if self.on_step:
            self.on_step(
                {
                    "new_obs": observations,
                    "actions": actions,
                    "clipped_actions": actions,
                    "rewards": rewards,
                    "dones": dones,
                    "infos": infos,
                }
            )
        # DummyVecEnv rounds rewards to float32 and SubprocVecEnv does not. Rounding both makes them agree.
        scored = rewards.astype(rewards.dtype if self.access.vector else np.float32)
        return observations, scored, {slot: infos[slot] for slot in np.logical_and(dones, wanted).nonzero()[0].tolist()}

    def _normalizer_held(self) -> contextlib.AbstractContextManager[None]:
        """Particles are compared on true rewards and on statistics that stay put for the generation."""
        return statistics.held(self.normalizer) if self.normalizer else contextlib.nullcontext()
