"""Whatever lay between a policy and its plant in training, each consumer applies it or refuses it by name."""

import contextlib
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C, SAC
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.envs import FakeImageEnv, SimpleMultiObsEnv
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)

from sb3_signrl import SIGNRL, Plant, Uniform, analysis, loop_of
from sb3_signrl.export import export
from tests.helpers import Target, weights
from tests.test_export import build, call, session

pytestmark = pytest.mark.filterwarnings("ignore:A generation takes", "ignore:.*fork")

TANK = Plant(
    dynamics=lambda x, u: 30 * (u[0] - 2) - 0.1 * (x[0] - 5000),
    cost=lambda x: abs(x[0] - 5000) / 100,
    start=[Uniform(4900, 5100)],
    actions=[(0, 5)],
    observation_bounds=[(4000, 6000)],
    dt=0.05,
    max_steps=12,
)


class Hold(gym.Wrapper):
    def step(self, action):
        return [self.env.step(action) for _ in range(4)][-1]


class Bonus(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + 1, *rest


class Mirror(gym.Wrapper):
    def step(self, action):
        return self.env.step(5 - action)


class VecBonus(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, *rest = self.venv.step_wait()
        return observations, rewards + 1, *rest


class VecShift(VecBonus):
    def reset(self):
        return self.venv.reset() - 5000

    def step_wait(self):
        observations, *rest = self.venv.step_wait()
        return observations - 5000, *rest


def inside(wrap):
    return lambda env: DummyVecEnv([lambda: wrap(env)])


def outside(wrap):
    return lambda env: wrap(DummyVecEnv([lambda: env]))


def rescaled(env):
    return gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))


# How each wraps the plant, and the consumers that must refuse it.
ALL = {"bare", "check", "c", "onnx"}
WRAPPERS = {
    "RescaleAction": (inside(rescaled), set()),
    "RescaleObservation": (
        inside(lambda env: gym.wrappers.RescaleObservation(env, np.float32(0), np.float32(9))),
        set(),
    ),
    "NormalizeObservation": (inside(lambda env: gym.wrappers.NormalizeObservation(rescaled(env))), set()),
    "FlattenObservation": (inside(gym.wrappers.FlattenObservation), set()),
    "RepeatAction": (inside(lambda env: gym.wrappers.RepeatAction(env, 4)), {"check"}),
    "Hold": (inside(Hold), {"check"}),
    "Bonus": (inside(Bonus), set()),
    "Mirror": (inside(Mirror), ALL),
    "VecNormalize": (outside(lambda venv: VecNormalize(venv, clip_obs=1.0)), set()),
    "VecFrameStack": (outside(lambda venv: VecFrameStack(venv, 3)), {"check", "c", "onnx"}),
    "VecBonus": (outside(lambda venv: VecMonitor(VecBonus(venv))), set()),
    "VecShift": (outside(VecShift), ALL),
}


class Recorder(gym.Wrapper):
    """What the plant itself sees."""

    def reset(self, **arguments):
        self.observation, info = self.env.reset(**arguments)
        self.steps = []
        return self.observation, info

    def step(self, action):
        self.steps.append((self.observation[0], action[0]))
        self.observation, *rest = self.env.step(action)
        self.episode = np.array(self.steps)
        return self.observation, *rest


@pytest.fixture(
    scope="module",
    params=[(name, a) for name in WRAPPERS for a in (SIGNRL, A2C)],
    ids=lambda p: f"{p[0]}-{p[1].__name__}",
)
def trained(request, tmp_path_factory):
    """A model, and the plant's observations and actions in an episode played through the training env."""
    name, algorithm = request.param
    venv = WRAPPERS[name][0](recorder := Recorder(TANK.make()))
    options = {"policy_kwargs": {"ortho_init": False}} if algorithm is A2C else {}
    model = algorithm("MlpPolicy", venv, seed=0, **options).learn(600)
    if algorithm is SIGNRL:  # A2C keeps its env, since it saves no record.
        model.save(path := tmp_path_factory.mktemp("models") / "model.zip")
        model = SIGNRL.load(path)
    venv.training = False
    venv.env_method("set_wrapper_attr", "update_running_mean", False)
    venv.seed(7)
    observations, done = venv.reset(), False
    while not done:
        observations, _, (done,), _ = venv.step(model.predict(observations, deterministic=True)[0])
    return name, model, recorder.episode


