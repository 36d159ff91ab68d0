"""Gymnasium's vector envs and EnvPool."""

import contextlib
import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import vector
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_signrl import SIGNRL, GymVecEnv, analysis
from sb3_signrl.controllers.tally import first_observations
from sb3_signrl.loop.parts import Unknown
from sb3_signrl.rollout import open_access, open_backend
from sb3_signrl.rollout.base import Jobs, Rules
from tests.helpers import Faulty, Target, import_or_skip, mean_miss, weights

pytestmark = [
    pytest.mark.filterwarnings("ignore:A generation takes", "ignore:This process.*fork", "ignore:The callback"),
    pytest.mark.filterwarnings("error:This env gave different starts"),
]
each_mode = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)


class Countdown(gym.Env):
    """It shows the steps that are left, and pays the action. An odd number of them ends in a failure."""

    observation_space = spaces.Box(0, 30, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.length = int(self.np_random.integers(1, 31))
        return np.float32([self.left]), {}

    def step(self, action):
        assert self.left > 0 and np.isfinite(action).all()
        self.left -= 1
        is_over, is_odd = self.left == 0, self.length % 2 == 1
        info = {"is_success": not is_odd} if is_over else {}
        return np.float32([self.left]), float(action[0]), is_over and is_odd, is_over and not is_odd, info


class Native(VectorEnv):
    """Hides the envs of a SyncVectorEnv, as one array of states would."""

    def __init__(self, make, n, mode=AutoresetMode.NEXT_STEP):
        self.hidden = SyncVectorEnv([make] * n, autoreset_mode=mode, copy=False)
        self.n_steps = 0
        for name in ("num_envs", "metadata", "reset"):
            setattr(self, name, getattr(self.hidden, name))
        for name in ("observation_space", "action_space", "single_observation_space", "single_action_space"):
            setattr(self, name, getattr(self.hidden, name))

    def step(self, actions):
        self.n_steps += 1
        return self.hidden.step(actions)


def sync(make, n, mode=AutoresetMode.NEXT_STEP):
    return SyncVectorEnv([make] * n, autoreset_mode=mode)


def forked(make, n, mode=AutoresetMode.NEXT_STEP, **kwargs):
    return AsyncVectorEnv([make] * n, autoreset_mode=mode, context="fork", **kwargs)


def play(env, n_jobs, rules=Rules(), broken=False):  # noqa: B008
    """Episodes of five random recurrent controllers, and a function that gives the rewards of one on `Countdown`."""
    model = SIGNRL("RecurrentPolicy", env)
    controller, parameters = model.policy.lower()
    parameters = parameters.take([0] * 5)
    parameters.weights[:] = np.random.default_rng(0).normal(0, 0.3, parameters.weights.shape)
    parameters.input_scale[:] = 0.1
    parameters.weights[0] *= np.nan if broken else 1
    jobs = Jobs.unmarked(np.arange(n_jobs) % 5, np.arange(n_jobs))
    with open_access(model.env) as access, open_backend("stepped", access, controller, rules, 1, None) as (backend, _):
        episodes = backend.run(parameters, jobs)

    def rewards(job, length):
        memory = np.zeros((1, controller.n_memory))
        acts = (controller.act(parameters, [[left]], memory, jobs.which[[job]]) for left in range(length, 0, -1))
        return np.array([actions.item() for actions, _ in acts])

    return episodes, first_observations(episodes.tallies, 1)[:, 0].astype(int), rewards


@each_mode
@pytest.mark.parametrize("kind", [Native, sync])
@pytest.mark.parametrize("outer", [lambda env: env, lambda env: VecNormalize(GymVecEnv(env), norm_obs=False)])
@pytest.mark.parametrize("horizon", [None, 12])
def test_each_job_gets_one_whole_episode_of_its_own_controller(mode, kind, outer, horizon):
    episodes, starts, rewards = play(outer(kind(Countdown, 7, mode)), 40, Rules(gamma=0.9, horizon=horizon))
    for job, start in enumerate(starts):
        expected = rewards(job, start)[:horizon]
        assert episodes.lengths[job] == len(expected)
        assert episodes.totals[job] == pytest.approx(expected.sum(), abs=1e-4)
        assert episodes.returns[job] == pytest.approx(expected @ 0.9 ** np.arange(len(expected)), abs=1e-4)
        is_whole = len(expected) == start
        assert episodes.infos[job].get("is_success") == (start % 2 == 0 if is_whole else None)
        last = pytest.approx(expected[-1], abs=1e-4) if is_whole and start % 2 else None
        assert episodes.infos[job].get("terminal_reward") == last
    if kind is sync:
        assert starts.tolist() == [Countdown().reset(seed=seed)[0].item() for seed in range(40)]


@each_mode
@pytest.mark.parametrize("kind", [Native, sync])
def test_a_nan_spoils_only_its_own_episodes(mode, kind):
    episodes, starts, rewards = play(kind(Countdown, 3, mode), 30, broken=True)
    expected = [rewards(job, start).sum() for job, start in enumerate(starts)]
    assert np.isnan(expected).sum() == 6
    np.testing.assert_allclose(episodes.totals, expected, atol=1e-4)


@each_mode
def test_a_slot_takes_the_next_job_at_once(mode):
    env = Native(Countdown, 40, mode)
    episodes, *_ = play(env, 400)
    n_resets = 400 if mode is AutoresetMode.NEXT_STEP else 0
    assert env.n_steps <= (episodes.lengths.sum() + n_resets) / 40 + 31  # Waves would take about 300.


def test_the_slots_of_sb3s_own_vec_env_do_not_wait_for_each_other():
    class Counting(DummyVecEnv):
        n_steps = 0

        def step_wait(self):
            self.n_steps += 1
            return super().step_wait()

    episodes, *_ = play(venv := Counting([Countdown] * 8), 400)
    assert episodes.lengths.sum() > 0.85 * 8 * venv.n_steps  # Waves would fill 57%.


def test_an_endless_episode_is_an_error():
    with pytest.raises(ValueError, match="`episode_limit`=4"):
        SIGNRL("MlpPolicy", Native(Target, 3), episode_limit=4).learn(1000)


def trained(env, **kwargs):
    return SIGNRL("MlpPolicy", env, seed=0, n_particles=7, **kwargs).learn(max_generations=6)


@each_mode
@pytest.mark.parametrize("kind", [sync, forked, functools.partial(forked, shared_memory=False)])
def test_separate_envs_give_the_weights_of_a_single_one(mode, kind):
    with contextlib.closing(kind(Target, 2, mode)) as env:
        bare = trained(env)
        wrapped = trained(vector.RecordEpisodeStatistics(env))
    assert (bare.backend_used, wrapped.backend_used) == ("episodes", "stepped")
    np.testing.assert_array_equal(weights(bare), weights(trained(Target())))
    single = trained(Target(), backend="stepped")
    np.testing.assert_allclose(weights(wrapped), weights(single), atol=1e-4)
    assert [info["l"] for info in wrapped.ep_info_buffer] == [info["l"] for info in single.ep_info_buffer]


def test_a_dead_worker_is_explained_and_leaves_no_orphan():
    env = AsyncVectorEnv([Target, functools.partial(Faulty, "die")], context="fork")
    with pytest.raises(RuntimeError, match="A worker of the AsyncVectorEnv died"):
        SIGNRL("MlpPolicy", env).learn()
    assert env.closed and not any(process.is_alive() for process in env.processes)
    with pytest.raises(ValueError, match="AsyncVectorEnv, has been closed"):
        SIGNRL("MlpPolicy", env)


def test_plants_in_a_vector_env_use_the_kernel():
    model = trained(gym.make_vec("ContinuousCartPole-v0", 3, length=0.7))
    assert (model.backend_used, model.loop.kwargs) == ("compiled", {"length": 0.7})


def test_a_vector_wrapper_that_learns_sees_the_steps_of_plants():
    env = vector.NormalizeObservation(gym.make_vec("ContinuousCartPole-v0", 2))
    assert trained(env).search_state.steps <= env.obs_rms.count


def test_plants_stay_compiled_under_known_vector_wrappers():
    results = []
    for backend in ("compiled", "stepped"):
        env = vector.RescaleAction(gym.make_vec("ContinuousCartPole-v0", 3, max_episode_steps=30), 0.0, 1.0)
        env = vector.RecordEpisodeStatistics(env, buffer_length=1000)
        SIGNRL("MlpPolicy", env, seed=0, backend=backend).learn(max_generations=2)
        results.append([env.episode_count, *sorted(env.length_queue), *sorted(env.return_queue)])
    np.testing.assert_allclose(*results, rtol=1e-3)


def test_a_subclass_of_the_adapter_sees_the_steps_of_plants():
    class Paying(GymVecEnv):
        def step_wait(self):
            observations, rewards, dones, infos = super().step_wait()
            return observations, rewards + 1, dones, infos

    assert trained(Paying(gym.make_vec("ContinuousCartPole-v0", 2))).backend_used == "stepped"


def test_an_error_in_a_worker_spares_the_others():
    with contextlib.closing(forked(functools.partial(Faulty, "raise"), 2)) as env:
        with pytest.raises(ZeroDivisionError, match="gearbox"):
            SIGNRL("MlpPolicy", env).learn()
        assert env.get_attr("fault") == ("raise", "raise")


def test_the_native_cart_pole_is_solved_and_recorded_as_a_single_env():
    model = SIGNRL("MlpPolicy", gym.make_vec("CartPole-v1", 128, sutton_barto_reward=False), seed=0).learn(200_000)
    assert (model.loop.env, model.loop.kwargs, model.loop.parts) == ("CartPole-v1", {"sutton_barto_reward": False}, ())
    assert all(info["r"] == info["l"] for info in model.ep_info_buffer)
    assert evaluate_policy(model, gym.make("CartPole-v1"), 3, warn=False) == (500, 0)
    assert evaluate_policy(model, model.get_env(), 3, return_episode_rewards=True) == ([500] * 3, [500] * 3)
    assert analysis.record(model, gym.make_vec("CartPole-v1", 2), 2).lengths.tolist() == [500, 500]


@pytest.mark.parametrize("wrap", [lambda env: env, vector.NormalizeObservation])
def test_resuming_is_exact(wrap):
    def make():
        return wrap(Native(Target, 5))

    trained(make()).save("model")
    unbroken = SIGNRL("MlpPolicy", make(), seed=0, n_particles=7).learn(max_generations=9)
    loaded = SIGNRL.load("model", make())
    given = SIGNRL.load("model")
    given.set_env(make())
    for model in (loaded, given):
        np.testing.assert_array_equal(weights(model.learn(max_generations=3)), weights(unbroken))


@each_mode
def test_a_callback_sees_every_episode_as_sb3_would_show_it(mode):
    class Watching(BaseCallback):
        def _on_step(self):
            for slot in np.flatnonzero(self.locals["dones"]):
                info = self.locals["infos"][slot]
                assert info["terminal_observation"] == 0 < self.locals["new_obs"][slot]
                assert info["TimeLimit.truncated"] == info["is_success"] == (info["episode"]["l"] % 2 == 0)
                lengths.append(info["episode"]["l"])
            return True

    lengths = []
    model = SIGNRL("MlpPolicy", Native(Countdown, 4, mode), seed=0).learn(callback=Watching(), max_generations=2)
    assert sum(lengths) >= model.search_state.steps  # Slots with no job play too.
    assert all(info["l"] <= 30 for info in model.ep_info_buffer)


@each_mode
def test_evaluation_may_share_the_env(mode):
    venv = GymVecEnv(vector.DictInfoToList(sync(Target, 3, mode)))
    evaluation = EvalCallback(venv, eval_freq=500, verbose=0)
    model = SIGNRL("MlpPolicy", venv, seed=0, horizon=10).learn(6000, evaluation)
    assert evaluation.best_mean_reward > 5 and mean_miss(model) < 0.3


def test_sb3s_wrappers_see_clean_episodes():
    venv = VecFrameStack(GymVecEnv(Native(Countdown, 3)), 2)
    venv.reset()
    n_dones = 0
    for _ in range(100):
        observations, _, dones, _ = venv.step(np.zeros((3, 1)))
        assert (observations[dones, 0] == 0).all() and (observations[dones, 1] > 0).all()
        n_dones += dones.sum()
    assert n_dones > 9


def test_the_record_holds_the_wrappers_of_both_levels():
    env = sync(lambda: gym.wrappers.RescaleObservation(Target(), -2.0, 2.0), 3)
    env = vector.RescaleAction(vector.NormalizeObservation(vector.ClipReward(env, -9, 9)), 0.0, 10.0)
    model = trained(vector.RecordEpisodeStatistics(env))
    assert [part.name for part in model.loop.parts] == ["RescaleObservation", "NormalizeObservation", "RescaleAction"]
    played = analysis.record(model, Target(), 1)
    statistics = env.env.obs_rms
    seen = (2 * played.observations[0, :5] - statistics.mean) / np.sqrt(statistics.var)
    np.testing.assert_allclose(played.actions[0, :5], model.predict(seen)[0] / 5 - 1, atol=1e-4)


def test_a_wrapper_that_is_not_understood_is_named_and_refused():
    class Logging(VectorWrapper):
        def step(self, actions):
            return self.env.step(actions)

    class Reversing(SyncVectorEnv):
        def step(self, actions):
            return super().step(-actions)

    model = trained(Logging(vector.TransformObservation(Native(Target, 3), np.negative)))
    assert model.loop.parts == (Unknown("TransformObservation", "observations"),)
    with pytest.raises(ValueError, match="trained under TransformObservation"):
        analysis.record(model, Target())
    model = trained(Reversing([Target] * 2))
    assert (model.backend_used, model.loop.parts) == ("stepped", (Unknown("Reversing"),))


@pytest.mark.parametrize("kind", [sync, forked])
def test_attributes_are_those_of_the_envs_inside(kind):
    with contextlib.closing(GymVecEnv(kind(lambda: gym.make("CartPole-v1"), 2))) as venv:
        venv.set_attr("gravity", 1.6, indices=1)
        assert venv.get_attr("gravity") == [9.8, 1.6]
        assert not venv.has_attr("absent")


def test_attributes_of_a_native_env_serve_all_slots():
    venv = GymVecEnv(vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", 2)))
    venv.set_attr("gravity", 1.6)
    assert venv.vector_env.unwrapped.gravity == 1.6
    with pytest.raises(ValueError, match="`indices` is 0"):
        venv.set_attr("gravity", 9.8, indices=0)


def test_a_wrong_autoreset_mode_is_explained():
    env = Native(Target, 2, AutoresetMode.SAME_STEP)
    env.metadata = {}
    with pytest.warns(UserWarning, match="Native has no metadata"), pytest.raises(ValueError, match="SAME_STEP"):
        trained(env)


def pool(name, n):
    return import_or_skip("envpool").make_gymnasium(name, num_envs=n, seed=0, num_threads=1)


def test_envpool_solves_the_cart_pole_and_its_wrappers_are_recorded():
    class Logging(VectorWrapper):
        def step(self, actions):
            return self.env.step(actions)

    env = vector.RecordEpisodeStatistics(Logging(pool("CartPole-v1", 32)))
    model = SIGNRL("MlpPolicy", env, seed=0).learn(40_000)
    assert model.loop.parts == ()
    assert all(info["r"] == info["l"] > 7 for info in model.ep_info_buffer)
    assert evaluate_policy(model, model.get_env(), 3) == (500, 0)


@pytest.mark.parametrize("horizon", [None, 15])
def test_envpool_gives_equal_starts_for_equal_seeds_only(horizon):
    model = SIGNRL("MlpPolicy", pool("CartPole-v1", 7), seed=0)
    controller, parameters = model.policy.lower()
    jobs = Jobs.unmarked(np.zeros(30, np.int64), np.tile([50, 20, 70, 10, 90, 30], 5))
    rules = Rules(horizon=horizon)
    with open_access(model.env) as access, open_backend("auto", access, controller, rules, 1, None) as (backend, _):
        runs = [backend.run(parameters, jobs) for _ in range(2)]
        with pytest.warns(UserWarning, match="num_envs=7, but 30 controllers"):
            backend.run(parameters, jobs._replace(seeds=np.zeros(30, np.int64)))
    tallies = np.stack([episodes.tallies for episodes in runs]).reshape(2, 5, 6, -1)
    assert (tallies == tallies[:, :1]).all()
    assert len(np.unique(tallies.reshape(60, -1), axis=0)) == 12


def test_other_kinds_of_pool_are_explained():
    envpool = import_or_skip("envpool")
    with pytest.raises(ValueError, match="Leave `batch_size` out"):
        SIGNRL("MlpPolicy", envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2))
    with pytest.raises(ValueError, match="make_gymnasium"):
        SIGNRL("MlpPolicy", envpool.make_dm("CartPole-v1"))


@pytest.mark.filterwarnings("error:`env` steps all")
def test_slots_that_stay_idle_are_warned_of_with_the_episodes_that_fill_them():
    env = gym.make_vec("CartPole-v1", 1024)
    with pytest.warns(UserWarning, match=r"1,024 slots, but .* n_eval_episodes=3\d ") as caught:
        SIGNRL("MlpPolicy", env, seed=0, n_particles=28).learn(max_generations=5)
    assert len(caught) == 1
    SIGNRL("MlpPolicy", env, seed=0, n_particles=28, n_eval_episodes=30).learn(max_generations=5)
