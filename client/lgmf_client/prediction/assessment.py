"""Test and recalibrate a model on the diagnosed cases of a hospital that did not train it."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from lgmf_client.prediction.case_loader import CaseLoader, PathLike
from lgmf_client.prediction.compatibility import load_checked_model
from lgmf_client.prediction.recalibration import Recalibration
from lgmf_client.prediction.reference_cohort import ReferenceCohort
from lgmf_client.prediction.training_overlap import (
    check_training_overlap,
    read_training_fingerprints,
)
from lgmf_client.site_page import LocalResult
from lgmf_core.cohort.site_data import SiteData
from lgmf_core.cohort.training_fingerprints import FINGERPRINTS_NAME, TrainingFingerprints
from lgmf_core.features.splits import hash_subjects
from lgmf_core.features.subjects import Column, Subjects
from lgmf_core.scoring.global_model import GlobalScorer
from lgmf_core.scoring.personalisation import PersonalisedScores, fit_personalised_model
from lgmf_core.stats.bootstrap import encode_strata
from lgmf_core.stats.calibration import Calibration, fit_calibration
from lgmf_core.stats.histograms import Bins, FloatArray
from lgmf_core.stats.metrics import compute_wilson_interval
from lgmf_core.support.errors import LgmfError
from lgmf_core.support.spreadsheet import write_csv
from lgmf_core.trained import TrainedModel, compute_model_digest

FOLD_COUNT = 5
MIN_CASES_PER_LABEL = 10
MAX_CALIBRATION_GROUPS, MIN_CALIBRATION_GROUP_SIZE = 5, 10
LOGIT_BINS = Bins.from_sinh_grid(400, linear_range=1, limit=30)


@dataclass(frozen=True)
class Assessment:
    """A model's cross-validated result at one hospital.

    Attributes:
        predictions: Each diagnosed case's probabilities, at the study's prevalence.
        calibration: Predicted and observed fractions of patients, in groups by score, at the
            cases' own prevalence.
        recalibration: Platt scaling fitted on all diagnosed cases, for `Predictor`.
    """

    model: TrainedModel
    result: LocalResult
    predictions: pd.DataFrame
    calibration: pd.DataFrame
    recalibration: Recalibration
    synthetic: bool

    def write(self, directory: PathLike) -> None:
        """Write predictions.csv and site.html in `directory`."""
        write_csv(self.predictions, Path(directory, "predictions.csv"), private=True)
        page_path = Path(directory, "site.html")
        self.result.write_page(page_path, self.model, self.synthetic, self.calibration)


def assess(
    model: TrainedModel | PathLike,
    cases: SiteData | PathLike,
    *,
    site: str | None = None,
    results_directory: PathLike | None = None,
) -> Assessment:
    """Score each diagnosed case as `Predictor` would, with the other folds as past cases.

    Args:
        model: A trained model, or the path of its file.
        cases: The hospital's cases, or their directory.
        site: The hospital's name in a study that only tested on it.
        results_directory: The study's results, with the fingerprints of its training scans. The
            default is the directory of the model's file.

    Raises:
        LgmfError: If the cases trained the model, or a class has fewer than `MIN_CASES_PER_LABEL`.
    """
    source, model = model, load_checked_model(model, site)
    records = _find_fingerprints(model, source, results_directory)
    loader = CaseLoader(model, cases, site)
    cohort = ReferenceCohort(model, loader.subjects, site or loader.site_data.name)
    test_cases = cohort.cases.select_rows(cohort.cases.labelled_mask)
    _check_test_cohort(model, cohort)
    overlap_check = check_training_overlap(model, loader.site_data, test_cases.table.index, records)
    labels, folds = test_cases.labels, _assign_folds(model, test_cases)
    scores = _cross_validate_scores(model, cohort, folds)
    strata = encode_strata(test_cases.table[Column.BATCH], folds)
    result = LocalResult.from_scores(cohort.site, scores, labels, strata)

    recalibrated_logits = np.zeros(len(test_cases))
    for fold in range(FOLD_COUNT):
        fold_mask = folds == fold
        scaling = _fit_platt_scaling(model, scores.logit[~fold_mask], labels[~fold_mask])
        recalibrated_logits[fold_mask] = scaling(scores.logit[fold_mask])
    final_scaling, task = _fit_platt_scaling(model, scores.logit, labels), model.study.task
    predictions = {
        "participant_id": test_cases.table.index,
        "probability": scores.probability,
        "diagnosis": np.where(labels == 1, task.positive_name, task.negative_name),
        "model": [f"fold {fold + 1:.0f}" for fold in folds],
        "probability_shared": expit(scores.global_logit),
        "probability_alone": expit(scores.local_baseline_logit),
        "probability_recalibrated": expit(recalibrated_logits),
    }
    prior_shift = logit(labels.mean()) - logit(model.threshold)
    return Assessment(
        model,
        replace(
            result, is_held_out=overlap_check.scan_count > 0, overlap_note=overlap_check.summary
        ),
        pd.DataFrame(predictions),
        _build_calibration_table(
            expit(scores.logit + prior_shift), expit(recalibrated_logits + prior_shift), labels
        ),
        Recalibration(
            model_digest=compute_model_digest(model),
            case_count=len(test_cases),
            slope=final_scaling.slope,
            intercept=final_scaling.intercept,
        ),
        model.synthetic or loader.site_data.synthetic,
    )


def _check_test_cohort(model: TrainedModel, cohort: ReferenceCohort) -> None:
    if cohort.trained_mask.any():
        raise LgmfError(
            f"{cohort.site} trained this model, so its cases cannot test it. Its test result is "
            "site.html in its results directory. For subjects whom the study never saw, give a "
            "directory with another name."
        )
    task, labels = model.study.task, cohort.cases.labels
    for label, name in enumerate((task.negative_name, task.positive_name)):
        if (case_count := int((labels == label).sum())) < MIN_CASES_PER_LABEL:
            raise LgmfError(
                f"{cohort.site}: a test needs {MIN_CASES_PER_LABEL} cases with {task.column} = "
                f"{name!r}, and the directory has {case_count}. "
                f"Add {MIN_CASES_PER_LABEL - case_count} more."
            )


def _find_fingerprints(
    model: TrainedModel, source: TrainedModel | PathLike, results_directory: PathLike | None
) -> list[TrainingFingerprints]:
    if results_directory is None:
        if isinstance(source, TrainedModel):
            return []
        return read_training_fingerprints(model, Path(source).resolve().parent)
    if records := read_training_fingerprints(model, Path(results_directory)):
        return records
    raise LgmfError(
        f"{results_directory} has no {FINGERPRINTS_NAME} of this model. Give the results "
        "directory of the study that trained it."
    )


def _assign_folds(model: TrainedModel, cases: Subjects) -> FloatArray:
    """Assign folds round-robin, stratified by label and then by scanner."""
    batches = np.array(cases.table[Column.BATCH], dtype=str)
    order = np.lexsort((hash_subjects(cases, model.study, "own folds"), batches, cases.labels))
    return (order.argsort() % FOLD_COUNT).astype(float)


def _cross_validate_scores(
    model: TrainedModel, cohort: ReferenceCohort, folds: FloatArray
) -> PersonalisedScores:
    cases, scores = cohort.cases, np.zeros((len(PersonalisedScores._fields), len(folds)))
    for fold in range(FOLD_COUNT):
        test_mask = np.zeros(len(cases), dtype=bool)
        test_mask[cases.labelled_mask] = folds == fold
        scorer = GlobalScorer(model, cases, *cohort.get_role_masks(cohort.usable_mask & ~test_mask))
        test_cases = cases.select_rows(test_mask)
        global_logits = scorer.score_subjects(scorer.preprocess_subjects(test_cases)).logit
        personalised_model = fit_personalised_model(scorer, cohort.site)
        scores[:, folds == fold] = personalised_model(test_cases, global_logits)
    return PersonalisedScores(*scores)


def _fit_platt_scaling(model: TrainedModel, logits: FloatArray, labels: FloatArray) -> Calibration:
    """Classes are weighted to the study's prevalence, so the hospital's case mix has no effect."""
    return fit_calibration(LOGIT_BINS.count_scores(logits, labels), LOGIT_BINS, model.threshold)


def _build_calibration_table(
    probabilities: FloatArray, recalibrated_probabilities: FloatArray, labels: FloatArray
) -> pd.DataFrame:
    group_count = min(MAX_CALIBRATION_GROUPS, len(labels) // MIN_CALIBRATION_GROUP_SIZE)
    records = [
        (
            len(rows),
            *(
                values[rows].mean()
                for values in (probabilities, recalibrated_probabilities, labels)
            ),
            *compute_wilson_interval(float(labels[rows].sum()), float((1 - labels[rows]).sum())),
        )
        for rows in np.array_split(probabilities.argsort(), group_count)
    ]
    return pd.DataFrame(
        records, columns=["people", "probability", "recalibrated", "found", "low", "high"]
    )
