"""Ordinary wrappers, callbacks and activations keep a plant compiled, and give what real steps give."""

import contextlib
import copy
import math
import pickle
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from stable_baselines3 import A2C
from stable_baselines3.common import callbacks as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_signrl import PID, SIGNRL, DisturbanceWrapper, Noise, Plant, Uniform, analysis, specs
from sb3_signrl.controllers.activations import ACTIVATIONS
from sb3_signrl.export import export
from sb3_signrl.rollout import open_access, open_backend, replay
from sb3_signrl.rollout.base import Jobs, Rules
from tests.helpers import Target, weights
from tests.test_export import build, call, session

pytestmark = pytest.mark.filterwarnings("ignore:A generation takes", "ignore:.*fork", "ignore:The controller misses")

LEAK = [1.0]
LAG = Plant(
    dynamics=lambda x, u: u[0] - LEAK[0] * x[0],
    cost=lambda x: x[0] ** 2,
    output=lambda x: x[0],
    reference=1.0,
    start=[Uniform(0, 0.1)],
    actions=[(-1, 3)],
    dt=0.1,
    max_steps=20,
)


def cartpole(**kwargs):
    return gym.make("ContinuousCartPole-v0", **{"max_episode_steps": 25} | kwargs)


def pendulum():
    return gym.make("signrl/Pendulum-v1", max_episode_steps=12)


def vec(make, n_envs=1):
    return DummyVecEnv([make] * n_envs)


def rescaled(env):
    return wrappers.RescaleAction(env, np.float32(0), np.float32(3))


def frozen(env):
    env = wrappers.NormalizeObservation(env)
    env.obs_rms.mean += 0.5
    env.obs_rms.var *= 3
    env.update_running_mean = False
    return env


def normalized(venv):
    venv = VecNormalize(venv, clip_obs=1.2)
    venv.obs_rms.update(np.random.default_rng(0).normal(0.1, 0.5, (10, *venv.observation_space.shape)))
    return venv


LOOPS = {
    "RescaleAction": lambda: vec(lambda: rescaled(wrappers.RescaleAction(pendulum(), np.float32(-5), np.float32(1)))),
    "RescaleObservation": lambda: vec(lambda: wrappers.RescaleObservation(pendulum(), np.float32(0), np.float32(2))),
    "NormalizeObservation": lambda: vec(lambda: frozen(pendulum())),
    "FrameStackObservation": lambda: vec(lambda: wrappers.FrameStackObservation(pendulum(), 3)),
    "zeros, flattened and stacked again": lambda: VecFrameStack(
        vec(lambda: wrappers.FlattenObservation(wrappers.FrameStackObservation(cartpole(), 2, padding_type="zero"))), 2
    ),
    "VecNormalize": lambda: normalized(vec(cartpole, 3)),
    "VecNormalize of rewards": lambda: VecNormalize(vec(cartpole), norm_obs=False),
    "VecNormalize of a stack": lambda: normalized(VecFrameStack(vec(lambda: rescaled(cartpole()), 2), 3)),
    "a stack of VecNormalize": lambda: VecFrameStack(normalized(vec(pendulum, 2)), 2),
    "choices": lambda: VecFrameStack(vec(lambda: gym.make("signrl/CartPole-v1", max_episode_steps=12)), 2),
}


@pytest.mark.parametrize("policy", ["MlpPolicy", "RecurrentPolicy"])
@pytest.mark.parametrize("name", LOOPS)
def test_the_kernel_does_what_the_wrappers_do(name, policy):
    results = []
    for backend in ("compiled", "stepped"):
        venv = LOOPS[name]()
        controller, one = SIGNRL(policy, venv, policy_kwargs={"activation_fn": torch.nn.SiLU}).policy.lower()
        parameters = one.take([0] * 4)
        parameters.weights[:] = np.random.default_rng(0).normal(0, 0.2, parameters.weights.shape)
        jobs = Jobs(np.arange(40) % 4, np.arange(40), np.arange(40.0) % 7)  # More than the lanes, which are used again.
        with (
            open_access(venv) as access,
            open_backend(backend, access, controller, Rules(gamma=0.9), 1, None) as (opened, _),
        ):
            opened.commit(opened.run(parameters, jobs))
            episodes = opened.run(parameters, jobs)  # Behind the statistics of the first.
            statistics = [part.lines[""] for part in access.describe().statistics]
        results.append((episodes.returns, episodes.tallies, statistics))
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: wrappers.NormalizeObservation(cartpole()), "learns from every step"),
        (lambda: VecFrameStack(vec(lambda: wrappers.FrameStackObservation(cartpole(), 2)), 2), "VecFrameStack"),
        (lambda: VecNormalize(VecNormalize(vec(cartpole))), "twice"),
        (lambda: Monitor(cartpole(), info_keywords=("failed",)), "keywords"),
        (lambda: wrappers.RepeatAction(cartpole(), 2), "RepeatAction"),
        (lambda: DummyVecEnv([lambda: rescaled(frozen(cartpole())), lambda: rescaled(cartpole())]), "slots differ"),
        (lambda: VecNormalize(type("Own", (DummyVecEnv,), {"reset": DummyVecEnv.reset})([cartpole])), "Own"),
    ],
)
def test_what_the_kernel_cannot_do_is_named(make, reason):
    with pytest.raises(ValueError, match=reason):
        SIGNRL("MlpPolicy", make(), backend="compiled").learn(1)


