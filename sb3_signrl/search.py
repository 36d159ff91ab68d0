"""One generation of SIGNRL: which controllers play which episodes, and what follows from the results."""

import io
import math
from typing import Any, NamedTuple

import numpy as np

from sb3_signrl import encoding
from sb3_signrl.checks import check_memory
from sb3_signrl.genome import Genome, decode
from sb3_signrl.network import Controllers
from sb3_signrl.policies import MlpPolicy
from sb3_signrl.rollout.base import Episodes
from sb3_signrl.settings import Settings
from sb3_signrl.swarm import START, START_VELOCITY, Swarm, SwarmState, uniform
from sb3_signrl.tally import Moments, first_observations, pool
from signrl_envs.jit import jit
from signrl_envs.noise import bits

WIDE = 1.7  # The standard deviation of the first positions.
SURVEY = 8  # Episodes that measure the observations before the first generation.
STEPS_PER_AGE = 3.0  # Each particle is scored on this many more steps with every generation...
MOST_EPISODES = 16  # ...up to this many episodes.
SMOOTHING = 0.025  # The challenger is the mean leader over about this share of the generations so far.
MEMORY = 0.7  # The share of a challenger's deficit that is carried to the next generation.
WARM_AGE = 100
FIRST_REACH, REACH = 4.0, 1.2  # How far an episode counts, in deviations of the starts and later in spreads.
_SEEDS = 16  # The stream of random numbers, after the swarm's own.


class SearchState(NamedTuple):
    """All that training has learned. It is replaced whole after each generation."""

    swarm: SwarmState
    genome: Genome
    moments: Moments  # Of all observations so far.
    spread: np.ndarray  # The widest that their standard deviation has been.
    mean: np.ndarray
    gain: np.ndarray
    frozen: bool  # Whether mean and gain stay as they are.
    challenger: np.ndarray
    champion: Controllers
    lead: float  # The challenger's, over the champion.
    episode_length: float
    starts_repeat: bool  # False once equal seeds have given different starts.
    steps: int

    def to_bytes(self) -> bytes:
        """An .npz archive, so that opening a saved search depends on no class of ours."""
        arrays: dict[str, Any] = {}
        for name, value in self._asdict().items():
            is_group = isinstance(value, tuple)
            arrays |= {f"{name}.{k}": v for k, v in value._asdict().items()} if is_group else {name: value}
        np.savez(stream := io.BytesIO(), **arrays)
        return stream.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "SearchState":
        arrays = {name: a.item() if a.ndim == 0 else a for name, a in np.load(io.BytesIO(data)).items()}
        groups: dict[str, Any] = {"swarm": SwarmState, "genome": Genome, "moments": Moments, "champion": Controllers}
        built = {name: kind(*(arrays[f"{name}.{field}"] for field in kind._fields)) for name, kind in groups.items()}
        return cls(**{name: built[name] if name in built else arrays[name] for name in cls._fields})


class Trial(NamedTuple):
    """Episode k is played by controllers[which[k]] from seeds[k]. Each controller's episodes are adjacent."""

    controllers: Controllers
    which: np.ndarray
    seeds: np.ndarray


