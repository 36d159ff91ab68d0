import contextlib
import functools
import multiprocessing
import os
import signal
import traceback

import gymnasium as gym
import numpy as np
import psutil
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_signrl import SIGNRL
from sb3_signrl.analysis import record
from sb3_signrl.controllers.tally import samples
from sb3_signrl.rollout import open_access, open_backend
from sb3_signrl.rollout.base import Jobs, Rules
from tests.helpers import Faulty, Target, start, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
multiprocessing.set_forkserver_preload(["sb3_signrl.signrl"])


def trained(venv, backend):
    return weights(SIGNRL("MlpPolicy", venv, seed=0, n_particles=7, backend=backend).learn(3000))


@pytest.mark.parametrize(
    ("method", "n"), [(None, 2), (None, 3), ("fork", 1), ("fork", 3), ("forkserver", 3), ("spawn", 2)]
)
def test_workers_do_not_change_the_result(method, n):
    with contextlib.closing(SubprocVecEnv([Target] * n, method) if method else DummyVecEnv([Target] * n)) as venv:
        for backend in ("episodes", "stepped"):
            np.testing.assert_array_equal(trained(venv, backend), trained(Target(), backend))
        assert venv.step(np.zeros((n, 1)))[0].shape == (n, 1)


def test_work_too_large_to_share_gives_the_same_result_in_batches():
    def train(venv):
        model = SIGNRL("MlpPolicy", venv, seed=0, policy_kwargs={"net_arch": [200, 200]})
        return weights(model.learn(max_generations=3))

    with contextlib.closing(SubprocVecEnv([Target] * 2, "fork")) as venv:
        np.testing.assert_array_equal(train(venv), train(Target()))


def test_workers_share_the_episodes_and_play_each_once():
    venv = make_vec_env(Target, 3, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    with contextlib.closing(venv):
        model = SIGNRL("MlpPolicy", venv, seed=0, n_particles=500).learn(max_generations=10)
        steps = [sum(lengths) for lengths in venv.env_method("get_episode_lengths")]
    assert min(steps) > 0 and sum(steps) == model.search_state.steps


def test_plants_in_workers_still_use_the_kernel():
    with contextlib.closing(make_vec_env("ContinuousCartPole-v0", 2, vec_env_cls=SubprocVecEnv)) as venv:
        venv.env_method("set_wrapper_attr", "length", 0.7)
        expected = trained(make_vec_env("ContinuousCartPole-v0", env_kwargs={"length": 0.7}), "compiled")
        np.testing.assert_array_equal(trained(venv, "compiled"), expected)


@pytest.mark.parametrize("backend", ["compiled", "episodes", "stepped"])
def test_identical_particles_score_the_same(backend):
    venv = make_vec_env("signrl/Pendulum-v1", 3)
    controller, parameters = SIGNRL("MlpPolicy", venv).policy.lower()
    with (
        open_access(venv) as access,
        open_backend(backend, access, controller, Rules(horizon=20), 1, None) as (opened, _),
    ):
        returns = opened.run(
            parameters.take([0] * 20), Jobs.unmarked(np.arange(20).repeat(2), np.tile([5, 6], 20))
        ).returns
    assert len(set(returns[::2])) == len(set(returns[1::2])) == 1 and returns[0] != returns[1]


@pytest.mark.parametrize("backend", ["compiled", "episodes", "stepped"])
def test_an_episode_is_sampled_at_its_mark_or_at_its_first_step(backend):
    venv = make_vec_env("signrl/Pendulum-v1", 3)
    model = SIGNRL("MlpPolicy", venv, seed=0)
    controller, parameters = model.policy.lower()
    jobs = Jobs(np.zeros(5, np.int64), np.arange(5), marks=np.array([0.0, 7.0, -1.0, 19.0, 50.0]))
    with (
        open_access(venv) as access,
        open_backend(backend, access, controller, Rules(horizon=20), 1, None) as (opened, _),
    ):
        sampled = samples(opened.run(parameters, jobs).tallies, 3)
    seen = record(model, gym.make("signrl/Pendulum-v1"), 5).observations
    np.testing.assert_allclose(sampled, seen[[0, 1, 3, 4], [0, 7, 19, 0]], atol=1e-3)


def assert_resumes_exactly(model):
    assert 0 < model.generation < 40
    assert np.isfinite(model.predict(np.zeros(1))[0]).all()
    model.save("model")
    resumed = SIGNRL.load("model", Target()).learn(max_generations=40 - model.generation)
    unbroken = SIGNRL("MlpPolicy", Target(), seed=0, backend=model.backend).learn(max_generations=40)
    np.testing.assert_array_equal(weights(resumed), weights(unbroken))


def test_an_error_in_a_worker_brings_its_traceback_and_spares_the_workers():
    with contextlib.closing(SubprocVecEnv([functools.partial(Faulty, "raise")] * 2, "fork")) as venv:
        model = SIGNRL("MlpPolicy", venv, seed=0)
        with pytest.raises(ZeroDivisionError, match="gearbox") as caught:
            model.learn()
        assert "in break_down" in "".join(traceback.format_exception(caught.value))
        assert venv.get_attr("fault") == ["raise", "raise"]
    assert not any(process.is_alive() for process in venv.processes)
    assert_resumes_exactly(model)


@pytest.mark.parametrize(("fault", "backend"), [("die", "episodes"), ("die", "stepped"), ("raise", "stepped")])
def test_a_dead_worker_is_explained_and_leaves_no_orphan(fault, backend):
    venv = SubprocVecEnv([Target, functools.partial(Faulty, fault)], "fork")
    model = SIGNRL("MlpPolicy", venv, seed=0, backend=backend)
    with pytest.raises(RuntimeError, match="A worker of the SubprocVecEnv died"):
        model.learn()
    assert not any(process.is_alive() for process in venv.processes)
    venv.close()
    assert_resumes_exactly(model)


@pytest.mark.parametrize(("backend", "send"), [("episodes", os.killpg), ("episodes", os.kill), ("stepped", os.killpg)])
def test_ctrl_c_in_mid_episode(backend, send):
    code = f"""
import functools, signal
from stable_baselines3.common.vec_env import SubprocVecEnv
from sb3_signrl import SIGNRL
from tests.helpers import Faulty
signal.signal(signal.SIGINT, signal.default_int_handler)
venv = SubprocVecEnv([functools.partial(Faulty, "stall", "flag")] * 2, "fork")
model = SIGNRL("MlpPolicy", venv, seed=0, backend="{backend}")
try:
    model.learn()
except KeyboardInterrupt:
    model.save("interrupted")
    venv.close()
"""
    with start("-c", code, start_new_session=True) as process:
        assert process.stdout.readline() == "stalled\n", process.stderr.read()
        workers = psutil.Process(process.pid).children()
        send(process.pid, signal.SIGINT)
        assert process.wait(60) == 0, process.stderr.read()
    assert len(workers) == 2 and not any(worker.is_running() for worker in workers)
    assert_resumes_exactly(SIGNRL.load("interrupted"))
