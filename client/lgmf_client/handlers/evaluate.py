"""Handlers that evaluate the trained models on the test subjects."""

import numpy as np
import pandas as pd

from lgmf_client.handlers.context import QueryContext, handle_query
from lgmf_client.handlers.held_out import HeldOutEvaluator, get_result_column
from lgmf_core.features import confounders
from lgmf_core.features.subjects import Column, Mask, build_value_mask
from lgmf_core.protocol import messages
from lgmf_core.protocol.messages import AggregateResult
from lgmf_core.stats.bootstrap import StratumArray, encode_strata, estimate_small_sample_auroc
from lgmf_core.stats.concordance import compute_concordance_sums, compute_difference_sums
from lgmf_core.stats.histograms import Bins, FloatArray, count_concordant_pairs
from lgmf_core.stats.metrics import PredictionCounts

MAX_MOTION_RATIO = 4 / 3  # Between the mean_fd of two motion-matched subjects.


@handle_query.register
def handle_evaluation(query: messages.EvaluationQuery, context: QueryContext) -> PredictionCounts:
    """Return the test subjects' logit histogram and confusion matrix."""
    return _count_predictions(context.get_state(HeldOutEvaluator).results, query.bins)


@handle_query.register
def handle_score_histogram(
    query: messages.ScoreHistogramQuery, context: QueryContext
) -> AggregateResult:
    """Return the histogram of the test subjects' logits, each minus its model's threshold."""
    results = context.get_state(HeldOutEvaluator).results
    offsets = get_result_column(results, "logit") - get_result_column(results, "threshold")
    return AggregateResult(
        values=query.bins.count_scores(offsets, get_result_column(results, "label"))
    )


@handle_query.register
def handle_concordance(query: messages.ConcordanceQuery, context: QueryContext) -> AggregateResult:
    """Compare the scores of patients and controls within each scanner and fold."""
    results = context.get_state(HeldOutEvaluator).results
    logits, labels = (get_result_column(results, name) for name in ("logit", "label"))
    return AggregateResult(
        values=compute_concordance_sums(logits[:, None], labels, _encode_strata(results))
    )


@handle_query.register
def handle_demographic_concordance(
    query: messages.DemographicConcordanceQuery, context: QueryContext
) -> AggregateResult:
    """Compare each covariate of all patients and controls within each scanner."""
    subjects = context.subjects
    table, labels = subjects.table[subjects.labelled_mask], subjects.labels[subjects.labelled_mask]
    values = table[list(query.covariates)].to_numpy(float)
    return AggregateResult(
        values=compute_concordance_sums(values, labels, encode_strata(table[Column.BATCH]))
    )


@handle_query.register
def handle_confounder_regression(
    query: messages.ConfounderRegressionQuery, context: QueryContext
) -> AggregateResult:
    """Return the cross-products of covariates and labels over each model's training subjects."""
    evaluator = context.get_state(HeldOutEvaluator)
    cross_products = [
        confounders.compute_cross_products(evaluator.subjects, split.training_mask)
        for split in evaluator.splits
    ]
    return AggregateResult(values=np.stack(cross_products))


@handle_query.register
def handle_detailed_evaluation(
    query: messages.DetailedEvaluationQuery, context: QueryContext
) -> messages.DetailedEvaluationSums:
    """Evaluate within sites, within motion-matched pairs, by predictor and by subgroup."""
    results = context.get_state(HeldOutEvaluator).results
    scores = {  # The keys are those of metrics.json.
        "direct path": get_result_column(results, "direct"),
        "graph path": get_result_column(results, "graph"),
    }
    scores |= _score_confounders(context.get_state(HeldOutEvaluator), query.confounders)
    labels = get_result_column(results, "label")
    strata = [(len(stratum), *_count_pairs(stratum)) for stratum in _split_strata(results)]
    # Each stratum's size · AUROC, size, and size² · the AUROC's variance under the null hypothesis.
    auroc_terms = [
        (size * concordant / total, size, size**2 * (size + 1) / (12 * total))
        for size, concordant, total in strata
        if total
    ]
    matched_counts = [
        _count_motion_matched_pairs(rows) for _, rows in results.groupby(Column.BATCH)
    ]
    return messages.DetailedEvaluationSums(
        within_sites=np.reshape(auroc_terms, (-1, 3)).sum(0),
        motion_matched_pairs=np.sum([np.zeros(2), *matched_counts], 0),
        predictor_histograms={
            name: query.bins.count_scores(values, labels) for name, values in scores.items()
        },
        groups={
            f"{name} = {value}": _count_predictions(
                results[_build_group_mask(results, name, value)], query.bins
            )
            for name, values in context.study.evaluation.breakdown.items()
            for value in values
        },
    )


