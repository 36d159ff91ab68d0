"""Runs many long jobs, shows progress, and keeps each result on disk so that an interrupted batch resumes."""

import contextlib
import csv
import hashlib
import importlib.metadata
import io
import json
import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import psutil
from rich.console import Console
from rich.progress import Progress

from sb3_signrl.saving import write_atomically
from signrl_envs.ranges import check_count


def run_jobs(
    function: Callable[..., dict[str, Any]],
    jobs: Sequence[dict[str, Any]],
    folder: Path,
    n_jobs: int = 1,
    isolated: bool = True,
) -> list[dict[str, Any]]:
    """
    Each job merged with `function(**job)`, in order. Results already in `folder`/finished are reused.

    :param isolated: Give every job a new process, so that its time and memory are its own.
    """
    check_count("jobs", n_jobs)
    version = importlib.metadata.version("sb3-signrl")
    keys = (json.dumps([function.__name__, version, job], sort_keys=True) for job in jobs)
    files = [folder / "finished" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json" for key in keys]
    missing = {file: job for file, job in zip(files, jobs, strict=True) if not file.exists()}
    (folder / "finished").mkdir(parents=True, exist_ok=True)
    console = Console(stderr=True)
    pool = ProcessPoolExecutor(
        n_jobs,
        multiprocessing.get_context("spawn"),
        initializer=signal.signal,
        initargs=(signal.SIGINT, signal.SIG_IGN),
        max_tasks_per_child=1 if isolated else None,
    )
    with pool, Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Runs", total=len(jobs), completed=len(jobs) - len(missing))
        try:
            futures = {pool.submit(function, **job): file for file, job in missing.items()}
            for count, future in enumerate(as_completed(futures), len(jobs) - len(missing) + 1):
                write_atomically(futures[future], json.dumps(missing[futures[future]] | future.result()).encode())
                progress.advance(task)
                if not console.is_terminal and count % max(1, len(jobs) // 20) == 0:
                    console.print(f"{count} of {len(jobs)} runs finished")
        except BaseException:
            for pid in list(pool._processes):
                with contextlib.suppress(psutil.NoSuchProcess):
                    for process in (*psutil.Process(pid).children(recursive=True), psutil.Process(pid)):
                        process.kill()
            raise
    return [json.loads(file.read_bytes()) for file in files]


class Meter:
    """Wall time and CPU time within `running` blocks, and the most memory seen at the end of one. Workers count too."""

    def __init__(self) -> None:
        self.seconds = self.cpu_seconds = self.peak_mb = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        process = psutil.Process()
        cpu, began = self._cpu(process), time.perf_counter()
        yield
        self.seconds += time.perf_counter() - began
        self.cpu_seconds += self._cpu(process) - cpu
        # Workers share their libraries with us, so only what is theirs alone is added.
        used = process.memory_info().rss + sum(
            child.memory_full_info().uss for child in process.children(recursive=True)
        )
        self.peak_mb = max(self.peak_mb, used / 1e6)

    @staticmethod
    def _cpu(process: psutil.Process) -> float:
        return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in process.children(recursive=True))


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    writer = csv.DictWriter(
        text := io.StringIO(), list({key: None for row in rows for key in row}), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
    write_atomically(path, text.getvalue().encode())


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.8g}"
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@")) else value