def test_a_wrapped_plant_trains_alike_on_any_number_of_threads_and_resumes_exactly():
    def make():
        return VecNormalize(VecFrameStack(vec(lambda: rescaled(cartpole(max_episode_steps=200))), 2))

    unbroken = SIGNRL("MlpPolicy", make(), seed=0, n_particles=300, n_threads=1).learn(max_generations=8)
    SIGNRL("MlpPolicy", make(), seed=0, n_particles=300, n_threads=2).learn(max_generations=4).save("half")
    resumed = SIGNRL.load("half", make()).learn(max_generations=4)
    assert resumed.backend_used == "compiled"
    np.testing.assert_array_equal(weights(resumed), weights(unbroken))


def test_a_stack_of_frames_is_applied_to_an_env_that_lacks_it():
    model = SIGNRL("MlpPolicy", wrappers.FrameStackObservation(pendulum(), 3), seed=0).learn(max_generations=3)
    model.save("model")
    expected = analysis.record(model, wrappers.FrameStackObservation(pendulum(), 3), 2).actions
    np.testing.assert_allclose(analysis.record(SIGNRL.load("model"), pendulum(), 2).actions, expected, atol=1e-5)


@pytest.mark.parametrize("horizon", [None, 11])
def test_episodes_are_recorded_as_real_steps_record_them(horizon):
    def train(backend):
        inner = Monitor(wrappers.RecordEpisodeStatistics(cartpole(max_episode_steps=1000)), f"{backend}/inner/0")
        outer = Monitor(wrappers.TimeLimit(inner, 14), f"{backend}/outer/0")
        venv = VecMonitor(vec(lambda: outer), f"{backend}/vec/0")
        SIGNRL("MlpPolicy", venv, seed=0, horizon=horizon, backend=backend).learn(max_generations=2)
        files = [load_results(f"{backend}/{name}")[["r", "l"]].to_numpy(float) for name in ("inner", "outer", "vec")]
        counts = [inner.total_steps, len(outer.episode_times), inner.env.episode_count, venv.episode_count]
        return *files, counts, inner.episode_returns, outer.episode_lengths, inner.env.return_queue

    with pytest.warns(UserWarning, match="already wrapped"):
        compiled, stepped = train("compiled"), train("stepped")
    assert 0 < len(stepped[0]) < 66 and (len(stepped[1]) == len(stepped[0]) if horizon else len(stepped[1]) > 60)
    for found, expected in zip(compiled, stepped, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_monitors_in_workers_get_every_episode():
    venv = make_vec_env(
        cartpole, 2, monitor_dir=".", vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}
    )
    with contextlib.closing(venv):
        model = SIGNRL("MlpPolicy", venv, seed=0).learn(20_000)
        assert model.backend_used == "compiled" and min(venv.get_attr("total_steps")) > 9000
        assert load_results(".")["l"].sum() == model.search_state.steps
        with pytest.warns(UserWarning, match="state of an env in another process"):
            model.learn(None, Calling(lambda callback: callback.training_env.get_attr("state")), max_generations=2)
        assert model.backend_used == "stepped"


class Calling(sb3.BaseCallback):
    """Calls a function of itself at each step, or at the start of each generation."""

    def __init__(self, on_step=None, on_start=None):
        super().__init__()
        self.functions = on_step, on_start
        self.seen = []

    def _on_step(self):
        self.seen.append(self.functions[0] and self.functions[0](self))
        return True

    def _on_rollout_start(self):
        if self.functions[1]:
            self.functions[1](self)


