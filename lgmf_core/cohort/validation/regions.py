"""Check that an atlas's runs agree in kind, orientation, region count and region order."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np

from lgmf_core.cohort.aliases import ATLAS_REGION_COUNTS
from lgmf_core.cohort.formats.conventions import find_stable_majority
from lgmf_core.cohort.problems import SETTING_PLACEHOLDER, Problems, format_count, format_items
from lgmf_core.cohort.readers.dpabi import REST_META_MDD_COLUMNS
from lgmf_core.cohort.runs import MIN_TIME_POINTS, Run
from lgmf_core.cohort.site_file import AtlasFormat

SHORT_SCAN_TIME_POINTS = 60
SAMPLED_RUN_COUNT = 20
STILL_USED_HINT = (
    "It is used as it is, unless you list the participant under `exclude` in site.yaml"
)


def filter_runs_by_kind(runs: list[Run], expects_matrices: bool, problems: Problems) -> list[Run]:
    """Keep the connectivity matrices if they are expected or the majority, else the time series.

    Each run of the other kind is reported as an error.
    """
    uses_matrices = expects_matrices or 2 * sum(run.is_matrix for run in runs) > len(runs)
    for run in runs:
        if run.is_matrix and not uses_matrices:
            cause = "is a connectivity matrix, not a time series"
            problems.add_error(run.path, cause, "Use the file of regional signals instead")
        elif uses_matrices and not run.is_matrix:
            cause = "is not a symmetric matrix, with {} rows and {} columns"
            fix = "Save it region by region. Time series belong in timeseries/"
            problems.add_error(run.path, cause.format(*run.series.shape), fix)
    return [run for run in runs if run.is_matrix == uses_matrices]


def align_regions(
    atlas: str, runs: list[Run], atlas_format: AtlasFormat, problems: Problems
) -> list[Run]:
    """Return the runs that have the atlas's regions, in a common order, and report the others."""
    if not runs:
        return []
    region_count = atlas_format.regions or _infer_region_count(atlas, runs, atlas_format, problems)
    is_orientation_declared = (
        atlas_format.regions
        or atlas_format.column_slice
        or "transposed" in atlas_format.model_fields_set
    )
    is_transposed = not is_orientation_declared and _detect_transposition(atlas, runs)
    valid_runs = []
    for run in runs:
        row_count, column_count = run.series.shape
        if column_count == region_count and not is_transposed:
            valid_runs.append(run)
        elif row_count == region_count or is_transposed:
            reason = (
                "is smoother along its rows"
                if is_transposed
                else f"{atlas} has {region_count} regions"
            )
            problems.add_error(
                run.path,
                f"looks transposed: it has {row_count} rows and {column_count} columns, "
                f"and {reason}",
                "Save it with time as rows, or if all files are like this, "
                f"write {SETTING_PLACEHOLDER}",
                atlases={atlas: {"transposed": not atlas_format.transposed}},
            )
        elif column_count > 2 * region_count:
            problems.add_error(
                run.path,
                f"has {column_count} regions, but {atlas} has {region_count}",
                "If it contains several atlases, give this one's columns, "
                f"as in {SETTING_PLACEHOLDER}",
                atlases={atlas: {"columns": REST_META_MDD_COLUMNS.get(atlas, f"1-{region_count}")}},
            )
        else:
            cause = f"has {column_count} regions, but {atlas} has {region_count}"
            problems.add_error(run.path, cause, f"Export it again with all {region_count} regions")
    valid_runs = _reorder_regions(valid_runs, problems)
    for run in valid_runs:
        _report_quality_warnings(run, problems)
    return valid_runs


def _get_candidate_region_counts(atlas: str) -> tuple[int, ...]:
    """Return a known atlas's region counts, or else the numbers in its name."""
    return ATLAS_REGION_COUNTS.get(atlas) or tuple(map(int, re.findall(r"\d+", atlas)))


def _infer_region_count(
    atlas: str, runs: list[Run], atlas_format: AtlasFormat, problems: Problems
) -> int:
    """Infer the region count from the atlas's name, or else from the modal column count."""
    heights: Counter[int] = Counter(len(run.series) for run in runs)
    widths: Counter[int] = Counter(run.series.shape[1] for run in runs)
    modal_width = widths.most_common(1)[0][0]
    if atlas_format.column_slice:
        return modal_width
    known_counts = ATLAS_REGION_COUNTS.get(atlas, ())
    candidate_counts = _get_candidate_region_counts(atlas)
    if matching_counts := [count for count in candidate_counts if count in widths]:
        return max(matching_counts, key=widths.__getitem__)
    # Scans vary in length but not in region count, so a constant height suggests transposed files.
    height = next(iter(heights))
    has_varying_width = len(widths) > 2 and widths[modal_width] <= len(runs) / 2
    if len(heights) == 1 and (
        height in candidate_counts or (has_varying_width and not known_counts)
    ):
        return height
    if known_counts and modal_width > 2 * known_counts[0]:
        return known_counts[0]
    if known_counts:
        problems.add_warning(
            runs[0].path.parent,
            f"scans have {modal_width} regions, but {atlas} usually has {known_counts[0]}",
            f"If so, write {SETTING_PLACEHOLDER}",
            atlases={atlas: {"regions": modal_width}},
        )
    return modal_width


