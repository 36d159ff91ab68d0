"""An unstable plant: a steel ball hangs below an electromagnet, and falls or sticks within a tenth of a second."""

from sb3_signrl import SIGNRL, DisturbanceWrapper, Impulse, Plant, Uniform
from sb3_signrl.analysis import check_closed_loop, record

GAP = 0.010  # m


def dynamics(x, u, p):
    gap, velocity, current = x
    pull = p.magnet * (current / gap) ** 2
    return velocity, 9.81 - pull / p.mass, (u[0] - p.resistance * current) / p.inductance


def cost(x, u):
    return ((x[0] - GAP) / 0.001) ** 2 + (x[1] / 0.05) ** 2 + ((u[0] - 8) / 8) ** 2


plant = Plant(
    dynamics=dynamics,
    cost=cost,
    failed=lambda x: abs(x[0] - GAP) > 0.005,
    params={"mass": 0.05, "magnet": 7.66e-5, "resistance": 10.0, "inductance": 0.1},
    start=[Uniform(0.009, 0.011), 0.0, 0.8],
    actions=[(0.0, 24.0)],  # V
    initial_action=8.0,  # It holds the ball until the first command arrives.
    dt=0.002,
    state_names=("gap", "velocity", "current"),
)

# The rig as it may really be: another ball, a warm coil, a late sample, a noisy sensor.
uncertain = plant.replace(
    mass=Uniform.around(0.05, 0.3),
    resistance=Uniform.around(10.0, 0.15),
    delay=Uniform(0, 5),
    sensor_noise=[1e-5, 1e-3, 2e-3],
)


def train(plant, seed=0):
    env = DisturbanceWrapper(plant.make(), Impulse(at=Uniform(50, 150), size=Uniform(-10, 10)))
    return SIGNRL("MlpPolicy", env, seed=seed).learn(5_000_000)


if __name__ == "__main__":
    for name, trained_on in (("nominal", plant), ("robust", uncertain)):
        model = train(trained_on)
        survived = record(model, uncertain.make(1000), n_episodes=500).survived.mean()
        print(f"{name}: {check_closed_loop(model, plant)[0].verdict}, survives {survived:.0%} of the uncertain plants")
