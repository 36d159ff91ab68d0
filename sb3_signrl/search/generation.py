"""One generation of SIGNRL: which controllers play which episodes, and what follows from the results."""

import math

import numpy as np

from sb3_signrl.checks import check_memory
from sb3_signrl.controllers import encoding
from sb3_signrl.controllers.base import Lowered, Parameters
from sb3_signrl.controllers.tally import first_observations
from sb3_signrl.rollout.base import Episodes
from sb3_signrl.search import contest, restarts, survival
from sb3_signrl.search.attempt import Attempt
from sb3_signrl.search.normalizer import Normalizer
from sb3_signrl.search.phases import SCHEDULES, Phase
from sb3_signrl.search.settings import Settings
from sb3_signrl.search.starts import Starts
from sb3_signrl.search.state import SearchState
from sb3_signrl.search.swarm import Swarm, median, most_consistent, new_key
from sb3_signrl.search.trial import BEST, LEADER, RANKING, RIVAL, SURVEY, Layout, Trial, deal, score

SURVEY_EPISODES = 8  # They measure the observations before the first generation.
SURVEY_STEPS = 12  # The latest step that they sample.
TUNING_AGE_PER_EPISODE = 20
MOST_EPISODES = max(schedule.most_episodes for schedule in SCHEDULES.values())
RISK_EPISODES = 8  # The fewest that have a tail.
UNCOMMON_EPISODES = 3  # The fewest where equal seeds give different starts.
EPISODES_PER_HARD = 3  # At most one episode is a hard start, for this many others.
WARM_MATCH = 100  # Given weights may be well tested, so it takes this many episodes to replace them.


