"""Score a site's test subjects with the trained models. Per-subject scores stay at the site."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.special import expit, logit

from lgmf_client.handlers.context import QueryContext
from lgmf_client.handlers.padded_subjects import PaddedSubjects
from lgmf_core.features.preprocessing import IndexArray, PreprocessedSubjects
from lgmf_core.features.region_order import check_region_order
from lgmf_core.features.splits import split_subjects
from lgmf_core.features.subjects import Column, Mask, Subjects
from lgmf_core.protocol.envelope import compute_digest
from lgmf_core.scoring.attribution import Explainer
from lgmf_core.scoring.global_model import GlobalScorer
from lgmf_core.scoring.personalisation import fit_personalised_model
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.support.errors import RefusedError
from lgmf_core.support.spreadsheet import write_csv
from lgmf_core.trained import TrainedModel

# The logits of the personalised model, the global model and the local baseline.
PERSONALISED_COLUMNS = ("logit", "shared", "alone")
# Also the model's index, the linear and graph models' logits, and the threshold as a logit.
SCORE_COLUMNS = ("model", *PERSONALISED_COLUMNS, "direct", "graph", "threshold")


@dataclass
class _ScoringCache:
    explainers: dict[tuple[int, torch.device], Explainer] = field(default_factory=dict)
    personalised_results: pd.DataFrame | None = None


class HeldOutEvaluator:
    """Scores each subject with the model whose test set contains them.

    Attributes:
        models: The trained models. The final model comes last.
        splits: The split of the subjects for each model.
    """

    def __init__(self, context: QueryContext) -> None:
        self.models, self.study = context.stage_config.models, context.study
        if not self.models:
            raise RefusedError("this query needs trained models, but StageConfig.models is empty.")
        self.subjects, self._device = context.subjects, context.dataset.device
        self._context = context
        self._allows_cross_subject_terms = not context.plan.study.private
        self.splits = [
            split_subjects(self.subjects, self.study, model.fold) for model in self.models
        ]
        self._cache = _get_scoring_cache(context)

    @cached_property
    def results(self) -> pd.DataFrame:
        """The test subjects' rows that aggregates may read, with `$`-prefixed `SCORE_COLUMNS`.

        The personalised model depends on all of a site's cases, so under DP the `logit` column
        holds the global model's logit.
        """
        if self._allows_cross_subject_terms:
            return self.personalised_results
        scores = np.full((len(self.subjects), len(SCORE_COLUMNS)), np.nan)
        for model_index, (model, split) in enumerate(zip(self.models, self.splits, strict=True)):
            # Run even if the test set is empty here, so that a failure cannot reveal membership.
            if model.fold.has_test:
                scorer, padded, subject_rows = self.preprocess_padded_subjects(model_index)
                padded_scores = _compute_score_rows(model_index, scorer, padded)
                scores[split.test_mask] = padded_scores[subject_rows[split.test_mask]]
        return self._build_result_table(scores)

    @property
    def personalised_results(self) -> pd.DataFrame:
        """As `results`, but always with the personalised model's logit."""
        if self._cache.personalised_results is None:
            self._cache.personalised_results = self._score_personalised_model(
                self.iter_test_masks()
            )
        return self._cache.personalised_results

    def get_explainer(self, model_index: int, device: torch.device | None = None) -> Explainer:
        """Return one model's explainer, by default on the dataset's device."""
        key = model_index, device or self._device
        explainer = self._cache.explainers.get(key) or self._build_explainer(*key)
        self._cache.explainers[key] = explainer.copy_without_cases()
        return explainer

    def preprocess_padded_subjects(
        self, model_index: int
    ) -> tuple[GlobalScorer, PreprocessedSubjects, IndexArray]:
        """Return a private model's scorer, the padded subjects, and each subject's padded row."""
        padded = self._context.get_state(PaddedSubjects)
        empty_mask = np.zeros(len(self.subjects), dtype=bool)
        scorer = GlobalScorer(
            self.models[model_index], self.subjects, empty_mask, empty_mask, self._device
        )
        return scorer, scorer.preprocess_subjects(padded.subjects), padded.get_subject_rows()

    def iter_test_masks(self) -> Iterator[tuple[int, Mask]]:
        """Yield the index and test mask of each model that has test subjects here."""
        for model_index, split in enumerate(self.splits):
            if split.test_mask.any():
                yield model_index, split.test_mask

    def check_region_order(self, site: str) -> None:
        """Run the check that a private study defers until no aggregate can reveal its result."""
        if self._allows_cross_subject_terms:
            return
        site_mask = np.array(self.subjects.table[Column.SITE] == site)
        training_mask = site_mask & self.splits[-1].training_mask
        subjects = self.subjects.select_rows(training_mask if training_mask.any() else site_mask)
        self._check_scans(site, subjects, self.models[-1], training_mask.sum())

    def write_predictions(self, site: str, path: Path) -> None:
        """Write a CSV of the test subjects, then of the undiagnosed, scored by the final model."""
        excluded_mask = np.array(self.subjects.table[Column.EXCLUDED], dtype=bool)
        undiagnosed_mask = ~self.subjects.labelled_mask & ~excluded_mask
        assignments = [(len(self.models) - 1, undiagnosed_mask)] if undiagnosed_mask.any() else []
        rows = pd.concat([self.personalised_results, self._score_personalised_model(assignments)])
        rows = rows[rows[Column.SITE] == site]
        diagnoses = {1: self.study.task.positive_name, 0: self.study.task.negative_name}
        predictions = {
            "participant_id": rows.index,
            "probability": expit(get_result_column(rows, "logit")),
            "diagnosis": rows[Column.LABEL].map(diagnoses).to_numpy(),
            "model": [self.models[int(model_index)].fold.name for model_index in rows["$model"]],
            "probability_shared": expit(get_result_column(rows, "shared")),
            "probability_alone": expit(get_result_column(rows, "alone")),
        }
        write_csv(pd.DataFrame(predictions), path, private=True)

    def _check_scans(
        self, site: str, subjects: Subjects, model: TrainedModel, training_count: float
    ) -> None:
        if "connectivity" not in self._context.dataset.confirmed_checks[site]:
            statistics = model.global_statistics
            check_region_order(site, subjects, statistics, training_count, rejects_noise=True)

    def _build_explainer(self, model_index: int, device: torch.device) -> Explainer:
        split, model = self.splits[model_index], self.models[model_index]
        if model.fold.test_site and split.test_mask.any() and self._allows_cross_subject_terms:
            test_subjects = self.subjects.select_rows(split.test_mask)
            self._check_scans(model.fold.test_site, test_subjects, model, 0)
        return Explainer(model, self.subjects, split.training_mask, split.calibration_mask, device)

    def _score_personalised_model(self, assignments: Iterable[tuple[int, Mask]]) -> pd.DataFrame:
        # One row per subject, so that no choice of models can make a subject count twice.
        scores = np.full((len(self.subjects), len(SCORE_COLUMNS)), np.nan)
        sites = np.array(self.subjects.table[Column.SITE], dtype=str)
        for model_index, subject_mask in assignments:
            scorer = self.get_explainer(model_index)
            scores[subject_mask] = _compute_score_rows(
                model_index,
                scorer,
                scorer.preprocess_subjects(self.subjects.select_rows(subject_mask)),
            )
            for site in np.unique(sites[subject_mask]):
                site_mask = subject_mask & (sites == site)
                personalised_model = fit_personalised_model(scorer, site)
                global_logits = scores[site_mask, 2]
                logits = personalised_model(self.subjects.select_rows(site_mask), global_logits)
                scores[site_mask, 1:4] = np.stack(logits, 1)  # PERSONALISED_COLUMNS
        return self._build_result_table(scores)

    def _build_result_table(self, scores: FloatArray) -> pd.DataFrame:
        columns = {f"${name}": scores[:, index] for index, name in enumerate(SCORE_COLUMNS)}
        return self.subjects.table.assign(**columns)[~np.isnan(scores[:, 0])]


def get_result_column(results: pd.DataFrame, name: str) -> FloatArray:
    """Return the column `$name` of a result table."""
    return np.array(results[f"${name}"], dtype=float)


def _get_scoring_cache(context: QueryContext) -> _ScoringCache:
    """The key omits `held_out_result`, which is added to the models later and changes no score."""
    stage_config = context.stage_config
    models = tuple(
        model.model_copy(update={"held_out_result": None}) for model in stage_config.models
    )
    key = compute_digest(stage_config.model_copy(update={"models": models}).to_bytes())
    return context.dataset.get_cached_state(key, _ScoringCache)


def _compute_score_rows(
    model_index: int, scorer: GlobalScorer, subjects: PreprocessedSubjects
) -> FloatArray:
    """Return [subject, `SCORE_COLUMNS`], with the global logit also as the personalised one."""
    scores, threshold = scorer.score_subjects(subjects), logit(scorer.model.threshold)
    logits, submodel_logits = np.nan_to_num(scores.logit), (scores.linear_logit, scores.graph_logit)
    columns = model_index, logits, logits, np.nan, *submodel_logits, threshold
    return np.stack(np.broadcast_arrays(*columns), 1)
