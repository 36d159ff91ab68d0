"""
Ranks a plant's specs ahead of its cost: each episode's return loses a large fine for each spec that it misses.

The search needs to know nothing of this. An episode that misses one stands out as a hard start, and is played again.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_signrl.controllers.base import Controller, Parameters
from sb3_signrl.rollout import Access
from sb3_signrl.rollout.base import Backend, Episodes, Jobs, Rules, Trajectories
from sb3_signrl.rollout.compiled import CompiledBackend
from sb3_signrl.rollout.scene import Scene, describe
from sb3_signrl.training.loop_specs import LoopJudge
from signrl_envs import DisturbanceWrapper, Plant
from signrl_envs.plant import no_cost
from signrl_envs.simulation.calibration import CRASH_FACTOR, calibrate
from signrl_envs.specs import Spec, TimeSpec, plant_at

AIM = 0.95  # Training leaves this much room in each ratio, since random draws seldom reach a corner.
FINE_FACTOR = 10.0  # Missing a spec by a factor of e costs this many episodes at the worst cost seen.
ROOM_SHARE = 0.01  # Where there is no cost, lower ratios and calmer actions earn this share of the fine.
WORST_RATIO = 1e9
MOST_TRACED = 2**18  # Steps at a time, which bounds the memory.
JUDGING_EPISODES = 256


class Miss(NamedTuple):
    spec: str
    ratio: float


class _Scenario(NamedTuple):
    """Episodes that several specs share."""

    backend: CompiledBackend
    specs: list[TimeSpec]


class _Played(NamedTuple):
    episodes: Episodes
    ratios: np.ndarray  # As [spec][episode].
    crashes: np.ndarray  # The return of each episode that crashed.
    chatter: np.ndarray


class SpecBackend(Backend):
    """
    Plays the env's own episodes through another back end, and the specs' through the kernel.

    :param scene: The env's plant and disturbances.
    """

    def __init__(self, inner: Backend, scene: Scene, controller: Controller, rules: Rules, n_threads: int) -> None:
        self.inner = inner
        self.name = inner.name
        self.plant = plant = scene.plant
        self.fine = FINE_FACTOR * plant.max_steps * calibrate(plant).crash_cost / CRASH_FACTOR
        self.loops = LoopJudge(plant, controller)
        self.scenarios: dict[tuple, _Scenario] = {}
        for spec in plant.specs:
            if isinstance(spec, TimeSpec):
                own = _scene_of(spec, scene)
                if own.key not in self.scenarios:
                    is_shared = own.key == scene.key and isinstance(inner, CompiledBackend) and rules.horizon is None
                    whole = rules._replace(horizon=own.time_limit)
                    backend = inner if is_shared else CompiledBackend(own, controller, whole, n_threads)
                    self.scenarios[own.key] = _Scenario(backend, [])  # type: ignore[arg-type]
                self.scenarios[own.key].specs.append(spec)

    def run(self, parameters: Parameters, jobs: Jobs) -> Episodes:
        episodes = None
        rows, which = np.unique(jobs.which, return_inverse=True)
        all_ratios = [self.loops.graded(parameters.take(rows), AIM)[:, which]]
        fines = np.zeros(len(jobs.seeds))
        # A relay meets specs in time with the most room, so room alone would drive the gains to infinity.
        # All large gains chatter alike, so their size must show the way back.
        sharpness = 1 + np.log1p(np.abs(parameters.weights).max(axis=1))[jobs.which] / 10
        for scenario in self.scenarios.values():
            played = _play(scenario, parameters, jobs, graded=True)
            all_ratios.append(played.ratios)
            fines += self.fine * ROOM_SHARE * len(scenario.specs) * played.chatter * sharpness
            if scenario.backend is self.inner:
                episodes = played.episodes
            else:
                fines -= played.crashes
        fines += self._fines(np.vstack(all_ratios))
        episodes = episodes or self.inner.run(parameters, jobs)
        return episodes._replace(returns=episodes.returns - fines)

    def _fines(self, ratios: np.ndarray) -> np.ndarray:
        """The total for each column of ratios[spec]."""
        fines = np.log(np.maximum(ratios / AIM, 1.0))
        if self.plant.cost is no_cost:
            fines += ROOM_SHARE * np.minimum(ratios, 1.0)
        return self.fine * fines.sum(axis=0)

    def misses(self, parameters: Parameters) -> list[Miss]:
        """The specs that a controller misses on fresh episodes, with their worst ratios."""
        jobs = Jobs.unmarked(np.zeros(JUDGING_EPISODES, np.int64), np.arange(JUDGING_EPISODES))
        worst: list[tuple[Spec, float]] = []
        for scenario in self.scenarios.values():
            scenario.backend.lift_time_limit()
            ratios = _play(scenario, parameters, jobs, graded=False).ratios
            worst += zip(scenario.specs, ratios.max(axis=1).tolist(), strict=True)
        worst += zip(self.loops.specs, self.loops.ratios(parameters)[:, 0].tolist(), strict=True)
        return [Miss(spec.describe(self.plant), ratio) for spec, ratio in worst if ratio >= 1]

    def commit(self, episodes: Episodes) -> None:
        self.inner.commit(episodes)

    def confirm(self, parameters: Parameters) -> None:
        self.inner.confirm(parameters)

    def close(self) -> None:
        for scenario in self.scenarios.values():
            if scenario.backend is not self.inner:
                scenario.backend.close()


def spec_scene(access: Access, controller: Controller, backend: Backend | None = None) -> Scene | None:
    """
    The env as the kernel needs it, if its plant has specs.

    :param backend: A compiled one has the scene already, which saves fetching the plant from the workers again.
    """
    known = backend.scene if isinstance(backend, CompiledBackend) else None
    plant = known.plant if known else access.plant()
    if plant is None or not plant.specs:
        return None
    scene = known or access.call_all("scene", True)[0]
    if parts := access.describe().parts:
        scene = f"it is wrapped in {parts[0].name}"
    if controller.python_only:
        scene = f"{controller.python_only} has no compiled form"
    if isinstance(scene, str):
        raise ValueError(
            f"The plant's `specs` are trained in compiled code, which cannot serve this env: {scene}. "
            "Leave that out, or train on the cost alone with `plant.make(specs=[])`."
        )
    return scene


def in_words(misses: Sequence[Miss]) -> str:
    def size(ratio: float) -> str:
        return "the loop fails" if ratio >= WORST_RATIO else f"{ratio:.4g} times what is allowed"

    listed = "; ".join(f"{miss.spec}, {size(miss.ratio)}" for miss in misses)
    return f"The controller misses {len(misses)} spec(s): {listed}. Train longer, try another policy, or relax them."


def _scene_of(spec: TimeSpec, scene: Scene) -> Scene:
    plant = plant_at(spec, scene.plant)
    schedule = spec.schedule(plant)
    own = describe(DisturbanceWrapper(plant.make(), schedule) if schedule else plant.make())
    return own if schedule is not None else own.with_events(scene.events)


def _play(scenario: _Scenario, parameters: Parameters, jobs: Jobs, graded: bool) -> _Played:
    backend = scenario.backend
    plant = backend.scene.plant
    size = max(MOST_TRACED // backend.n_steps, 32)
    parts = []
    for first in range(0, len(jobs.seeds), size):
        episodes, played = backend.run_traced(parameters, jobs.take(slice(first, first + size)))
        crashes = np.where(played.failed, episodes.totals, 0.0)
        held = played.held()
        ratios = _ratios(scenario.specs, held, plant, graded)
        parts.append((*episodes[:3], ratios.T, crashes, _chatter(held.actions, plant)))
    returns, totals, tallies, ratios, crashes, chatter = map(np.concatenate, zip(*parts, strict=True))
    return _Played(Episodes(returns, totals, tallies), ratios.T, crashes, chatter)


def _chatter(actions: np.ndarray, plant: Plant) -> np.ndarray:
    """For each episode, the root of its mean move as a share of the range. It is 0 where a cost can price moves."""
    if plant.cost is not no_cost or isinstance(plant.actions, int):
        return np.zeros(len(actions))
    moves = np.abs(np.diff(actions, axis=1)).sum(axis=1) / actions.shape[1] / np.ptp(plant.action_bounds, axis=0)
    return np.sqrt(np.nan_to_num(moves.mean(axis=1), nan=1.0))


def _ratios(specs: list[TimeSpec], played: Trajectories, plant: Plant, graded: bool) -> np.ndarray:
    with np.errstate(all="ignore"):
        ratios = np.array([(spec.graded if graded else spec.ratios)(played, plant) for spec in specs])
    return np.where((ratios < WORST_RATIO) & ~played.failed, ratios, WORST_RATIO)
