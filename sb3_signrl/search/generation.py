"""One generation of SIGNRL: which controllers play which episodes, and what follows from the results."""

import math
from typing import NamedTuple

import numpy as np

from sb3_signrl.checks import check_memory
from sb3_signrl.controllers import encoding
from sb3_signrl.controllers.base import Lowered, Parameters
from sb3_signrl.controllers.tally import first_observations
from sb3_signrl.rollout.base import Episodes
from sb3_signrl.search import restarts
from sb3_signrl.search.contest import CHALLENGER, CHAMPION, LEADER, Contest
from sb3_signrl.search.genome import Genome
from sb3_signrl.search.normalizer import Normalizer
from sb3_signrl.search.settings import Settings
from sb3_signrl.search.state import Attempt, SearchState
from sb3_signrl.search.swarm import START, START_VELOCITY, Swarm, SwarmState, uniform
from signrl_envs.compiling.jit import jit
from signrl_envs.simulation.noise import bits

WIDE = 1.0  # The standard deviation of the first positions.
SURVEY = 8  # Episodes that measure the observations before the first generation.
STEPS_PER_AGE = 2.0  # Each particle is scored on this many more steps with every generation...
MOST_EPISODES = 16  # ...up to this many episodes.
WARM_AGE = 100
_SEEDS = 16  # The stream of random numbers, after the swarm's own.


class Trial(NamedTuple):
    """Episode k is played by controllers[which[k]] from seeds[k]. Each controller's episodes are adjacent."""

    parameters: Parameters
    which: np.ndarray
    seeds: np.ndarray


