"""The `episodes` back end: whole episodes where the env lives."""

import contextlib
import math
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from sb3_signrl.controllers.base import Controller, Parameters
from sb3_signrl.controllers.tally import empty_tallies
from sb3_signrl.rollout.base import Backend, Episodes, Jobs, Rules, Stop, dealing_order
from sb3_signrl.rollout.queue import Queue
from sb3_signrl.rollout.workers import Workers

_MOST_COPIED = 4e6  # Bytes. Beyond this, sending all the work to every worker costs more than it saves.


class EpisodesBackend(Backend):
    name = "episodes"

    def __init__(self, workers: Workers, controller: Controller, rules: Rules) -> None:
        self.workers = workers
        self.n_memory = controller.n_memory
        self.queue = None
        with contextlib.ExitStack() as stack:
            if workers.can_queue:
                file = stack.enter_context(tempfile.NamedTemporaryFile(prefix="signrl-"))
                file.truncate(Queue.N_BYTES)
                self.queue = Queue(file.name)
            workers.call_all("prepare", controller, rules, self.queue)

    def close(self) -> None:
        if self.queue:
            self.queue.call_off()

    def run(self, parameters: Parameters, jobs: Jobs) -> Episodes:
        n = len(jobs.seeds)
        infos: list[Any] = [None] * n
        tallies = empty_tallies(jobs.marks, parameters.mean.shape[1], self.n_memory)
        episodes = Episodes(np.empty(n), np.empty(n), tallies, infos)
        copied = sum(array.nbytes for array in (*parameters, *jobs)) * self.workers.size
        deal = self._through_queue if self.queue and copied <= _MOST_COPIED else self._in_batches
        for rows, result in deal(parameters, jobs, dealing_order(jobs.seeds)):
            episodes.returns[rows], episodes.totals[rows], episodes.tallies[rows] = result[:3]
            for row, info in zip(rows.tolist(), result.infos or (), strict=True):
                infos[row] = info
        return episodes

    def _through_queue(
        self, parameters: Parameters, jobs: Jobs, order: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Episodes]]:
        """Every worker gets all the work and takes one episode at a time, so none waits for a message."""
        assert self.queue
        self.queue.restart()
        replies = self.workers.call_all("run", parameters, jobs.take(order), True)
        if None in replies:
            raise Stop
        for played, result in replies:
            yield order[played], result

    def _in_batches(
        self, parameters: Parameters, jobs: Jobs, waiting: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Episodes]]:
        workers = self.workers
        given: dict[int, np.ndarray] = {}
        idle = np.roll(np.arange(workers.size), jobs.seeds[0]).tolist()
        while len(waiting) or given:
            while len(waiting) and idle:
                # Batches shrink as the work runs out, so that uneven episodes still end together.
                size = math.ceil(len(waiting) / (1.5 * workers.size if workers.concurrent else len(idle)))
                worker = idle.pop()
                given[worker], waiting = waiting[:size], waiting[size:]
                batch = jobs.take(given[worker])
                rows, local = np.unique(batch.which, return_inverse=True)
                workers.send([worker], "run", parameters.take(rows), batch._replace(which=local))
            worker, reply = workers.receive()
            played = given.pop(worker)
            if reply is None:
                for _ in given:  # They stop at their next step.
                    workers.receive()
                raise Stop
            idle.append(worker)
            yield played, reply[1]
