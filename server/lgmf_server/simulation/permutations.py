"""A permutation test of the AUROC within sites, by retraining on shuffled labels."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from lgmf_core.cohort.site_data import SiteData
from lgmf_core.features.splits import compute_keyed_hash
from lgmf_core.features.subjects import build_value_mask
from lgmf_core.study import Study
from lgmf_core.support.errors import LgmfError
from lgmf_server.analyses.context import AnalysisResult
from lgmf_server.outcome import Outcome
from lgmf_server.progress import Progress, RemainingTimeEstimator
from lgmf_server.simulation.simulator import SiteLoaders, simulate


def add_permutation_test(
    outcome: Outcome,
    loaders: SiteLoaders,
    on_progress: Callable[[Progress], None] = lambda progress: None,
) -> Outcome:
    """Return `outcome` with the table `permutations`, if `evaluation.permutations` is set.

    The table has one AUROC per run. Run 0 has the real labels.
    """
    if not outcome.plan.requested_study.evaluation.permutations:
        return outcome
    run_test = partial(_run_permutations, outcome, loaders, on_progress)
    if result := outcome.failures.run_step("the permutation test", run_test):
        return replace(outcome, results=outcome.results | {"permutations": result})
    return outcome


def _run_permutations(
    outcome: Outcome, loaders: SiteLoaders, on_progress: Callable[[Progress], None]
) -> AnalysisResult:
    study, estimator = outcome.plan.requested_study, RemainingTimeEstimator()
    aurocs, run_count = [_get_within_site_auroc(outcome)], study.evaluation.permutations

    def report_progress(progress: Progress) -> None:
        fraction = (len(aurocs) - 1 + progress.completed_fraction) / run_count
        activity = f"permutation {len(aurocs)} of {run_count}"
        on_progress(Progress(activity, fraction, estimator.estimate_remaining_seconds(fraction)))

    for run_index in range(1, run_count + 1):
        shuffled_loaders = {
            name: partial(shuffle_labels, load, study, name, run_index)
            for name, load in loaders.items()
        }
        permuted = simulate(study, shuffled_loaders, metrics_only=True, on_progress=report_progress)
        aurocs.append(_get_within_site_auroc(permuted))
    return AnalysisResult(
        tables={"permutations": pd.DataFrame({"run": range(run_count + 1), "auroc": aurocs})}
    )


def shuffle_labels(
    load_site: Callable[[], SiteData], study: Study, site_name: str, run_index: int
) -> SiteData:
    """Load a site, and permute the labels of its included subjects within each scanner."""
    site, task = load_site(), study.task
    participants = site.participants.copy()
    label_masks = [
        build_value_mask(participants, task.column, label)
        for labels in task.class_labels
        for label in labels
    ]
    high_motion_mask = np.array(participants["mean_fd"] > (study.data.max_mean_fd or np.inf))
    rows = np.flatnonzero(np.any(label_masks, 0) & ~high_motion_mask)
    scanners = np.array(participants["scanner"].astype("string").fillna(""), dtype=str)[rows]
    seed = compute_keyed_hash(study, "permutation", site_name, run_index)
    sort_keys = np.random.default_rng(seed).random(len(rows))
    permutation = np.arange(len(participants))
    permutation[rows[scanners.argsort(kind="stable")]] = rows[np.lexsort((sort_keys, scanners))]
    for column in participants:
        if column.casefold() in (task.column.casefold(), f"{task.column.casefold()}_as_written"):
            participants[column] = participants[column].array[permutation]
    # One of many shuffles would contradict the other sites by chance.
    checks = (*site.confirmed_checks, "diagnosis")
    return replace(site, participants=participants, confirmed_checks=checks)


def _get_within_site_auroc(outcome: Outcome) -> float:
    if outcome.evaluation is None or outcome.evaluation.within_site_auroc is None:
        raise LgmfError(
            "evaluation.permutations needs an AUROC within sites, and this run has none. "
            "Choose a split with test subjects of both labels."
        )
    return outcome.evaluation.within_site_auroc
