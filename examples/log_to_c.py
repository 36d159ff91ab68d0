"""
From a logged test of a gantry crane to a controller in C: fit, specs, train, verify against a PID, report, export.

The log is simulated here. With a real crane, read yours instead, as with `pandas.read_csv`.
"""

import math

import numpy as np

from sb3_signrl import PID, SIGNRL, Plant, Uniform, analysis, fit, specs
from sb3_signrl.export import export
from sb3_signrl.report import report


def dynamics(x, u, p):
    _, speed, swing, swing_rate = x
    acceleration = (p.gain * u[0] - speed) / p.lag
    pull = (9.81 * math.sin(swing) + acceleration * math.cos(swing)) / p.rope
    return speed, acceleration, swing_rate, -pull - p.damping * swing_rate


# What is known before the test: the equations, the task, and rough guesses.
crane = Plant(
    dynamics=dynamics,
    cost=lambda x, u, r: (r[0] - x[0]) ** 2 + 10 * x[2] ** 2 + 0.003 * u[0] ** 2,
    params={"gain": 0.02, "lag": 1.0, "rope": 5.0, "damping": 0.2},
    output=lambda x: x[0],
    reference=Uniform(0.5, 1.0),
    start=[0.0, 0.0, 0.0, 0.0],
    actions=[(-10, 10)],
    dt=0.05,
    max_steps=200,
    sensor_noise=[0.001, 0.005, 0.001, 0.005],
    state_names=("position [m]", "speed [m/s]", "swing [rad]", "swing rate [rad/s]"),
    output_names=("position [m]",),
    action_names=("drive [V]",),
    specs=[
        specs.Overshoot(0.05),
        specs.SettlingTime(5.0),
        specs.SettlingTime(6.0, state="swing", within=0.01),
        specs.Peak(0.17, state="swing"),
    ],
)


def simulated_log():
    """Half a minute of random steps on the "real" crane, whose logger drops some samples."""
    rng = np.random.default_rng(0)
    rig = crane.make(gain=0.08, lag=0.25, rope=1.2, damping=0.05, max_steps=600)
    drive = np.repeat(rng.uniform(-4, 4, 30), 20)
    observations = [rig.reset(seed=0)[0]] + [rig.step([volts])[0] for volts in drive]
    measured = np.array(observations)[:, :4]  # measured[k] is read just before drive[k] is applied.
    measured[rng.random(len(measured)) < 0.03] = np.nan
    return drive, measured


def main(seed=0):
    drive, measured = simulated_log()
    found = fit(crane, drive, measured, params=["gain", "lag", "rope", "damping"])
    print(found, end="\n\n")
    found.plot().savefig("fit.png")

    plant = found.with_ranges()  # Training and the checks cover what the fit leaves open.
    model = SIGNRL("LinearPolicy", plant.make(), seed=seed).learn(10_000_000)

    pid = PID(kp=10.0, ki=0.0, kd=0.5)  # It sees the position alone, so the load swings on.
    print(analysis.verify(model, plant, baseline=pid), end="\n\n")
    report(model, plant, "report.html", baseline=pid, title="Gantry crane")
    print("Wrote fit.png, report.html,", *export(model, "firmware"))


if __name__ == "__main__":
    main()
