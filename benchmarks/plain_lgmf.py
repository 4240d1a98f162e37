"""The baseline: the paper's equations in plain PyTorch, on pooled data, at LGMF's layer sizes.

Prints the seconds of one full-batch training step as JSON. It has no federation, harmonisation,
masking or linear model, so it does less than the round that it is compared with.
"""

import argparse
import itertools
import json
import statistics
import time

import torch
from torch import nn
from torch.nn import functional

from lgmf_core.cohort.synthetic import create_synthetic_sites
from lgmf_core.features import connectivity
from lgmf_core.models.inputs import Windowing

WIDTH, LAYER_COUNT, NEIGHBOUR_COUNT, REGION_COUNT = 16, 9, 10, 116
WINDOWING = Windowing(8, 16, 32.0)


def normalise_adjacency(adjacency):
    scale = adjacency.sum(-1) ** -0.5
    return scale[..., :, None] * adjacency * scale[..., None, :]


def compute_cosine_similarity(features):
    directions = functional.normalize(features)
    return directions @ directions.T


def build_knn_graph(features):
    similarity = compute_cosine_similarity(features.detach()).clamp(min=0)
    neighbours = similarity.topk(NEIGHBOUR_COUNT + 1)
    return torch.zeros_like(similarity).scatter(1, neighbours.indices, neighbours.values)


class RoiGnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(WINDOWING.points, 4, batch_first=True, bidirectional=True)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(size, 8), nn.LeakyReLU(), nn.Linear(8, 8), nn.Tanh())
            for size in (REGION_COUNT, 8, 8)
        )
        self.classifier = nn.Sequential(
            nn.BatchNorm1d(REGION_COUNT * 8), nn.Linear(REGION_COUNT * 8, 2)
        )

    def forward(self, windows, features):
        _, states = self.gru(windows.permute(0, 3, 1, 2).flatten(0, 1))
        encoded = torch.cat(list(states), 1).view(len(windows), REGION_COUNT, -1)
        adjacency = (encoded @ encoded.mT).softmax(-1) * REGION_COUNT
        for layer in self.layers:
            features = layer(normalise_adjacency(adjacency) @ features)
        embedding = (adjacency.mean(1).softmax(-1)[..., None] * REGION_COUNT * features).flatten(1)
        return embedding, self.classifier(embedding)


class Snowball(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Linear(WIDTH * depth, WIDTH) for depth in range(1, LAYER_COUNT + 2)
        )
        self.output = nn.Linear(WIDTH, WIDTH)

    def forward(self, features, graph):
        hidden = [features]
        for layer in self.layers[:-1]:
            hidden.append(torch.tanh(graph @ layer(torch.cat(hidden, 1))))
        return functional.normalize(self.output(self.layers[-1](torch.cat(hidden, 1)).tanh()))


class PlainLgmfGnn(nn.Module):
    def __init__(self, anatomy_feature_count, site_count):
        super().__init__()
        self.local = RoiGnn()
        sizes = (REGION_COUNT * 8 + REGION_COUNT**2, anatomy_feature_count, 3)
        self.inputs = nn.ModuleList(nn.Linear(size, WIDTH) for size in sizes)
        self.pae = nn.Sequential(nn.Linear(3, 128), nn.ReLU(), nn.Linear(128, WIDTH))
        self.specific = nn.ModuleList(Snowball() for _ in sizes)
        self.common = Snowball()
        self.attention = nn.ModuleList(nn.Linear(WIDTH, 1) for _ in range(4))
        self.classifier, self.adversary = nn.Linear(WIDTH, 2), nn.Linear(WIDTH, site_count)

    def compute_loss(self, windows, matrices, anatomy, demographics, site, label):
        embedding, local_logits = self.local(windows, matrices)
        raw_features = (torch.cat([embedding, matrices.flatten(1)], 1), anatomy, demographics)
        nodes = [
            layer(values).tanh() for layer, values in zip(self.inputs, raw_features, strict=True)
        ]
        weights = [
            build_knn_graph(nodes[0]),
            build_knn_graph(nodes[1]),
            (compute_cosine_similarity(self.pae(demographics)) + 1) / 2,
        ]
        graphs = [normalise_adjacency(item) for item in weights]
        specific = [block(x, g) for block, x, g in zip(self.specific, nodes, graphs, strict=True)]
        common = [self.common(x, graph) for x, graph in zip(nodes, graphs, strict=True)]
        views = [*specific, sum(common) / 3]
        energies = [layer(view).tanh() for layer, view in zip(self.attention, views, strict=True)]
        fused = (torch.stack(energies).softmax(0) * torch.stack(views)).sum(0)

        m = len(label)
        centring = torch.eye(m) - 1 / m
        centred_kernel = views[-1] @ views[-1].T @ centring
        hsic = sum((centred_kernel @ (h @ h.T) @ centring).trace() for h in specific) / (m - 1) ** 2
        pairs = itertools.combinations([h @ h.T for h in common], 2)
        similarity = sum((a - b).square().mean() for a, b in pairs)
        domain = functional.cross_entropy(self.adversary(1.5 * fused.detach() - fused / 2), site)
        for site_embeddings in (fused[site == item] for item in site.unique()):
            domain = domain + (site_embeddings.mean(0) - fused.mean(0)).norm() / 2
            for k in range(2, 6):
                site_moment, global_moment = (
                    (h - h.mean(0)).pow(k).mean(0) for h in (site_embeddings, fused)
                )
                domain = domain + (site_moment - global_moment).norm() / 2**k
        global_loss = functional.cross_entropy(self.classifier(fused), label)
        return (
            global_loss
            + 0.2 * functional.cross_entropy(local_logits, label)
            + hsic
            + similarity
            + domain
        )


def load_pooled_tensors(subject_count):
    rows = []
    for site_index, load in enumerate(create_synthetic_sites(subject_count=subject_count).values()):
        site = load()
        participants, anatomy = site.participants, site.anatomy.to_numpy("float32")
        demographics = participants[["age", "sex"]].assign(site=site_index).to_numpy("float32")
        for row, scan in enumerate(site.series["aal"]):
            z_scores, _ = connectivity.standardise_series(torch.tensor(scan))
            windows = connectivity.extract_windows(z_scores, WINDOWING, None)
            label = int(participants["diagnosis"].iloc[row] == "patient")
            other_columns = (anatomy[row], demographics[row], site_index, label)
            rows.append(
                (windows, z_scores.T @ z_scores / len(z_scores), *map(torch.tensor, other_columns))
            )
    return [torch.stack(column) for column in zip(*rows, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subjects", type=int, default=2442)
    parser.add_argument("--training-share", type=float, default=0.64, help="as in a hold-out run")
    arguments = parser.parse_args()
    training_rows = torch.randperm(arguments.subjects)[
        : int(arguments.training_share * arguments.subjects)
    ]
    data = [column[training_rows] for column in load_pooled_tensors(arguments.subjects)]
    data[2] = (data[2] - data[2].mean(0)) / data[2].std(0)
    model, seconds = PlainLgmfGnn(data[2].shape[1], 24), []
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(5):
        start_time = time.perf_counter()
        optimiser.zero_grad()
        model.compute_loss(*data).backward()
        optimiser.step()
        seconds.append(time.perf_counter() - start_time)
    print(json.dumps({"seconds_per_round": statistics.median(seconds)}))


if __name__ == "__main__":
    main()
