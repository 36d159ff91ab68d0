import builtins
import io
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from sb3_signrl.experiments.jobs import Meter, run_jobs
from sb3_signrl.machine import n_cores

V1 = {"/sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000", "/sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}
V2 = {"/sys/fs/cgroup/cpu.max": "250000 100000"}
SLEEP = [sys.executable, "-c", "import time; time.sleep(60)"]


@pytest.mark.parametrize(("files", "cap", "expected"), [({}, "", 16), (V1, "", 3), (V2, "8", 3), (V2, "2", 2)])
def test_cores_respect_affinity_quota_and_cap(monkeypatch, files, cap, expected):
    n_cores()  # Its imports need the real files.
    with monkeypatch.context() as patch:
        patch.setenv("NUMBA_NUM_THREADS", cap)
        patch.setattr(os, "cpu_count", lambda: 64)
        patch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
        patch.setattr(os.path, "exists", files.__contains__)
        patch.setattr(builtins, "open", lambda path: io.StringIO(files[path]))
        found = n_cores()
    assert found == expected


def test_a_senseless_cap_is_refused(monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "0")
    with pytest.raises(ValueError, match="NUMBA_NUM_THREADS is '0'"):
        n_cores()


def test_the_meter_survives_macos_and_children_that_end(monkeypatch):
    def denied(process):
        raise psutil.AccessDenied

    monkeypatch.setattr(psutil.Process, "memory_full_info", denied)
    meter = Meter()
    with subprocess.Popen(SLEEP) as child:
        listed = [psutil.Process(child.pid)]
        monkeypatch.setattr(psutil.Process, "children", lambda *_, **__: listed)
        with meter.running():
            pass
        with meter.running():
            child.kill()
            child.wait()
    assert meter.peak_mb > 1
    assert meter.cpu_seconds >= 0


def fail_with_a_child(note):
    Path(note).write_text(str(subprocess.Popen(SLEEP).pid))
    raise ZeroDivisionError


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_failed_batch_ends_its_own_processes_and_no_others(tmp_path):
    note = tmp_path / "pid"
    with subprocess.Popen(SLEEP) as bystander:
        with pytest.raises(ZeroDivisionError):
            run_jobs(fail_with_a_child, [{"note": str(note)}], tmp_path, isolated=False)
        deadline = time.monotonic() + 10
        while is_running(int(note.read_text())) and time.monotonic() < deadline:
            time.sleep(0.05)
        spared = bystander.poll() is None
        bystander.kill()
    assert spared
    assert not is_running(int(note.read_text()))
