"""Training on in a loop whose statistics are not those that the policy was trained behind."""

from sb3_signrl.controllers.base import Lowered
from sb3_signrl.loop.folding import fold_lines
from sb3_signrl.loop.parts import Normalize, Repeat, ScaleAction
from sb3_signrl.loop.record import LOST_STATISTICS, Loop


def adapt_to(policy: Lowered, trained: Loop, now: Loop) -> None:
    """Statistics that are gone become the policy's own. Any other change of them is refused."""
    then = [part.name for part in trained.parts if isinstance(part, Normalize) or part == LOST_STATISTICS]
    # An old file tells only of VecNormalize.
    present = [part.name for part in now.statistics if trained.complete or part.name == "VecNormalize"]
    if then == present:
        return
    observing = [part for part in trained.parts if not isinstance(part, Repeat | ScaleAction)]
    if present == then[:-1] and isinstance(observing[-1], Normalize):
        fold_lines(*policy, observing[-1])
        return
    before = " and ".join(then) or "no normalising wrapper"
    raise ValueError(
        f"`env` has {' and '.join(present) or 'no normalising wrapper'}, but the model was trained under {before}, "
        "so its weights would lose their meaning. Give it an env like the one that it was trained on."
    )
