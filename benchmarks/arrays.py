"""
Plants written with NumPy arrays, against the same plants written with tuples.

    python -m benchmarks.arrays
"""

import math
import time

import numpy as np

from benchmarks.timing import side_by_side, table
from sb3_signrl import SIGNRL, Plant, Uniform
from signrl_envs.compiling.jit import LANES
from signrl_envs.simulation.simulator import Simulation
from signrl_envs.simulation.transition import STEP

INERTIA = np.array([1.0, 1.5, 2.2])
RATIOS = np.array([3.5, 2.0])
SPEEDS = np.linspace(-2, 2, 10)
TORQUES = np.cos(SPEEDS)
MASSES = np.array([[2.0, 0.0], [0.0, 1.0]])


def linear(a, b):
    q = np.diag(np.linspace(1, 2, len(a)))

    def written_out(weights, terms):
        return " + ".join(f"{w!r} * {term}" for w, term in zip(weights.tolist(), terms, strict=True) if w)

    names = [f"x[{i}]" for i in range(len(a))] + [f"u[{i}]" for i in range(b.shape[1])]
    rows = [written_out(row, names) for row in np.hstack([a, b])]
    cost = written_out(np.append(np.diag(q), np.ones(b.shape[1])), [f"{name} ** 2" for name in names])
    arrays = {"dynamics": lambda x, u: a @ x + b @ u, "cost": lambda x, u: x @ q @ x + u @ u}
    tuples = {"dynamics": eval(f"lambda x, u: ({', '.join(rows)})"), "cost": eval(f"lambda x, u: {cost}")}
    return *b.shape, arrays, tuples


def dense(n_states, n_inputs):
    rng = np.random.default_rng(0)
    a = rng.normal(size=(n_states, n_states)) / math.sqrt(n_states) - np.eye(n_states)
    return linear(a, rng.normal(size=(n_states, n_inputs)))


def chain(n_states):
    return linear(np.eye(n_states, k=-1) - 2 * np.eye(n_states) + np.eye(n_states, k=1), np.eye(n_states, 1))


def pendulum():
    arrays = {
        "dynamics": lambda x, u: np.array([x[1], np.clip(u, -0.8, 0.8)[0] - 9.81 * np.sin(x[0])]),
        "cost": lambda x, u: np.sum(x**2) + np.dot(u, u),
    }
    tuples = {
        "dynamics": lambda x, u: (x[1], min(max(u[0], -0.8), 0.8) - 9.81 * math.sin(x[0])),
        "cost": lambda x, u: x[0] ** 2 + x[1] ** 2 + u[0] ** 2,
    }
    return 2, 1, arrays, tuples


def rigid_body():
    def with_arrays(x, u):
        g, w = x[:3], x[3:]
        return np.concatenate([np.cross(g, w), (u - np.cross(w, INERTIA * w)) / INERTIA])

    def with_tuples(x, u):
        a, b, c, p, q, r = x
        turning = b * r - c * q, c * p - a * r, a * q - b * p
        return (*turning, u[0] - 0.7 * q * r, (u[1] + 1.2 * r * p) / 1.5, (u[2] - 0.5 * p * q) / 2.2)

    arrays = {"dynamics": with_arrays, "cost": lambda x: np.linalg.norm(x[3:])}
    tuples = {"dynamics": with_tuples, "cost": lambda x: math.sqrt(x[3] ** 2 + x[4] ** 2 + x[5] ** 2)}
    return 6, 3, arrays, tuples


def arm():
    def with_arrays(x, u):
        mass = MASSES + 0.5 * np.cos(x[1]) * np.array([[2, 1], [1, 0]])
        return np.hstack([x[2:], np.linalg.solve(mass, u - np.sin(x[:2]) - np.tanh(x[2:]))])

    def with_tuples(x, u):
        c = 0.5 * math.cos(x[1])
        f = u[0] - math.sin(x[0]) - math.tanh(x[2])
        g = u[1] - math.sin(x[1]) - math.tanh(x[3])
        determinant = 2 + 2 * c - c * c
        return x[2], x[3], (f - c * g) / determinant, ((2 + 2 * c) * g - c * f) / determinant

    arrays = {"dynamics": with_arrays, "cost": lambda x: np.abs(x[:2]).sum()}
    tuples = {"dynamics": with_tuples, "cost": lambda x: abs(x[0]) + abs(x[1])}
    return 4, 2, arrays, tuples


def geared():
    def with_arrays(x, u):
        ratio = RATIOS[int(u[0] > 0)]
        return np.array([x[1], ratio * np.interp(x[1], SPEEDS, TORQUES)]) - 0.1 * x

    def with_tuples(x, u):
        ratio = (3.5, 2.0)[int(u[0] > 0)]
        return x[1] - 0.1 * x[0], ratio * np.interp(x[1], SPEEDS, TORQUES) - 0.1 * x[1]

    arrays = {"dynamics": with_arrays, "cost": lambda x: x @ x}
    tuples = {"dynamics": with_tuples, "cost": lambda x: x[0] ** 2 + x[1] ** 2}
    return 2, 1, arrays, tuples


PLANTS = {
    "Pendulum: `np.array`, `np.clip`, `np.sum`": pendulum,
    "Rigid body: slices, `np.cross`, `np.linalg.norm`": rigid_body,
    "Arm: `np.sin` of an array, `np.linalg.solve`": arm,
    "Gearbox: an index that depends on the action, `np.interp`": geared,
    "`A @ x + B @ u`, 4 states": lambda: dense(4, 1),
    "`A @ x + B @ u`, 20 states": lambda: dense(20, 4),
    "The same, tridiagonal, against its nonzero terms": lambda: chain(20),
}


def learning(plant):
    model = SIGNRL("MlpPolicy", plant.make(), seed=0, n_threads=1)
    began = time.process_time()
    model.learn(1_000_000)
    return (time.process_time() - began) / model.num_timesteps


def stepping(plant, n_steps=2000):
    simulation = Simulation(plant, compiled=True)
    for lane in range(LANES):
        simulation.advance(lane)
    began = time.process_time()
    for _ in range(n_steps):
        simulation.advance(STEP, LANES)
    return (time.process_time() - began) / (n_steps * LANES)


def main():
    row = table("Plant", "Tuples, ns a step", "Arrays", "Times slower", "Times slower in `learn`")
    for name, make in PLANTS.items():
        n_states, n_inputs, *styles = make()
        task = {"start": [Uniform(-0.5, 0.5)] * n_states, "actions": [(-1, 1)] * n_inputs, "dt": 0.02, "substeps": 4}
        plants = [Plant(**functions, **task) for functions in styles]
        times = side_by_side({(f, p): lambda f=f, p=p: f(p) for f in (stepping, learning) for p in plants}, rounds=3)
        arrays, tuples, learning_arrays, learning_tuples = times.values()
        ratios = arrays / tuples, learning_arrays / learning_tuples
        row(name, f"{tuples * 1e9:.0f}", f"{arrays * 1e9:.0f}", *(f"{ratio:.1f}" for ratio in ratios))


if __name__ == "__main__":
    main()