@handle_query.register
def handle_graph_gain(query: messages.GraphGainQuery, context: QueryContext) -> AggregateResult:
    """Compare the global model with the linear model on the same pairs."""
    results = context.get_state(HeldOutEvaluator).results
    scores = np.column_stack([get_result_column(results, name) for name in ("shared", "direct")])
    labels = get_result_column(results, "label")
    return AggregateResult(values=compute_difference_sums(scores, labels, _encode_strata(results)))


@handle_query.register
def handle_site_result(
    query: messages.SiteResultQuery, context: QueryContext
) -> messages.SiteResultReply:
    """Return the AUROC and accuracy of each site whose policy and group sizes allow it."""
    site_results = {}
    min_group_size = max(context.min_shared_count, context.study.privacy.smallest_group)
    for site, results in context.get_state(HeldOutEvaluator).results.groupby(Column.SITE):
        if results[Column.LABEL].value_counts().min() >= min_group_size:
            logits, labels = (get_result_column(results, name) for name in ("logit", "label"))
            correct_mask = _predict_labels(results) == labels
            site_results[str(site)] = messages.SiteResult(
                test_count=len(results),
                auroc=estimate_small_sample_auroc(logits, labels, _encode_strata(results)).value,
                accuracy=float(np.mean(correct_mask)),
            )
    return messages.SiteResultReply(sites=site_results)


def _score_confounders(
    evaluator: HeldOutEvaluator, weights: dict[str, FloatArray]
) -> dict[str, FloatArray]:
    subjects = evaluator.subjects
    scores = {name: np.zeros(len(subjects)) for name in ["site", *weights]}
    tested_mask = np.zeros(len(subjects), dtype=bool)
    design = confounders.build_design(subjects)
    for model_index, test_mask in evaluator.iter_test_masks():
        tested_mask |= test_mask
        prevalence = evaluator.models[model_index].global_statistics.prevalence
        site_logits = confounders.compute_site_logits(
            subjects, evaluator.splits[model_index].training_mask, prevalence
        )
        scores["site"][test_mask] = site_logits[test_mask]
        for name, model_weights in weights.items():
            scores[name][test_mask] = design[test_mask] @ model_weights[model_index]
    return {name: values[tested_mask] for name, values in scores.items()}


def _build_group_mask(results: pd.DataFrame, column: str, value: str) -> Mask:
    """Select the rows with `value`, and the blank controls where `column` describes patients.

    It does so at a site where some patient has a value, and most controls have none.
    """
    names = [name for name in results if name.casefold() == column.casefold()]
    group_mask, labels = build_value_mask(results, column, value), results[Column.LABEL].to_numpy()
    blank_mask = results[names].isna().to_numpy().all(1)
    for rows in results.groupby(Column.SITE).indices.values():
        patients, controls = rows[labels[rows] == 1], rows[labels[rows] == 0]
        if 2 * blank_mask[controls].sum() > len(controls) and not blank_mask[patients].all():
            group_mask[controls] |= blank_mask[controls]
    return group_mask


def _count_predictions(results: pd.DataFrame, bins: Bins) -> PredictionCounts:
    labels = get_result_column(results, "label")
    return PredictionCounts(
        histogram=bins.count_scores(get_result_column(results, "logit"), labels),
        confusion_matrix=Bins(centres=np.arange(2)).count_scores(_predict_labels(results), labels),
    )


def _predict_labels(results: pd.DataFrame) -> FloatArray:
    positive_mask = get_result_column(results, "logit") > get_result_column(results, "threshold")
    return positive_mask.astype(float)


def _count_pairs(results: pd.DataFrame) -> FloatArray:
    return count_concordant_pairs(
        get_result_column(results, "logit"), get_result_column(results, "label")
    )


def _encode_strata(results: pd.DataFrame) -> StratumArray:
    """Scores of different models are not comparable, and a scanner may stand for a diagnosis."""
    return encode_strata(results[Column.BATCH], results["$model"])


def _split_strata(results: pd.DataFrame) -> list[pd.DataFrame]:
    return [stratum for _, stratum in results.groupby(_encode_strata(results))]


def _count_motion_matched_pairs(results: pd.DataFrame) -> FloatArray:
    motion = np.array(results["mean_fd"], dtype=float)
    logits = get_result_column(results, "logit")
    patient_mask = get_result_column(results, "label") == 1
    patients, controls = motion[patient_mask, None], motion[~patient_mask]
    pair_mask = (patients < controls * MAX_MOTION_RATIO) & (controls < patients * MAX_MOTION_RATIO)
    signs = np.sign(logits[patient_mask, None] - logits[~patient_mask])[pair_mask]
    return np.array([(signs + 1).sum() / 2, len(signs)])