class Search:
    """
    :param normalize: Whether to fit the policy's normaliser. Not under VecNormalize, which has its own.
    """

    def __init__(self, settings: Settings, policy: Lowered, normalize: bool) -> None:
        self.settings = s = settings
        self.controller, self.current = policy
        self.starts = Starts(s, self.controller, sees_inputs=normalize)
        self.swarm = Swarm(s, len(self.starts.genome.rate))
        self.measured = encoding.measured_inputs(self.controller.observation_space)
        self.measured &= normalize and s.normalize_observations and not self.controller.is_tuned
        self.has_contest = s.selection == "champion"
        self._normalizes = bool(self.measured.any())
        # VecNormalize's statistics would follow a scout, and change what the champion does.
        self._races = s.restarts and self.has_contest and normalize
        self._episodes_per_score = 1 if s.risk == "mean" else s.n_eval_episodes or RISK_EPISODES  # In a match.
        # About twenty copies of the positions exist while a swarm moves, and each episode has a tally.
        per_episode = 200 + 64 * len(self.measured)
        per_particle = 80 * self.starts.shape[1] + (s.n_eval_episodes or MOST_EPISODES) * per_episode
        what = f"`n_particles`={s.n_particles:,} with {len(self.starts.genome.origin):,} weights"
        check_memory(s.n_particles * per_particle, what, "Use fewer particles or episodes, or a smaller `net_arch`.")

    def start(self, key: int, warm: bool) -> SearchState:
        """A new search: from random weights, or if `warm` from the policy's own, whose statistics then stay."""
        given = self.current.take([0])
        unfitted = Normalizer.unfitted(given.mean[0], given.input_scale[0])
        if warm:
            return SearchState(self.starts.warm(key, given), unfitted, unfitted)
        state = SearchState(self.starts.wide(key, unfitted), unfitted, unfitted)
        return state if self._normalizes else state._replace(main=self.starts.nth(0, key, state))

    def follow(self, state: SearchState, policy: Parameters) -> SearchState:
        """Start anew from the policy if someone has set its weights, or changed the shape of the swarm."""
        edited = any(a.tobytes() != b.tobytes() for a, b in zip(policy, state.champion, strict=True))
        if edited and not all(np.isfinite(array).all() for array in policy):
            raise ValueError("The policy's parameters hold NaN or infinity. Give `set_parameters` finite ones.")
        main = state.main
        fits = main.genome.centred == self.starts.genome.centred and main.swarm.position.shape == self.starts.shape
        if fits and not edited and (self.starts.can_whiten or not main.whitening):
            return state if self._races or state.scout is None else state._replace(scout=None)
        self.current = policy
        warm = edited or main.swarm.age > 0
        return self.start(main.swarm.key + main.swarm.generation, warm)._replace(steps=state.steps)

    def has_converged(self, state: SearchState) -> bool:
        main = state.main
        if self._races and not main.warm:
            return restarts.is_decided(state)
        awaits_refining = self.starts.can_whiten and main.phase != Phase.REFINING  # That begins at its next match.
        return main.has_ended and not awaits_refining

    def is_survey(self, state: SearchState) -> bool:
        unmeasured = state.main.swarm.generation == 0 and state.survey.moments.n == 0
        return unmeasured and self._normalizes and not state.main.warm

    def ask(self, state: SearchState) -> Trial:
        """The particles play, and in a contest their leader too. Now and then it also plays a match."""
        if self.is_survey(state):
            return self._survey(state.main)
        attempt = state.active
        swarm = attempt.swarm
        hard_seeds = attempt.record.hard_seeds
        positions = self.swarm.ask(swarm)
        layout = Layout(len(positions), self.n_episodes(state))
        opponents = []
        if self.has_contest:
            positions = np.concatenate((positions, swarm.leader[None]))
            is_due = swarm.generation % EPISODES_PER_HARD < layout.n_episodes and not self.settings.n_eval_episodes
            has_hard_start = is_due and len(hard_seeds) > 0 and not attempt.shelf
            layout = Layout(len(positions), layout.n_episodes + has_hard_start, has_hard_start)
            if match_size := self._match_size(state):
                opponents = [attempt.record.best]
                if state.scout and state.scout.swarm.generation and not (state.scouting or attempt.shelf):
                    opponents.append(state.scout.record.best)
                layout = layout._replace(n_players=1 + len(opponents), match_size=match_size)
        parameters = attempt.decode(self.controller, positions, len(opponents))
        for row, opponent in enumerate(opponents, len(positions)):
            parameters.put(row, opponent)
        common = bool(self.settings.common_starts)
        length = min(attempt.episode_length, self.settings.episode_limit + 0.0)
        return Trial(parameters, deal(layout, swarm.key, RANKING, swarm.generation, common, hard_seeds, length), layout)

    def _survey(self, attempt: Attempt) -> Trial:
        parameters = attempt.decode(self.controller, attempt.swarm.position[:SURVEY_EPISODES])
        parameters.input_scale[:] *= ~self.measured  # It is blind, so that the observations' units do not matter.
        layout = Layout(len(parameters.weights), 1)
        jobs = deal(layout, attempt.swarm.key, SURVEY, 0, False, attempt.record.hard_seeds, 1.0)
        return Trial(parameters, jobs._replace(marks=np.linspace(SURVEY_STEPS, 1, layout.n_ranked).round()), layout)

    def n_episodes(self, state: SearchState) -> int:
        """Early gains are large and easy to see. Later ones need more episodes to stand out from luck."""
        fewest = self._fewest_episodes(state)
        attempt = state.active
        if self.settings.n_eval_episodes or attempt.shelf:
            return fewest
        n = fewest + int(attempt.schedule.steps_per_age * attempt.swarm.age / attempt.episode_length)
        if attempt.phase == Phase.TUNING:  # It takes few generations.
            n += attempt.phase_age // TUNING_AGE_PER_EPISODE
        return min(n, max(attempt.schedule.most_episodes, fewest))

    def _fewest_episodes(self, state: SearchState) -> int:
        by_need = max(self._episodes_per_score, 1 if state.starts_repeat else UNCOMMON_EPISODES)
        return self.settings.n_eval_episodes or by_need

    def _fewest_steps(self, state: SearchState, attempt: Attempt) -> float:
        """Of a generation."""
        return (self.settings.n_particles + 1) * self._fewest_episodes(state) * attempt.episode_length

    def _match_size(self, state: SearchState) -> int:
        """The champion's matches grow with all the steps, and a scout's with its own."""
        attempt = state.active
        if attempt.swarm.generation == 0:
            return 0
        steps = attempt.record.steps if state.scouting else state.steps
        fewest = self.n_episodes(state)
        is_cold = attempt.spell and state.steps >= attempt.spell.ends_at
        matched_at = 0 if is_cold else attempt.record.matched_at
        size = contest.match_size(steps, matched_at, attempt.episode_length, fewest)
        if attempt.warm and size:
            is_affordable = steps - attempt.record.matched_at >= contest.DEAREST * WARM_MATCH * attempt.episode_length
            size = max(size, WARM_MATCH) if is_affordable else 0
        return math.ceil(size / self._episodes_per_score) * self._episodes_per_score

    def tell(self, before: SearchState, trial: Trial, episodes: Episodes) -> tuple[SearchState, bool]:
        """The next state, and whether these episodes were a generation rather than a survey."""
        steps = int(episodes.lengths.sum())
        state = before._replace(steps=before.steps + steps, scout_credit=before.scout_credit - before.scouting * steps)
        if self.is_survey(before):
            return self._after_survey(state, episodes), False
        attempt = before.active
        returns = episodes.returns
        if attempt.phase == Phase.RESTLESS:
            returns = returns - state.survival_reward * episodes.lengths
        scores = trial.layout.scores(returns, self.settings.risk)
        if (scores[:-1] if self.has_contest else scores).max() == -np.inf:
            if before.scouting:
                return restarts.dropped(state), False
            raise ValueError(_UNRANKED)
        if self.settings.common_starts and state.starts_repeat and episodes.infos is not None:
            state = state._replace(starts_repeat=self._starts_repeat(trial.layout, episodes))

        moved = self._move(attempt, scores, episodes, state.steps)
        if not self.has_contest:
            return state._replace(main=self._with_untested_best(moved, trial)), True
        record = attempt.record._replace(steps=attempt.record.steps + steps)
        if attempt.swarm.generation == 0 and not attempt.warm:
            scores = trial.layout.scores(episodes.returns, self.settings.risk)
            record = record._replace(best=trial.parameters.take([int(scores.argmax())]), first=median(scores))
        if attempt.phase == Phase.WIDE and not attempt.warm and not before.scouting and state.n_scouts <= 1:
            state = state._replace(survival_reward=survival.reward(episodes, state))
        moved = moved._replace(record=record)
        if moved.phase == Phase.REFINING and not moved.spell:  # Only now is a warm start's episode length known.
            moved = moved.cooled(state.steps, self._fewest_steps(state, moved))
        state = state._replace(scout=moved) if before.scouting else state._replace(main=moved)
        if trial.layout.n_players:
            state = self._after_match(state, before.scouting, trial, episodes)
            if self.starts.can_whiten and state.main.phase_is_over and not before.scouting:
                state = self._refining(state)
        if self._races and not attempt.warm and not before.scouting and not survival.is_being_measured(episodes, state):
            state = restarts.after_main(self._with_scout(state), steps)
        return state, True

    def _after_survey(self, state: SearchState, episodes: Episodes) -> SearchState:
        survey = state.survey.fit(episodes, self.measured)
        if survey.moments.n == 0:  # Blind play may fail where sighted play does not: take what was seen.
            survey = state.survey.fit(episodes._replace(returns=np.zeros_like(episodes.returns)), self.measured)
        if survey.moments.n == 0:
            raise ValueError(_UNRANKED)
        state = state._replace(
            main=state.main._replace(episode_length=_mean_length(episodes)),
            survey=survey,
            early_survey=survey.of_early_steps(episodes, self.measured),
        )
        return state._replace(main=self.starts.nth(0, state.key, state))

    def _move(self, attempt: Attempt, scores: np.ndarray, episodes: Episodes, steps: int) -> Attempt:
        if self.has_contest:
            leader_score = float(scores[-1])
            scores = scores[:-1]
            if self.settings.cooling:
                attempt = attempt.adapt_step_size(scores, leader_score, steps)
        normalizer = attempt.normalizer
        if self._normalizes and not attempt.warm and not attempt.whitening:
            normalizer = normalizer.fit(episodes, self.measured, attempt.swarm.age)
        positions = attempt.swarm.position
        swarm = self.swarm.tell(attempt.swarm, scores, attempt.gait)
        attempt = attempt._replace(swarm=swarm, normalizer=normalizer, episode_length=_mean_length(episodes))
        if attempt.covariance:
            attempt = attempt.reshaped(positions, scores[: len(positions)])
        whitening = attempt.whitening
        if whitening and attempt.phase == Phase.REFINING and attempt.phase_age % whitening.period == 0:
            inputs, memory = normalizer.sampled(episodes)
            if len(inputs):
                activity = self.controller.activity(whitening.origin, inputs, memory)
                attempt = attempt._replace(whitening=whitening.fit(activity, inputs))
        return attempt

    def _after_match(self, state: SearchState, scouting: bool, trial: Trial, episodes: Episodes) -> SearchState:
        attempt = state.scout if scouting and state.scout else state.main
        layout = trial.layout
        returns = layout.matched(episodes.returns)
        scores = score(returns.reshape(-1, self._episodes_per_score), self.settings.risk).reshape(layout.n_players, -1)
        leader = trial.parameters.take([layout.n_ranked - 1])
        record = attempt.record.after_match(leader, scores[LEADER], scores[BEST], may_drift=bool(attempt.spell))
        if state.starts_repeat:
            record = record.with_hard_starts(layout.matched(trial.jobs.seeds)[LEADER], returns[LEADER])
        attempt = attempt._replace(record=record._replace(matched_at=record.steps if scouting else state.steps))
        if attempt.spell and attempt.spell.ends_at <= state.steps:
            attempt = attempt.in_next_spell(state.steps, self._fewest_steps(state, attempt))
        if scouting:
            return state._replace(scout=attempt)
        state = state._replace(main=attempt)
        if layout.n_players <= RIVAL:
            return state
        return restarts.after_title_match(state, scores[RIVAL], scores[LEADER if record.best is leader else BEST])

    def _refining(self, state: SearchState) -> SearchState:
        """A wide swarm may be on a lower peak, so it begins with a hot spell. That does the work of a wide scout."""
        main = self.starts.refining(state.main)
        if state.main.phase != Phase.WIDE:
            return state._replace(main=main)
        main = main.in_next_spell(state.steps, self._fewest_steps(state, main))
        return state._replace(main=main, scout=None if state.scout and state.scout.phase == Phase.WIDE else state.scout)

    def _with_scout(self, state: SearchState) -> SearchState:
        if state.scout or self.starts.are_spent(state):
            return state
        n = state.n_scouts + 1
        return state._replace(scout=self.starts.nth(n, new_key([state.key, n]), state), n_scouts=n)

    def _with_untested_best(self, attempt: Attempt, trial: Trial) -> Attempt:
        swarm = attempt.swarm
        position = swarm.leader if self.settings.selection == "leader" else most_consistent(swarm)
        # With the statistics that it was scored under.
        best = trial.parameters.take([0])._replace(weights=attempt.decode(self.controller, position[None]).weights)
        return attempt._replace(record=attempt.record._replace(best=best))

    def _starts_repeat(self, layout: Layout, episodes: Episodes) -> bool:
        first = first_observations(episodes.tallies, len(self.measured))[: layout.n_ranked * layout.n_episodes]
        rows = np.nan_to_num(first).reshape(layout.n_ranked, -1)
        return bool((rows == rows[0]).all())


def _mean_length(episodes: Episodes) -> float:
    return max(float(episodes.lengths.sum()) / len(episodes.returns), 1.0)


_UNRANKED = (
    "Every particle met a NaN or infinite reward, observation or action, so none can be ranked. "
    "Check the env with stable_baselines3.common.env_checker.check_env, or wrap it in VecCheckNan."
)