def _detect_transposition(atlas: str, runs: list[Run]) -> bool:
    """Return whether lag-1 autocorrelation shows that time varies along each row."""
    row_count, column_count = runs[0].series.shape
    # R's default V1, V2, ... are not region names.
    has_region_names = len({re.sub(r"\d", "", name) for name in runs[0].regions}) > 1
    is_shape_conclusive = (
        column_count in _get_candidate_region_counts(atlas) and row_count != column_count
    )
    if runs[0].is_matrix or has_region_names or is_shape_conclusive:
        return False
    # Every volume correlates with the next. Adjacent regions may too, but some pairs do not, and
    # those pairs are the same in every participant.
    row_correlations, column_correlations = [], []
    for run in [run for run in runs if run.series.shape[1] == column_count][:SAMPLED_RUN_COUNT]:
        values = run.series - run.series.mean(axis=1, keepdims=True, dtype=np.float64)
        values /= np.linalg.norm(values, axis=0) + 1e-300
        row_correlations.append((values[1:] * values[:-1]).sum(axis=0).mean())
        column_correlations.append((values[:, 1:] * values[:, :-1]).sum(axis=0))
    threshold = max(float(np.mean(row_correlations)), 0) + 0.1
    profile, run_count = np.mean(column_correlations, axis=0), len(column_correlations)
    # If all column pairs are alike, the profile's variance is the between-run variance / run_count.
    is_flat = (
        run_count > 3
        and profile.var() < 2 * np.var(column_correlations, axis=0, ddof=1).mean() / run_count
    )
    correlation = profile.mean() if is_flat else np.quantile(profile, 0.02)
    return bool(column_count >= MIN_TIME_POINTS and correlation > threshold)


def _reorder_regions(runs: list[Run], problems: Problems) -> list[Run]:
    """Permute each run's regions to the modal header, and drop runs with other region names."""
    subject_headers = {(run.participant, run.regions) for run in runs if run.regions}
    if not subject_headers:
        return runs
    modal_header = find_stable_majority(Counter(header for _, header in subject_headers))
    with_header = {participant for participant, _ in subject_headers}
    # Region names are sent to the coordinator, so they are kept only if most participants' files
    # have a header.
    has_names = find_stable_majority(
        Counter(participant in with_header for participant in {run.participant for run in runs})
    )
    if modal_header is None or has_names is None:
        problems.add_error(
            runs[0].path.parent,
            "the files name their regions in different ways, and none has a clear majority",
            "Export them again with the same header, or all without one",
        )
        return runs
    if headerless := [run.path.name for run in runs if not run.regions]:
        problems.add_warning(
            runs[0].path.parent,
            f"some files name their regions and others do not ({format_items(headerless, 3)})",
            "Check that all have their regions in the same order",
        )
    names = modal_header if has_names else ()
    reordered = []
    for run in runs:
        if run.regions in ((), modal_header):
            reordered.append(replace(run, regions=names))
        elif set(run.regions) == set(modal_header) and len(set(modal_header)) == len(modal_header):
            order = [run.regions.index(name) for name in modal_header]
            series = run.series[np.ix_(order, order)] if run.is_matrix else run.series[:, order]
            reordered.append(replace(run, series=series.copy(), regions=names))
        else:
            mismatched = [
                actual
                for actual, name in zip(run.regions, modal_header, strict=True)
                if actual != name
            ]
            cause = f"names regions unlike the other files' ({format_items(mismatched, 3)})"
            problems.add_error(run.path, cause, "Export it again with the same atlas and labels")
    return reordered


def _report_quality_warnings(run: Run, problems: Problems) -> None:
    if len(run.series) < SHORT_SCAN_TIME_POINTS and not run.is_matrix:
        cause = f"short: {len(run.series)} time points give noisy connectivity"
        problems.add_warning(run.path, cause, f"Check that the file is complete. {STILL_USED_HINT}")
    missing = np.flatnonzero(~run.series.any(axis=0))
    if len(missing):
        names = format_items(run.regions[index] if run.regions else index + 1 for index in missing)
        problems.add_warning(
            run.path,
            f"{format_count(len(missing), 'missing region')}, constant or n/a ({names})",
            f"Check the scan's coverage. {STILL_USED_HINT}",
        )
