"""
The ACC 1990 benchmark of Wie and Bernstein, trained from its six specs with no cost.

Two masses are joined by a spring. A force acts on the first, and only the position of the second is measured.
"""

from sb3_signrl import SIGNRL, ControlLaw, Plant, Uniform, analysis, specs


def dynamics(x, u, p):
    pull = p.k * (x[1] - x[0])
    return x[2], x[3], (u[0] + pull) / p.m1, -pull / p.m2


# A unit impulse on a unit mass is a start at unit speed.
IMPULSES = {"mass 1": {"start": [0.0, 0.0, 1.0, 0.0]}, "mass 2": {"start": [0.0, 0.0, 0.0, 1.0]}}
WITHIN_30 = Uniform.around(1.0, 0.3)

plant = Plant(
    dynamics=dynamics,
    observe=lambda x: x[1],
    params={"k": 1.0, "m1": 1.0, "m2": 1.0},
    start=[0.0, 0.0, 0.0, 1.0],
    actions=[(-100, 100)],  # Far wider than the spec, so that the loop stays linear.
    dt=0.1,
    max_steps=300,
    specs=[
        *(specs.SettlingTime(15, state=1, within=0.1, at=at, name=f"settling, {n}") for n, at in IMPULSES.items()),
        *(specs.Peak(1, action=0, at=at, name=f"peak force, {n}") for n, at in IMPULSES.items()),
        specs.GainMargin(6),
        specs.PhaseMargin(30),
        specs.Stable(at={"k": Uniform(0.5, 2.0)}, name="largest pole, k from 0.5 to 2"),
        specs.Stable(at={"k": WITHIN_30, "m1": WITHIN_30, "m2": WITHIN_30}, name="largest pole, all within 30%"),
    ],
    state_names=("x1 [m]", "x2 [m]", "v1 [m/s]", "v2 [m/s]"),
    action_names=("force [N]",),
)


def third_order(y, m, p, dt):
    """Gains on a smoothed position and on its first three derivatives, then a lag."""
    acceleration = p.frequency**2 * (y[0] - m[0]) - 2 * p.damping * p.frequency * m[1]
    jerk = (acceleration - m[2]) / dt
    speed = m[1] + dt * acceleration
    position = m[0] + dt * speed
    wanted = -(p.k0 * position + p.k1 * speed + p.k2 * acceleration + p.k3 * jerk)
    force = (p.lag * m[3] + dt * wanted) / (p.lag + dt)
    return force, (position, speed, acceleration, force)


GAINS = {name: Uniform(-1, 1) for name in ("k0", "k1", "k2", "k3")}
FILTERS = {"frequency": Uniform(0.5, 5), "damping": Uniform(0.1, 1.5), "lag": Uniform(0, 1)}
law = ControlLaw(third_order, params=GAINS | FILTERS, n_memory=4)


def train(seed=0):
    return SIGNRL(law, plant.make(), seed=seed).learn(max_generations=800)


if __name__ == "__main__":
    model = train()
    print(model.tuned)
    print(analysis.margins(model, plant)[0])
