"""Build a comparison's rows, run them, and tabulate their AUROCs with paired intervals."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logit

from lgmf_core.cohort.site_data import SiteData
from lgmf_core.privacy_mode import PrivacyMode
from lgmf_core.stats.bootstrap import (
    compute_percentile_interval,
    compute_resampled_aurocs,
    draw_bootstrap_weights,
)
from lgmf_core.stats.histograms import Bins, FloatArray
from lgmf_core.stats.metrics import PredictionCounts, compute_metrics
from lgmf_core.study import Split, Study
from lgmf_core.support.errors import LgmfError
from lgmf_core.support.spreadsheet import write_csv
from lgmf_server.console import build_table, create_console, format_metric, format_with_interval
from lgmf_server.progress import Progress
from lgmf_server.simulation.arguments import ABLATIONS, TRAINING_MODES
from lgmf_server.simulation.comparison import ComparisonCell, ComparisonRunner
from lgmf_server.simulation.simulator import resolve_default_epsilon

ESTIMATE_HEADINGS = {
    "within_sites": "In sites (95%)",
    "within_sites_difference": "In sites, against row 1 (95%)",
    "auroc": "AUROC (95%)",
    "auroc_difference": "Against row 1 (95%)",
}
LOGIT_BINS = Bins.from_sinh_grid(1000, linear_range=1, limit=30)


def build_comparison_rows(
    study: Study, models: Sequence[str], trainings: Sequence[str], ablations: Sequence[str]
) -> list[ComparisonCell]:
    """List the rows of a comparison. The first is the reference for all differences.

    Args:
        study: The base settings.
        models: Values of `model.name`. If empty, the study's model is used.
        trainings: The first model's training modes; if empty, all that the split allows. Other
            models and the ablations use the first mode that is not `alone`.
        ablations: Keys of `ABLATIONS` to apply to the first model, or `all`.

    Raises:
        LgmfError: If a name is unknown, or the split does not support a training mode.
    """
    study, split = resolve_default_epsilon(study), study.evaluation.split
    if split == Split.NONE:
        raise LgmfError(
            "evaluation.split is `none`, but a comparison needs test subjects. "
            "Choose holdout, cv, loso or external."
        )
    if unknown_names := {*trainings} - {*TRAINING_MODES} | {*ablations} - {*ABLATIONS, "all"}:
        raise LgmfError(
            f"There is no training mode or ablation called {min(unknown_names)!r}. Choose from "
            f"{', '.join([*TRAINING_MODES, *ABLATIONS])}."
        )
    allowed_modes = [
        mode for mode in TRAINING_MODES if mode != "alone" or split in (Split.HOLDOUT, Split.CV)
    ]
    if set(trainings) - set(allowed_modes):
        raise LgmfError(
            f"Training mode `alone` needs training subjects at every site, but evaluation.split is "
            f"`{split}`. Use --split cv or --split holdout."
        )
    modes = list(trainings or allowed_modes)
    reference, *variants = [study.changed({"model.name": name}) for name in models] or [study]
    ablation_names = list(ABLATIONS) if "all" in ablations else ablations
    main_mode = next((mode for mode in modes if mode != "alone"), "federated")
    return [
        *(_build_row(reference, mode) for mode in modes),
        *(_build_row(variant, main_mode) for variant in variants),
        *(
            _build_row(reference.changed(ABLATIONS[name]), main_mode, name)
            for name in ablation_names
        ),
    ]


def _build_row(study: Study, mode: str, ablation: str | None = None) -> ComparisonCell:
    """Name the row after the model that is really trained. Pooled training uses no noise."""
    if mode == "alone":
        # A scan-only model would not extract the anatomy that the local baseline needs.
        baseline = study if study.model.name == "lgmf" else study.changed({"model.name": "linear"})
        return ComparisonCell("ridge", mode, baseline)
    if mode == "pooled":
        study = study.changed({"privacy.epsilon": "off"})
    resolved, requested = PrivacyMode.from_study(study).study.model, study.model
    name = ablation or resolved.name
    if ablation and resolved.name != requested.name:
        name += f" ({resolved.name})"
    if resolved.components != requested.components:
        name += " (on components)"
    return ComparisonCell(name, mode, study)


def run_comparison(
    rows: list[ComparisonCell],
    sites: Mapping[str, SiteData],
    seed_count: int,
    output_directory: Path,
    on_progress: Callable[[Progress], None],
) -> pd.DataFrame:
    """Run each row at `seed_count` consecutive seeds, and write `comparison.csv`.

    Returns:
        One record per row: `model`, `training`, `epsilon`, `calibration_error`, and each key of
        `ESTIMATE_HEADINGS` with the `_low` and `_high` ends of its 95% interval.
    """
    if seed_count < 1:
        raise LgmfError(f"--seeds is {seed_count}, but must be at least 1.")
    runner = ComparisonRunner(sites, output_directory / "cells")
    scores: list[list[pd.DataFrame]] = [[] for _ in rows]
    cell_count = seed_count * len(rows)
    for cell_index in range(cell_count):
        seed_offset, row_index = divmod(cell_index, len(rows))
        row = rows[row_index]
        cell = row._replace(study=row.study.changed({"seed": row.study.seed + seed_offset}))
        report_progress = partial(_report_cell_progress, on_progress, cell, cell_index, cell_count)
        scores[row_index].append(runner.get_scores(cell, report_progress))

    within_site_aurocs = compute_paired_aurocs(scores, within_sites=True)
    overall_aurocs = compute_paired_aurocs(scores, within_sites=False)
    records = []
    for row_index, row in enumerate(rows):
        epsilon = None if row.training == "alone" else row.study.epsilon
        record: dict[str, object] = {"model": row.variant, "training": row.training}
        record["epsilon"] = epsilon or np.nan
        bootstrap_samples = [
            samples
            for aurocs in (within_site_aurocs, overall_aurocs)
            for samples in (aurocs[row_index], aurocs[row_index] - aurocs[0])
        ]
        estimates = map(compute_percentile_interval, bootstrap_samples)
        for name, (value, interval) in zip(ESTIMATE_HEADINGS, estimates, strict=True):
            values = (value, *interval) if interval else [np.nan] * 3
            record |= dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))
        errors = [_compute_calibration_error(seed_scores) for seed_scores in scores[row_index]]
        records.append(record | {"calibration_error": np.mean(errors)})
    results = pd.DataFrame(records)
    write_csv(_format_results(results), output_directory / "comparison.csv")
    return results


def compute_paired_aurocs(
    rows: Sequence[Sequence[pd.DataFrame]], *, within_sites: bool
) -> list[FloatArray]:
    """Bootstrap each row's mean AUROC over seeds, with the same subject weights for all rows.

    Args:
        rows: Per-subject scores, indexed by row and then by seed.
        within_sites: Whether to count only pairs from the same scanner and fold.
    """
    subjects = pd.Index(pd.concat([scores["subject"] for row in rows for scores in row]).unique())
    weights = draw_bootstrap_weights(len(subjects))

    def resample_auroc(scores: pd.DataFrame) -> FloatArray:
        strata = scores.groupby(["site", "scanner", "fold"]).ngroup().to_numpy() * within_sites
        row_weights = weights[:, subjects.get_indexer(pd.Index(scores["subject"]))]
        labels = scores["patient"].to_numpy(float)
        return compute_resampled_aurocs(
            scores["probability"].to_numpy(), labels, strata, row_weights
        )

    return [np.mean([resample_auroc(scores) for scores in row], 0) for row in rows]


def print_comparison(results: pd.DataFrame) -> None:
    """Print the table that `run_comparison` returns."""
    table = _format_results(results).drop(columns=ESTIMATE_HEADINGS["auroc_difference"])
    console = create_console()
    console.width = max(console.width, 150)
    console.print(build_table(table.columns, table.to_numpy()))
    console.print("“In sites” is the AUROC among subjects of one site and fold.")


def _format_results(results: pd.DataFrame) -> pd.DataFrame:
    columns = {
        "Model": results["model"].tolist(),
        "Training": results["training"].tolist(),
        "Epsilon": ["off" if np.isnan(value) else f"{value:g}" for value in results["epsilon"]],
    }
    for name, heading in ESTIMATE_HEADINGS.items():
        columns[heading] = [
            "n/a" if np.isnan(value) else format_with_interval(value, (low, high))
            for value, low, high in results[[name, f"{name}_low", f"{name}_high"]].to_numpy()
        ]
        if name.endswith("difference"):
            columns[heading][0] = ""
    return pd.DataFrame(
        columns | {"Calib. error": list(map(format_metric, results["calibration_error"]))}
    )


def _compute_calibration_error(scores: pd.DataFrame) -> float:
    logits = logit(scores["probability"].to_numpy().clip(1e-12, 1 - 1e-12))
    histogram = LOGIT_BINS.count_scores(logits, scores["patient"].to_numpy())
    counts = PredictionCounts(histogram=histogram, confusion_matrix=np.zeros((2, 2)))
    error = compute_metrics(counts, LOGIT_BINS).calibration_error
    return np.nan if error is None else error


def _report_cell_progress(
    on_progress: Callable[[Progress], None],
    cell: ComparisonCell,
    cell_index: int,
    cell_count: int,
    progress: Progress,
) -> None:
    activity = f"{cell.variant}, {cell.training}: {progress.activity}"
    on_progress(Progress(activity, (cell_index + progress.completed_fraction) / cell_count))
