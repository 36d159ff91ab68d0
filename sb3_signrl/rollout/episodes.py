"""The `episodes` back end: whole episodes where the env lives."""

import contextlib
import math
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from sb3_signrl.controllers.base import Controller, Parameters
from sb3_signrl.controllers.tally import empty_tallies
from sb3_signrl.rollout.base import Backend, Episodes, Rules, Stop, dealing_order
from sb3_signrl.rollout.queue import Queue
from sb3_signrl.rollout.workers import Workers

_MOST_COPIED = 4e6  # Bytes. Beyond this, sending all the work to every worker costs more than it saves.


class EpisodesBackend(Backend):
    name = "episodes"

    def __init__(self, workers: Workers, controller: Controller, rules: Rules) -> None:
        self.workers = workers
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

    def run(self, parameters: Parameters, which: np.ndarray, seeds: np.ndarray) -> Episodes:
        n = len(seeds)
        infos: list[Any] = [None] * n
        episodes = Episodes(np.empty(n), np.empty(n), empty_tallies(n, parameters.mean.shape[1]), infos)
        copied = sum(array.nbytes for array in (*parameters, which, seeds)) * self.workers.size
        deal = self._through_queue if self.queue and copied <= _MOST_COPIED else self._in_batches
        for jobs, result in deal(parameters, which, seeds, dealing_order(seeds)):
            episodes.returns[jobs], episodes.totals[jobs], episodes.tallies[jobs] = result[:3]
            for job, info in zip(jobs.tolist(), result.infos or (), strict=True):
                infos[job] = info
        return episodes

    def _through_queue(
        self, parameters: Parameters, which: np.ndarray, seeds: np.ndarray, order: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Episodes]]:
        """Every worker gets all the work and takes one episode at a time, so none waits for a message."""
        assert self.queue
        self.queue.restart()
        replies = self.workers.call_all("run", parameters, which[order], seeds[order], True)
        if None in replies:
            raise Stop
        for played, result in replies:
            yield order[played], result

    def _in_batches(
        self, parameters: Parameters, which: np.ndarray, seeds: np.ndarray, waiting: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Episodes]]:
        workers = self.workers
        given: dict[int, np.ndarray] = {}
        idle = np.roll(np.arange(workers.size), seeds[0]).tolist()
        while len(waiting) or given:
            while len(waiting) and idle:
                # Batches shrink as the work runs out, so that uneven episodes still end together.
                size = math.ceil(len(waiting) / (1.5 * workers.size if workers.concurrent else len(idle)))
                worker = idle.pop()
                given[worker], waiting = waiting[:size], waiting[size:]
                rows, local = np.unique(which[given[worker]], return_inverse=True)
                workers.send([worker], "run", parameters.take(rows), local, seeds[given[worker]])
            worker, reply = workers.receive()
            jobs = given.pop(worker)
            if reply is None:
                for _ in given:  # They stop at their next step.
                    workers.receive()
                raise Stop
            idle.append(worker)
            yield jobs, reply[1]
