"""Each loss against a plain transcription of its equation."""

import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lgmf_core.models import losses
from lgmf_core.models.inputs import ModelOutput, NodeEmbeddings
from lgmf_core.study import LossSettings, TrainingStage

WEIGHTS = LossSettings(local=0.3, hsic=0.7, similarity=1.1, adversary=1.3, cmd=1.7)


def compute_reference_cross_entropy(logits, labels):
    probability = logits.sigmoid()
    return -(labels * probability.log() + (1 - labels) * (1 - probability).log()).mean()


def compute_reference_hsic(specific, common):
    m = len(common)
    centring = torch.eye(m, dtype=common.dtype) - 1 / m
    traces = [(common @ common.T @ centring @ h @ h.T @ centring).trace() for h in specific]
    return sum(traces) / (m - 1) ** 2


def compute_reference_similarity(common):
    return sum((a @ a.T - b @ b.T).square().sum() for a, b in itertools.combinations(common, 2))


def compute_reference_cmd(site, pooled):
    cmd = (site.mean(0) - pooled.mean(0)).norm() / 2
    for order in range(2, 6):
        local, target = ((x - x.mean(0)).pow(order).mean(0) for x in (site, pooled))
        cmd = cmd + (local - target).norm() / 2**order
    return cmd


def compute_moments(embeddings):
    return losses.compute_central_moments(losses.compute_power_sums(embeddings))


def make_leaf(*shape):
    return (2 * torch.rand(*shape, dtype=torch.double) - 1).requires_grad_()


@pytest.mark.parametrize("stage", TrainingStage)
def test_classification_loss_follows_equation_20(stage):
    logits, local_logits, labels = torch.randn(9), torch.randn(9, 2), torch.arange(9.0) % 2
    global_loss = compute_reference_cross_entropy(logits, labels)
    local_loss = sum(compute_reference_cross_entropy(atlas, labels) for atlas in local_logits.T) / 2
    expected = {"local": local_loss, "global": global_loss, "both": global_loss + 0.3 * local_loss}
    loss = losses.compute_classification_loss(logits, local_logits, labels, 0.3, stage)
    assert_close(loss, expected[stage])


def test_objective_and_its_gradient_follow_equation_19():
    m, sites, labels = 12, (torch.arange(12) >= 4).long(), torch.arange(12.0).double() % 2
    nodes = NodeEmbeddings(None, make_leaf(m, 1), sites)
    output = ModelOutput(
        make_leaf(m), make_leaf(m, 4), make_leaf(3, m, 4), make_leaf(3, m, 4), None
    )
    offsets, pooled, adversary = make_leaf(m), make_leaf(40, 4).detach(), nn.Linear(4, 2).double()
    membership = (sites == torch.arange(2)[:, None]).double()

    objective = losses.compute_objective(
        nodes,
        output,
        losses.Targets(labels, offsets, membership),
        weights=WEIGHTS,
        stage=TrainingStage.BOTH,
        site_adversary=adversary,
        global_moments=compute_moments(pooled),
    )

    classification = compute_reference_cross_entropy(output.logits + offsets, labels)
    classification += 0.3 * compute_reference_cross_entropy(nodes.local_logits[:, 0], labels)
    cmd = sum(
        mask.mean() * compute_reference_cmd(output.embedding[mask.bool()], pooled)
        for mask in membership
    )
    minimised = (
        classification
        + 0.7 * compute_reference_hsic(output.specific, output.common.mean(0))
        + 1.1 * compute_reference_similarity(output.common) / m**2
        + 1.7 * cmd
    )
    domain = -1.3 * adversary(output.embedding).softmax(1)[range(m), sites].log().mean()
    assert_close(tuple(objective), (minimised + domain, classification, cmd))
    # The adversary descends the domain loss, and the embedding ascends it at half the rate.
    for tensors, expected in [
        ([nodes.local_logits, *output[:4]], minimised - 0.5 * domain),
        (list(adversary.parameters()), domain),
    ]:
        assert_close(
            torch.autograd.grad(objective.total, tensors, retain_graph=True),
            torch.autograd.grad(expected, tensors, retain_graph=True),
        )


def test_private_objective_has_the_gradient_of_cmd():
    embeddings, pooled = make_leaf(10, 4), make_leaf(40, 4).detach()
    slopes = losses.compute_cmd_slopes(
        losses.compute_power_sums(embeddings), compute_moments(pooled)
    )
    zero = torch.zeros(1).double()
    subject_losses = [
        losses.compute_private_objective(
            zero, zero[None], row[None], zero, slopes, weights=WEIGHTS, stage=TrainingStage.BOTH
        )
        for row in embeddings
    ]
    assert_close(
        torch.autograd.grad(sum(subject_losses) / 10, embeddings),
        torch.autograd.grad(1.7 * compute_reference_cmd(embeddings, pooled), embeddings),
    )


def test_hsic_follows_equations_21_to_24():
    specific, common = torch.randn(3, 9, 4), torch.randn(9, 4)
    assert_close(
        losses.compute_hsic_loss(specific, common), compute_reference_hsic(specific, common)
    )


def test_similarity_follows_equations_25_and_26():
    common = torch.randn(3, 9, 4).double()
    assert_close(losses.compute_similarity_loss(common), compute_reference_similarity(common))


def test_cmd_from_power_sums_follows_its_definition():
    site, others = torch.rand(10, 4).double(), 2 * torch.rand(30, 4).double() - 1
    power_sums = losses.compute_power_sums(site) + losses.compute_power_sums(others)
    cmd = losses.compute_cmd_loss(compute_moments(site), losses.compute_central_moments(power_sums))
    assert_close(cmd, compute_reference_cmd(site, torch.cat([site, others])))


def test_site_moments_match_moments_of_power_sums():
    embeddings, sites = 2 * torch.rand(20, 4).double() - 1, torch.arange(20) % 3
    membership = (sites == torch.arange(2)[:, None]).double()
    for site, moments in enumerate(losses.compute_site_moments(embeddings, membership)):
        assert_close(moments, compute_moments(embeddings[sites == site]))


def test_gradient_reversal_keeps_values_and_negates_gradients():
    values = torch.randn(5, requires_grad=True)
    reversed_values = losses.reverse_gradient(values, 0.5)
    reversed_values.sum().backward()
    assert_close(reversed_values, values)
    assert_close(values.grad, torch.full((5,), -0.5))
