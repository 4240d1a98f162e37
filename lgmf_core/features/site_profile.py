"""Compare one site with all the others, from the sum of their profiles. Not for use under DP.

A site subtracts its own profile from the sum, so it is never compared with itself. Sites have equal
weight in all but the label contrast, so that a large faulty site does not become the reference.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from lgmf_core.cohort.readers import radiomics
from lgmf_core.features.combat import MIN_BATCH_SCANS
from lgmf_core.features.hemispheres import (
    is_reversed,
    iter_asymmetries,
    normalise_vectors,
    sample_features,
)
from lgmf_core.features.layout import Layout
from lgmf_core.features.region_order import CRITICAL_Z, MIN_REFERENCE_POWER
from lgmf_core.features.site_findings import DESCRIPTIONS, FindingKind, SiteFinding
from lgmf_core.features.splits import IntArray
from lgmf_core.features.subjects import Column, Subjects
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.stats.regression import centre_columns
from lgmf_core.study import Study

# Additive arrays by name. Every site has the same names and shapes.
type SiteProfile = Mapping[str, FloatArray]

# The cosine between two sites' expected scans. ABIDE's pairs exceed 0.75, and a shift of AAL by
# one column gives up to 0.49.
MIN_SIMILARITY = 0.6
MIN_SIGNAL_FRACTION = 0.2  # Of the power that the other sites' scans have in common.
MIN_UNIT_RATIO = 5
# A site's distance from the others' mean, in their standard deviations. Unless sites in the wrong
# units are the majority, a correct site is within 1.
MIN_BETWEEN_SITE_Z, MIN_WITHIN_SITE_Z = 1.5, 5
MIN_RADIOMIC_FRACTION = 0.9
MIN_AGE_IN_MONTHS = 60
AGE_BIN_EDGES = (10, 12, 14, 16, 18, 25, 35, 45, 55, 65)
POOLED_BIN = len(AGE_BIN_EDGES) + 1  # Unknown ages, and the subjects of bins that are too small.
NON_EDGE_WEIGHT = math.sqrt(0.1)
MAX_FEATURE_Z = 3
LABEL_FALSE_POSITIVE_RATE = 0.003  # Per study, if labels are unrelated to the data.
MAX_AGE_MATCHED_Z = -1.0


class _MeanDirection(NamedTuple):
    """The mean of unit-norm rows, and the parts of its squared norm due to signal and to noise."""

    mean: FloatArray
    signal_power: float
    noise_power: float
    row_count: int


class SiteComparison:
    """One site's profile, and the checks of it against the other sites'.

    Args:
        site: The site's name.
        subjects: The site's labelled subjects that the checks may read.
        study: The study as it runs.
        layout: The study's features.
        confirmed_checks: The checks that the site neither fails nor contributes to.
    """

    def __init__(
        self,
        site: str,
        subjects: Subjects,
        study: Study,
        layout: Layout,
        confirmed_checks: Collection[str],
    ) -> None:
        self._site, self._layout, self._confirmed_checks = site, layout, confirmed_checks
        self._min_count = max(study.privacy.smallest_group, MIN_BATCH_SCANS)
        blocks = {
            block.name: subjects.blocks[block.name].numpy()[:, sample_features(block.size)]
            for block in layout.blocks
            if block.atlas
        }
        self._directions = {}
        for atlas in layout.atlases:
            edges = blocks[f"{atlas}/edges"]
            rows = normalise_vectors(edges - edges.mean(1, keepdims=True))
            self._directions[f"connectivity/{atlas}"] = _compute_mean_direction(rows)
        for source, rows in iter_asymmetries(subjects.blocks, layout, study.regions):
            self._directions[f"hemispheres/{source}"] = _compute_mean_direction(rows)

        ages = np.array(subjects.table["age"], dtype=float)
        self._log_scales = {"age": _compute_log_scales(ages[:, None], self._min_count)}
        if layout.anatomy:
            blocks["anatomy"] = subjects.blocks["anatomy"].numpy()
            self._log_scales["anatomy"] = _compute_log_scales(blocks["anatomy"], self._min_count)
        self._labels, self._features = _remove_covariates(subjects, blocks)
        self._age_bins = np.where(np.isnan(ages), POOLED_BIN, np.digitize(ages, AGE_BIN_EDGES))

    def build_profile(self) -> SiteProfile:
        """Return the site's term of the sum. No entry describes a group below `smallest_group`."""
        profile = {}
        for name, direction in self._directions.items():
            terms = np.r_[1, direction.noise_power, direction.mean]
            profile[name] = terms * (direction.row_count >= self._min_count)
        for name, (scales, _) in self._log_scales.items():
            profile[name] = np.nan_to_num([np.isfinite(scales), scales, scales**2])
        bins = _pool_small_bins(self._age_bins, self._min_count)
        membership = bins == np.arange(POOLED_BIN + 1)[:, None]
        profile["diagnosis"] = (membership * self._labels) @ self._features
        return {
            name: values * (name.partition("/")[0] not in self._confirmed_checks)
            for name, values in profile.items()
        }

    def list_findings(self, total: SiteProfile, *, is_in_total: bool) -> list[SiteFinding]:
        """Compare the site with `total`, which is the sum of the sites' profiles."""
        others = {
            name: total[name] - is_in_total * values
            for name, values in self.build_profile().items()
        }
        findings = (
            *self._compare_connectivity(others),
            *self._compare_hemispheres(others),
            *self._compare_anatomy(others),
            *self._compare_ages(others["age"]),
            *self._compare_labels(others["diagnosis"]),
        )
        return [
            SiteFinding(site=self._site, kind=kind, score=score, index=index)
            for kind, score, index in findings
            if DESCRIPTIONS[kind][0] not in self._confirmed_checks
        ]

    def _compare_connectivity(
        self, others_profile: SiteProfile
    ) -> Iterator[tuple[FindingKind, float, int]]:
        for index, atlas in enumerate(self._layout.atlases):
            name = f"connectivity/{atlas}"
            local, reference = self._directions[name], _average_directions(others_profile[name])
            if local.row_count < 2 or reference.signal_power < MIN_REFERENCE_POWER:
                continue
            norm = math.sqrt(reference.signal_power)
            projection = float(local.mean @ reference.mean) / norm
            has_signal = local.signal_power > MIN_SIGNAL_FRACTION * reference.signal_power
            expected = math.sqrt(local.signal_power) if has_signal else norm
            # The whole mean counts as noise, as scanners differ. This matters in a tiny atlas.
            variance = (local.signal_power + local.noise_power) / len(local.mean)
            margin = CRITICAL_Z * math.sqrt(variance * (1 + reference.noise_power / norm**2))
            if projection < min(MIN_SIMILARITY * expected, expected - margin):
                kind = FindingKind.REGION_ORDER if has_signal else FindingKind.NO_SIGNAL
                yield kind, 1 - projection / expected, index

    def _compare_hemispheres(
        self, others_profile: SiteProfile
    ) -> Iterator[tuple[FindingKind, float, int]]:
        for index, source in enumerate((*self._layout.atlases, "anatomy")):
            name = f"hemispheres/{source}"
            if name not in others_profile or (local := self._directions[name]).row_count < 2:
                continue
            reference = _average_directions(others_profile[name]).mean
            if is_reversed(local.mean, reference):
                yield FindingKind.HEMISPHERES, float(local.mean @ reference), index

    def _compare_anatomy(
        self, others_profile: SiteProfile
    ) -> Iterator[tuple[FindingKind, float, int]]:
        if "anatomy" not in others_profile:
            return
        scales, within_site_stds = self._log_scales["anatomy"]
        means, between_site_stds = _compute_moments(others_profile["anatomy"])
        differences = scales - means
        limits = np.maximum(
            MIN_BETWEEN_SITE_Z * between_site_stds, MIN_WITHIN_SITE_Z * within_site_stds
        )
        outlier_mask = np.abs(differences) > limits.clip(math.log10(MIN_UNIT_RATIO))
        # Many radiomic features follow a scanner's arbitrary intensities, but never nearly all.
        radiomic_mask = np.array(
            [radiomics.is_volumetry_measure(name) for name in self._layout.anatomy]
        )
        compared_mask = radiomic_mask & np.isfinite(differences)
        if (outlier_mask & compared_mask).sum() < MIN_RADIOMIC_FRACTION * compared_mask.sum():
            outlier_mask &= ~radiomic_mask
        if outlier_mask.any():
            indices = np.flatnonzero(outlier_mask)
            index = int(indices[np.argsort(np.abs(differences[indices]))[len(indices) // 2]])
            yield FindingKind.ANATOMY_UNITS, float(differences[index]), index

    def _compare_ages(self, sums: FloatArray) -> Iterator[tuple[FindingKind, float, int]]:
        """Read as months, the ages must be nearer to the other sites' than they are as years."""
        [scale], [mean] = self._log_scales["age"][0], _compute_moments(sums)[0]
        if scale > math.log10(MIN_AGE_IN_MONTHS) and scale - mean > math.log10(12) / 2:
            yield FindingKind.AGE_UNITS, float(scale - mean), 0

    def _compare_labels(self, contrasts: FloatArray) -> Iterator[tuple[FindingKind, float, int]]:
        """Score the subjects with the other sites' contrast, and test that against the labels.

        An effect may reverse with age, so the other sites' subjects of the same age must disagree
        too.
        """
        scores = self._features @ contrasts.T  # [subject, age bin]
        matched_mask = self._age_bins != POOLED_BIN
        matched_scores = scores[np.arange(len(scores)), self._age_bins] * matched_mask
        z_score = _compute_association_z(scores.sum(1), self._labels)
        has_ages = matched_mask.any() and np.abs(scores[:, :-1]).max() > 1e-3
        if has_ages and _compute_association_z(matched_scores, self._labels) > MAX_AGE_MATCHED_Z:
            return
        if z_score < ndtri(LABEL_FALSE_POSITIVE_RATE / len(self._layout.sites)):
            yield FindingKind.INVERTED_LABELS, z_score, 0


def _compute_mean_direction(rows: FloatArray) -> _MeanDirection:
    rows = rows[rows.any(1)]
    row_count = len(rows)
    mean = rows.sum(0, dtype=float) / max(row_count, 1)
    power = float(mean @ mean)
    # The mean cosine similarity of two different rows.
    signal_power = max(row_count * power - 1, 0) / max(row_count - 1, 1)
    return _MeanDirection(mean, signal_power, power - signal_power, row_count)


def _average_directions(sums: FloatArray) -> _MeanDirection:
    """Average over sites, from the sums of 1, the noise power and the mean."""
    site_count = max(round(sums[0]), 1)
    mean, noise_power = sums[2:] / site_count, sums[1] / site_count**2
    return _MeanDirection(mean, float(mean @ mean) - noise_power, noise_power, site_count)


def _compute_log_scales(values: FloatArray, min_count: int) -> tuple[FloatArray, FloatArray]:
    """Return each column's centre and robust standard deviation of log₁₀|x|, from its quartiles.

    Both are NaN for a column with fewer than `min_count` non-zero values.
    """
    observed_mask = np.isfinite(values) & (values != 0)
    counts = observed_mask.sum(0)
    quartiles = np.full((2, len(counts)), np.nan)
    columns = np.flatnonzero(counts >= min_count)
    logs = np.sort(np.log10(np.where(observed_mask, np.abs(values), np.inf).astype(float)), 0)
    lower_rows = (counts[columns] - 1) // 4
    quartiles[:, columns] = logs[[lower_rows, counts[columns] - 1 - lower_rows], columns]
    return quartiles.mean(0), (quartiles[1] - quartiles[0]) / 1.349


def _compute_moments(sums: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the mean and standard deviation over sites, from Σ 1, Σ x and Σ x²."""
    means, mean_squares = sums[1:] / np.where(sums[0] > 0.5, sums[0], np.nan)
    return means, np.sqrt((mean_squares - means**2).clip(0))


def _remove_covariates(
    subjects: Subjects, blocks: Mapping[str, FloatArray]
) -> tuple[FloatArray, FloatArray]:
    """Return the [subject] labels and [subject, feature] features, less their linear fits.

    The covariates are scanner, age, sex and head motion. Each block's rows have a fixed norm.
    """
    batches = np.array(subjects.table[Column.BATCH], dtype=str)
    covariates, _ = centre_columns(subjects.scale_covariates(("age", "sex", "mean_fd")).numpy())
    design = np.column_stack([batches[:, None] == np.unique(batches), covariates])
    inverse = np.linalg.pinv(design, rcond=1e-8)
    features = []
    for name, block in blocks.items():
        values, _ = centre_columns(block)
        stds = np.sqrt(np.square(values).sum(0) / max(len(values), 1))
        values /= np.where(stds > 0, stds, np.inf)
        values = values.clip(-MAX_FEATURE_Z, MAX_FEATURE_Z)
        values = normalise_vectors(values - design @ (inverse @ values))
        features.append(values.astype(np.float32) * (name.endswith("/edges") or NON_EDGE_WEIGHT))
    return subjects.labels - design @ (inverse @ subjects.labels), np.hstack(features)


def _pool_small_bins(bins: IntArray, min_count: int) -> IntArray:
    """Move bins under `min_count` to `POOLED_BIN`, or to −1 if that is then too small itself."""
    bins = np.where(np.bincount(bins)[bins] < min_count, POOLED_BIN, bins)
    return np.where(np.bincount(bins)[bins] < min_count, -1, bins)


def _compute_association_z(scores: FloatArray, labels: FloatArray) -> float:
    """Standardise Σ score · label by the larger of its pooled and its robust variance."""
    products = scores * labels
    pooled_variance = (scores @ scores) * (labels @ labels) / max(len(scores) - 1, 1)
    variance = max(pooled_variance, products @ products)
    return float(products.sum() / math.sqrt(variance)) if variance > 1e-8 else 0