class Search:
    """
    :param normalize: Whether to fit the policy's normaliser. Not under VecNormalize, which has its own.
    """

    def __init__(self, settings: Settings, policy: MlpPolicy, normalize: bool) -> None:
        self.settings, self.policy = settings, policy
        s, self.net = settings, policy.lower()[0].architecture
        centred = s.centre_outputs and not policy.torch_only()
        self.genome = Genome.of(policy, s.initial_weights != "wide", s.adapt_gains, centred)
        self.swarm = Swarm(
            s.inertia, s.cognitive, s.social, s.turbulence, s.blend_leader, s.rescore, len(self.genome.rate)
        )
        self.measured = encoding.measured_inputs(policy.observation_space) & (normalize and s.normalize_observations)
        self._normalizes = bool(self.measured.any())
        # About sixteen copies of the positions exist while the swarm moves, and each episode has a tally.
        per_particle = 64 * self.genome.n_coordinates + (s.n_eval_episodes or MOST_EPISODES) * (
            200 + 48 * len(self.measured)
        )
        what = f"`n_particles`={s.n_particles:,} with {len(self.genome.origin):,} weights"
        check_memory(s.n_particles * per_particle, what, "Use fewer particles or episodes, or a smaller `net_arch`.")

    def start(self, key: int, warm: bool) -> SearchState:
        """A new search: from random weights, or if `warm` from the policy's own, whose statistics then stay."""
        current = self.policy.lower()[1].take([0])
        genome, shape = self.genome, (self.settings.n_particles, self.genome.n_coordinates)
        draws, velocity = uniform(key, 0, START, shape), np.zeros(shape, np.float32)
        position = (draws - 0.5) * math.sqrt(12)
        if warm:
            genome, centre = genome.around(self.net, current.weights[0])
            position[:, len(genome.origin) :] *= 0.25
            position[0] = 0.0
            position += centre
        elif self.settings.initial_weights == "unit_interval":
            genome = genome._replace(unit=np.ones_like(genome.unit))
            position, velocity = draws, uniform(key, 0, START_VELOCITY, shape)
        elif self.settings.initial_weights == "wide":
            position *= WIDE
        else:  # Glorot's rule is for matrices. Biases start at zero.
            is_matrix = np.concatenate([np.full(p.numel(), p.ndim > 1) for p in self.policy.parameters()])
            position[:, : len(is_matrix)] *= is_matrix
        if not warm:
            decode(genome, self.net, position[:1], current.weights)
        swarm, zeros = Swarm.start(key, position, velocity, WARM_AGE if warm else 0), np.zeros(len(self.measured))
        mean, gain = current.mean[0], current.gain[0]
        return SearchState(
            swarm,
            genome,
            Moments(0.0, zeros, zeros),
            zeros,
            mean,
            gain,
            warm,
            position[0],
            current,
            0.0,
            math.inf,
            True,
            0,
        )

    def fits(self, state: SearchState) -> bool:
        shape = (self.settings.n_particles, self.genome.n_coordinates)
        return state.swarm.position.shape == shape and state.genome.centred == self.genome.centred

    def is_survey(self, state: SearchState) -> bool:
        return self._normalizes and not state.frozen and state.moments.n == 0 and state.swarm.generation == 0

    def ask(self, state: SearchState) -> Trial:
        swarm, survey = state.swarm, self.is_survey(state)
        positions = swarm.position[:SURVEY] if survey else self.swarm.ask(swarm)
        contest = self.settings.selection == "champion" and not survey
        n = len(positions) + 2 * contest
        controllers = Controllers(
            np.empty((n, len(state.genome.origin)), np.float32), *np.empty((2, n, len(state.mean)))
        )
        decode(state.genome, self.net, positions, controllers.weights)
        # The survey is blind, so that nothing depends on the observations' units.
        controllers.mean[:], controllers.gain[:] = state.mean, state.gain * ~self.measured if survey else state.gain
        if contest:
            decode(state.genome, self.net, state.challenger[None], controllers.weights[-2:])
            controllers.weights[-1:], controllers.mean[-1:], controllers.gain[-1:] = state.champion
        n_episodes, common = (1, False) if survey else (self.n_episodes(state), self.settings.common_starts)
        return Trial(controllers, *_deal(swarm.key + _SEEDS + survey, swarm.generation, n, n_episodes, bool(common)))

    def n_episodes(self, state: SearchState) -> int:
        """Early gains are large and easy to see. Later ones need more episodes to stand out from luck."""
        if self.settings.n_eval_episodes:
            return self.settings.n_eval_episodes
        fewest = 8 if self.settings.risk != "mean" else 1 if state.starts_repeat else 3
        return min(fewest + int(STEPS_PER_AGE * state.swarm.age / state.episode_length), MOST_EPISODES)

    def scores(self, trial: Trial, episodes: Episodes) -> np.ndarray:
        """One number for each controller, which is -inf if any of its returns is not finite."""
        returns, risk = episodes.returns.reshape(len(trial.controllers.weights), -1), self.settings.risk
        with np.errstate(invalid="ignore", over="ignore"):
            means = returns.sum(axis=1) / returns.shape[1]
            sound = np.isfinite(means)
            if risk != "mean":
                tail = 1 if risk == "worst" else math.ceil(float(risk) * returns.shape[1])
                means = np.sort(returns, axis=1)[:, :tail].mean(axis=1)
        return np.where(sound, means, -np.inf)

    def tell(self, state: SearchState, trial: Trial, episodes: Episodes) -> SearchState:
        scores, steps = self.scores(trial, episodes), int(episodes.lengths.sum())
        best = int(scores.argmax())
        changes: dict[str, Any] = {"steps": state.steps + steps, "episode_length": max(steps / len(trial.seeds), 1.0)}
        if self._normalizes and not state.frozen:
            changes |= self._normalizer(state, episodes)
        if self.is_survey(state):
            if changes["moments"].n == 0:  # Blind play may fail where sighted play does not: take what was seen.
                changes |= self._normalizer(state, episodes._replace(returns=np.zeros(len(scores))))
            if changes["moments"].n > 0:
                return state._replace(**changes)
        if scores[best] == -np.inf:
            raise ValueError(
                "Every particle met a NaN or infinite reward, observation or action, so none can be ranked. "
                "Check the env with stable_baselines3.common.env_checker.check_env, or wrap it in VecCheckNan."
            )
        if self.settings.common_starts and state.starts_repeat and episodes.infos is not None:
            changes["starts_repeat"] = _starts_repeat(episodes, len(scores))

        contest = self.settings.selection == "champion"
        swarm = self.swarm.tell(state.swarm, scores[:-2] if contest else scores)
        challenger = state.challenger + (swarm.leader - state.challenger) / (1 + SMOOTHING * state.swarm.age)
        if not contest:
            position = challenger if self.settings.selection == "leader" else _most_consistent(swarm)
            changes["champion"] = champion = trial.controllers.take([0])
            decode(state.genome, self.net, position[None], champion.weights)
        elif state.swarm.age == 0 or scores[-1] == -np.inf:
            changes |= {"champion": trial.controllers.take([best]), "lead": 0.0}
        elif scores[-2] > -np.inf:
            # They met the same fresh episodes, and neither was picked for its luck on them.
            changes["lead"] = lead = MEMORY * state.lead + float(scores[-2] - scores[-1])
            if lead >= 0:
                changes |= {"champion": trial.controllers.take([-2]), "lead": 0.0}
        return state._replace(swarm=swarm, challenger=challenger, **changes)

    def _normalizer(self, state: SearchState, episodes: Episodes) -> dict[str, Any]:
        earlier, reach = state.moments, REACH * state.spread
        if earlier.n == 0:
            starts = np.nan_to_num(first_observations(episodes.tallies), posinf=0, neginf=0)
            earlier = earlier._replace(mean=starts[0] + (starts - starts[0]).mean(axis=0))
            reach = FIRST_REACH * (starts - starts[0]).std(axis=0) * self.measured
        moments = pool(episodes.tallies, episodes.returns, earlier, reach)
        # A better controller sees narrower observations. A scale that followed would raise its gain until it chattered.
        spread, mean, gain = state.spread.copy(), state.mean.copy(), state.gain.copy()
        _fit_normalizer(moments, self.measured, spread, mean, gain)
        return {"moments": moments, "spread": spread, "mean": mean, "gain": gain}


@jit
def _fit_normalizer(
    moments: Moments, measured: np.ndarray, spread: np.ndarray, mean: np.ndarray, gain: np.ndarray
) -> None:
    for i in range(len(measured)):
        if measured[i]:
            mean[i], spread[i] = moments.mean[i], max(spread[i], math.sqrt(moments.variance[i]))
            gain[i] = 1 / spread[i] if spread[i] > 1e-12 * abs(mean[i]) else 0.0  # A constant is ignored.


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
