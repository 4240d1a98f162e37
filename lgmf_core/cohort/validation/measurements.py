"""Detect missing, outlying and impossible anatomical measurements."""

import numpy as np
import pandas as pd

from lgmf_core.cohort.problems import Problems, format_items
from lgmf_core.cohort.readers import radiomics

MIN_SUBJECTS_FOR_OUTLIERS = 5
OUTLIER_Z = 6  # In robust standard deviations, 1.4826 times the median absolute deviation.
MIN_VALUES_FOR_MEDIAN = 3
# Bounds on a value's ratio to its column's median magnitude. Some texture features divide by a
# mean near zero, so they span many more orders of magnitude than volumes do.
MAX_MEDIAN_RATIO, MAX_TEXTURE_MEDIAN_RATIO = 1e3, 1e8
MAX_MAGNITUDE = 1e11  # Also applies to a single new patient, for whom there is no median.


def report_failed_anatomy(anatomy: pd.DataFrame, location: object, problems: Problems) -> None:
    """Report missing and impossible values, and outliers that suggest a failed segmentation.

    Args:
        anatomy: One row per participant and one column per feature, with NaN where missing.
        location: The location that the problems cite.
        problems: Receives the diagnostics. Only an impossible value is an error.
    """
    values = anatomy.to_numpy(np.float64)
    _report_impossible_values(anatomy, location, problems)
    missing_mask = np.isnan(values)
    for participant, row_mask in zip(anatomy.index, missing_mask, strict=True):
        if row_mask.any():
            missing = "anatomy" if row_mask.all() else format_items(anatomy.columns[row_mask], 3)
            fix = "Add the values if you have them; the participant is used either way"
            problems.add_warning(location, f"{participant} has no {missing}", fix)
    if len(values) < MIN_SUBJECTS_FOR_OUTLIERS or missing_mask.all():
        return
    measured_columns = np.flatnonzero(~missing_mask.all(axis=0))
    values = values[:, measured_columns]
    median = np.nanmedian(values, axis=0)
    robust_std = 1.4826 * np.nanmedian(np.abs(values - median), axis=0)
    outlier_masks = (np.abs(values - median) > OUTLIER_Z * robust_std) & (robust_std > 0)
    near_zero_masks = outlier_masks & (median > 0) & (np.abs(values) < 0.1 * median)
    extreme_masks = (
        outlier_masks
        & (median > OUTLIER_Z * robust_std)
        & ((values > 10 * median) | (values < -0.1 * median))
    )
    for participant, outlier_mask, near_zero_mask, extreme_mask in zip(
        anatomy.index, outlier_masks, near_zero_masks, extreme_masks, strict=True
    ):
        implausible_mask = near_zero_mask | extreme_mask
        # A few outliers are expected in skewed features, and a small site's robust_std is noisy.
        has_many_outliers = outlier_mask.sum() > max(2, 0.2 * len(outlier_mask))
        if has_many_outliers or implausible_mask.any():
            columns = measured_columns[outlier_mask if has_many_outliers else implausible_mask]
            names = format_items(anatomy.columns[columns], 3)
            finding = (
                "far from the median" if has_many_outliers or extreme_mask.any() else "near zero"
            )
            add_problem = problems.add_note if extreme_mask.any() else problems.add_warning
            add_problem(
                location,
                f"{participant}'s anatomy looks failed, with {names} {finding}",
                "Inspect the segmentation, and write n/a for what failed",
            )


def _report_impossible_values(anatomy: pd.DataFrame, location: object, problems: Problems) -> None:
    """Report each value beyond the bounds as an error, as it would dominate its column's scale."""
    magnitudes = anatomy.abs().astype(float)
    nonzero = magnitudes.where(magnitudes > 0)
    medians = (
        nonzero.loc[:, nonzero.count() >= MIN_VALUES_FOR_MEDIAN]
        .median()
        .reindex(magnitudes.columns)
    )
    texture_mask = np.array([radiomics.is_volumetry_measure(name) for name in anatomy], dtype=bool)
    bounds = medians.to_numpy() * np.where(texture_mask, MAX_TEXTURE_MEDIAN_RATIO, MAX_MEDIAN_RATIO)
    bounds = np.where(texture_mask, bounds, np.fmin(bounds, MAX_MAGNITUDE))
    for row, column in np.argwhere(magnitudes.to_numpy() > bounds):
        median = medians.iloc[column]
        comparison = f", where the median magnitude is {median:.3g}" if median > 0 else ""
        problems.add_error(
            location,
            f"{anatomy.index[row]}'s {anatomy.columns[column]} is "
            f"{anatomy.iloc[row, column]:.3g}{comparison}",
            "That is not a possible measurement. Correct it, or write n/a",
        )
