import contextlib
import functools
import ipaddress

import numpy as np
import psutil
import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor

from sb3_signrl import SIGNRL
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
