"""Everything else that a user calls, small and large, beside a peer where there is one."""

import contextlib
import functools
import io
import subprocess
import sys
import tempfile
import timeit
import tracemalloc

import gymnasium as gym
import numpy as np
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.timing import learning_rate, seconds, side_by_side, table
from sb3_signrl import SIGNRL, DisturbanceWrapper

CART_POLE, PENDULUM = "ContinuousCartPole-v0", "signrl/Pendulum-v1"


class Idle(BaseCallback):
    def _on_step(self):
        return True


def model(env=CART_POLE, **kwargs):
    return SIGNRL("MlpPolicy", env, seed=5000, **kwargs)


def each(function, number):
    """A contender that returns the seconds of one call."""
    function()
    return lambda: timeit.timeit(function, number=number) / number


def show(time):
    return f"{time:.2f} s" if time >= 1 else f"{time * 1e3:.3g} ms" if time >= 1e-3 else f"{time * 1e6:.3g} µs"


def versus(row, name, ours, peer_name, peer, rounds=3):
    times = side_by_side({"ours": ours, "peer": peer}, rounds)
    row(name, show(times["ours"]), peer_name, show(times["peer"]), f"{times['ours'] / times['peer']:.2f}")


def stepping(env, action):
    env.reset(seed=0)

    def step():
        if any(env.step(action)[2:4]):
            env.reset()

    return each(step, 5000)


def learning(row):
    def run(steps, callback=lambda: None, progress_bar=False, **kwargs):
        return lambda: seconds(lambda: model(**kwargs).learn(steps, callback(), progress_bar=progress_bar))

    def with_bar():
        with contextlib.redirect_stdout(io.StringIO()):
            return run(10**8, progress_bar=True)()

    def evaluating():
        return EvalCallback(make_vec_env(CART_POLE), eval_freq=10**7, verbose=0)

    def plain_plus_evaluations():
        trained = model()
        return seconds(lambda: [trained.learn(10**8), [evaluate_policy(trained, trained.env, 5) for _ in range(10)]])

    plain = run(10**8)
    versus(row, "100M compiled steps, TensorBoard", run(10**8, tensorboard_log="tb"), "no logging", plain)
    versus(row, "100M compiled steps, progress bar", with_bar, "no bar", plain)
    versus(
        row,
        "100M compiled steps, 10 EvalCallback tests",
        run(10**8, evaluating),
        "training, then the tests",
        plain_plus_evaluations,
    )
    versus(
        row,
        "500k compiled steps, own callback",
        run(500_000, Idle, backend="compiled"),
        "A2C's calls to it alone",
        callback_calls(500_000),
    )
    for n_envs in (1, 16):

        def per_step(make, steps=20_000):
            return lambda: 1 / learning_rate(make(), steps, callback=Idle())

        venv = make_vec_env(PENDULUM, n_envs)
        ours, a2c = (
            per_step(functools.partial(model, venv, backend="stepped")),
            per_step(functools.partial(A2C, "MlpPolicy", venv), 1000 * n_envs),
        )
        versus(row, f"a `stepped` step, {n_envs} envs, own callback", ours, "A2C", a2c)
    env = gym.make(PENDULUM)
    episodes = lambda: 1 / learning_rate(model(PENDULUM, backend="episodes"), 100_000)  # noqa: E731
    versus(row, "an `episodes` step", episodes, "its `env.step`", stepping(env, np.zeros(1, np.float32)))


def callback_calls(n):
    callback = Idle()
    callback.init_callback(model())
    return lambda: timeit.timeit(lambda: (callback.update_locals({}), callback.on_step()), number=n)


def calls(row):
    for layers in ([20], [128, 128]):
        ours, a2c = (
            model(policy_kwargs={"net_arch": layers}),
            A2C("MlpPolicy", CART_POLE, policy_kwargs={"net_arch": layers}),
        )
        for shape, number in (((4,), 2000), ((10_000, 4), 5)):
            observations = np.random.default_rng(0).normal(size=shape).astype(np.float32)
            contenders = [
                each(functools.partial(m.predict, observations, deterministic=True), number) for m in (ours, a2c)
            ]
            versus(row, f"`predict` on {shape}, {layers}", contenders[0], "A2C", contenders[1])
        saves = [
            each(functools.partial(m.save, type(m).__name__), 5) for m in (ours.learn(max_generations=3), a2c.learn(10))
        ]
        versus(row, f"`save`, {layers}", saves[0], "A2C", saves[1])
        versus(
            row, f"`load`, {layers}", each(lambda: SIGNRL.load("SIGNRL"), 5), "A2C", each(lambda: A2C.load("A2C"), 5)
        )
    push, gymnasium = np.float32([10]), stepping(gym.make("CartPole-v1"), 1)
    versus(row, "`env.step`", stepping(gym.make(CART_POLE), push), "CartPole-v1", gymnasium)
    versus(
        row, "`env.step`, disturbed", stepping(DisturbanceWrapper(gym.make(CART_POLE)), push), "CartPole-v1", gymnasium
    )


def commands(row):
    def python(*arguments):
        return lambda: seconds(lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True))

    times = side_by_side({"ours": python("-m", "sb3_signrl", "--help")}, 3)
    row("`signrl --help`", show(times["ours"]), "", "", "")
    for command, rounds in (
        ("train --out run --overwrite", 3),
        ("evaluate run", 1),
        ("evaluate run --check --envelope", 1),
        ("export run", 1),
        ("compare --algo signrl --seeds 1", 1),
    ):
        ours = python("-m", "sb3_signrl", *command.split())
        versus(
            row,
            f"`signrl {command.split(' --out')[0]}`",
            ours,
            "importing SB3",
            python("-c", "import stable_baselines3"),
            rounds,
        )


def scaling():
    """On the pendulum, whose episodes all have one length, so that the work is exactly as stated."""

    def cost(particles=30, layers=(20,), generations=10):
        def run():
            model(PENDULUM, n_particles=particles, n_eval_episodes=1, policy_kwargs={"net_arch": list(layers)}).learn(
                max_generations=generations
            )

        time = min(seconds(run) for _ in range(3))
        tracemalloc.start()
        run()
        memory = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return time, memory

    row = table("`learn`, compiled", "Time", "Times the row above", "Peak memory", "Times the row above")
    for series in (
        {f"{n:,} particles": {"particles": n} for n in (8, 41, 410, 4096)},
        {
            f"{n:,} weights": {"layers": layers}
            for n, layers in ((4, ()), (21, [4]), (201, [40]), (2017, [42, 42]), (20_015, [139, 138]))
        },
        {f"{n:,} generations": {"generations": n} for n in (100, 1000, 10_000)},
    ):
        last = None
        for name, kwargs in series.items():
            now = cost(**kwargs)
            growth = [f"{a / b:.1f}" for a, b in zip(now, last, strict=True)] if last else ["", ""]
            row(name, show(now[0]), growth[0], f"{now[1] / 1e6:.1f} MB", growth[1])
            last = now


def main():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        row = table("Call", "Ours", "Beside", "Theirs", "Ours / theirs")
        for section in (learning, calls, commands):
            section(row)
        scaling()
