import contextlib
import functools
import ipaddress
import itertools

import numpy as np
import psutil
import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor

from benchmarks.plants import oven
from sb3_signrl import PID, SIGNRL, ControlLaw, Uniform
from sb3_signrl.rollout.base import Jobs, Rules
from tests.helpers import ROOT, Faulty, Target, import_or_skip, weights

ray = import_or_skip("ray")

from sb3_signrl.ray import RayVecEnv, start_local_ray  # noqa: E402


@pytest.fixture(scope="module", autouse=True)
def ray_processes():
    before = set(psutil.Process().children(recursive=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        start_local_ray()
    yield lambda: set(psutil.Process().children(recursive=True)) - before
    ray.shutdown()


def trained(venv, backend="episodes"):
    return weights(
        SIGNRL("MlpPolicy", venv, seed=0, backend=backend).learn(max_generations=12 if backend == "episodes" else 2)
    )


@pytest.mark.parametrize("n", [1, 3])
def test_actors_do_not_change_the_result(n):
    with contextlib.closing(RayVecEnv([Target] * n)) as venv:
        for backend in ("episodes", "stepped"):
            np.testing.assert_array_equal(trained(venv, backend), trained(Target(), backend))


def test_a2c_cannot_tell_it_from_a_dummy_vec_env(ray_processes):
    with contextlib.closing(make_vec_env("CartPole-v1", 2, vec_env_cls=RayVecEnv)) as venv:
        results = [weights(A2C("MlpPolicy", v, seed=0).learn(200)) for v in (venv, make_vec_env("CartPole-v1", 2))]
        np.testing.assert_array_equal(*results)
        venv.env_method("set_wrapper_attr", "length", 2.0, indices=1)
        ray.kill(venv.actors[1])
        assert venv.get_attr("length") == [0.5, 2.0]
        assert venv.env_is_wrapped(Monitor) == [True, True] and not venv.has_attr("nothing")

        listening = [c.laddr.ip for p in ray_processes() for c in p.net_connections() if c.status == "LISTEN"]
        assert listening and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)
        assert not any("dashboard.py" in word for process in ray_processes() for word in process.cmdline())


def test_a_killed_actor_changes_nothing(tmp_path):
    with contextlib.closing(RayVecEnv([functools.partial(Faulty, "die", tmp_path / "died")] * 2)) as venv:
        np.testing.assert_array_equal(trained(venv), trained(Target()))
    assert (tmp_path / "died").exists()


def test_an_envs_error_arrives_with_its_traceback():
    with (
        contextlib.closing(RayVecEnv([functools.partial(Faulty, "raise")])) as venv,
        pytest.raises(ZeroDivisionError, match="break_down"),
    ):
        trained(venv)


def test_arrays_can_be_edited_on_both_sides():
    class Editing(Target):
        def __init__(self, offset):
            self.offset = offset

        def reset(self, *, seed=None, options=None):
            if options:
                options["start"] += 1
            return super().reset(seed=seed)[0], {"options": options}

        def step(self, action):
            self.offset += 1
            action *= 2
            return self.observe(), float(action[0]), True, False, {}

    with contextlib.closing(RayVecEnv([functools.partial(Editing, np.zeros(1))])) as venv:
        venv.set_options({"start": np.zeros(1)})
        observations = venv.reset()
        start = venv.reset_infos[0]["options"]["start"]
        assert start == [1]
        assert venv.step(np.float32([[0.25]]))[1] == [0.5]
        venv.set_attr("offset", np.ones(1))
        (info,) = venv.step(np.float32([[0.25]]))[3]
        (offset,) = venv.get_attr("offset")
        assert offset == [2]
        assert all(array.flags.writeable for array in (observations, start, offset, info["terminal_observation"]))


def test_running_out_of_memory_is_retried(monkeypatch):
    get = ray.get
    calls = itertools.count()

    def short_of_memory(call):
        if next(calls) in (0, 15):
            raise ray.exceptions.OutOfMemoryError("The node is low on memory.")
        return get(call)

    with contextlib.closing(RayVecEnv([Target])) as venv:
        monkeypatch.setattr(ray, "get", short_of_memory)
        assert venv.has_attr("draw")
        actor = venv.actors[0]
        np.testing.assert_array_equal(trained(venv), trained(Target()))
        assert venv.actors[0] is not actor


def test_an_actor_replaced_between_calls_is_prepared_again():
    controller, parameters = SIGNRL("MlpPolicy", Target()).policy.lower()
    episode = (parameters, Jobs.unmarked(np.zeros(1, np.int64), np.ones(1, np.int64)))
    with contextlib.closing(RayVecEnv([Target])) as venv:
        workers = venv.connect_workers()
        workers.call_all("prepare", controller, Rules())
        before = workers.call_all("run", *episode)
        venv.replace_actor(0)
        assert repr(workers.call_all("run", *episode)) == repr(before)


def test_controllers_with_memory_train_in_actors():
    law = ControlLaw(lambda y, m, p: (p.gain * (y[1] - m[0]), (y[1] / 2,)), {"gain": Uniform(0, 2)}, n_memory=1)
    with contextlib.closing(RayVecEnv([oven.make_env])) as actors:
        for policy in ("RecurrentPolicy", PID(), law):
            found = [
                weights(
                    SIGNRL(policy, env, seed=0, backend="episodes", n_particles=4, horizon=50).learn(max_generations=2)
                )
                for env in (actors, oven.make_env())
            ]
            np.testing.assert_array_equal(*found)
