"""
The race between the main swarm, whose best is the champion, and a scout from another start.

A scout takes over if its best beats the champion by a margin that matters. Otherwise it only costs steps.
"""

import numpy as np

from sb3_signrl.search.attempt import Attempt
from sb3_signrl.search.phases import Phase
from sb3_signrl.search.state import SearchState

# The scout's steps for each of the main swarm's.
USUAL_SHARE = 1 / 3
TRAILING_SHARE = 1 / 9  # For a wide swarm that is far behind, and for any once the champion is confirmed.
CLOSE_SHARE = 1.0  # For a wide swarm that is close behind a linear law, which it has the room to pass.
LEADING_SHARE = 3.0  # For a restless one, and for any once the main swarm has stalled.

HEAD_START = 4  # Generations of the first swarm, before any scout plays.
OPENING = 15  # A linear start has shown its worth after the steps of this many of the main swarm's generations.
BURIED = 0.01  # A climb below this share of the score says nothing yet, as while every episode crashes.
MOST_BEATEN = 4  # After so many scouts have lost, the champion is taken to be the best there is.
WIDEST_GAP = 0.2  # At the latest end of its first phase, a scout may trail by this share of the champion's scale...
GAP_HALVES = 100  # ...which halves in every so many generations.


def after_main(state: SearchState, steps: int) -> SearchState:
    """The main swarm has played `steps`, which earns the scout its share."""
    if not state.scout or state.main.shelf:  # In a hot spell the champion stands still, and would be easy to beat.
        return state
    share = TRAILING_SHARE if state.confirmed else _share(state.scout, state.main)
    return state._replace(scout_credit=state.scout_credit + share * steps)


def _share(scout: Attempt, main: Attempt) -> float:
    if main.swarm.age < HEAD_START and not scout.swarm.age:
        return 0.0
    if main.has_stalled or scout.phase == Phase.RESTLESS:
        return LEADING_SHARE
    if scout.phase != Phase.WIDE:
        return USUAL_SHARE
    if main.phase == Phase.WIDE:  # A second of a kind waits for the first to stall.
        return USUAL_SHARE if scout.swarm.age else 0.0
    is_far_behind = main.record.level - scout.record.level > main.record.scale
    return TRAILING_SHARE if is_far_behind or main.phase == Phase.RESTLESS else CLOSE_SHARE


def after_title_match(state: SearchState, scout_scores: np.ndarray, champion_scores: np.ndarray) -> SearchState:
    """Promote the scout, drop it, or let it go on."""
    scout = state.scout
    main = state.main
    assert scout
    record = main.record
    is_level = record.agree(scout_scores, champion_scores)
    if main.has_stalled and scout.has_stalled and is_level:
        return dropped(state)._replace(confirmed=True)
    lead = record.lead(scout_scores, champion_scores)
    # A wide swarm has coped with far larger steps, so its law is the more robust of two that score alike.
    has_caught_up = scout.phase == Phase.WIDE and main.phase in (Phase.LINEAR, Phase.RESTLESS) and is_level
    if has_caught_up or (lead > record.tolerance and record.is_beaten(scout_scores, champion_scores)):
        promoted = scout._replace(record=scout.record._replace(matched_at=record.matched_at))
        deposed = main._replace(record=record._replace(matched_at=record.steps))
        goes_on = main.phase != Phase.REFINING  # One that has been refined has nothing more to show.
        return state._replace(main=promoted, scout=deposed if goes_on else None, n_beaten=0, confirmed=False)
    is_over = scout.has_ended or (scout.phase_is_over and main.phase == Phase.REFINING)
    return dropped(state) if is_over or _is_hopeless(scout, main, gap=-lead) else state


def _is_hopeless(scout: Attempt, main: Attempt, gap: float) -> bool:
    is_linear = scout.phase == Phase.LINEAR
    if is_linear and scout.record.scale < BURIED * abs(scout.record.level):
        return False
    has_opened = scout.record.steps >= OPENING * len(main.swarm.position) * main.episode_length
    if is_linear and has_opened and gap > scout.record.level - scout.record.first:  # It is not even halfway.
        return True
    length = scout.schedule.length
    overtime = scout.phase_age - 2 * length
    return scout.phase_age >= length and gap > main.record.scale * WIDEST_GAP * 0.5 ** (overtime / GAP_HALVES)


def dropped(state: SearchState) -> SearchState:
    return state._replace(scout=None, n_beaten=state.n_beaten + 1)


def is_decided(state: SearchState) -> bool:
    """Whether the main swarm has come to rest, and a hot spell, a rival's agreement or enough wins bear it out."""
    if state.confirmed or state.main.phase == Phase.REFINING:
        return state.main.has_stalled
    return state.main.has_ended and state.n_beaten >= MOST_BEATEN
