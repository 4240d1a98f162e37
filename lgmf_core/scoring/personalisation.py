"""The personalised model: corrections to the global model, fitted on a site's diagnosed cases.

It never leaves the site, so it spends no privacy budget. None of its three terms depends on the
fraction of patients among the cases, which reflects only the site's recruitment.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from scipy.special import expit, logit
from torch import Tensor

from lgmf_core.features.global_statistics import (
    LABEL_INDEX,
    GlobalStatistics,
    compute_block_sums,
    fit_combat_parameters,
)
from lgmf_core.features.harmonisation import Harmoniser, add_brain_age_features
from lgmf_core.features.preprocessing import PreprocessedSubjects
from lgmf_core.features.subjects import Column, Subjects
from lgmf_core.scoring.global_model import GlobalScorer, HarmoniserState
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.support.serialisation import Array, Record
from lgmf_core.trained import TrainedModel

LOGITS_PER_LABEL_UNIT = 3.0  # Converts the output of ridge regression on ±1 labels to logits.
LOCAL_BASELINE_PENALTY = 1.0
OFFSET_PRIOR_COUNT = 3.0  # The pseudo-count of cases that shrinks a batch offset towards zero.
MOTION_SLOPE_PENALTY = 0.3  # Added to Σ m², which shrinks the motion slope towards zero.


class PersonalisedScores(NamedTuple):
    """Logits of shape [subject] at the study's prevalence. `logit` is the personalised model's."""

    logit: FloatArray
    global_logit: FloatArray
    local_baseline_logit: FloatArray

    @property
    def probability(self) -> FloatArray:
        return np.asarray(expit(self.logit))


class LocalRidge(NamedTuple):
    """Two ridge regressions on features that are harmonised by the site's cases alone."""

    harmoniser: Harmoniser
    weights: Tensor  # [2, feature]: the local residual model, then the local baseline


class PersonalisedState(Record):
    """The fitted attributes of a `PersonalisedModel`, in serialisable form."""

    motion_slope: float
    mean_log_motion: float
    batch_offsets: dict[str, float]
    ridge: tuple[HarmoniserState, Array] | None


