"""Measures of a controller: an SB3 model, a fixed PID or law, or a function. Figures are in `analysis.plots`."""

from sb3_signrl.analysis.closed_loop import ClosedLoop, check_closed_loop
from sb3_signrl.analysis.envelope import Margin, survival_envelope
from sb3_signrl.analysis.margins import Margins, margins, margins_of
from sb3_signrl.analysis.scenarios import (
    SCENARIOS,
    evaluate,
    evaluate_scenarios,
    passes_scenarios,
    scenario_env,
    summarize,
)
from sb3_signrl.analysis.trajectories import Trajectories, record
from sb3_signrl.analysis.verification import Verification, verify
from sb3_signrl.linear.systems import LinearLoop, StateSpace

__all__ = [
    "SCENARIOS",
    "ClosedLoop",
    "LinearLoop",
    "Margin",
    "Margins",
    "StateSpace",
    "Trajectories",
    "Verification",
    "check_closed_loop",
    "evaluate",
    "evaluate_scenarios",
    "margins",
    "margins_of",
    "passes_scenarios",
    "record",
    "scenario_env",
    "summarize",
    "survival_envelope",
    "verify",
]
