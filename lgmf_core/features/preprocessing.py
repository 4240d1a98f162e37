"""Build the inputs of the linear model, the component model and the GNN, on the training device."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from lgmf_core.features import combat
from lgmf_core.features.connectivity import convert_edges_to_matrices
from lgmf_core.features.global_statistics import GlobalStatistics
from lgmf_core.features.harmonisation import Harmoniser
from lgmf_core.features.layout import Layout
from lgmf_core.features.subjects import Column, LazyRowSelection, Mask, Subjects
from lgmf_core.models.components import (
    compute_variability,
    flatten_pairs,
    normalise_length,
    whiten_windows,
)
from lgmf_core.models.inputs import ModelInput, Scans
from lgmf_core.models.lgmf_gnn import DEMOGRAPHICS, LgmfGnn
from lgmf_core.models.linear import DesignMatrix
from lgmf_core.models.screened_features import (
    SEGMENT_LENGTHS,
    ComponentFeatures,
    PairStatistic,
    ScreenedFeature,
    compute_component_features,
    compute_scaled_features,
)
from lgmf_core.privacy_mode import PrivacyMode
from lgmf_core.study import Study

CPU = torch.device("cpu")
# Each block kind's part of the squared norm of a subject's features, tuned on validation scores.
BLOCK_FRACTIONS = {"edges": 1.0, "anatomy": 0.1, "smoothness": 0.05, "amplitude": 0.03}
AGE_FRACTION = 0.15
MAX_Z_SCORE = 3.0
MATRIX_CHUNK_ENTRIES = 2**20
# The standard deviation of a component pair over that of an edge. A component's regions covary.
PAIR_STD_RATIO = 2.0

type IndexArray = NDArray[np.intp]


def select_device() -> torch.device:
    """Return the CUDA device if one is available, and otherwise the CPU."""
    return torch.device("cuda") if torch.cuda.is_available() else CPU


def build_gnn(study: Study, layout: Layout, global_statistics: GlobalStatistics) -> LgmfGnn:
    """Build an untrained GNN, whose encoders receive each atlas's mean connectivity."""
    means = []
    for name, atlas in layout.atlases.items():
        mean_edges = torch.tensor(global_statistics.combat_parameters[f"{name}/edges"].mean)
        mean = convert_edges_to_matrices(mean_edges.float(), atlas.region_count)
        if name in global_statistics.components:
            basis = torch.tensor(global_statistics.components[name])
            mean = basis.T @ mean @ basis
        means.append(mean)
    encoder = PrivacyMode.from_study(study).encoder
    anatomy = global_statistics.restrict_layout(layout).anatomy
    assert encoder
    return LgmfGnn(encoder, study.model, means, len(anatomy), len(layout.sites))


