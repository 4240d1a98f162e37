"""The preprocessing statistics that are aggregated over all training subjects before any model."""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from lgmf_core.features import combat
from lgmf_core.features.combat import (
    CombatParameters,
    CombatSums,
    PartialFeatures,
    PartialFeatureSums,
)
from lgmf_core.features.layout import Layout
from lgmf_core.features.subjects import Column, Mask, Subjects
from lgmf_core.study import HarmonisationSettings
from lgmf_core.support.serialisation import Array, Record

# The last two columns of ComBat's design. Harmonisation preserves every covariate's effect.
MOTION_INDEX, LABEL_INDEX = -2, -1


class GlobalStatistics(Record):
    """Statistics of one fold's training subjects at all sites.

    Attributes:
        combat_parameters: The pooled regression of each block that the global model reads.
        prevalence: The fraction of patients.
        subject_count: The number of training subjects, noised under DP.
        brain_age_weights: The weights of the encoder that completes the anatomy block.
        components: Each atlas's [region, component] basis. Empty if the model reads every region.
        log_ratio_moments: The mean and standard deviation of each available
            `Subjects.compute_log_ratio`.
        shrinkage: The factor that was applied to each atlas's noised mean connectivity. It is the
            fraction that is not noise, or zero if that is unknown.
        subject_count_margin: The bound on the noise in `subject_count`.
    """

    combat_parameters: Annotated[dict[str, CombatParameters], Field(alias="standards")]
    prevalence: float = Field(ge=1e-6, le=1 - 1e-6)
    subject_count: Annotated[float, Field(alias="subjects", ge=1, allow_inf_nan=False)]
    brain_age_weights: Annotated[Array | None, Field(alias="brain_age")] = None
    components: dict[str, Array] = Field(default_factory=dict)
    log_ratio_moments: Annotated[dict[str, tuple[float, float]], Field(alias="sizes")] = Field(
        default_factory=dict
    )
    shrinkage: dict[str, Annotated[float, Field(ge=0, le=1)]] = Field(default_factory=dict)
    subject_count_margin: Annotated[float, Field(alias="doubt", ge=0)] = 0.0

    def restrict_layout(self, layout: Layout) -> Layout:
        """Restrict `layout` to the blocks that have `combat_parameters`."""
        kinds = {block.kind for block in layout.blocks if block.name in self.combat_parameters}
        anatomy = layout.anatomy if "anatomy" in kinds else ()
        return layout.model_copy(
            update={"anatomy": anatomy, "has_regional_features": "amplitude" in kinds}
        )


def get_preserved_covariates(settings: HarmonisationSettings) -> list[str]:
    """Return `settings.covariates`, without mean_fd if the log-motion column replaces it."""
    return [name for name in settings.covariates if name != "mean_fd" or not settings.motion]


def build_combat_design(subjects: Subjects, settings: HarmonisationSettings) -> Tensor:
    """Build [subject, covariate]: the preserved covariates, log head motion, then the label."""
    motion = subjects.compute_log_ratio("mean_fd") * (1 if settings.motion else torch.nan)
    covariates = subjects.scale_covariates(get_preserved_covariates(settings))
    return torch.column_stack([covariates, motion, torch.tensor(subjects.labels)])


def group_rows_by_batch(subjects: Subjects, subject_mask: Mask) -> dict[str, Tensor]:
    """Map each batch (site and scanner) to the row indices of its subjects in `subject_mask`."""
    batches = np.array(subjects.table[Column.BATCH], dtype=str)
    return {
        str(batch): torch.tensor(np.flatnonzero(subject_mask & (batches == batch)))
        for batch in np.unique(batches[subject_mask])
    }


def compute_block_sums(
    subjects: Subjects, settings: HarmonisationSettings, block_name: str
) -> CombatSums:
    """Compute ComBat's sufficient statistics of one block, over the labelled subjects."""
    batches = list(group_rows_by_batch(subjects, subjects.labelled_mask).values())
    return combat.compute_combat_sums(
        subjects.blocks[block_name], build_combat_design(subjects, settings), batches
    )


def compute_partial_block_sums(
    subjects: Subjects, settings: HarmonisationSettings, block_name: str, partial: PartialFeatures
) -> PartialFeatureSums:
    """Compute the sums that the partly missing features add to `compute_block_sums`."""
    batches = list(group_rows_by_batch(subjects, subjects.labelled_mask).values())
    return combat.compute_partial_sums(
        subjects.blocks[block_name], build_combat_design(subjects, settings), batches, partial
    )


def fit_combat_parameters(
    sums: CombatSums, partial_sums: PartialFeatureSums | None = None
) -> CombatParameters:
    """Fit the pooled regression, and shrink the label's slopes.

    Without shrinkage, those slopes would be mostly the sampling noise that a model also fits.
    """
    return combat.fit_pooled_regression(sums, partial_sums, shrunk_index=LABEL_INDEX)


def build_mean_only_parameters(mean: Array, settings: HarmonisationSettings) -> CombatParameters:
    """Build parameters for unit-norm rows of F features from their [F] mean.

    The slopes are zero and the scale is the constant 1 / √F, so neither costs privacy budget.
    """
    covariate_count = len(get_preserved_covariates(settings)) + len((MOTION_INDEX, LABEL_INDEX))
    return CombatParameters(
        mean=mean.astype(np.float32),
        scale=np.full(len(mean), len(mean) ** -0.5, dtype=np.float32),
        slopes=np.zeros((covariate_count, len(mean)), dtype=np.float32),
        covariate_mean=np.zeros(covariate_count),
    )