@dataclass
class PersonalisedModel:
    """Adds one site's corrections to the global model's logits.

    logit = global logit + batch offset − motion_slope · (log motion − mean_log_motion) + residual,
    where the residual is a kernel ridge regression on the remaining errors of similar cases.

    Attributes:
        global_model: The model whose logits are corrected.
        motion_slope: The global model's slope on log head motion, from the federation or else from
            the cases, plus the local residual model's slope.
        mean_log_motion: The log head motion at which the motion correction is zero.
        batch_offsets: Moves each scanner's cases to the mean logit expected for their labels.
        ridge: None unless the cases have both labels.
    """

    global_model: TrainedModel
    motion_slope: float
    mean_log_motion: float
    batch_offsets: dict[str, float] = field(default_factory=dict)
    ridge: LocalRidge | None = None

    @classmethod
    def from_cases(
        cls, model: TrainedModel, cases: Subjects, global_logits: FloatArray, device: torch.device
    ) -> Self:
        """Fit the three corrections in turn on diagnosed `cases`, given their global logits."""
        log_motion = cases.compute_log_ratio("mean_fd").numpy()
        has_motion = model.study.harmonisation.motion and np.isfinite(log_motion).any()
        study_mean, _ = model.global_statistics.log_ratio_moments.get("mean_fd", (0.0, 0.0))
        mean_log_motion = float(np.nanmean(log_motion)) if has_motion else study_mean
        self = cls(model, model.motion_slope or 0.0, mean_log_motion)
        if has_motion and model.motion_slope is None:
            self.motion_slope = estimate_motion_slope(compute_motion_sums(cases, global_logits))
        if model.study.harmonisation.combat:
            logits = self._correct_logits(cases, global_logits)
            self.batch_offsets = _fit_batch_offsets(model, cases, logits)
        if len(set(cases.labels)) == 2:
            logits = self._correct_logits(cases, global_logits)
            self.ridge, leave_one_out_logits = _fit_local_ridge(model, cases, logits, device)
            residual_slope = estimate_motion_slope(compute_motion_sums(cases, leave_one_out_logits))
            self.motion_slope += has_motion * self._residual_gain * residual_slope
        return self

    @classmethod
    def from_state(cls, model: TrainedModel, state: PersonalisedState) -> Self:
        """Restore the result of `export_state` on the CPU."""
        ridge = None
        if state.ridge:
            harmoniser_state, weights = state.ridge
            ridge = LocalRidge(harmoniser_state.to_harmoniser(), torch.tensor(weights))
        return cls(model, state.motion_slope, state.mean_log_motion, state.batch_offsets, ridge)

    def export_state(self) -> PersonalisedState:
        """Export everything that was fitted on the cases."""
        ridge = None
        if self.ridge:
            harmoniser, weights = self.ridge
            ridge = HarmoniserState.from_harmoniser(harmoniser), weights.cpu().numpy()
        return PersonalisedState(
            motion_slope=self.motion_slope,
            mean_log_motion=self.mean_log_motion,
            batch_offsets=self.batch_offsets,
            ridge=ridge,
        )

    def __call__(self, subjects: Subjects, global_logits: FloatArray) -> PersonalisedScores:
        """Score `subjects`, given their global logits of shape [subject]."""
        model, logits = self.global_model, self._correct_logits(subjects, global_logits)
        baseline_logits: FloatArray = np.full(len(subjects), logit(model.threshold))
        if self.ridge:
            harmoniser, weights = self.ridge
            preprocessed = PreprocessedSubjects(subjects, harmoniser, model.layout, weights.device)
            residuals, baseline_scores = (weights @ preprocessed.linear_features.T).cpu().numpy()
            logits = logits + self._residual_gain * residuals
            baseline_logits = baseline_logits + baseline_scores
        return PersonalisedScores(logits, global_logits, baseline_logits)

    @property
    def _residual_gain(self) -> float:
        settings = self.global_model.study.model
        return float(settings.site_term and settings.has_linear_model)

    def _correct_logits(self, subjects: Subjects, global_logits: FloatArray) -> FloatArray:
        """Apply the batch offsets and the motion slope."""
        motion = np.nan_to_num(subjects.compute_log_ratio("mean_fd").numpy() - self.mean_log_motion)
        offsets = [self.batch_offsets.get(batch, 0.0) for batch in subjects.table[Column.BATCH]]
        return global_logits + np.asarray(offsets - self.motion_slope * motion)


def fit_personalised_model(scorer: GlobalScorer, site: str) -> PersonalisedModel:
    """Fit a personalised model on those of the scorer's training cases that belong to `site`."""
    cases = scorer.cases
    site_mask = np.array(cases.subjects.table[Column.SITE] == site)
    global_logits = scorer.score_subjects(cases).logit[site_mask]
    return PersonalisedModel.from_cases(
        scorer.model, cases.subjects.select_rows(site_mask), global_logits, cases.device
    )


def fit_local_harmoniser(model: TrainedModel, cases: Subjects) -> Harmoniser:
    """Fit a harmoniser for every block on `cases` alone, which must be labelled and not empty.

    The means are adjusted to the study's prevalence.
    """
    study = model.study.changed(
        {"privacy.epsilon": "off", "harmonisation.covariates": (), "harmonisation.motion": False}
    )
    brain_age_weights = model.global_statistics.brain_age_weights
    completed_cases = add_brain_age_features(cases, brain_age_weights)
    combat_parameters = {}
    for block in model.layout.blocks:
        sums = compute_block_sums(completed_cases, study.harmonisation, block.name)
        parameters = fit_combat_parameters(sums)
        excess_prevalence = parameters.covariate_mean[LABEL_INDEX] - model.threshold
        mean = parameters.mean - np.float32(excess_prevalence) * parameters.slopes[LABEL_INDEX]
        combat_parameters[block.name] = parameters.model_copy(update={"mean": mean})
    statistics = GlobalStatistics(
        combat_parameters=combat_parameters,
        prevalence=model.threshold,
        subject_count=len(cases),
        brain_age_weights=brain_age_weights,
    )
    all_mask = np.ones(len(cases), dtype=bool)
    return Harmoniser(study, statistics, cases, all_mask, all_mask)