def snapshot(callback):
    step = copy.deepcopy({name: callback.locals[name] for name in ("new_obs", "actions", "rewards", "dones", "infos")})
    if normalizer := callback.model.get_vec_normalize_env():
        step |= {"original": normalizer.get_original_obs(), "unscaled": normalizer.get_original_reward()}
    return step


@pytest.mark.parametrize(
    "make",
    [
        lambda: DisturbanceWrapper(cartpole(max_episode_steps=12), Noise(2.0)),
        lambda: VecFrameStack(normalized(vec(lambda: Monitor(rescaled(pendulum())))), 2),
        lambda: gym.make("signrl/CartPole-v1", max_episode_steps=12),
    ],
)
def test_a_callback_reads_what_real_steps_would_give(make, monkeypatch):
    monkeypatch.setattr(replay, "_WINDOW", 1)  # Several to a generation.
    runs = []
    for backend in ("auto", "stepped"):
        model = SIGNRL("MlpPolicy", make(), seed=0, backend=backend)
        runs.append(model.learn(callback=(callback := Calling(snapshot)), max_generations=1) and callback.seen)
        assert model.backend_used == backend.replace("auto", "compiled")
    for found, expected in zip(*runs, strict=True):
        (info,), (expected_info,) = found.pop("infos"), expected.pop("infos")
        assert info.keys() == expected_info.keys()
        for seen in (info, expected_info):
            seen["episode"] = [seen["episode"][key] for key in "rl"] if "episode" in seen else []
        if expected["dones"][0]:  # What follows an ending depends on how the slots are kept full.
            del expected["new_obs"]
            expected.pop("original", None)
        for name, value in (expected | expected_info).items():
            np.testing.assert_allclose((found | info)[name], value, rtol=1e-3, atol=1e-3, err_msg=name)
        assert all((found[name].dtype, found[name].shape) == (x.dtype, x.shape) for name, x in expected.items())


@pytest.mark.parametrize("n_envs", [3, 40])
def test_each_slot_plays_whole_episodes(n_envs, monkeypatch):
    monkeypatch.setattr(replay, "_MOST_TRACED", 1)
    model = SIGNRL("MlpPolicy", make_vec_env(cartpole, n_envs), seed=0)
    model.learn(callback=(callback := Calling(snapshot)), max_generations=3)
    totals = np.zeros(n_envs)
    returns = []
    for before, step in zip([None, *callback.seen], callback.seen, strict=False):
        totals += step["rewards"]
        for slot in np.flatnonzero(step["dones"]):
            info = step["infos"][slot]
            assert totals[slot] == pytest.approx(info["episode"]["r"], abs=1e-3)
            x, speed = before["new_obs"][slot, :2]
            assert info["terminal_observation"][0] == pytest.approx(x + 0.02 * speed, abs=0.02)
            returns.append(info["episode"]["r"])
            totals[slot] = 0
    assert len(callback.seen) * n_envs == model.num_timesteps and len(returns) == model._episode_num
    recorded = np.concatenate(model.env.env_method("get_episode_rewards"))
    np.testing.assert_allclose(np.sort(recorded), np.sort(returns), atol=1e-5)


def test_a_callback_that_only_logs_changes_nothing_and_replays_nothing(monkeypatch):
    monkeypatch.delattr(replay.Replayer, "player")
    plain = SIGNRL("MlpPolicy", cartpole(), seed=0).learn(5000)
    own = Calling(lambda callback: len(callback.model.ep_info_buffer) + callback.locals["dones"].sum())
    every = sb3.EveryNTimesteps(700, rare := Calling(lambda callback: callback.num_timesteps))
    model = SIGNRL("MlpPolicy", cartpole(), seed=0).learn(5000, [own, every])
    np.testing.assert_array_equal(weights(model), weights(plain))
    assert own.n_calls == every.n_calls == model.num_timesteps == plain.num_timesteps
    assert rare.seen == list(range(700, model.num_timesteps + 1, 700)) and own.seen[0] == 0 < own.seen[30]
    assert model._episode_num == plain._episode_num


def test_a_callback_finds_each_episode_in_the_monitor_as_it_ends_and_stopping_leaves_no_later_one():
    def train(backend):
        def goes_on(*_):
            counts.append(len(env.get_episode_lengths()))
            return len(counts) < 400

        counts = []
        env = Monitor(cartpole(), f"{backend}/0")
        SIGNRL("MlpPolicy", env, seed=0, backend=backend).learn(10_000, goes_on)
        return counts, load_results(backend)["l"].tolist()

    assert train("compiled") == train("stepped")


