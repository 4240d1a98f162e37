"""Each layer against a plain transcription of its equation."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cosine_similarity, leaky_relu
from torch.testing import assert_close
from torch_geometric.nn import DenseGCNConv

from lgmf_core.models.encoders.gru import BiGRU
from lgmf_core.models.encoders.roi_gnn import RoiGnn
from lgmf_core.models.encoders.tagcn import Tagcn
from lgmf_core.models.graphs import (
    Laplacian,
    build_association_graph,
    build_knn_graph,
    build_region_graph,
)
from lgmf_core.models.inputs import Scans, skip_dropout
from lgmf_core.models.scan_branch import ScanBranch
from lgmf_core.models.subject_gnn import SnowballGcn, SubjectGnn
from lgmf_core.study import Model

REGION_COUNT = 7


def make_scans(subject_count=3, window_count=4, point_count=5):
    connectivity = torch.randn(subject_count, REGION_COUNT, REGION_COUNT)
    return Scans(
        connectivity + connectivity.mT,
        torch.randn(subject_count, window_count, point_count, REGION_COUNT),
    )


def normalise_adjacency(adjacency):
    root = torch.diag(adjacency.sum(1) ** -0.5)
    return root @ adjacency @ root


def build_torch_gru(gru):
    reference = nn.GRU(gru.input_weight.shape[2], gru.hidden_size, bidirectional=True)
    for direction, suffix in enumerate(["_l0", "_l0_reverse"]):
        getattr(reference, "weight_ih" + suffix).data = gru.input_weight[direction]
        getattr(reference, "weight_hh" + suffix).data = gru.state_weight[direction]
        getattr(reference, "bias_ih" + suffix).data = gru.input_bias[direction, :, 0]
        getattr(reference, "bias_hh" + suffix).data = gru.state_bias[direction, :, 0]
    return lambda steps: torch.cat(list(reference(steps)[1]), 1)


def compute_reference_snowball(block, block_index, features, adjacency):
    laplacian = normalise_adjacency(adjacency + torch.eye(len(adjacency)))
    *layers, fusion, output = block.weight[block_index].split(block.row_counts)
    hidden = [features]  # Equation 5
    for weight in layers:
        hidden.append(torch.tanh(laplacian @ torch.cat(hidden, 1) @ weight))  # Equation 6
    fused = torch.tanh(torch.cat(hidden, 1) @ fusion)  # Equation 7
    embedding = laplacian.matrix_power(int(block.smooth_output)) @ fused @ output  # Equation 8
    return embedding / embedding.norm(dim=1, keepdim=True)


def build_reference_knn(features, neighbour_count):
    weights = torch.zeros(len(features), len(features))
    for i, node in enumerate(features):
        others = [
            (cosine_similarity(node, other, 0), j) for j, other in enumerate(features) if j != i
        ]
        for similarity, j in sorted(others, reverse=True)[:neighbour_count]:
            weights[i, j] = max(similarity, 0)
    return weights


def build_reference_association(encoded):
    return ((cosine_similarity(encoded[:, None], encoded, 2) + 1) / 2).fill_diagonal_(0)


def test_gru_equals_torch_gru():
    gru, steps = BiGRU(5, 4), torch.randn(6, 9, 5)
    assert_close(gru(steps.mT).T, build_torch_gru(gru)(steps))


def test_roi_gnn_follows_equations_1_to_3():
    model, batch = RoiGnn(torch.eye(REGION_COUNT), Model()), make_scans(point_count=16)
    for features, windows, result in zip(*batch, model(batch), strict=True):
        encoded = build_torch_gru(model.gru)(windows.mT)
        adjacency = (encoded @ encoded.T).softmax(1) * REGION_COUNT
        for layer in model.gcn.layers:
            aggregated = (normalise_adjacency(adjacency) + torch.eye(REGION_COUNT)) @ features
            features = layer.output_layer(leaky_relu(layer.input_layer(aggregated), 0.2)).tanh()
        attention = (adjacency.sum(0) / REGION_COUNT).softmax(0) * REGION_COUNT
        assert attention.std() > 0
        assert_close(result, attention[:, None] * features)


@pytest.mark.parametrize("features", ["embedding", "correlation", "concatenation"])
def test_scan_branch_follows_equation_4(features):
    settings, scans = Model(width=4, features=features), make_scans(point_count=16)
    branch = ScanBranch(RoiGnn, torch.eye(REGION_COUNT), settings)
    for name, parameter in branch.named_parameters():
        if not name.startswith("encoder"):
            nn.init.normal_(parameter, std=0.3)
    node_features, local_logits = branch(scans, torch.zeros(3, 6), skip_dropout)

    for row, regions in enumerate(branch.encoder(scans)):
        graph_embedding = torch.cat(list(regions))  # Equation 2
        centred = graph_embedding - graph_embedding.mean()
        normalised = centred / (centred.square().mean() + 1e-5).sqrt()
        hidden = (branch.readout.weight @ normalised + branch.readout.bias) / len(centred) ** 0.25
        expected_logit = branch.classifier.weight[0] @ hidden.tanh() + branch.classifier.bias[0]
        assert_close(local_logits[row], expected_logit)
        if features != "embedding":
            strengths = (
                branch.connectivity_readout.edge_weight @ scans.connectivity[row].T
            ).diagonal()
            edges = branch.connectivity_readout.projection(strengths / REGION_COUNT**0.25)
            hidden = edges if features == "correlation" else edges + branch.embedding_gain * hidden
        assert_close(node_features[row], hidden.tanh())


def test_laplacian_equals_torch_geometric():
    weights, features = torch.rand(2, 6, 6) * (1 - torch.eye(6)), torch.randn(2, 6, 4)
    reference = DenseGCNConv(4, 4, bias=False)
    assert_close(
        Laplacian.from_edge_weights(weights)(reference.lin(features)), reference(features, weights)
    )


def test_subject_graphs_follow_their_definitions():
    features = torch.randn(12, 5)
    assert_close(build_knn_graph(features, 12, 3), build_reference_knn(features, 3))
    assert_close(build_association_graph(features, 12), build_reference_association(features))


@pytest.mark.parametrize("smooth_output", [False, True])
def test_snowball_follows_equations_5_to_8(smooth_output):
    block = SnowballGcn([0, 1, 1], width=4, layer_count=9, smooth_output=smooth_output)
    weights, features = torch.rand(3, 6, 6) * (1 - torch.eye(6)), torch.randn(3, 6, 4)
    expected = [
        compute_reference_snowball(block, *graph)
        for graph in zip([0, 1, 1], features, weights, strict=True)
    ]
    assert_close(block(features, Laplacian.from_edge_weights(weights)), torch.stack(expected))


def test_subject_gnn_follows_equations_9_to_18():
    model = SubjectGnn(3, Model(width=4, neighbours=3))
    for parameter in model.attention.parameters():
        nn.init.normal_(parameter)
    nodes, sites = torch.randn(10, 3, 4), torch.arange(10) % 2
    output = model(nodes, sites, 10, skip_dropout)

    site_factor = torch.where(sites[:, None] == sites, 1, model.cross_site_logit.sigmoid())
    graphs = [build_reference_knn(nodes[:, 0], 3), build_reference_knn(nodes[:, 1], 3)]
    graphs.append(build_reference_association(model.association_encoder(nodes[:, 2])) * site_factor)
    specific = [
        compute_reference_snowball(model.snowball_gcn, m, nodes[:, m], graphs[m]) for m in range(3)
    ]
    common = [
        compute_reference_snowball(model.snowball_gcn, 3, nodes[:, m], graphs[m]) for m in range(3)
    ]
    embeddings = [*specific, sum(common) / 3]
    weight, bias = model.attention.weight, model.attention.bias
    energies = [
        torch.tanh(embedding @ weight[i, 0] + bias[i]).exp()
        for i, embedding in enumerate(embeddings)
    ]
    attention = torch.stack(energies) / sum(energies)
    fused = sum(
        alpha[:, None] * embedding for alpha, embedding in zip(attention, embeddings, strict=True)
    )

    assert_close(output.specific, torch.stack(specific))
    assert_close(output.common, torch.stack(common))
    assert_close(output.attention, attention.T)
    assert_close(output.logits, model.classifier(2 * fused)[:, 0])


def test_target_nodes_do_not_affect_other_nodes():
    model, nodes, sites = SubjectGnn(2, Model(width=4)), torch.randn(20, 2, 4), torch.zeros(20)
    all_logits = model(nodes, sites, 12, skip_dropout).logits
    rows = [*range(12), 17]
    assert_close(model(nodes[rows], sites[rows], 12, skip_dropout).logits, all_logits[rows])


@pytest.mark.parametrize("ablated_component", ["", "T", "A", "R", "S"])
def test_tagcn_follows_its_equations(ablated_component):
    mean, batch = make_scans(1).connectivity[0], make_scans()
    model = Tagcn(mean, Model(neighbours=2, tagcn_without=tuple(ablated_component)))
    nn.init.normal_(model.free_adjacency)
    w, theta, phi = model.projection.weight.split([8, 4, 4])
    for static, windows, result in zip(*batch, model(batch), strict=True):
        blocks = (
            [static] if ablated_component == "T" else [window.T.corrcoef() for window in windows]
        )
        graphs = {
            "A": normalise_adjacency(build_region_graph(mean, 2) + torch.eye(REGION_COUNT)),
            "R": model.free_adjacency.T,
            "S": sum((f @ theta.T) @ (f @ phi.T).T for f in blocks).softmax(1),  # Equation 4
        }
        graph = sum(matrix for name, matrix in graphs.items() if name != ablated_component)
        hidden = [model.graph_norm((w @ f.T @ graph).T + f @ w.T).relu() for f in blocks]
        if ablated_component != "T":
            padded = [0 * hidden[0], *hidden, 0 * hidden[0]]
            kernel, bias = model.temporal_conv.weight[..., 0], model.temporal_conv.bias
            hidden = [
                (sum(padded[t + k] @ kernel[..., k].T for k in range(3)) + bias).relu()
                for t in range(len(hidden))
            ]
        assert_close(result, sum(hidden) / len(hidden), atol=1e-4, rtol=1e-4)


def test_region_graph_connects_nearest_neighbours():
    connectivity = torch.tensor([[9.0, 3, 1], [3, 9, 2], [1, 2, 9]])
    assert build_region_graph(connectivity, 1).tolist() == [[0, 1, 0], [1, 0, 1], [0, 1, 0]]
