"""Steps whose shape is learned from the ranking, and a linear law's own limits."""

import numpy as np
import pytest
import torch

from sb3_signrl import SIGNRL
from sb3_signrl.search.covariance import MOST_COORDINATES, Covariance
from sb3_signrl.search.saturation import HIGH_LIMIT, STRIDE

PENDULUM = "signrl/Pendulum-v1"


def fitted(score, n_generations=300):
    """The first and last coordinates are not its own."""
    covariance = Covariance.round(np.arange(1, 5))
    rng = np.random.default_rng(0)
    for _ in range(n_generations):
        positions = rng.normal(size=(28, 6)).astype(np.float32)
        covariance = covariance.fit(positions, score(covariance.apply(positions)[:, 1:5]))
    return covariance


def test_the_steps_make_a_narrow_valley_round():
    axes = np.linalg.qr(np.random.default_rng(1).normal(size=(4, 4)))[0]
    hessian = axes @ np.diag([1.0, 10.0, 100.0, 1e4]) @ axes.T
    basis = fitted(lambda x: -np.einsum("ki,ij,kj->k", x, hessian, x)).basis
    assert np.linalg.cond(basis @ hessian @ basis.T) < 10
    assert np.square(basis).sum() == pytest.approx(4)


def test_other_coordinates_are_left_alone():
    positions = np.float32([[7, 1, 2, 3, 4, 8]])
    covariance = fitted(lambda x: -np.abs(x[:, 0]), 20)
    assert covariance.apply(positions)[0, [0, 5]].tolist() == [7, 8]
    moved = covariance.moved_to(positions[0])
    np.testing.assert_array_equal(moved.apply(0 * positions)[:, 1:5], covariance.apply(positions)[:, 1:5])


@pytest.mark.parametrize("score", [0.0, -np.inf])
def test_a_tie_of_all_teaches_nothing(score):
    np.testing.assert_allclose(fitted(lambda x: np.full(len(x), score), 5).basis, np.eye(4), atol=1e-6)


def test_a_large_network_has_none():
    assert Covariance.round(np.arange(MOST_COORDINATES + 1)) is None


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