def split_into_chunks(rows: IndexArray | Mask, chunk_size: int) -> list[IndexArray]:
    """Split row indices, or the rows in a mask, into near-equal chunks of at most `chunk_size`."""
    indices = np.flatnonzero(rows) if rows.dtype == bool else rows.astype(np.intp)
    return np.array_split(indices, -(-len(indices) // chunk_size)) if len(indices) else []


class PreprocessedSubjects:
    """Harmonised subjects, and the model inputs that are derived from them on first use.

    Attributes:
        harmonised_blocks: Maps each block name to [subject, feature] z-scores, on the CPU.
        layout: The study's layout, restricted to those blocks.
    """

    def __init__(
        self, subjects: Subjects, harmoniser: Harmoniser, layout: Layout, device: torch.device
    ) -> None:
        self.subjects, self.device = subjects, device
        self.global_statistics = harmoniser.global_statistics
        self.layout = self.global_statistics.restrict_layout(layout)
        self.harmoniser, self.harmonised_blocks = harmoniser, harmoniser(subjects)
        self._cached_design: tuple[bytes, DesignMatrix] | None = None

    def build_design(self, component_features: ComponentFeatures | None) -> DesignMatrix:
        """Build the component model's design matrix or, given None, the linear model's."""
        if not component_features:
            return self._linear_design
        cache_key = component_features.to_bytes()
        if self._cached_design is None or self._cached_design[0] != cache_key:
            screened = component_features.screened_features
            scaled = compute_scaled_features(self.compute_feature_values(screened), screened)
            features = compute_component_features(
                self.pair_statistics, scaled, self.moderators, self.anatomy, component_features
            )
            self._cached_design = cache_key, DesignMatrix.from_features(features)
        return self._cached_design[1]

    def build_inputs(self, rows: IndexArray) -> ModelInput:
        """Build the GNN's input for the subjects in `rows`."""
        indices = torch.tensor(rows)
        scans = tuple(
            Scans(*(tensor[indices] for tensor in self.component_scans[atlas]))
            if self.component_scans
            else self._build_region_scans(atlas, indices)
            for atlas in self.layout.atlases
        )
        return ModelInput(
            scans, self.anatomy[indices], self._demographics[indices], self.site_indices[indices]
        )

    def compute_pooling_gain(self, atlas: str) -> Tensor:
        """Compute the [edge] factors that scale the z-scores before projection onto components."""
        scale = self.to_tensor(self.global_statistics.combat_parameters[f"{atlas}/edges"].scale)
        return scale / (PAIR_STD_RATIO * scale.square().mean().sqrt().clamp(min=1e-12))

    def to_tensor(self, values: NDArray[np.generic]) -> Tensor:
        """Copy `values` to a float32 tensor on `device`."""
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    @cached_property
    def linear_features(self) -> Tensor:
        """All blocks as [subject, feature], each scaled to the norm that `BLOCK_FRACTIONS` sets."""
        sizes = [block.size for block in self.layout.blocks]
        features = torch.empty(len(self.subjects), sum(sizes), device=self.device)
        for block, view in zip(self.layout.blocks, features.split(sizes, 1), strict=True):
            view.copy_(self.harmonised_blocks[block.name] if block.atlas else self.anatomy)
            if block.atlas:
                view *= self.to_tensor(self.global_statistics.combat_parameters[block.name].scale)
            fraction = BLOCK_FRACTIONS[block.kind] / (
                len(self.layout.atlases) if block.atlas else 1
            )
            view *= fraction**0.5 / view.norm(dim=1, keepdim=True).clamp(min=1e-12)
        return features

    @cached_property
    def anatomy(self) -> Tensor:
        """Clamped anatomical z-scores, of shape [subject, feature]."""
        z_scores = self.harmonised_blocks.get("anatomy", torch.empty(len(self.subjects), 0))
        return z_scores.clamp(-MAX_Z_SCORE, MAX_Z_SCORE).to(self.device)

    @cached_property
    def component_scans(self) -> dict[str, Scans]:
        """Each atlas's scans, projected from regions onto components."""
        return {atlas: self._project_scans(atlas) for atlas in self.global_statistics.components}

    @cached_property
    def pair_strengths(self) -> Tensor:
        """The connectivity of all atlases' component pairs, of shape [subject, pair]."""
        return torch.cat(
            [flatten_pairs(scans.connectivity) for scans in self.component_scans.values()], 1
        )

    @cached_property
    def pair_statistics(self) -> Tensor:
        """Each pair's strength and magnitude, [subject, 2, pair]. Each has unit norm."""
        strength = normalize(self.pair_strengths).nan_to_num(0, 0, 0)
        return torch.stack([strength, strength.abs()], 1)

    def compute_feature_values(self, features: tuple[ScreenedFeature, ...]) -> Tensor:
        """Return each screened feature's statistic, of shape [subject, feature]."""
        values = torch.empty(len(self.subjects), len(features), device=self.device)
        for column, feature in zip(values.T, features, strict=True):
            if feature.atlas:
                source = self.harmonised_blocks[f"{feature.atlas}/edges"]
            elif feature.statistic in SEGMENT_LENGTHS:
                source = self._pair_variability[feature.statistic]
            else:
                source = self.pair_statistics[:, feature.statistic]
            column.copy_(source[:, feature.pair])
        return values

    @cached_property
    def _pair_variability(self) -> dict[PairStatistic, Tensor]:
        """The [subject, pair] statistics that models of format 2 can have as screened features."""
        atlas_series = [
            whiten_windows(self._project_windows(atlas)) for atlas in self.component_scans
        ]
        variability = {}
        for statistic, segment_length in SEGMENT_LENGTHS.items():
            pairs = [compute_variability(series, segment_length) for series in atlas_series]
            variability[statistic] = normalise_length(torch.cat(pairs, 1), 1).nan_to_num(0, 0, 0)
        return variability

    @cached_property
    def moderators(self) -> Tensor:
        """Shape [subject, `Moderator`], with NaN for missing values."""
        age = self.subjects.compute_log_ratio("age")
        columns = [torch.ones_like(age), age, self.subjects.scale_covariates(["sex", "education"])]
        if "anatomy" in self.harmonised_blocks:
            unharmonised, _ = combat.standardise_features(
                self.subjects.blocks["anatomy"], self.global_statistics.combat_parameters["anatomy"]
            )
            columns += [self.harmonised_blocks["anatomy"], unharmonised]
        return torch.column_stack([column.float() for column in columns]).to(self.device)

    @cached_property
    def site_indices(self) -> Tensor:
        """Each subject's index in `layout.sites`, or `len(layout.sites)` for any other site."""
        lookup = {name: index for index, name in enumerate(self.layout.sites)}
        indices = [lookup.get(name, len(lookup)) for name in self.subjects.table[Column.SITE]]
        return torch.tensor(indices, dtype=torch.long, device=self.device)

    @cached_property
    def _linear_design(self) -> DesignMatrix:
        """`linear_features` and, if age is known, their interactions with log age."""
        if "age" not in self.global_statistics.log_ratio_moments:
            return DesignMatrix.from_features(self.linear_features)
        mean, std = self.global_statistics.log_ratio_moments["age"]
        age = ((self.subjects.compute_log_ratio("age") - mean) / std).nan_to_num(0, 0, 0)
        factors = torch.ones_like(age), age.clamp(-MAX_Z_SCORE, MAX_Z_SCORE) * AGE_FRACTION**0.5
        return DesignMatrix(self.linear_features, torch.stack(factors, 1).to(self.linear_features))

    @cached_property
    def _demographics(self) -> Tensor:
        values = self.subjects.scale_covariates(DEMOGRAPHICS).float()
        return torch.cat([values.nan_to_num().clamp(-5, 5), values.isnan()], 1).to(self.device)

    def _build_region_scans(self, atlas: str, indices: Tensor) -> Scans:
        edges = self.harmonised_blocks[f"{atlas}/edges"][indices].to(self.device)
        windows = LazyRowSelection(self.subjects.windows, indices)[atlas].to(self.device)
        connectivity = convert_edges_to_matrices(edges, self.layout.atlases[atlas].region_count)
        return Scans(connectivity, self._preprocess_windows(windows))

    def _project_scans(self, atlas: str) -> Scans:
        basis = self.to_tensor(self.global_statistics.components[atlas])
        gain = self.compute_pooling_gain(atlas)
        chunks = self.harmonised_blocks[f"{atlas}/edges"].split(
            MATRIX_CHUNK_ENTRIES // len(basis) ** 2 + 1
        )
        matrices = (
            convert_edges_to_matrices(chunk.to(self.device) * gain, len(basis)) for chunk in chunks
        )
        connectivity = torch.cat([basis.T @ (chunk @ basis) for chunk in matrices])
        return Scans(connectivity, self._preprocess_windows(self._project_windows(atlas)))

    def _project_windows(self, atlas: str) -> Tensor:
        basis = self.to_tensor(self.global_statistics.components[atlas])
        windows = self.subjects.windows[atlas].to(self.device) @ basis
        series = windows.flatten(1, 2)
        z_scores: Tensor = normalise_length(series, 1) * series.shape[1] ** 0.5
        return z_scores.view_as(windows)

    def _preprocess_windows(self, windows: Tensor) -> Tensor:
        encoder = PrivacyMode.from_study(self.harmoniser.study).encoder
        return encoder.preprocess_windows(windows) if encoder else windows
