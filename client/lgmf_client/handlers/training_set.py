"""One fold's training subjects. No other subject contributes to a training aggregate."""

from functools import cached_property

import numpy as np
from torch import Tensor

from lgmf_client.handlers.context import QueryContext
from lgmf_client.handlers.padded_subjects import PaddedSubjects
from lgmf_client.trainer import Trainer
from lgmf_core.features.global_statistics import GlobalStatistics
from lgmf_core.features.harmonisation import Harmoniser
from lgmf_core.features.label_balance import (
    compute_class_weights,
    compute_exact_prevalences,
    get_batch_buckets,
)
from lgmf_core.features.preprocessing import PreprocessedSubjects
from lgmf_core.features.splits import INNER_FOLD_COUNT, Fold, split_subjects
from lgmf_core.features.subjects import Column
from lgmf_core.models.linear import WithinBatchWeighting
from lgmf_core.scoring.global_model import compute_linear_logits
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.support.errors import RefusedError
from lgmf_core.trained import LinearModel

WEIGHT_STEP_COUNT = 2**20


class TrainingSet:
    """The training subjects of the stage's fold, and the tensors that handlers share.

    Attributes:
        subjects: The training subjects or, under DP, all rows of `PaddedSubjects`.
        sample_mask: The rows of `subjects` that are training subjects.
        inner_folds: Each row's validation fold.
    """

    def __init__(self, context: QueryContext) -> None:
        self._stage_config, self._device = context.stage_config, context.dataset.device
        self.study = context.study
        if self._stage_config.fold is None:
            raise RefusedError("this query needs a fold, but StageConfig.fold is None.")
        split = split_subjects(context.subjects, self.study, self._stage_config.fold)
        if not self.study.private:
            self.subjects = context.subjects.select_rows(split.training_mask)
            self.sample_mask = np.ones(len(self.subjects), dtype=bool)
            self.inner_folds = split.inner_folds[split.training_mask]
        else:
            padded = context.get_state(PaddedSubjects)
            self.subjects = padded.subjects
            self.sample_mask = padded.build_row_mask(split.training_mask)
            self.inner_folds = split_subjects(self.subjects, self.study, Fold(name="")).inner_folds
        self._cached_logits: tuple[bytes, FloatArray] | None = None

    @property
    def global_statistics(self) -> GlobalStatistics:
        if self._stage_config.global_statistics is None:
            raise RefusedError("this query needs StageConfig.global_statistics, which is None.")
        return self._stage_config.global_statistics

    @cached_property
    def preprocessed(self) -> PreprocessedSubjects:
        """The harmonised subjects."""
        full_mask = np.ones(len(self.subjects), dtype=bool)
        harmoniser = Harmoniser(
            self.study, self.global_statistics, self.subjects, full_mask, full_mask
        )
        return PreprocessedSubjects(
            self.subjects, harmoniser, self._stage_config.plan.layout, self._device
        )

    @cached_property
    def labels(self) -> Tensor:
        return self.preprocessed.to_tensor(self.subjects.labels)

    @cached_property
    def sample_weights(self) -> Tensor:
        """`sample_mask` as a tensor of zeros and ones."""
        return self.preprocessed.to_tensor(self.sample_mask)

    @cached_property
    def batch_prevalences(self) -> FloatArray:
        """The fraction of patients in each row's batch. Under DP it is from an earlier release."""
        prevalence, estimates = (
            self.global_statistics.prevalence,
            self._stage_config.batch_prevalences,
        )
        if not self.study.private:
            return compute_exact_prevalences(self.subjects, prevalence)
        if estimates is None:
            return np.full(len(self.subjects), prevalence)
        return estimates[
            get_batch_buckets(self.subjects, self.study, self._stage_config.plan.layout)
        ]

    @cached_property
    def balanced_weights(self) -> Tensor:
        """Weights in [0, 1] that give each batch's labels equal totals, and padding zero."""
        return self.preprocessed.to_tensor(self._compute_class_weights(0.5))

    @cached_property
    def recruitment_weights(self) -> FloatArray:
        """Weights in [0, 1] that give each batch the study's prevalence, and padding zero."""
        return self._compute_class_weights(self.global_statistics.prevalence)

    @cached_property
    def batch_centring(self) -> WithinBatchWeighting:
        """M for each ridge problem: one that omits each inner fold, then one with all subjects."""
        problem_mask = self.inner_folds != np.arange(INNER_FOLD_COUNT + 1)[:, None]
        batches, _ = self.subjects.table[Column.BATCH].factorize()
        return WithinBatchWeighting(*map(self.preprocessed.to_tensor, (problem_mask, batches)))

    @cached_property
    def trainer(self) -> Trainer:
        """The GNN's local trainer. If the GNN is validated, inner fold 0 is held out."""
        is_validated = self._stage_config.plan.privacy_mode.validates_gnn
        return Trainer(
            self.preprocessed, self.study, (self.inner_folds == 0) & is_validated, self.sample_mask
        )

    def select_out_of_fold(self, scores: FloatArray) -> FloatArray:
        """Reduce [fold, subject] scores to each subject's out-of-fold score. Pass 1-D through."""
        return (
            scores[self.inner_folds, np.arange(len(self.subjects))] if scores.ndim > 1 else scores
        )

    def compute_logits(self, model: LinearModel | None) -> FloatArray:
        """Compute out-of-fold logits. They are cached, as every GNN round sends the same model."""
        cache_key = model.to_bytes() if model else b""
        if self._cached_logits is None or self._cached_logits[0] != cache_key:
            logits = compute_linear_logits(model, self.preprocessed)
            self._cached_logits = cache_key, self.select_out_of_fold(logits)
        return self._cached_logits[1]

    def _compute_class_weights(self, target_prevalence: float) -> FloatArray:
        weights = compute_class_weights(
            self.subjects.labels, self.batch_prevalences, target_prevalence
        )
        # Multiples of a power of two add exactly, so no sum's rounding depends on another record.
        return np.asarray(
            np.rint(weights * WEIGHT_STEP_COUNT) / WEIGHT_STEP_COUNT * self.sample_mask
        )
