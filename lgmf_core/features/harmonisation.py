"""Map a site's features to harmonised z-scores: add the brain-age features, then apply ComBat."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lgmf_core.features import combat
from lgmf_core.features.combat import BatchEffect
from lgmf_core.features.global_statistics import (
    LABEL_INDEX,
    GlobalStatistics,
    build_combat_design,
    group_rows_by_batch,
)
from lgmf_core.features.subjects import LazyRowSelection, Mask, Subjects
from lgmf_core.models.brain_age import FEATURES, GlobalLocalTransformer
from lgmf_core.privacy.mechanisms import normalise_rows
from lgmf_core.study import Study
from lgmf_core.support.serialisation import Array

IMAGE_BATCH_SIZE = 32


class Harmoniser:
    """Estimates batch effects from calibration subjects, and removes them from any subjects.

    A batch of mostly patients also differs from the others by the label's effect, which must be
    preserved. Subjects outside `calibration_mask` are only transformed, so their results do not
    depend on who else is scored. Under DP no batch effect is estimated.

    Args:
        study: The study as it runs.
        global_statistics: The pooled regression of each block.
        subjects: The site's subjects.
        calibration_mask: The subjects from whom batch effects are estimated.
        labelled_mask: The subjects whose labels may be read for that.
    """

    def __init__(
        self,
        study: Study,
        global_statistics: GlobalStatistics,
        subjects: Subjects,
        calibration_mask: Mask,
        labelled_mask: Mask,
    ) -> None:
        self.study, self.global_statistics = study, global_statistics
        self.batch_effects: dict[str, dict[str, BatchEffect]] = {}
        if study.harmonisation.combat and not study.private:
            subjects = add_brain_age_features(
                subjects.select_rows(calibration_mask), global_statistics.brain_age_weights
            )
            labels = torch.tensor(
                np.where(labelled_mask[calibration_mask], subjects.labels, np.nan)
            ).float()
            fits = {
                block: self._compute_residuals(subjects, block)
                for block in global_statistics.combat_parameters
            }
            label_slopes = {block: slopes[LABEL_INDEX] for block, (_, _, slopes) in fits.items()}
            for batch, rows in _index_batches(subjects).items():
                residuals = {block: values[rows] for block, (values, _, _) in fits.items()}
                centred_labels = self._centre_labels(labels[rows], residuals, label_slopes)
                self.batch_effects[batch] = {
                    block: combat.estimate_batch_effect(
                        values.addr_(centred_labels, label_slopes[block], alpha=-1)
                    )
                    for block, values in residuals.items()
                }

    def __call__(self, subjects: Subjects, *, remove_covariates: bool = False) -> dict[str, Tensor]:
        """Compute (z − Xβ − γ*) / δ* + Xβ, omitting the last term if `remove_covariates` is set.

        Xβ is the effect of the covariates other than the label, on the z-scores z.

        Returns:
            Each block's values, of shape [subject, feature]. Missing values become zero.
        """
        subjects = add_brain_age_features(subjects, self.global_statistics.brain_age_weights)
        batches = _index_batches(subjects)
        harmonised = {}
        for block in self.global_statistics.combat_parameters:
            residuals, covariates, slopes = self._compute_residuals(subjects, block)
            for batch in batches.keys() & self.batch_effects.keys():
                rows, effect = batches[batch], self.batch_effects[batch][block]
                residuals[rows] = residuals[rows].sub_(effect.offset).div_(effect.scale)
            if not remove_covariates:
                residuals.addmm_(covariates, slopes[:LABEL_INDEX])
            harmonised[block] = residuals.nan_to_num_(0, 0, 0)
        return harmonised

    def _compute_residuals(self, subjects: Subjects, block: str) -> tuple[Tensor, Tensor, Tensor]:
        """Return z − Xβ, the centred covariates X, and all slopes, the label's included."""
        parameters = self.global_statistics.combat_parameters[block]
        block_copy = LazyRowSelection(subjects.blocks, torch.arange(len(subjects)))[block]
        values = normalise_rows(block_copy) if self.study.private else block_copy
        values, slopes = combat.standardise_features(values, parameters, out=values)
        design = build_combat_design(subjects, self.study.harmonisation) - torch.tensor(
            parameters.covariate_mean
        )
        covariates = design[:, :LABEL_INDEX].nan_to_num().float()
        return values.addmm_(covariates, slopes[:LABEL_INDEX], alpha=-1), covariates, slopes

    def _centre_labels(
        self, labels: Tensor, residuals: dict[str, Tensor], slopes: dict[str, Tensor]
    ) -> Tensor:
        """Return label − prevalence. All unlabelled subjects get one least-squares estimate."""
        prevalence, unlabelled_mask = self.global_statistics.prevalence, labels.isnan()
        projection = sum(
            residuals[block][unlabelled_mask].nanmean(0).nan_to_num() @ slopes[block]
            for block in slopes
        )
        squared_norm = sum(vector @ vector for vector in slopes.values())
        estimate = np.clip(
            float(projection) / max(float(squared_norm), 1e-12), -prevalence, 1 - prevalence
        )
        return (labels - prevalence).nan_to_num(float(estimate))


@torch.no_grad()
def add_brain_age_features(subjects: Subjects, weights: Array | None) -> Subjects:
    """Fill the last columns of the anatomy block from the brain-age encoder with these `weights`.

    The columns stay NaN for a subject without a T1 image.
    """
    if weights is None or subjects.t1_slices is None or not subjects.t1_mask.any():
        return subjects
    encoder = GlobalLocalTransformer()
    encoder.set_weights(weights)
    anatomy = subjects.blocks["anatomy"].clone()
    for rows in torch.tensor(subjects.t1_mask).nonzero()[:, 0].split(IMAGE_BATCH_SIZE):
        estimate = encoder(subjects.t1_slices[rows].float())
        anatomy[rows, -len(FEATURES) :] = estimate.features.flatten(1)
    return replace(subjects, blocks={**subjects.blocks, "anatomy": anatomy})


def _index_batches(subjects: Subjects) -> dict[str, Tensor | slice]:
    """Map each batch to its rows. A single batch gets a slice, which indexes without a copy."""
    batches = group_rows_by_batch(subjects, np.ones(len(subjects), dtype=bool))
    return {name: rows if len(batches) > 1 else slice(None) for name, rows in batches.items()}