def test_the_time_limit_cuts_a_generation_that_a_callback_holds_up(monkeypatch):
    def hold_up(callback):
        monkeypatch.setattr("sb3_signrl.rollout.base.time", SimpleNamespace(time=lambda: math.inf))

    model = SIGNRL("MlpPolicy", cartpole(), seed=0).learn(None, Calling(hold_up), max_seconds=100)
    assert model.num_timesteps < 25 and model.generation == 0


def test_a_callback_that_passes_its_variables_on_gets_them():
    class Parent(sb3.EventCallback):
        def _on_training_start(self):
            pass

        def _on_step(self):
            return self._on_event()

    child = Calling(lambda callback: callback.locals["rewards"][0])
    model = SIGNRL("MlpPolicy", cartpole(), seed=0).learn(callback=Parent(child), max_generations=1)
    assert sum(child.seen) == pytest.approx(sum(info["r"] for info in model.ep_info_buffer), rel=1e-5)


def shorten(callback):
    if callback.model.generation == 2:
        callback.training_env.env_method("set_wrapper_attr", "_max_episode_steps", 3)


def pay_more(callback):
    callback.training_env.env_method("set_wrapper_attr", "alive_weight", 100.0 if callback.model.generation else 1.0)


@pytest.mark.parametrize("when", ["on_step", "on_start"])
@pytest.mark.parametrize(
    ("edit", "holds"), [(shorten, lambda episode: episode["l"] == 3), (pay_more, lambda episode: episode["r"] > 99)]
)
def test_a_change_of_the_env_holds_from_the_next_generation(edit, holds, when):
    model = SIGNRL("MlpPolicy", make_vec_env(cartpole, 2), seed=0, stats_window_size=20)
    model.learn(callback=Calling(**{when: edit}), max_generations=4)
    assert model.backend_used == "compiled" and all(map(holds, model.ep_info_buffer))


def test_a_change_of_a_global_is_followed():
    def leak(callback):
        LEAK[0] = 5.0 if callback.model.generation else 1.0

    def train(backend):
        LEAK[0] = 1.0
        model = SIGNRL("MlpPolicy", LAG.make(), seed=0, backend=backend, n_particles=4)
        return [info["r"] for info in model.learn(None, Calling(None, leak), max_generations=2).ep_info_buffer]

    try:
        np.testing.assert_allclose(np.sort(train("compiled")), np.sort(train("stepped")), rtol=1e-3)
    finally:
        LEAK[0] = 1.0


def kick(callback):
    callback.training_env.envs[0].unwrapped.state[2] += 1e-3


def vary(callback):
    callback.training_env.env_method("set_wrapper_attr", "length", 0.5 + callback.n_calls % 2)


def favour(callback):
    callback.training_env.env_method("set_wrapper_attr", "length", 0.7, indices=[0])


def shape(callback):
    callback.locals["rewards"] += 1


@pytest.mark.parametrize(
    ("edit", "reason"),
    [(kick, "sets the env's state"), (vary, "`length` more"), (favour, "slots differ"), (shape, "edits `rewards`")],
)
def test_a_callback_that_needs_real_steps_gets_them(edit, reason):
    model = SIGNRL("MlpPolicy", make_vec_env(cartpole, 2), seed=0)
    with pytest.warns(UserWarning, match=reason) as caught:
        model.learn(callback=(callback := Calling(edit)), max_generations=2)
    assert model.backend_used == "stepped" and callback.n_calls * 2 == model.num_timesteps
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(ValueError, match=reason):
        SIGNRL("MlpPolicy", make_vec_env(cartpole, 2), backend="compiled").learn(1000, Calling(edit))


def test_rewards_that_a_callback_edits_are_scored():
    model = SIGNRL("MlpPolicy", cartpole(), seed=0, backend="stepped")
    model.learn(None, Calling(lambda callback: callback.locals["rewards"].fill(0)), max_generations=4)
    assert model.learning_curve[-1][1] == 0


@pytest.mark.filterwarnings("error:SIGNRL goes on")
def test_a_callback_reads_and_draws_the_state_of_each_step():
    def look(callback):
        env = callback.training_env
        picture = env.render() if callback.n_calls == 3 else None
        return np.array(env.get_attr("state")), callback.locals["dones"], picture

    def make():
        return DisturbanceWrapper(cartpole(length=Uniform(0.3, 1), render_mode="rgb_array"), Noise(2.0))

    runs = []
    for backend in ("auto", "stepped"):
        SIGNRL("MlpPolicy", vec(make, 2), seed=0, backend=backend).learn(None, seen := Calling(look), max_generations=1)
        runs.append(seen.seen)
    for (found, dones, picture), (expected, _, expected_picture) in zip(*runs, strict=True):
        np.testing.assert_allclose(found[~dones], expected[~dones], atol=1e-3)
        np.testing.assert_array_equal(picture, expected_picture)