@pytest.mark.parametrize("consumer", ["wrapped", "bare", "check", "c", "onnx"])
def test_each_consumer_acts_as_training_did_or_refuses(trained, consumer):
    name, model, episode = trained
    wrap, refusing = WRAPPERS[name]
    repeats = 4 if name in ("Hold", "RepeatAction") else 1
    observations, expected = episode[::repeats].T
    with pytest.raises(ValueError, match=name) if consumer in refusing else contextlib.nullcontext():
        if consumer == "wrapped":
            venv = wrap(recorder := Recorder(TANK.make()))  # Its statistics are new.
            analysis.record(model, venv if isinstance(venv, VecEnvWrapper) else venv.envs[0], 1, seed=7)
            found = recorder.episode[::repeats, 1]
        elif consumer == "bare":
            found = analysis.record(model, TANK.make(), 1, seed=7).actions[0, ::repeats, 0]
        elif consumer == "check":
            (loop,) = analysis.check_closed_loop(model, TANK.replace(dynamics=lambda x: observations[0] - x[0], dt=1.0))
            found, expected = loop.action, expected[:1]
        elif consumer == "c":
            library = build(export(model, ".", prefix=name)[1])
            assert f"Sample time: {0.05 * repeats:g} s" in Path(f"{name}.h").read_text()
            found = [call(getattr(library, f"{name}_act"), [y], 1)[0] for y in observations]
        else:
            path = export(model, ".", "onnx")[0]
            found = session(path).run(None, {"observation": np.float32(observations)[:, None]})[0][:, 0]
        np.testing.assert_allclose(found, expected, atol=2e-3)


def test_a_part_can_be_left_out_on_purpose():
    model = SIGNRL("MlpPolicy", Mirror(TANK.make())).learn(max_generations=1)
    model.loop = loop_of(model).without("Mirror")
    assert analysis.record(model, TANK.make(), 1).lengths.tolist() == [12]
    with pytest.raises(ValueError, match="no part named 'Mirror'"):
        model.loop.without("Mirror")


def test_wrappers_in_workers_are_recorded():
    venv = SubprocVecEnv([lambda: Hold(Bonus(rescaled(TANK.make())))] * 2, "fork")
    with contextlib.closing(venv):
        model = SIGNRL("MlpPolicy", venv).learn(max_generations=1)
    assert [part.name for part in model.loop.parts] == ["RescaleAction", "Hold"]


def test_an_edited_plant_is_described_and_does_not_change_the_export():
    model = SIGNRL("MlpPolicy", TANK.make()).learn(max_generations=1)
    edited = loop_of(SIGNRL("MlpPolicy", TANK.make(dt=0.5, cost=lambda x: x[0])))
    assert model.loop.changes_to(edited) == [
        "`dt` was 0.05 and is 0.5",
        "its functions, or values that they read, were edited",
    ]
    with pytest.raises(ValueError, match=r"dt=0\.5, but the model was trained with 0\.05"):
        export(model, ".", env=TANK.make(dt=0.5))


@pytest.mark.parametrize("policy", ["MlpPolicy", "MultiInputPolicy"])
def test_images_are_evaluated_and_exported_in_the_envs_layout(policy):
    is_dict = policy == "MultiInputPolicy"
    env = SimpleMultiObsEnv(discrete_actions=False) if is_dict else FakeImageEnv(3, 6, 5, 3, discrete=False)
    env = gym.wrappers.TimeLimit(env, 3)
    model = SIGNRL(policy, env, n_particles=2, policy_kwargs={"net_arch": [2]}).learn(max_generations=1)
    assert 1 <= analysis.evaluate(model, env, 2)["mean_length"] <= 3
    if not is_dict:
        image = env.reset()[0]
        found = call(build(export(model, ".")[1]).policy_act, image, 5)
        np.testing.assert_allclose(found, model.predict(image)[0], atol=1e-4)


def normalized(**kwargs):
    return VecNormalize(DummyVecEnv([TANK.make] * 2), **kwargs)


def test_resuming_under_vec_normalize_is_exact():
    unbroken = SIGNRL("MlpPolicy", normalized(), seed=0).learn(callback=CheckpointCallback(700, "."), max_generations=9)
    SIGNRL("MlpPolicy", normalized(), seed=0).learn(max_generations=4).save("between")
    for name in ("between", "rl_model_1400_steps"):
        model = SIGNRL.load(name, normalized())
        model.learn(max_generations=9 - model.generation)
        np.testing.assert_array_equal(weights(model), weights(unbroken))
        np.testing.assert_array_equal(model.env.obs_rms.var, unbroken.env.obs_rms.var)


def test_dropping_vec_normalize_converts_the_weights_and_adding_it_is_refused():
    first = SIGNRL("MlpPolicy", normalized(), seed=0).learn(max_generations=5)
    first.save("model")
    second = SIGNRL.load("model", TANK.make()).learn(max_generations=0)
    seen = np.float32([4950])
    assert second.predict(seen)[0] == pytest.approx(first.predict(first.env.normalize_obs(seen))[0], abs=1e-4)
    second.save("model")
    with pytest.raises(ValueError, match="`env` has VecNormalize"):
        SIGNRL.load("model", normalized()).learn(max_generations=1)
    with pytest.raises(ValueError, match="not trained under VecNormalize"):
        analysis.evaluate(second, TANK.make(), vec_normalize=first.env)


