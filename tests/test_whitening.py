"""Linear starts, and steps that are shaped by the signals."""

import numpy as np
import pytest
import torch

from sb3_signrl import SIGNRL
from sb3_signrl.controllers.base import Activity
from sb3_signrl.search import whitening
from sb3_signrl.search.phases import Phase
from sb3_signrl.search.whitening import Whitening

PENDULUM = "signrl/Pendulum-v1"
NETWORKS = {
    "tanh": ("MlpPolicy", {}),
    "relu": ("MlpPolicy", {"activation_fn": torch.nn.ReLU}),
    "deep tanh": ("MlpPolicy", {"net_arch": [5, 3, 4]}),
    "deep relu": ("MlpPolicy", {"net_arch": [5, 3, 4], "activation_fn": torch.nn.ReLU}),
    "linear": ("LinearPolicy", {}),
}
MIXING = np.array([[1.0, 0.9, 0.0], [0.0, 0.4, 0.5], [0.0, 0.0, 0.2]])
SIGNALS = np.random.default_rng(0).uniform(-1, 1, (500, 3)) @ MIXING + 0.1  # Correlated, and within reach.


@pytest.fixture(params=NETWORKS)
def model(request):
    policy, layers = NETWORKS[request.param]
    return SIGNRL(policy, PENDULUM, policy_kwargs=layers, seed=0, initial_weights="linear", horizon=20)


def outputs(model, weights):
    model.policy.load_from_vector(weights)
    return model.policy.outputs(torch.as_tensor(SIGNALS, dtype=torch.float32)).detach().numpy()


def fitted(signals, n_fits):
    """For one row of three weights and a bias."""
    activity = [Activity(signals, np.ones(1))]
    shaped = Whitening.around(np.zeros(4, np.float32), [np.arange(4)[None]], activity)
    for _ in range(n_fits):
        shaped = shaped.fit(activity, np.zeros_like(signals))
    return shaped


def test_the_basis_whitens_the_second_moment_of_the_signals():
    (shape,) = fitted(SIGNALS, 300).shapes
    extended = np.column_stack([SIGNALS, np.ones(500)])
    np.testing.assert_allclose(shape.moment, extended.T @ extended / 500, atol=1e-4)
    ridged = shape.moment + whitening.RIDGE * np.diag(np.diag(shape.moment))
    np.testing.assert_allclose(shape.basis @ ridged @ shape.basis.T, np.eye(4), atol=1e-5)


def test_a_step_in_any_direction_changes_the_output_alike():
    steps = np.empty((4, 4), np.float32)
    fitted(SIGNALS, 300).decode(np.eye(4, dtype=np.float32), steps)
    changes = np.sqrt(np.mean((SIGNALS @ steps[:, :3].T + steps[:, 3]) ** 2, axis=0))
    assert changes == pytest.approx(np.full(4, changes.mean()), rel=0.15)


def test_silent_and_equal_signals_get_bounded_steps():
    (shape,) = fitted(SIGNALS[:, [0, 0, 1]] * [1, 1, 0], 300).shapes
    assert np.abs(shape.basis).max() < 3 / np.sqrt(whitening.RIDGE)


def test_a_linear_start_holds_a_linear_law(model):
    controller = model.policy.lower().controller
    weights, n_rows, _ = controller.linear_law()
    assert n_rows == 1 and not outputs(model, weights).any()
    places = controller.matrices()[0][0]
    law = np.float32([0.3, -0.5, 0.2, 0.1])
    weights[places] += 0.01 * law
    slope = outputs(model, weights).ravel() / (SIGNALS @ law[:3] + law[3])
    weights[places] += 0.01 * law
    np.testing.assert_allclose(
        outputs(model, weights).ravel(), 2 * np.median(slope) * (SIGNALS @ law[:3] + law[3]), atol=1e-4
    )
    assert np.median(slope) >= 0.0099


def test_the_leader_acts_as_before_when_its_swarm_is_whitened_anew(model):
    attempt = model.learn(max_generations=5).search_state.main
    attempt = attempt._replace(swarm=attempt.swarm._replace(leader=attempt.swarm.position[3]))
    controller = model.policy.lower().controller
    after = attempt.reshaped(attempt.swarm.position, np.arange(27.0))
    activity = controller.activity(after.whitening.origin, SIGNALS, SIGNALS[:, :0])
    after = after._replace(whitening=after.whitening.fit(activity, SIGNALS))
    assert not np.allclose(after.covariance.factors[0].right, attempt.covariance.factors[0].right)
    assert not np.allclose(after.whitening.shapes[0].basis, attempt.whitening.shapes[0].basis)
    np.testing.assert_equal(*(one.decode(controller, one.swarm.leader[None]) for one in (attempt, after)))


@pytest.mark.parametrize("start", ["linear", "wide"])
def test_refining_starts_from_a_leader_that_acts_as_the_best(model, start):
    model = SIGNRL(model.policy_class, PENDULUM, policy_kwargs=model.policy_kwargs, seed=0, initial_weights=start)
    attempt = model.learn(max_generations=5).search_state.main
    search = model._make_search()
    refining = search.starts.refining(attempt)
    leader = refining.decode(search.controller, refining.swarm.leader[None])
    best = attempt.record.best
    assert refining.phase == Phase.REFINING
    np.testing.assert_equal((leader.mean, leader.input_scale), (best.mean, best.input_scale))
    np.testing.assert_allclose(outputs(model, leader.weights[0]), outputs(model, best.weights[0]), atol=1e-6)
