"""The searches of older model files, as the entries of today's. A new format adds a step."""

import math
import re
from typing import Any

import numpy as np

type Entries = dict[str, Any]


def migrate(entries: Entries, format_version: int) -> Entries:
    for step in (_from_1, _from_2, _from_3, _from_4)[format_version - 1 :]:
        entries = step(entries)
    return entries


def _from_1(old: Entries) -> Entries:
    """It had one swarm, and no record of its progress."""
    places = dict.fromkeys(("swarm", "genome", "frozen", "episode_length"), "main.")
    places |= dict.fromkeys(("moments", "spread", "mean", "gain"), "main.normalizer.")
    places |= {"champion": "contest."}
    new = {places.get(name.split(".")[0], "") + name: value for name, value in old.items()}
    progress = {"main.progress.steps": old["steps"], "main.progress.first": math.nan, "main.progress.heat": 1.0}
    return new | progress | {"main_due": 0}


def _from_2(old: Entries) -> Entries:
    """Its swarms were all wide. Matches replace its challenger and its running averages."""
    old = {re.sub(r"\.gain$", ".input_scale", name): value for name, value in old.items()}
    swarms = [name for name in ("main", "scout") if f"{name}.frozen" in old]
    new = {
        "starts_repeat": old["starts_repeat"],
        "steps": old["steps"],
        "survival_reward": 0.0,
        "scout_credit": float(max(old["main_due"] - old["steps"], 0)),
        "n_scouts": len(swarms) - 1,
        "n_beaten": 0,
        "confirmed": False,
    }
    for survey in ("survey", "early_survey"):
        new |= _moved(old, "main.normalizer.", f"{survey}.")
    for name in swarms:
        for part in ("swarm", "genome", "normalizer"):
            new |= _moved(old, f"{name}.{part}.", f"{name}.{part}.")
        new |= _moved(old, "contest.champion.", f"{name}.record.best.")
        steps = old[f"{name}.progress.steps"]
        first = old[f"{name}.progress.first"]
        fields = {
            "genome.unit": np.repeat(old[f"{name}.genome.unit"], np.diff(old[f"{name}.genome.ends"], prepend=0)),
            "warm": old[f"{name}.frozen"],
            "episode_length": old[f"{name}.episode_length"],
            "step_size": old[f"{name}.progress.heat"],
            "phase": 0,
            "phase_began": 0,
            "n_setbacks": 0,
            "record.first": -math.inf if math.isnan(first) else first,
            "record.level": -math.inf,
            "record.steps": steps,
            "record.improved_at": steps,
            "record.improvement": 0.0,
            "record.matched_at": 0,
            "record.hard_seeds": np.empty(0, np.int64),
        }
        new |= _moved(fields, "", f"{name}.")
    return new


def _from_3(old: Entries) -> Entries:
    """Its refining cooled with each lost match. It now begins a cool spell."""
    new = {name: value for name, value in old.items() if not name.endswith(".n_setbacks")}
    for name in ("main", "scout"):
        if f"{name}.phase" in old:
            new |= _moved({"heated_at": -1, "settled_at": -1, "record.gain": 0.0}, "", f"{name}.")
    return new


def _from_4(old: Entries) -> Entries:
    """One matrix shaped all of a swarm's steps. A fixed law keeps it, and a network's factors start round."""
    new = {name: value for name, value in old.items() if ".covariance." not in name}
    new |= {name: np.diag(value) for name, value in old.items() if name.endswith(".row_scale")}
    for swarm in ("main", "scout"):
        for holder in (swarm, f"{swarm}.shelf"):
            if f"{holder}.whitening.origin" in old or f"{holder}.covariance.basis" in old:
                new |= _moved(_factored(old, holder, len(old[f"{swarm}.swarm.leader"])), "", f"{holder}.covariance.")
    return new


def _factored(old: Entries, holder: str, n_coordinates: int) -> Entries:
    matrices = [places for name, places in old.items() if re.fullmatch(rf"{holder}\.whitening\..*\.places", name)]
    if f"{holder}.saturation.exits" in old:
        matrices = [np.column_stack([*matrices, old[f"{holder}.saturation.exits"]])]
    new = {"origin": np.zeros(n_coordinates, np.float32)}
    for k, places in enumerate(matrices or [old[f"{holder}.covariance.places"][None]]):
        left, right = (np.eye(n, dtype=np.float32) for n in places.shape)
        new |= _moved({"places": places, "left": left, "right": right}, "", f"factors.{k}.")
    if not matrices:
        new |= {"origin": old[f"{holder}.covariance.origin"], "factors.0.right": old[f"{holder}.covariance.basis"]}
    return new


def _moved(entries: Entries, old: str, new: str) -> Entries:
    return {new + name.removeprefix(old): value for name, value in entries.items() if name.startswith(old)}
