"""Steps whose shape is learned from the ranking, and a linear law's own limits."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from sb3_signrl import SIGNRL
from sb3_signrl.search.covariance import Covariance
from sb3_signrl.search.pace import FASTEST, SLOWEST, Pace
from sb3_signrl.search.products import add_product, second_moments
from sb3_signrl.search.saturation import HIGH_LIMIT, STRIDE

PENDULUM = "signrl/Pendulum-v1"


PLACES = np.arange(1, 13).reshape(3, 4)  # The first and last of 14 coordinates are not among them.


def fitted(score, n_generations=400):
    covariance = Covariance.round(14, [PLACES])
    rng = np.random.default_rng(0)
    for _ in range(n_generations):
        positions = rng.normal(size=(28, 14)).astype(np.float32)
        covariance = covariance.fit(positions, score(covariance.apply(positions)[:, PLACES]), rate=0.05)
    return covariance


@pytest.mark.parametrize(("n", "n_rows", "n_columns"), [(1, 1, 1), (16, 1, 5), (17, 4, 1), (45, 7, 19)])
def test_the_products_agree_with_numpy(n, n_rows, n_columns):
    rng = np.random.default_rng(n)
    places = rng.permutation(200)[: n_rows * n_columns].reshape(n_rows, n_columns)
    positions, left, right = (rng.standard_normal(s, np.float32) for s in ((n, 200), [n_rows] * 2, [n_columns] * 2))
    z = positions[:, places]
    expected = np.ones((n, 200), np.float32)
    add_product(places, left, right, positions, total := expected.copy())
    expected[:, places] += left @ z @ right
    np.testing.assert_allclose(total, expected, atol=1e-4)

    weights = rng.normal(size=n)
    of_rows, of_columns = second_moments(places, positions, weights)
    weights /= np.square(z).mean()
    np.testing.assert_allclose(of_rows, np.einsum("k,kij,klj->il", weights, z, z) / n_columns, atol=1e-4)
    np.testing.assert_allclose(of_columns, np.einsum("k,kij,kil->jl", weights, z, z) / n_rows, atol=1e-4)


def test_the_steps_make_a_narrow_valley_round():
    rng = np.random.default_rng(1)
    of_rows, of_columns = (np.linalg.qr(rng.normal(size=(n, n)))[0] * np.geomspace(1, 30, n) for n in PLACES.shape)
    ((_, left, right),) = fitted(lambda z: -np.square(of_rows.T @ z @ of_columns).sum(axis=(1, 2))).factors
    assert np.linalg.cond(of_rows.T @ left) < 2 and np.linalg.cond(right @ of_columns) < 2
    assert np.square(np.kron(left, right)).sum() == pytest.approx(PLACES.size, rel=1e-4)


def test_a_matrix_that_matters_less_gets_the_longer_steps():
    covariance = Covariance.round(14, [PLACES[:1], PLACES[1:]])
    rng = np.random.default_rng(0)
    for _ in range(300):
        positions = rng.normal(size=(28, 14)).astype(np.float32)
        steps = covariance.apply(positions)[:, PLACES] * [[10], [1], [1]]
        covariance = covariance.fit(positions, -np.square(steps).sum(axis=(1, 2)), rate=0.05)
    stiff, soft = (np.linalg.norm(one.right) for one in covariance.factors)
    assert soft / stiff == pytest.approx(10, rel=0.3)


@pytest.mark.parametrize("score", [0.0, -np.inf])
def test_a_tie_of_all_teaches_nothing(score):
    np.testing.assert_equal(fitted(lambda z: np.full(len(z), score), 5), Covariance.round(14, [PLACES]))


@pytest.mark.parametrize(("turn", "limit"), [(1, FASTEST), (-1, SLOWEST)])
def test_the_pace_rises_while_the_leader_keeps_its_direction_and_falls_while_it_turns_back(turn, limit):
    pace = Pace(0.3, np.zeros(50))
    for k in range(200):
        pace = pace.after(turn**k * np.full(50, 0.01))
    assert pace.value == limit
    assert pace.after(np.zeros(50)) is pace


@pytest.mark.parametrize("net_arch", [[20], [5, 3]])
def test_a_limit_bounds_the_output_and_keeps_the_gain_of_small_signals(net_arch):
    model = SIGNRL("MlpPolicy", PENDULUM, policy_kwargs={"net_arch": net_arch}, seed=0, initial_weights="linear")
    attempt = model.learn(max_generations=1).search_state.main
    saturation = attempt.saturation._replace(limit=np.float32([HIGH_LIMIT]))
    weights = model.policy.lower().controller.linear_law().weights[None].repeat(2, axis=0)
    weights[:, saturation.rows[0, 0]] = 1 / saturation.widest[0]
    positions = np.zeros_like(weights)
    positions[1, saturation.exits] = np.log(0.25 / HIGH_LIMIT) / STRIDE
    saturation.apply(positions, weights)

    outputs = []
    for row in weights:
        model.policy.load_from_vector(row)
        outputs.append(model.policy.outputs(torch.tensor([[1e-3, 0, 0], [1e3, 0, 0]])).detach().numpy().ravel())
    most = np.tanh(1.0) if len(net_arch) > 1 else 1.0
    np.testing.assert_allclose(outputs, [[1e-3, HIGH_LIMIT * most], [1e-3, 0.25 * most]], rtol=1e-3)


def test_an_activation_that_is_not_odd_has_no_limit():
    model = SIGNRL("MlpPolicy", PENDULUM, policy_kwargs={"activation_fn": torch.nn.ReLU}, initial_weights="linear")
    assert model.learn(max_generations=1).search_state.main.saturation is None


@pytest.mark.parametrize(("n_actions", "is_shaped"), [(128, True), (129, False)])
def test_a_very_wide_layer_has_no_factors(n_actions, is_shaped):
    env = gym.wrappers.TransformAction(gym.make(PENDULUM), lambda a: a[:1], gym.spaces.Box(-1, 1, (n_actions,)))
    model = SIGNRL("LinearPolicy", env, seed=0, initial_weights="linear", horizon=3).learn(max_generations=2)
    assert bool(model.search_state.main.covariance) == is_shaped
