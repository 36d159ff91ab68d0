"""The `compiled` back end: the kernel, on as many threads as the work repays."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from sb3_signrl.checks import check_memory
from sb3_signrl.controllers.base import Controller, Frame, Parameters
from sb3_signrl.controllers.tally import empty_tallies
from sb3_signrl.rollout import kernel
from sb3_signrl.rollout.base import Backend, Episodes, Jobs, Rules, Stop, Trajectories
from sb3_signrl.rollout.scene import Scene
from signrl_envs.compiling.compiler import is_built_in
from signrl_envs.compiling.jit import LANES
from signrl_envs.simulation.agreement import replay, verify_once
from signrl_envs.simulation.simulator import Simulation, aligned_zeros, raised_in_machine_code

_WORK_PER_THREAD = 1.5e6  # Steps times weights. With less, waking a thread costs more than it saves.
_REPLAYS = 2
_NO_TRACE = np.empty((0, 0, 0))


class CompiledBackend(Backend):
    name = "compiled"

    def __init__(self, scene: Scene, controller: Controller, rules: Rules, n_threads: int = 1) -> None:
        self.scene = scene
        self.controller = controller
        self.rules = rules
        self.n_threads = n_threads
        self.pool = ThreadPoolExecutor()
        self.n_steps = min(rules.max_steps, scene.time_limit or rules.max_steps)
        self._simulations = [Simulation(scene.plant, True, scene.settings)]
        self._stop = np.zeros(1, np.int64)
        if not is_built_in(scene.plant):
            verify_once(self._simulations[0])
        self._n_weights = sum(tensor.origin.size for tensor in controller.tensors(glorot=False))
        self._blocks = [self._block(self._simulations[0])]
        # A user's plant may cost far more per step than its controller does.
        self._work = self.n_steps * max(self._n_weights, 100 if is_built_in(scene.plant) else 500)
        self._timer = None
        if rules.deadline is not None:  # The kernel cannot read the clock, so a thread does.
            self._timer = threading.Timer(
                min(rules.deadline - time.time(), threading.TIMEOUT_MAX), self._stop.fill, [1]
            )
            self._timer.start()

    def run(self, parameters: Parameters, jobs: Jobs, trace: np.ndarray = _NO_TRACE) -> Episodes:
        n = len(jobs.seeds)
        sums = np.empty((n, 3))
        tallies = empty_tallies(jobs.marks, len(self._blocks[0].tallied), self.controller.n_memory)
        controller = (self.controller.structure, self.controller.head, parameters)

        def play(block: kernel.Block, part: slice) -> int:
            work = (jobs.which[part], jobs.seeds[part], self.scene.events, self.n_steps, float(self.rules.gamma))
            return kernel.play(block, *controller, *work, sums[part], tallies[part], trace, part.start)

        n_threads = max(1, min(self.n_threads, math.ceil(n / LANES), int(n * self._work / _WORK_PER_THREAD)))
        while len(self._blocks) < n_threads:
            first = self._simulations[0]
            self._simulations.append(Simulation(first.plant, first.code, self.scene.settings))
            self._blocks.append(self._block(self._simulations[-1]))
        parts = [slice(n * i // n_threads, n * (i + 1) // n_threads) for i in range(n_threads)]
        others = [self.pool.submit(play, self._blocks[i], parts[i]) for i in range(1, n_threads)]
        status = max([play(self._blocks[0], parts[0])] + [future.result() for future in others])
        if status == kernel.RAISED:
            raise raised_in_machine_code()
        if status == kernel.STOPPED:
            raise Stop
        if status == kernel.CUT and self.n_steps != self.scene.time_limit:
            self.rules.check_cut()
        return Episodes(sums[:, kernel.RETURN], sums[:, kernel.TOTAL], tallies, survived=sums[:, kernel.SURVIVED])

    def close(self) -> None:
        self._stop[0] = 1
        self.pool.shutdown()
        if self._timer:
            self._timer.cancel()

    def trace(self, parameters: Parameters, seeds: np.ndarray) -> Trajectories:
        """Play episodes with one controller, and keep every signal."""
        return self.run_traced(parameters, Jobs.unmarked(np.zeros(len(seeds), np.int64), seeds))[1]

    def run_traced(self, parameters: Parameters, jobs: Jobs) -> tuple[Episodes, Trajectories]:
        seeds = jobs.seeds
        n = self.scene.plant.sizes
        ends = np.cumsum([n.states, n.errors, n.errors, self.controller.n_inputs, n.actions, n.disturbances])
        n_bytes = 24.0 * len(seeds) * self.n_steps * ends[-1]
        check_memory(n_bytes, f"`n_episodes`={len(seeds):,} of {self.n_steps:,} steps", "Play fewer.")
        rows = np.empty((ends[-1] + 1, self.n_steps + 1, len(seeds))).T  # Neighbouring lanes write side by side.
        episodes = self.run(parameters, jobs, rows.T)
        lengths = episodes.lengths.astype(int)
        alive, failed = rows[:, :2, -1].T.astype(bool)
        for k in np.flatnonzero(lengths < self.n_steps):
            rows[k, lengths[k] + 1 :] = np.nan
            rows[k, lengths[k], ends[3] :] = np.nan
        states, outputs, references, observations, actions, disturbances, _ = np.split(rows, ends, axis=2)
        inputs = actions[:, :-1], disturbances[:, :-1]
        outcomes = (episodes.totals, lengths, alive, failed)
        return episodes, Trajectories(states, observations, *inputs, *outcomes, outputs, references)

    def lift_time_limit(self) -> None:
        """For the checks that follow training."""
        self._stop = np.zeros(1, np.int64)
        self._blocks = [self._block(simulation) for simulation in self._simulations]

    def confirm(self, parameters: Parameters) -> None:
        if is_built_in(self.scene.plant):
            return
        self.lift_time_limit()
        played = self.trace(parameters, np.arange(_REPLAYS))
        for seed, length in enumerate(played.lengths):
            inputs = zip(played.actions[seed, :length], played.disturbances[seed, :length], strict=True)
            replay(self._simulations[0], seed, inputs)

    def _block(self, simulation: Simulation) -> kernel.Block:
        lanes = simulation.lanes
        n_inputs = self.controller.n_inputs

        def packs(n_rows: int, dtype: type = float) -> np.ndarray:
            return aligned_zeros((n_rows, LANES), dtype)

        frame = Frame(
            weights=packs(self._n_weights, np.float32),
            mean=packs(n_inputs),
            input_scale=packs(n_inputs),
            observation=lanes.observation,
            memory=packs(self.controller.n_memory),
            scratch=packs(self.controller.n_scratch, np.float32),
            action=lanes.action,
        )
        return kernel.Block(
            code=simulation.code.address,
            record=simulation.address,
            seed=lanes.seed,
            frame=frame,
            disturbance=lanes.disturbance,
            tallied=lanes.observation,
            traced=(lanes.state, lanes.output, lanes.reference),
            reward=lanes.reward[None],
            step=lanes.step[None],
            alive=lanes.alive[None],
            failed=lanes.failed,
            running=packs(1),
            tally=packs(empty_tallies(np.empty(0), n_inputs, self.controller.n_memory).shape[1]),
            stop=self._stop,
            sums=packs(3),
        )
