"""Summarise a loaded site, its warnings and its suggested settings for `lgmf-client check`."""

from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from lgmf_core.cohort.loader import LoadResult
from lgmf_core.cohort.problems import Problems, Severity, format_count, format_items, merge_settings
from lgmf_core.cohort.site_data import WITHDRAWN_REASON, ExclusionReason, SiteData
from lgmf_core.cohort.site_file import SiteFile


def list_site_warnings(site: SiteData) -> list[str]:
    """Return one line per non-fatal problem. The lines contain participant identifiers."""
    diagnoses = set(site.participants["diagnosis"].dropna())
    if len(diagnoses) > 1:
        return list(site.warnings)
    if not diagnoses:
        unlabelled_warning = (
            f"{site.name}: nobody has a diagnosis, so the participants can be scored but not "
            "trained on. If the table has diagnoses, name their column under `columns` in "
            "site.yaml."
        )
        return [*site.warnings, unlabelled_warning]
    single_class_warning = (
        f"{site.name}: every diagnosed participant is a {diagnoses.pop()}, so the site effect is "
        "confounded with the diagnosis. Add the other group if you have it."
    )
    return [*site.warnings, single_class_warning]


def suggest_site_file(directory: Path, problems: Problems) -> str:
    """Return the site's YAML merged with the problems' suggested settings, or "" without any."""
    if not (settings := [problem.setting for problem in problems if problem.setting]):
        return ""
    merged = merge_settings(
        [SiteFile.from_directory(directory).model_dump(exclude_unset=True), *settings]
    )
    return yaml.safe_dump(merged, sort_keys=False, allow_unicode=True)


def summarise_load_result(result: LoadResult) -> dict[str, str]:
    """Extend `summarise_site` with joined runs and exclusions.

    If there are errors, the counts include the participants whose scans could not be read.
    """
    site, summary = result.site, summarise_site(result.site)
    if result.problems.filter_by_severity(Severity.ERROR):
        summary |= _summarise_participants(result.all_participants)
        summary["Readable"] = f"the scans of {format_count(len(site), 'participant')}"
    if multi_run_count := len(result.multi_run_subjects):
        summary["Runs"] = f"joined for {format_count(multi_run_count, 'participant')}"
    reasons = site.exclusions["reason"]
    if excluded := list(reasons.index[~reasons.isin([ExclusionReason.NO_SCAN, WITHDRAWN_REASON])]):
        summary["Excluded"] = ", ".join(excluded)
    if withdrawn := list(reasons.index[reasons == WITHDRAWN_REASON]):
        summary["Withdrawn"] = ", ".join(withdrawn)
    return summary


def summarise_site(site: SiteData) -> dict[str, str]:
    """Return display text by heading, such as "Participants", "Age" and "Anatomy"."""
    summary = _summarise_participants(site.participants)
    for atlas, scans in site.series.items():
        if scans:
            lengths = _format_range(pd.Series(map(len, scans)), "time points")
            lengths = "connectivity only" if atlas in site.connectivity_only else lengths
            missing_counts = [int((~scan.any(axis=0)).sum()) for scan in scans]
            missing = format_count(sum(missing_counts), "missing region")
            if any(missing_counts):
                missing += f" in {format_count(int(np.count_nonzero(missing_counts)), 'scan')}"
            summary[f"Atlas {atlas}"] = f"{scans[0].shape[1]} regions, {lengths}, {missing}"
    measured_count = int(site.anatomy.notna().any(axis=1).sum())
    summary["Anatomy"] = (
        f"{format_count(site.anatomy.shape[1], 'feature')} "
        f"for {format_count(measured_count, 'participant')}"
        if measured_count
        else "none"
    )
    if site.t1_paths:
        summary["T1 slices"] = f"for {format_count(len(site.t1_paths), 'participant')}"
    times = {f"{seconds:g} s" if seconds else "unknown" for seconds in site.repetition_times}
    summary["Repetition time"] = format_items(sorted(times))
    summary["Denoising"] = site.denoising or "not declared"
    return summary


def _summarise_participants(table: pd.DataFrame) -> dict[str, str]:
    patient_count, control_count = (
        (table["diagnosis"] == diagnosis).sum() for diagnosis in ("patient", "control")
    )
    labelled_count = table.get("diagnosis_as_written", table["diagnosis"]).notna().sum()
    other_count = labelled_count - patient_count - control_count
    counts_text = (
        f"{len(table):,}: {format_count(patient_count, 'patient')}, "
        f"{format_count(control_count, 'control')}, "
        f"{len(table) - labelled_count:,} without diagnosis"
    )
    if other_count:
        counts_text += f", {other_count:,} with another label"
    summary = {
        "Participants": counts_text,
        "Age": _format_range(table["age"], "years"),
        "Sex": f"{(table['sex'] == 0).sum():,} female, {(table['sex'] == 1).sum():,} male",
        "Education": _format_range(table["education"], "years"),
        "Mean FD": _format_range(table["mean_fd"], "mm"),
    }
    for column in table.columns.intersection(["site", "scanner", "fold"]):
        if counts := sorted(table[column].value_counts().items()):
            summary[f"{column.title()}s"] = format_items(
                (f"{name} ({count})" for name, count in counts), 10
            )
    return summary


def _format_range(values: pd.Series, unit: str) -> str:
    if values.isna().all():
        return "none"
    bounds = dict.fromkeys(f"{bound:.4g}" for bound in (values.min(), values.max()))
    return f"{' to '.join(bounds)} {unit}"
