"""
When the main swarm has stalled, a scout starts from new random weights, and takes over if it climbs higher.

The champion is never the scout's, so a scout that fails costs steps and nothing else.
"""

from collections.abc import Callable

from sb3_signrl.search.state import Attempt, SearchState
from sb3_signrl.search.swarm import new_key

TAKEOVER_AGE = 10
# A scout may live this many times as long as the main swarm. If it fails, the run must grow as much before the next.
PATIENCE = 2
MAIN_WAIT = 8  # The main swarm gets a step for this many of the scout's, so it still follows an env that changes.


def after_main(state: SearchState, steps: int, start: Callable[[int], Attempt]) -> SearchState:
    """The main swarm has played `steps`. Send out a scout if it is time."""
    main = state.main
    if state.scout is None:
        if state.steps < state.scout_due or not main.progress.has_stalled(main.swarm.age):
            return state
        state = state._replace(scout=start(new_key([main.swarm.key, main.swarm.generation])))
    return state._replace(main_due=state.steps + MAIN_WAIT * steps)


def after_scout(state: SearchState, scout: Attempt | None) -> SearchState:
    """The scout has played, and is None if it could not be ranked. Promote it, keep it or drop it."""
    if scout is not None:
        own, main, age = scout.progress, state.main.progress, scout.swarm.age
        if age >= TAKEOVER_AGE and own.recent > main.recent + main.margin:
            return state._replace(main=scout, scout=None)
        if not own.has_stalled(age) and own.steps <= PATIENCE * main.steps:
            return state._replace(scout=scout)
    return state._replace(scout=None, scout_due=PATIENCE * state.steps)
