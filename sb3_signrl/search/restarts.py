"""
The race between the main swarm, whose best is the champion, and a scout from another start.

A scout takes over if its best wins a match against the champion. One that loses costs steps and nothing else.
"""

import numpy as np

from sb3_signrl.search.attempt import Phase
from sb3_signrl.search.state import SearchState

# The scout's steps for each of the main swarm's.
FIRST_SHARE = 1 / 3
LATER_SHARE = 1.0
STALLED_SHARE = 3.0

LINEAR_TRIAL = 15
CLIMBS = 1.0
MOST_BEATEN = 4  # After so many scouts have lost, the champion is taken to be the best there is.
WIDEST_GAP = 0.2  # A scout that has had its time may trail by this share of the champion's scale...
GAP_HALVES = 100  # ...which halves in this many more generations.


def after_main(state: SearchState, steps: int) -> SearchState:
    share = FIRST_SHARE if state.n_scouts == 1 else LATER_SHARE * (state.main.phase == Phase.REFINING)
    if state.main.has_stalled:
        share = STALLED_SHARE
    return state._replace(scout_credit=state.scout_credit + share * steps)


def after_title_match(state: SearchState, scout_scores: np.ndarray, champion_scores: np.ndarray) -> SearchState:
    """Promote the scout, drop it, or let it go on."""
    scout = state.scout
    main = state.main
    assert scout
    record = main.record
    lead = record.lead(scout_scores, champion_scores)
    is_level = abs(lead) <= record.tolerance
    agree = record.lead(np.maximum(scout_scores, champion_scores), np.minimum(scout_scores, champion_scores))
    if agree <= record.tolerance and main.has_stalled and scout.has_stalled:
        return dropped(state)._replace(confirmed=True)
    if lead != 0 and record.is_beaten(scout_scores, champion_scores):
        promoted = scout._replace(record=scout.record._replace(matched_at=record.matched_at))
        deposed = main._replace(record=record._replace(matched_at=record.steps))
        state = state._replace(main=promoted, scout=deposed)
        return state if is_level else state._replace(n_beaten=0, confirmed=False)
    overtime = scout.phase_age - (0 if scout.phase == Phase.REFINING else scout.schedule.length)
    is_hopeless = overtime >= 0 and -lead > record.scale * WIDEST_GAP / 2 ** min(overtime / GAP_HALVES, 50)
    if scout.phase == Phase.LINEAR and scout.phase_age >= LINEAR_TRIAL:
        is_hopeless |= -lead > CLIMBS * (scout.record.level - scout.record.first)
    return dropped(state) if is_hopeless or scout.has_ended else state


def dropped(state: SearchState) -> SearchState:
    return state._replace(scout=None, n_beaten=state.n_beaten + 1)


def is_decided(state: SearchState) -> bool:
    """Whether two swarms have come to rest at one level, or the main swarm has seen off enough scouts."""
    if state.confirmed:
        return state.main.has_stalled
    return state.main.has_ended and state.n_beaten >= MOST_BEATEN
