"""The server optimisers against PyTorch's."""

import numpy as np
import torch
from scipy.special import expit

from lgmf_core.study import TrainingSettings
from lgmf_server.training.optimisers import FedAdam, FedAvg, MirrorDescent


def test_fedadam_equals_torch_adam():
    optimiser = FedAdam(TrainingSettings(learning_rate=0.03, adaptivity=0.02))
    weights, expected = np.zeros(6), torch.zeros(6, dtype=torch.double)
    reference = torch.optim.Adam([expected], lr=0.03, betas=(0.8, 0.99), eps=0.02)
    for gradient in np.random.default_rng(0).normal(size=(20, 6)):
        weights += optimiser.compute_update(gradient)
        expected.grad = torch.tensor(gradient)
        reference.step()
        assert np.allclose(weights, expected)


def test_fedavg_equals_weighted_mean_of_local_sgd():
    settings = TrainingSettings(strategy="fedavg", local_steps=3, local_learning_rate=0.2)
    optima, subject_counts = torch.randn(4, 6, dtype=torch.double), [10, 20, 30, 90]
    local_weights, mean_gradients = torch.zeros_like(optima), torch.zeros_like(optima)
    reference = torch.optim.SGD([local_weights], lr=0.2)
    for _ in range(3):
        local_weights.grad = local_weights - optima
        mean_gradients += local_weights.grad / 3
        reference.step()
    gradient = np.average(mean_gradients, axis=0, weights=subject_counts)
    expected = np.average(local_weights, axis=0, weights=subject_counts)
    assert np.allclose(FedAvg(settings).compute_update(gradient), expected)


def test_mirror_descent_finds_one_feature_among_thousands():
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(400, 5000)), np.arange(400) % 2
    features[:, 1234] -= 1.5 * (labels - 0.5)
    optimiser, weights = MirrorDescent(), np.zeros(5000)
    for _ in range(10):
        gradient = (expit(features @ weights) - labels) @ features / 400
        weights = optimiser.compute_weights(weights, gradient)
    assert weights[1234] < -0.5
    assert np.linalg.norm(np.delete(weights, 1234)) < 0.4 * abs(weights[1234])
