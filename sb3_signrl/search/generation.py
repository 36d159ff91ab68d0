"""One generation of SIGNRL: which controllers play which episodes, and what follows from the results."""

import math

import numpy as np

from sb3_signrl.checks import check_memory
from sb3_signrl.controllers import encoding
from sb3_signrl.controllers.base import Lowered, Parameters
from sb3_signrl.controllers.tally import first_observations, samples
from sb3_signrl.rollout.base import Episodes
from sb3_signrl.search import contest, restarts, starts
from sb3_signrl.search.attempt import Attempt
from sb3_signrl.search.normalizer import Normalizer
from sb3_signrl.search.settings import Settings
from sb3_signrl.search.state import SearchState
from sb3_signrl.search.swarm import Swarm, SwarmState, median, new_key
from sb3_signrl.search.trial import BEST, LEADER, RANKING, RIVAL, SURVEY, Layout, Trial, deal, score

SURVEY_EPISODES = 8  # They measure the observations before the first generation.
SURVEY_STEPS = 12  # The latest step that they sample.
STEPS_PER_AGE = 2.0  # Each particle is scored on this many more steps with every generation...
MOST_EPISODES = 16  # ...up to this many episodes.
RISK_EPISODES = 8  # The fewest that have a tail.
UNCOMMON_EPISODES = 3  # The fewest where equal seeds give different starts.
HARD_EVERY = 3  # At most one episode is a hard start, for this many others.
WARM_MATCH = 100  # Given weights may be well tested, so it takes this many episodes to replace them.