class Search:
    """
    :param normalize: Whether to fit the policy's normaliser. Not under VecNormalize, which has its own.
    """

    def __init__(self, settings: Settings, policy: Lowered, normalize: bool) -> None:
        self.settings = s = settings
        self.controller, self.current = policy
        self.tensors = self.controller.tensors(glorot=s.initial_weights != "wide")
        self.genome = Genome.of(self.tensors, s.adapt_gains, s.centre_outputs and not self.controller.python_only)
        self.swarm = Swarm(s, len(self.genome.rate))
        self.measured = encoding.measured_inputs(self.controller.observation_space) & (
            normalize and s.normalize_observations
        )
        self._normalizes, self._contest = bool(self.measured.any()), s.selection == "champion"
        # VecNormalize's statistics would follow a scout, and change what the champion does.
        self._restarts = s.restarts and self._contest and normalize
        # About twenty copies of the positions exist while a swarm moves, and each episode has a tally.
        per_particle = 80 * self.genome.n_coordinates + (s.n_eval_episodes or MOST_EPISODES) * (
            200 + 48 * len(self.measured)
        )
        what = f"`n_particles`={s.n_particles:,} with {len(self.genome.origin):,} weights"
        check_memory(s.n_particles * per_particle, what, "Use fewer particles or episodes, or a smaller `net_arch`.")

    def start(self, key: int, warm: bool) -> SearchState:
        """A new search: from random weights, or if `warm` from the policy's own, whose statistics then stay."""
        attempt, champion = self._attempt(key, warm), self.current.take([0])
        if not warm:
            attempt.genome.decode(self.controller, attempt.swarm.position[:1], champion.weights)
        return SearchState(attempt, Contest.won_by(champion))

    def _attempt(self, key: int, warm: bool = False) -> Attempt:
        current = self.current.take([0])
        genome, shape = self.genome, (self.settings.n_particles, self.genome.n_coordinates)
        draws, velocity = uniform(key, 0, START, shape), np.zeros(shape, np.float32)
        position = (draws - 0.5) * math.sqrt(12)
        if warm:
            genome, centre = genome.around(self.controller, current.weights[0])
            position[:, len(genome.origin) :] *= 0.25
            position[0] = 0.0
            position += centre
        elif self.settings.initial_weights == "unit_interval":
            genome = genome._replace(unit=np.ones_like(genome.unit))
            position, velocity = draws, uniform(key, 0, START_VELOCITY, shape)
        elif self.settings.initial_weights == "wide":
            position *= WIDE
        else:  # Glorot's rule is for matrices. Biases start at zero.
            is_matrix = np.concatenate([np.full(tensor.origin.size, tensor.is_matrix) for tensor in self.tensors])
            position[:, : len(is_matrix)] *= is_matrix
        swarm = Swarm.start(key, position, velocity, WARM_AGE if warm else 0)
        return Attempt(swarm, genome, Normalizer.unfitted(current.mean[0], current.input_scale[0]), warm, math.inf)

    def fits(self, state: SearchState) -> bool:
        shape = (self.settings.n_particles, self.genome.n_coordinates)
        return state.main.swarm.position.shape == shape and state.main.genome.centred == self.genome.centred

    def is_survey(self, attempt: Attempt) -> bool:
        unmeasured = attempt.swarm.generation == 0 and attempt.normalizer.moments.n == 0
        return unmeasured and self._normalizes and not attempt.frozen

    def ask(self, state: SearchState) -> Trial:
        """The particles play, and in a contest their leader, the challenger and the champion too."""
        attempt = state.active
        swarm, normalizer, survey = attempt.swarm, attempt.normalizer, self.is_survey(attempt)
        positions = swarm.position[:SURVEY] if survey else self.swarm.ask(swarm)
        contest = self._contest and not survey
        if contest:
            positions = np.concatenate((positions, swarm.leader[None]))
        n = len(positions) + 2 * contest
        parameters = Parameters(
            np.empty((n, len(attempt.genome.origin)), np.float32), *np.empty((2, n, len(self.measured)))
        )
        attempt.genome.decode(self.controller, positions, parameters.weights)
        # The survey is blind, so that nothing depends on the observations' units.
        parameters.mean[:] = normalizer.mean
        parameters.input_scale[:] = normalizer.gain * ~self.measured if survey else normalizer.gain
        if contest:
            parameters.put(CHALLENGER, state.contest.challenger)
            parameters.put(CHAMPION, state.contest.champion)
        n_episodes, common = (1, False) if survey else (self.n_episodes(state), self.settings.common_starts)
        return Trial(parameters, *_deal(swarm.key + _SEEDS + survey, swarm.generation, n, n_episodes, bool(common)))

    def n_episodes(self, state: SearchState) -> int:
        """Early gains are large and easy to see. Later ones need more episodes to stand out from luck."""
        if self.settings.n_eval_episodes:
            return self.settings.n_eval_episodes
        fewest, attempt = 8 if self.settings.risk != "mean" else 1 if state.starts_repeat else 3, state.active
        return min(fewest + int(STEPS_PER_AGE * attempt.swarm.age / attempt.episode_length), MOST_EPISODES)

    def scores(self, trial: Trial, episodes: Episodes) -> np.ndarray:
        """One number for each controller, which is -inf if any of its returns is not finite."""
        returns, risk = episodes.returns.reshape(len(trial.parameters.weights), -1), self.settings.risk
        with np.errstate(invalid="ignore", over="ignore"):
            means = returns.sum(axis=1) / returns.shape[1]
            sound = np.isfinite(means)
            if risk != "mean":
                tail = 1 if risk == "worst" else math.ceil(float(risk) * returns.shape[1])
                means = np.sort(returns, axis=1)[:, :tail].mean(axis=1)
        return np.where(sound, means, -np.inf)

    def follow(self, state: SearchState, policy: Parameters) -> SearchState:
        """Start anew from the policy if someone has set its weights, or changed the shape of the swarm."""
        edited = any(a.tobytes() != b.tobytes() for a, b in zip(policy, state.champion, strict=True))
        if edited and not all(np.isfinite(array).all() for array in policy):
            raise ValueError("The policy's parameters hold NaN or infinity. Give `set_parameters` finite ones.")
        if not edited and self.fits(state):
            return state
        self.current = policy
        swarm = state.main.swarm
        return self.start(swarm.key + swarm.generation, edited or swarm.age > 0)._replace(steps=state.steps)

    def figures(self, before: SearchState, after: SearchState, trial: Trial, episodes: Episodes) -> dict[str, float]:
        """For the log of a generation."""
        scores = self.scores(trial, episodes)
        particles = scores[: self.settings.n_particles]
        figures = {
            "best_return": float(particles.max()),
            "mean_return": float(particles[np.isfinite(particles)].mean()),
            "best_average_return": float(after.main.swarm.average_return.max()),
            "diversity": float(np.sqrt(trial.parameters.weights[: len(particles)].var(axis=0).mean())),
            "episodes": len(trial.seeds) // len(scores),
        }
        if self._contest:
            figures |= {"champion_return": float(scores[CHAMPION]), "scouting": int(before.scouting)}
        return figures

    def played_by_policy(self, trial: Trial, episodes: Episodes) -> np.ndarray:
        """Which episodes were the champion's, or where there is none the best particle's."""
        n = len(trial.parameters.weights)
        return trial.which == (n + CHAMPION if self._contest else self.scores(trial, episodes).argmax())

    def tell(self, before: SearchState, trial: Trial, episodes: Episodes) -> tuple[SearchState, bool]:
        """The next state, and whether these episodes were a generation rather than a survey."""
        scores, steps = self.scores(trial, episodes), int(episodes.lengths.sum())
        state, attempt = before._replace(steps=before.steps + steps), self._observe(before.active, episodes, steps)
        if self.is_survey(before.active) and not self.is_survey(attempt):
            return state._replace(scout=attempt) if before.scouting else state._replace(main=attempt), False

        returns = scores[:LEADER] if self._contest else scores
        if self.is_survey(attempt) or returns.max() == -np.inf:
            if before.scouting:
                return restarts.after_scout(state, None), False
            raise ValueError(
                "Every particle met a NaN or infinite reward, observation or action, so none can be ranked. "
                "Check the env with stable_baselines3.common.env_checker.check_env, or wrap it in VecCheckNan."
            )
        if self.settings.common_starts and state.starts_repeat and episodes.infos is not None:
            state = state._replace(starts_repeat=_starts_repeat(episodes, len(scores)))
        age, progress = attempt.swarm.age, attempt.progress
        if self._contest:
            progress = progress.after(returns, float(scores[LEADER]), steps, age)
        swarm = self.swarm.tell(attempt.swarm, returns, progress.heat if self.settings.cooling else 1.0)
        attempt = attempt._replace(swarm=swarm, progress=progress)
        if before.scouting:
            return restarts.after_scout(state, attempt), True
        if self._contest:
            contest = state.contest.after(trial.parameters, scores, age, progress.margin)
        else:
            contest = Contest.won_by(self._untested_choice(attempt, trial))
        state = state._replace(main=attempt, contest=contest)
        return restarts.after_main(state, steps, self._attempt) if self._restarts else state._replace(scout=None), True

    def _observe(self, attempt: Attempt, episodes: Episodes, steps: int) -> Attempt:
        normalizer, n = attempt.normalizer, len(episodes.returns)
        if self._normalizes and not attempt.frozen:
            normalizer = normalizer.fit(episodes, self.measured)
            if normalizer.moments.n == 0:  # Blind play may fail where sighted play does not: take what was seen.
                normalizer = attempt.normalizer.fit(episodes._replace(returns=np.zeros(n)), self.measured)
        return attempt._replace(normalizer=normalizer, episode_length=max(steps / n, 1.0))

    def _untested_choice(self, attempt: Attempt, trial: Trial) -> Parameters:
        swarm, chosen = attempt.swarm, trial.parameters.take([0])
        position = swarm.leader if self.settings.selection == "leader" else _most_consistent(swarm)
        attempt.genome.decode(self.controller, position[None], chosen.weights)
        return chosen


@jit
def _deal(
    key: int, generation: int, n_controllers: int, n_episodes: int, common: bool
) -> tuple[np.ndarray, np.ndarray]:
    which, seeds = np.empty(n_controllers * n_episodes, np.int64), np.empty(n_controllers * n_episodes, np.int64)
    for k in range(len(seeds)):
        # 31 bits, which every env's generator accepts.
        which[k], seeds[k] = k // n_episodes, bits(key, generation, k % n_episodes if common else k) >> np.uint64(33)
    return which, seeds


def _starts_repeat(episodes: Episodes, n_controllers: int) -> bool:
    starts = first_observations(episodes.tallies)
    starts = np.nan_to_num(starts).reshape(n_controllers, -1)
    return bool((starts == starts[0]).all())


def _most_consistent(swarm: SwarmState) -> np.ndarray:
    """Eq. 9: the personal best of the particle with the highest average return."""
    return swarm.best_position[np.lexsort((swarm.best_return, swarm.average_return))[-1]]
