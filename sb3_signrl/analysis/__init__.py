"""Measures of a trained controller. They work on any SB3 model. Figures are in `analysis.plots`."""

from sb3_signrl.analysis.closed_loop import ClosedLoop, check_closed_loop
from sb3_signrl.analysis.envelope import Margin, survival_envelope
from sb3_signrl.analysis.scenarios import (
    SCENARIOS,
    evaluate,
    evaluate_scenarios,
    passes_scenarios,
    scenario_env,
    summarize,
)
from sb3_signrl.analysis.trajectories import Trajectories, record

__all__ = [
    "SCENARIOS",
    "ClosedLoop",
    "Margin",
    "Trajectories",
    "check_closed_loop",
    "evaluate",
    "evaluate_scenarios",
    "passes_scenarios",
    "record",
    "scenario_env",
    "summarize",
    "survival_envelope",
]