class Search:
    """
    :param normalize: Whether to fit the policy's normaliser. Not under VecNormalize, which has its own.
    """

    def __init__(self, settings: Settings, policy: Lowered, normalize: bool) -> None:
        self.settings = s = settings
        self.controller, self.current = policy
        self.starts = starts.Starts(s, self.controller)
        self.swarm = Swarm(s, len(self.starts.genome.rate))
        self.measured = encoding.measured_inputs(self.controller.observation_space)
        self.measured &= normalize and s.normalize_observations
        self.has_contest = s.selection == "champion"
        self._normalizes = bool(self.measured.any())
        # VecNormalize's statistics would follow a scout, and change what the champion does.
        self._races = s.restarts and self.has_contest and normalize
        self._has_linear_start = bool(self.starts.law) and normalize and s.initial_weights in ("both", "linear")
        self._refines = self.starts.can_whiten and normalize and s.cooling
        # About twenty copies of the positions exist while a swarm moves, and each episode has a tally.
        per_episode = 200 + 64 * len(self.measured)
        per_particle = 80 * self.starts.shape[1] + (s.n_eval_episodes or MOST_EPISODES) * per_episode
        what = f"`n_particles`={s.n_particles:,} with {len(self.starts.genome.origin):,} weights"
        check_memory(s.n_particles * per_particle, what, "Use fewer particles or episodes, or a smaller `net_arch`.")

    def start(self, key: int, warm: bool) -> SearchState:
        """A new search: from random weights, or if `warm` from the policy's own, whose statistics then stay."""
        given = self.current.take([0])
        unfitted = Normalizer.unfitted(given.mean[0], given.input_scale[0])
        state = SearchState(
            self.starts.warm(key, given) if warm else self.starts.random(key, unfitted), unfitted, unfitted
        )
        return state if warm or self._normalizes else state._replace(main=self._attempt(state, key, 0))

    def _attempt(self, state: SearchState, key: int, number: int) -> Attempt:
        if self._has_linear_start and (number == 1 or self.settings.initial_weights == "linear"):
            attempt = self.starts.linear(key, state.early_survey)
        else:
            attempt = self.starts.random(key, state.survey, adapt_scales=number % 3 == 0)
        return attempt._replace(episode_length=state.main.episode_length)

    def follow(self, state: SearchState, policy: Parameters) -> SearchState:
        """Start anew from the policy if someone has set its weights, or changed the shape of the swarm."""
        edited = any(a.tobytes() != b.tobytes() for a, b in zip(policy, state.champion, strict=True))
        if edited and not all(np.isfinite(array).all() for array in policy):
            raise ValueError("The policy's parameters hold NaN or infinity. Give `set_parameters` finite ones.")
        main = state.main
        same_genome = bool(main.whitening) or main.genome.centred == self.starts.genome.centred
        if not edited and same_genome and main.swarm.position.shape == self.starts.shape:
            return state if self._races or state.scout is None else state._replace(scout=None)
        self.current = policy
        warm = edited or main.swarm.age > 0
        return self.start(main.swarm.key + main.swarm.generation, warm)._replace(steps=state.steps)

    def has_converged(self, state: SearchState) -> bool:
        return restarts.is_decided(state) if self._races and not state.main.warm else state.main.has_ended

    def is_survey(self, state: SearchState) -> bool:
        unmeasured = state.main.swarm.generation == 0 and state.survey.moments.n == 0
        return unmeasured and self._normalizes and not state.main.warm

    def ask(self, state: SearchState) -> Trial:
        attempt = state.active
        swarm = attempt.swarm
        if self.is_survey(state):
            parameters = attempt.decode(self.controller, swarm.position[:SURVEY_EPISODES])
            parameters.input_scale[:] *= ~self.measured  # It is blind, so that the observations' units do not matter.
            layout = Layout(len(parameters.weights), 1)
            jobs = deal(layout, swarm.key, SURVEY, 0, False, attempt.record.hard_seeds, 1.0)
            return Trial(parameters, jobs._replace(marks=np.linspace(SURVEY_STEPS, 1, layout.n_ranked).round()), layout)

        positions = self.swarm.ask(swarm)
        layout = Layout(len(positions), self.n_episodes(state))
        players = []
        if self.has_contest:
            positions = np.concatenate((positions, swarm.leader[None]))
            has_hard_start = bool(len(attempt.record.hard_seeds)) and not self.settings.n_eval_episodes
            has_hard_start &= swarm.generation % HARD_EVERY < layout.n_episodes
            if match_size := self._match_size(state):
                players = [attempt.record.best]
                if state.scout and state.scout.swarm.generation and not state.scouting:
                    players.append(state.scout.record.best)
            n_players = len(players) + bool(players)
            layout = Layout(len(positions), layout.n_episodes + has_hard_start, has_hard_start, n_players, match_size)
        parameters = attempt.decode(self.controller, positions, len(players))
        for row, player in enumerate(players, len(positions)):
            parameters.put(row, player)
        common = bool(self.settings.common_starts)
        length = min(attempt.episode_length, 1e6)
        jobs = deal(layout, swarm.key, RANKING, swarm.generation, common, attempt.record.hard_seeds, length)
        return Trial(parameters, jobs, layout)

    def n_episodes(self, state: SearchState) -> int:
        """Early gains are large and easy to see. Later ones need more episodes to stand out from luck."""
        if self.settings.n_eval_episodes:
            return self.settings.n_eval_episodes
        fewest = 1 if state.starts_repeat else UNCOMMON_EPISODES
        if self.settings.risk != "mean":
            fewest = RISK_EPISODES
        attempt = state.active
        return min(fewest + int(STEPS_PER_AGE * attempt.swarm.age / attempt.episode_length), MOST_EPISODES)

    @property
    def _block(self) -> int:
        """The episodes that make one score in a match."""
        return 1 if self.settings.risk == "mean" else RISK_EPISODES

    def _match_size(self, state: SearchState) -> int:
        """The champion's matches grow with all the steps, and a scout's with its own."""
        attempt = state.active
        record = attempt.record
        if attempt.swarm.generation == 0:
            return 0
        steps = record.steps if state.scouting else state.steps
        fewest = WARM_MATCH if attempt.warm else self.n_episodes(state)
        size = contest.match_size(steps, record.matched_at, attempt.episode_length, fewest)
        return math.ceil(size / self._block) * self._block

    def figures(self, before: SearchState, after: SearchState, trial: Trial, episodes: Episodes) -> dict[str, float]:
        """For the log of a generation."""
        particles = trial.layout.scores(episodes.returns, self.settings.risk)[: self.settings.n_particles]
        figures = {
            "best_return": float(particles.max()),
            "mean_return": float(particles[np.isfinite(particles)].mean()),
            "best_average_return": float(after.main.swarm.average_return.max()),
            "diversity": float(np.sqrt(trial.parameters.weights[: len(particles)].var(axis=0).mean())),
            "episodes": trial.layout.n_episodes,
        }
        if self.has_contest:
            figures |= {
                "scouting": int(before.scouting),
                "phase": int(after.main.phase),
                "step_size": after.main.step_size,
            }
            if math.isfinite(after.main.record.level):
                figures["champion_return"] = after.main.record.level
        return figures

    def played_by_policy(self, before: SearchState, trial: Trial, episodes: Episodes) -> np.ndarray | None:
        """Which episodes were the champion's, or where there is none the best particle's. None if it did not play."""
        layout = trial.layout
        if not self.has_contest:
            return trial.jobs.which == layout.scores(episodes.returns, self.settings.risk).argmax()
        return trial.jobs.which == layout.n_ranked if layout.n_players and not before.scouting else None

    def tell(self, before: SearchState, trial: Trial, episodes: Episodes) -> tuple[SearchState, bool]:
        """The next state, and whether these episodes were a generation rather than a survey."""
        layout = trial.layout
        steps = int(episodes.lengths.sum())
        state = before._replace(steps=before.steps + steps)
        if before.scouting:
            state = state._replace(scout_credit=state.scout_credit - steps)
        if self.is_survey(before):
            return self._after_survey(state, episodes), False
        scores = layout.scores(episodes.returns, self.settings.risk)
        if (scores[:-1] if self.has_contest else scores).max() == -np.inf:
            if before.scouting:
                return restarts.dropped(state), False
            raise ValueError(_UNRANKED)
        if self.settings.common_starts and state.starts_repeat and episodes.infos is not None:
            state = state._replace(starts_repeat=self._starts_repeat(layout, episodes))

        attempt = self._move(before.active, scores, episodes)
        if not self.has_contest:
            return state._replace(main=self._with_untested_best(attempt, trial)), True
        record = attempt.record._replace(steps=attempt.record.steps + steps)
        if before.active.swarm.generation == 0 and not attempt.warm:
            record = record._replace(best=trial.parameters.take([int(scores.argmax())]), first=median(scores))
        if layout.n_players:
            returns = layout.matched(episodes.returns)
            results = score(returns.reshape(layout.n_players, -1, self._block), self.settings.risk)
            record = record.after_match(trial.parameters.take([layout.n_ranked - 1]), results[LEADER], results[BEST])
            if state.starts_repeat:
                record = record.with_hard_starts(layout.matched(trial.jobs.seeds)[LEADER], returns[LEADER])
            record = record._replace(matched_at=record.steps if before.scouting else state.steps)
        attempt = attempt._replace(record=record)
        if self._refines and attempt.phase_is_over:
            attempt = self.starts.refining(attempt)
        if before.scouting:
            return state._replace(scout=attempt), True

        state = state._replace(main=attempt)
        if layout.n_players > RIVAL:
            champion = BEST if record.best is before.champion else LEADER
            state = restarts.after_title_match(state, results[RIVAL], results[champion])
        if self._races and not attempt.warm:
            state = restarts.after_main(self._with_scout(state), steps)
        return state, True

    def _after_survey(self, state: SearchState, episodes: Episodes) -> SearchState:
        survey = state.survey.fit(episodes, self.measured)
        if survey.moments.n == 0:  # Blind play may fail where sighted play does not: take what was seen.
            survey = state.survey.fit(episodes._replace(returns=np.zeros_like(episodes.returns)), self.measured)
        if survey.moments.n == 0:
            raise ValueError(_UNRANKED)
        state = state._replace(
            main=state.main._replace(episode_length=max(float(episodes.lengths.mean()), 1.0)),
            survey=survey,
            early_survey=survey.of_early_steps(episodes, self.measured),
        )
        return state._replace(main=self._attempt(state, state.key, 0))

    def _move(self, attempt: Attempt, scores: np.ndarray, episodes: Episodes) -> Attempt:
        if self.has_contest:
            scores, leader_score = scores[:-1], float(scores[-1])
            if self.settings.cooling:
                attempt = attempt.adapt_step_size(scores, leader_score)
        normalizer = attempt.normalizer
        if self._normalizes and not attempt.warm and not attempt.whitening:
            normalizer = normalizer.fit(episodes, self.measured, attempt.swarm.age)
        attempt = attempt._replace(
            swarm=self.swarm.tell(attempt.swarm, scores, attempt.step_size, attempt.greed),
            normalizer=normalizer,
            episode_length=max(float(episodes.lengths.sum()) / len(episodes.returns), 1.0),
        )
        if attempt.whitening:
            attempt = attempt.rewhitened(self.controller, samples(episodes.tallies, len(self.measured)))
        return attempt

    def _with_scout(self, state: SearchState) -> SearchState:
        if state.scout:
            return state
        number = state.n_scouts + 1
        return state._replace(scout=self._attempt(state, new_key([state.key, number]), number), n_scouts=number)

    def _with_untested_best(self, attempt: Attempt, trial: Trial) -> Attempt:
        swarm = attempt.swarm
        position = swarm.leader if self.settings.selection == "leader" else _most_consistent(swarm)
        # With the statistics that it was scored under.
        best = trial.parameters.take([0])._replace(weights=attempt.decode(self.controller, position[None]).weights)
        return attempt._replace(record=attempt.record._replace(best=best))

    def _starts_repeat(self, layout: Layout, episodes: Episodes) -> bool:
        first = first_observations(episodes.tallies, len(self.measured))[: layout.n_ranked * layout.n_episodes]
        rows = np.nan_to_num(first).reshape(layout.n_ranked, -1)
        return bool((rows == rows[0]).all())


def _most_consistent(swarm: SwarmState) -> np.ndarray:
    """Eq. 9: the personal best of the particle with the highest average return."""
    return swarm.best_position[np.lexsort((swarm.best_return, swarm.average_return))[-1]]


_UNRANKED = (
    "Every particle met a NaN or infinite reward, observation or action, so none can be ranked. "
    "Check the env with stable_baselines3.common.env_checker.check_env, or wrap it in VecCheckNan."
)