@pytest.mark.parametrize("teachers_env", [normalized, lambda: rescaled(TANK.make())])
@pytest.mark.parametrize("pupils_env", [normalized, TANK.make])
def test_a_pupil_acts_as_its_teacher_does(teachers_env, pupils_env):
    teacher = SIGNRL("MlpPolicy", teachers_env(), seed=0).learn(max_generations=5)
    SIGNRL("MlpPolicy", pupils_env(), seed=0).imitate(teacher, 600).save("pupil")
    pupil = SIGNRL.load("pupil")
    taught, learned = (analysis.record(model, TANK.make(), 20).actions for model in (teacher, pupil))
    assert np.abs(taught - learned).mean() < 0.1 * taught.std()
    assert pupil.imitation_fit > 0.98 and pupil.loop.dt == 0.05


def test_a_poor_imitation_is_pointed_out():
    with pytest.warns(UserWarning, match=r"fits only \d%"):
        SIGNRL("LinearPolicy", Target(), seed=0).imitate(lambda y: np.cos(9 * y), 500)


def test_other_algorithms_are_played_as_they_predict():
    env = gym.make("Pendulum-v1", max_episode_steps=20)
    SAC("MlpPolicy", env, buffer_size=100, policy_kwargs={"net_arch": [8]}).learn(8).save("sac")
    for model in (SAC.load("sac"), RecurrentPPO("MlpLstmPolicy", env, seed=0)):
        observation, state, actions = env.reset(seed=1)[0], None, []
        for _ in range(20):
            action, state = model.predict(observation, state, deterministic=True)
            actions.append(action)
            observation = env.step(action)[0]
        np.testing.assert_allclose(analysis.record(model, env, 2).actions[1], actions, atol=1e-6)
    with pytest.raises(ValueError, match="RecurrentActorCriticPolicy"):
        export(model, ".")
    with pytest.raises(ValueError, match="RecurrentActorCriticPolicy"):
        analysis.check_closed_loop(RecurrentPPO("MlpLstmPolicy", TANK.make()), TANK)


def test_an_exported_a2c_counts_its_choices_as_the_model_does():
    env = Target()
    env.action_space = gym.spaces.Discrete(3, start=-1)
    model = A2C("MlpPolicy", env, seed=0)
    expected = model.predict(np.float32([0.5]), deterministic=True)[0]
    assert call(build(export(model, ".")[1]).policy_act, [0.5], 1) == expected


class Counting(Target):
    resets = endings = 0

    def reset(self, **arguments):
        self.resets += 1
        return super().reset(**arguments)

    def step(self, action):
        result = super().step(action)
        action *= 0  # An env may edit its action.
        self.endings += result[3]
        return result


@pytest.mark.parametrize("backend", ["episodes", "stepped"])
def test_an_env_is_reset_once_an_episode(backend):
    venv = DummyVecEnv([Counting] * 3)
    model = SIGNRL("MlpPolicy", venv, seed=0, backend=backend).learn(max_generations=3)
    assert sum(venv.get_attr("endings")) == model._episode_num
    assert [env.resets - env.endings for env in venv.envs] == [1, 1, 1]  # The last leaves it ready to step.


def test_an_eval_callback_may_share_the_training_env():
    venv = VecMonitor(DummyVecEnv([Target] * 2))
    SIGNRL("MlpPolicy", venv).learn(
        callback=(evaluation := EvalCallback(venv, eval_freq=50, verbose=0)), max_generations=2
    )
    assert np.isfinite(evaluation.best_mean_reward)


@pytest.mark.parametrize("layers", [[20], [200, 200]], ids=["queue", "batches"])
def test_a_time_limit_leaves_workers_usable(layers):
    def slow():
        return gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda reward: time.sleep(0.05) or reward)

    with contextlib.closing(SubprocVecEnv([slow] * 2, "fork")) as venv:
        for _ in range(2):
            SIGNRL("MlpPolicy", venv, policy_kwargs={"net_arch": layers}).learn(max_seconds=0.4)
            assert venv.step(np.zeros((2, 1)))[0].shape == (2, 3)


def test_load_takes_a_seed():
    SIGNRL("MlpPolicy", TANK.make(), seed=0).learn(max_generations=3).save("model")
    runs = [SIGNRL.load("model", TANK.make(), seed=seed).learn(max_generations=30) for seed in (1, 1, 2)]
    assert (weights(runs[0]) == weights(runs[1])).all() and (weights(runs[0]) != weights(runs[2])).any()


def test_no_log_interval_logs_nothing(capsys):
    SIGNRL("MlpPolicy", TANK.make(), verbose=1).learn(max_generations=3, log_interval=None)
    assert "swarm/" not in capsys.readouterr().out
