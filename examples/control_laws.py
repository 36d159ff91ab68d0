"""Two structures of one's own, tuned on a pendulum whose motor is too weak to lift it directly."""

import math

from sb3_signrl import SIGNRL, ControlLaw, Plant, Uniform
from sb3_signrl.analysis import record


def wrapped(angle):
    return (angle + math.pi) % (2 * math.pi) - math.pi


# The angle is 0 when upright.
pendulum = Plant(
    dynamics=lambda x, u: (x[1], 9.81 * math.sin(x[0]) - 0.1 * x[1] + u[0]),
    cost=lambda x, u: wrapped(x[0]) ** 2 + 0.01 * u[0] ** 2,
    start=[Uniform(3.0, 3.3), 0.0],
    actions=[(-4, 4)],
    dt=0.02,
    max_steps=400,
)


def cascade(y, m, p, dt):
    """A P loop on the angle gives the set-point of a PI loop on the speed."""
    speed_error = -p.angle_gain * y[0] - y[1]
    return p.speed_gain * speed_error + m[0], (m[0] + p.integral_gain * dt * speed_error,)


def swing_up(y, p):
    """Pump in the energy that the upright position has, then catch the pendulum with a linear law."""
    angle = wrapped(y[0])
    if abs(angle) < p.catch_angle:
        return -p.angle_gain * angle - p.speed_gain * y[1]
    energy = y[1] ** 2 / 2 + 9.81 * (math.cos(angle) - 1)
    return p.pump_gain * (p.spare_energy - energy) * math.copysign(1.0, y[1])


CASCADE = ControlLaw(cascade, dict.fromkeys(("angle_gain", "speed_gain", "integral_gain"), Uniform(0, 30)), n_memory=1)
SWING_UP = ControlLaw(
    swing_up,
    {
        "catch_angle": Uniform(0, 1),
        "angle_gain": Uniform(0, 100),
        "speed_gain": Uniform(0, 30),
        "pump_gain": Uniform(0, 20),
        "spare_energy": Uniform(-1, 1),
    },
)

if __name__ == "__main__":
    near_the_top = pendulum.make(start=[Uniform(-0.3, 0.3), 0.0])
    for name, law, env in (("cascade", CASCADE, near_the_top), ("swing-up", SWING_UP, pendulum.make())):
        model = SIGNRL(law, env, seed=0).learn(3_000_000)
        last_angles = record(model, env).states[:, -1, 0]
        print(f"{name}: {(abs(wrapped(last_angles)) < 0.02).mean():.0%} end upright, with {model.tuned}")