@pytest.mark.filterwarnings("error:SIGNRL goes on")
def test_a_callback_may_play_episodes_of_its_own_on_the_env():
    def play(callback):
        if callback.n_calls % 100 == 0:
            env = callback.training_env.envs[0].unwrapped
            before = env.state.copy()
            env.reset(options={"state": [0.5]})
            env.step([0.5])
            assert env.state == pytest.approx([0.5]) != before

    model = SIGNRL("MlpPolicy", LAG.make(), seed=0).learn(None, Calling(play), max_generations=2)
    np.testing.assert_array_equal(
        weights(model), weights(SIGNRL("MlpPolicy", LAG.make(), seed=0).learn(max_generations=2))
    )


@pytest.mark.parametrize("backend", ["compiled", "stepped"])
def test_a_change_of_the_model_is_followed(backend):
    def edit(callback):
        if callback.n_calls == 300:
            callback.model.policy.load_from_vector(np.full(121, 0.25))
            callback.model.n_particles = 5
            callback.model.horizon = 4

    model = SIGNRL("MlpPolicy", cartpole(), seed=0, backend=backend).learn(None, Calling(edit), max_generations=2)
    assert set(weights(model)) == {0.25} and len(model.search_state.main.swarm.position) == 5
    assert model.ep_info_buffer[-1]["l"] == 4
    with pytest.raises(ValueError, match="another `env`"):
        model.learn(1000, Calling(lambda callback: callback.model.set_env(cartpole())))


def test_a_pid_with_specs_is_recorded_and_watched():
    env = wrappers.RecordEpisodeStatistics(LAG.make(specs=[specs.Overshoot(0.1)]))
    callback = Calling(lambda callback: callback.locals["rewards"][0])
    model = SIGNRL(PID(), Monitor(env, "log"), seed=0).learn(None, callback, max_generations=3)
    assert model.backend_used == "compiled"
    assert load_results(".")["r"].sum() == pytest.approx(sum(callback.seen), rel=1e-5)
    assert env.episode_count * 20 == model.num_timesteps
    bare = SIGNRL(PID(), LAG.make(specs=[specs.Overshoot(0.1)]), seed=0).learn(max_generations=3)
    assert model.tuned == bare.tuned


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_torchs_when_compiled_and_exported(name):
    layers = {"net_arch": [35, 3], "activation_fn": getattr(torch.nn, name)}
    model = SIGNRL("MlpPolicy", Target(), policy_kwargs=layers)
    model.policy.load_from_vector(np.random.default_rng(0).normal(0, 0.15, len(weights(model))))
    observations = np.float32(np.sinh(np.linspace(-5, 5, 101)))[:, None]
    expected = model.policy(observations).detach().numpy()
    library = build(export(model, ".", prefix=name)[1])
    controller, parameters = pickle.loads(pickle.dumps(model.policy.lower()))
    for found in (
        controller.act(parameters, observations)[0],
        [model.predict(observation)[0] for observation in observations],
        [call(getattr(library, f"{name}_act"), observation, 1) for observation in observations],
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    (found,) = session(export(model, ".", "onnx")[0]).run(None, {"observation": observations})
    np.testing.assert_allclose(found, expected, atol=1e-5)

    law = controller.linear_law().weights
    controller.input_weights(law)[0] = 1 / 16
    model.policy.load_from_vector(law)
    assert model.policy.outputs(torch.tensor([[-1.0], [0.0], [1.0]])).ravel().tolist() == pytest.approx(
        [-1, 0, 1], abs=0.12
    )


def test_an_activation_reaches_a_new_process():
    def train(venv):
        with contextlib.closing(venv):
            model = SIGNRL("RecurrentPolicy", venv, policy_kwargs={"activation_fn": torch.nn.Mish}, seed=0)
            return weights(model.learn(max_generations=2))

    np.testing.assert_array_equal(train(SubprocVecEnv([Target], "spawn")), train(vec(Target)))


def test_an_activation_with_other_settings_is_not_taken_for_the_default():
    model = A2C("MlpPolicy", Target(), policy_kwargs={"activation_fn": lambda: torch.nn.LeakyReLU(0.2)})
    with pytest.raises(ValueError, match=r"negative_slope=0\.2"):
        export(model, ".")
