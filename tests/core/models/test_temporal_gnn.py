"""The default encoder and its edge readout against plain transcriptions."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lgmf_core.features.connectivity import extract_windows
from lgmf_core.models.components import get_pair_indices, whiten_windows
from lgmf_core.models.edge_readout import SparseEdgeReadout, compute_moderators
from lgmf_core.models.encoders.temporal_gnn import TemporalRoiGnn
from lgmf_core.models.inputs import Scans, skip_dropout
from lgmf_core.models.subject_gnn import SubjectGnn
from lgmf_core.study import Model

NODE_COUNT = 6
ROWS, COLUMNS = get_pair_indices(NODE_COUNT)


def encode_windows(encoder, windows):
    connectivity = torch.ones(len(windows), NODE_COUNT, NODE_COUNT)
    return encoder.encode_scans(Scans(connectivity, encoder.preprocess_windows(windows)))


@pytest.fixture
def encoder():
    return TemporalRoiGnn(torch.eye(NODE_COUNT), Model())


def test_direction_channel_is_the_covariance_of_the_filtered_series(encoder):
    nn.init.normal_(encoder.query_filters), nn.init.normal_(encoder.key_filters)
    windows = torch.randn(1, 1, 20_000, NODE_COUNT)
    windows[..., 1] += windows[..., 0].roll(1, 2) + windows[..., 2].roll(-2, 2)
    series = whiten_windows(windows)[0].T[:, None]
    features = encode_windows(encoder, windows).edge_features[0]
    for head in range(2):
        queries, keys = (
            nn.functional.conv1d(series, filters[head, None, None])[:, 0]
            for filters in (encoder.query_filters, encoder.key_filters)
        )
        expected = (queries @ keys.T - keys @ queries.T)[ROWS, COLUMNS]
        assert_close(
            features[1 + head], expected / expected.square().mean().sqrt(), atol=0.02, rtol=0
        )


@pytest.mark.parametrize("repetition_time", [0.5, 2.0])
def test_lags_are_in_seconds(encoder, repetition_time):
    series = torch.randn(int(400 / repetition_time), NODE_COUNT)
    series[:, 4] += series[:, 2].roll(int(6 / repetition_time))
    windows = extract_windows(series, encoder.windowing, repetition_time)
    features = encode_windows(encoder, windows[None]).edge_features[0, 1:3]
    head, pair = divmod(int(features.argmax()), len(ROWS))
    assert (head, ROWS[pair], COLUMNS[pair]) == (1, 2, 4)


def test_adjacency_is_the_softmax_of_the_weighted_edge_features(encoder):
    nn.init.normal_(encoder.channel_weights)
    windows = encoder.preprocess_windows(torch.randn(1, 10, 20, NODE_COUNT))
    scans = Scans(torch.ones(1, NODE_COUNT, NODE_COUNT), windows)
    logits = torch.zeros(NODE_COUNT, NODE_COUNT)
    for channel, values in enumerate(encoder.encode_scans(scans).edge_features[0]):
        matrix = torch.zeros(NODE_COUNT, NODE_COUNT)
        matrix[COLUMNS, ROWS] = -values if channel in encoder.antisymmetric_channels else values
        matrix[ROWS, COLUMNS] = values
        logits += encoder.channel_weights[channel] * matrix
    assert_close(encoder.compute_adjacency(scans)[0], logits.softmax(1))


def test_scan_without_time_series_has_only_static_features_and_finite_gradients(encoder):
    regions, features = encode_windows(encoder, torch.zeros(2, 10, 20, NODE_COUNT))
    assert features[:, 0].abs().min() > 0.1 and features[:, [*range(1, 9), 10]].abs().max() < 1e-3
    (regions.sum() + features.sum()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in encoder.parameters())


def test_edge_readout_sums_its_listed_features(encoder):
    readout = SparseEdgeReadout(NODE_COUNT, encoder.edge_channels[:2])
    weights = torch.randn(sum(parameter.numel() for parameter in readout.parameters()))
    nn.utils.vector_to_parameters(weights, readout.parameters())
    features, demographics = torch.randn(1, 2, len(ROWS)), torch.tensor([[-1, 1, 0.5, 0, 0, 0]])
    moderators, expected = compute_moderators(demographics)[0], 4 * weights[-1]
    for weight, feature in zip(weights, readout.list_features()[:-1], strict=False):
        [value] = features[0, readout.channels.index(feature.channel)][
            (feature.first_node == ROWS) & (feature.second_node == COLUMNS)
        ]
        expected += (
            weight * value * (1 if feature.moderator is None else moderators[feature.moderator])
        )
    assert_close(readout(features, demographics)[0], expected, atol=1e-4, rtol=1e-4)
    assert moderators.sign().tolist() == [1, 1, -1, -1, -1, 1, 1]  # A man of 20.


def test_edge_logit_passes_through_attention_and_the_subject_graph():
    model, nodes, sites = SubjectGnn(2, Model(width=4), 1), torch.randn(9, 2, 4), torch.zeros(9)
    for parameter in model.classifier.parameters():
        nn.init.zeros_(parameter)
    assert_close(model(nodes, sites, 8, skip_dropout).logits, 5 * nodes[:, 0, 0])
    nn.init.normal_(model.attention.bias)
    output = model(nodes, sites, 8, skip_dropout)
    assert_close(output.logits, 5 * 3 * output.attention[:, 0] * nodes[:, 0, 0])
    nn.init.ones_(model.neighbour_gain)
    with_neighbours, alone = (model(nodes, sites, count, skip_dropout).logits for count in (8, 0))
    assert (with_neighbours - alone).abs().max() > 0.1
