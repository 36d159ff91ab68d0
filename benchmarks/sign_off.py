"""
CPU time of linear plants, of training to specs, and of the report: `python -m benchmarks.sign_off [PART ...]`.

The parts are lti, specs and report.
"""

import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import control

from benchmarks.plants import oven
from sb3_signrl import PID, SIGNRL, Plant, Uniform, analysis, specs
from sb3_signrl.report import report

N_STEPS = 3_000_000
N_ROUNDS = 3


def seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def ratio(policy, plant, other):
    """Of the time for a step of training on the plant to that on the other, each at its best."""

    def per_step(plant):
        model = SIGNRL(policy, plant.make(), seed=0, n_threads=1, n_eval_episodes=4, restarts=False)
        return seconds(lambda: model.learn(N_STEPS)) / model.num_timesteps

    times = [(per_step(plant), per_step(other)) for _ in range(N_ROUNDS)]
    own, others = map(min, zip(*times, strict=True))
    return f"{own / others:.2f} ({1e9 * own:.0f} ns against {1e9 * others:.0f} ns)"


def motor():
    """1 / (s (s + 1)), sampled by hand."""
    return Plant(
        step=lambda x, u: (x[0] + 0.04877 * x[1] + 0.001229 * u[0], 0.9512 * x[1] + 0.04877 * u[0]),
        cost=lambda x, u, r, u_prev: abs(r[0] - x[0]) + 4 * abs(u[0] - u_prev[0]),
        observe=lambda x: x[0],
        output=lambda x: x[0],
        reference=Uniform(-0.5, 0.5),
        start=[0.0, 0.0],
        actions=[(-1, 1)],
        dt=0.05,
        max_steps=400,
    )


def lti():
    plant = Plant.from_lti(control.tf(1, [1, 1, 0]), dt=0.05, actions=[(-1, 1)], max_steps=400)
    print("from_lti against a hand-written plant:", ratio(PID(), plant, motor()))


def with_specs():
    plant = motor().replace(specs=[specs.Overshoot(0.05), specs.SettlingTime(5), specs.Peak(0.5, state=1)])
    for name, policy in (("PID", PID()), ("MLP", "MlpPolicy")):
        print(f"three specs against none, {name}:", ratio(policy, plant, motor()))
    plant = plant.replace(specs=[*plant.specs, specs.Recovery(5, load=0.1, within=0.05)])
    print("the same and a Recovery, PID:", ratio(PID(), plant, motor()))


def oven_report():
    wanted = [specs.Overshoot(0.1), specs.SettlingTime(600), specs.Recovery(600, load=10, within=1.0)]
    plant = oven.plant.replace(specs=[*wanted, specs.GainMargin(6), specs.PhaseMargin(45)])
    pi = PID(oven.Conventional.gain, oven.Conventional.gain / oven.Conventional.reset_time, 0.0)
    analysis.record(pi, plant.make(), 1)  # Compiles.
    print(f"verify, oven: {seconds(lambda: analysis.verify(pi, plant)):.1f} s")
    with tempfile.TemporaryDirectory() as folder:
        print(f"report, oven: {seconds(lambda: report(pi, plant, Path(folder, 'report.html'))):.1f} s")
        signrl = [sys.executable, "-m", "sb3_signrl"]
        train = ["train", f"{oven.__file__}:make_env", "--steps", "3e6", "--out", "run"]
        subprocess.run([*signrl, *train], cwd=folder, check=True, capture_output=True)
        start = time.perf_counter()
        subprocess.run([*signrl, "report", "run"], cwd=folder, check=True, capture_output=True)
        print(f"`signrl report`, oven without specs, wall time with imports: {time.perf_counter() - start:.1f} s")


PARTS = {"lti": lti, "specs": with_specs, "report": oven_report}

if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)  # Short runs miss specs, and an MLP has no memory.
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
