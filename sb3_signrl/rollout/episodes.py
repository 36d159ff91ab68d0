"""The `episodes` back end: whole episodes where the env lives, with one message for a batch of them."""

import math
from typing import Any

import numpy as np

from sb3_signrl.network import Controllers, Network
from sb3_signrl.rollout.base import Backend, Episodes, Rules, dealing_order
from sb3_signrl.rollout.workers import Workers
from sb3_signrl.tally import empty_tallies


class EpisodesBackend(Backend):
    name = "episodes"

    def __init__(self, workers: Workers, network: Network, rules: Rules) -> None:
        self.workers, self.network = workers, network
        workers.call_all("prepare", network, rules)

    def run(self, controllers: Controllers, which: np.ndarray, seeds: np.ndarray) -> Episodes:
        n, workers = len(seeds), self.workers
        infos: list[Any] = [None] * n
        episodes = Episodes(np.empty(n), np.empty(n), empty_tallies(n, self.network.n_inputs), infos)
        waiting, given = dealing_order(seeds), dict[int, np.ndarray]()
        idle = np.roll(np.arange(workers.size), seeds[0]).tolist()
        while len(waiting) or given:
            while len(waiting) and idle:
                # Batches shrink as the work runs out, so that uneven episodes still end together.
                size = math.ceil(len(waiting) / (1.5 * workers.size if workers.concurrent else len(idle)))
                worker = idle.pop()
                given[worker], waiting = waiting[:size], waiting[size:]
                rows, local = np.unique(which[given[worker]], return_inverse=True)
                workers.send(worker, "run", controllers.take(rows), local, seeds[given[worker]])
            worker, result = workers.receive()
            idle.append(worker)
            jobs = given.pop(worker)
            episodes.returns[jobs], episodes.totals[jobs], episodes.tallies[jobs] = result[:3]
            for job, info in zip(jobs.tolist(), result.infos, strict=True):
                infos[job] = info
        return episodes