def compute_motion_sums(subjects: Subjects, logits: FloatArray) -> FloatArray:
    """Compute [Σ m · logit, Σ m²], where m is log head motion centred per scanner and label.

    Patients often move more, so a slope across labels would also remove the diagnosis effect.
    """
    log_motion = pd.Series(subjects.compute_log_ratio("mean_fd").numpy())
    strata = [subjects.table[column].to_numpy() for column in (Column.BATCH, Column.LABEL)]
    centred = (log_motion - log_motion.groupby(strata).transform("mean")).fillna(0).to_numpy()
    return np.array([centred @ logits, centred @ centred])


def estimate_motion_slope(sums: FloatArray) -> float:
    """Estimate the logit's slope on log head motion from the result of `compute_motion_sums`."""
    return float(sums[0] / (sums[1] + MOTION_SLOPE_PENALTY))


def _fit_batch_offsets(
    model: TrainedModel, cases: Subjects, logits: FloatArray
) -> dict[str, float]:
    expected_logits = logit(model.threshold) + model.separation * (cases.labels - 0.5)
    residuals = pd.Series(expected_logits - logits).groupby(cases.table[Column.BATCH].to_numpy())
    return dict(residuals.sum() / (residuals.size() + OFFSET_PRIOR_COUNT))


def _fit_local_ridge(
    model: TrainedModel, cases: Subjects, logits: FloatArray, device: torch.device
) -> tuple[LocalRidge, FloatArray]:
    """Return the regressions on residuals and on labels, and the first's leave-one-out logits."""
    harmoniser, labels = fit_local_harmoniser(model, cases), cases.labels
    features = PreprocessedSubjects(cases, harmoniser, model.layout, device).linear_features
    targets = np.stack([2 * labels - logits / LOGITS_PER_LABEL_UNIT, 2 * labels])
    # Each scanner has its own intercept, or what ComBat leaves of it would predict whom it scanned.
    for rows in cases.table.groupby(Column.BATCH).indices.values():
        features[rows] -= features[rows].mean(0)
        targets[:, rows] -= targets[:, rows].mean(1, keepdims=True)
    kernel = features @ features.T
    residual_duals, leave_one_out_scores = _solve_kernel_ridge(
        kernel, targets[0], model.residual_penalty
    )
    baseline_duals, _ = _solve_kernel_ridge(kernel, targets[1], LOCAL_BASELINE_PENALTY)
    # With nearly one label, the residual model would only learn to cancel the global model.
    gain = 2 * float(labels.std()) * LOGITS_PER_LABEL_UNIT
    weights = gain * torch.stack([residual_duals, baseline_duals]) @ features
    return LocalRidge(harmoniser, weights), gain * leave_one_out_scores.cpu().numpy()


def _solve_kernel_ridge(
    kernel: Tensor, targets: FloatArray, penalty: float
) -> tuple[Tensor, Tensor]:
    """Return the dual weights and leave-one-out scores, with an unpenalised intercept."""
    gram = kernel + penalty * torch.eye(len(kernel), device=kernel.device)
    # The kernel is centred, so the subtraction projects the intercept out of the inverse.
    inverse = torch.linalg.cholesky(gram).cholesky_inverse() - 1 / (penalty * len(kernel))
    dual_weights = inverse @ kernel.new_tensor(targets)
    self_influence = (kernel * inverse).sum(1) * dual_weights / inverse.diagonal()
    return dual_weights, kernel @ dual_weights - self_influence
