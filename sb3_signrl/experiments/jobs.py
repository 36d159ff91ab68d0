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
from multiprocessing.process import BaseProcess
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
    bystanders = set(multiprocessing.active_children())
    n_done = len(jobs) - len(missing)
    pool = ProcessPoolExecutor(
        n_jobs,
        multiprocessing.get_context("spawn"),
        initializer=signal.signal,
        initargs=(signal.SIGINT, signal.SIG_IGN),
        max_tasks_per_child=1 if isolated else None,
    )
    with pool, Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Runs", total=len(jobs), completed=n_done)
        try:
            futures = {pool.submit(function, **job): file for file, job in missing.items()}
            for count, future in enumerate(as_completed(futures), n_done + 1):
                file = futures[future]
                write_atomically(file, json.dumps(missing[file] | future.result()).encode())
                progress.advance(task)
                if not console.is_terminal and count % max(1, len(jobs) // 20) == 0:
                    console.print(f"{count} of {len(jobs)} runs finished")
        except BaseException:
            _kill(pool, set(multiprocessing.active_children()) - bystanders)
            raise
    return [json.loads(file.read_bytes()) for file in files]


def _kill(pool: ProcessPoolExecutor, workers: set[BaseProcess]) -> None:
    """End the pool's workers, and every process that they started."""
    descendants = []  # Listed first, for an orphan can no longer be traced.
    for worker in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            descendants += psutil.Process(worker.pid).children(recursive=True)
    pool.kill_workers()
    for process in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


class Meter:
    """
    Wall time and CPU time within `running` blocks, and the most memory seen at the end of one.

    Workers that are alive at the end of a block count too. Memory is the sum of resident sizes,
    which every system reports, so a library counts once for each process that has loaded it.
    """

    def __init__(self) -> None:
        self.seconds = self.cpu_seconds = self.peak_mb = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        cpu_before = _of_children(_cpu_seconds)
        own_cpu_before = time.process_time()
        began = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - began
        self.cpu_seconds += time.process_time() - own_cpu_before
        self.cpu_seconds += sum(cpu - cpu_before.get(child, 0) for child, cpu in _of_children(_cpu_seconds).items())
        used = _resident_mb(psutil.Process()) + sum(_of_children(_resident_mb).values())
        self.peak_mb = max(self.peak_mb, used)


def _of_children(measure: Callable[[psutil.Process], float]) -> dict[psutil.Process, float]:
    readings = {}
    for child in psutil.Process().children(recursive=True):
        # A child may end at any moment, or belong to another user.
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            readings[child] = measure(child)
    return readings


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def _resident_mb(process: psutil.Process) -> float:
    return process.memory_info().rss / 1e6


def grouped(rows: Sequence[dict[str, Any]], key: str) -> dict[Any, list[dict[str, Any]]]:
    return {name: [row for row in rows if row[key] == name] for name in dict.fromkeys(row[key] for row in rows)}


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]], hidden: Sequence[str] = ()) -> None:
    columns = list(dict.fromkeys(key for row in rows for key in row if key not in hidden))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_cell(row.get(key)) for key in columns] for row in rows)
    write_atomically(path, text.getvalue().encode())


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.8g}"
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@")) else value
