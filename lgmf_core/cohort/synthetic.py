"""A synthetic cohort shaped like the paper's, with a disease effect in known connections."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count, islice, product

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lgmf_core.cohort.site_data import ScanArray, SiteData, convert_to_text
from lgmf_core.support.errors import LgmfError

type Floats = NDArray[np.float64]

PATIENT_FRACTION = 1260 / 2442
NETWORK_COUNT = 7
PLANTED_CONNECTION_COUNT = 16
CONNECTION_SHIFT = 0.065  # In correlation, for a patient of average severity at effect 1.
PLANTED_FEATURE_COUNT = 12
FEATURE_SHIFT = 0.2  # In standard deviations, for the same patient.
MIN_SUBJECTS_PER_SITE = 2

TISSUES = ("gm", "wm")
IMAGE_FILTERS = (
    "original",
    *(f"log-sigma-{sigma}-mm" for sigma in (2, 3, 4, 5)),
    *(f"wavelet-{''.join(bands)}" for bands in product("LH", repeat=3)),
)
FEATURE_FAMILIES = {
    "glcm": ("Contrast", 24),
    "firstorder": ("Entropy", 18),
    "glrlm": ("RunEntropy", 16),
    "glszm": ("ZoneEntropy", 16),
    "gldm": ("DependenceEntropy", 14),
    "ngtdm": ("Coarseness", 5),
}

# Each part of the cohort has its own random stream, so that no part depends on another's size.
CONNECTION_STREAM, COHORT_SCAN_STREAM, COHORT_ANATOMY_STREAM, SITE_SIZE_STREAM = range(4)
PARTICIPANT_STREAM, SCAN_STREAM, ANATOMY_STREAM = range(4, 7)


def create_synthetic_sites(
    *,
    seed: int = 0,
    site_count: int = 24,
    subject_count: int = 2442,
    region_count: int = 116,
    anatomy_feature_count: int = 2418,
    effect: float = 1.0,
) -> dict[str, Callable[[], SiteData]]:
    """Return a loader for each site of a synthetic cohort, by site name.

    Args:
        seed: Determines all the data, whatever the order in which the sites are loaded.
        site_count: The number of sites.
        subject_count: The total over all sites.
        region_count: The regions of the one atlas, which is named `aal` if there are 116.
        anatomy_feature_count: The number of radiomic features.
        effect: The scale of the disease effect. With 0, patients and controls differ only in `bdi`.

    Raises:
        LgmfError: If there are too few sites or subjects, or `seed` or `effect` is out of range.
    """
    if site_count < 1 or subject_count < MIN_SUBJECTS_PER_SITE * site_count:
        raise LgmfError(
            f"Cannot split {subject_count} subjects among {site_count} sites. "
            f"Ask for at least one site, and {MIN_SUBJECTS_PER_SITE} subjects for each."
        )
    if seed < 0 or not 0 <= effect < np.inf:
        raise LgmfError(f"seed is {seed} and effect is {effect}. Give finite values of 0 or more.")
    generator = _CohortGenerator(seed, region_count, anatomy_feature_count, effect)
    subject_counts = _draw_site_sizes(
        generator.create_rng(SITE_SIZE_STREAM), site_count, subject_count
    )
    patient_counts = _apportion_total(
        round(subject_count * PATIENT_FRACTION), subject_counts.astype(float)
    )
    digit_count = max(2, len(str(site_count)))
    names = [f"site-{number:0{digit_count}}" for number in range(1, site_count + 1)]
    return {
        name: partial(
            generator.generate_site,
            name,
            number,
            int(subject_counts[number]),
            int(patient_counts[number]),
        )
        for number, name in enumerate(names)
    }


def get_planted_connections(*, seed: int = 0, region_count: int = 116) -> list[tuple[int, int]]:
    """Return the region pairs (i, j), with i < j, whose correlation differs in patients.

    Pairs at even indices are stronger in patients, and the others weaker. No two share a region, so
    each can be shifted without changing any other correlation.
    """
    edge_count = min(PLANTED_CONNECTION_COUNT, region_count // 2)
    rng = np.random.default_rng([seed, CONNECTION_STREAM])
    endpoints = rng.permutation(region_count)[: 2 * edge_count]
    return sorted((int(min(pair)), int(max(pair))) for pair in endpoints.reshape(edge_count, 2))


def _draw_site_sizes(
    rng: np.random.Generator, site_count: int, subject_count: int
) -> NDArray[np.int64]:
    """Draw one large site and a long tail of small ones, as in REST-meta-MDD."""
    min_size = max(MIN_SUBJECTS_PER_SITE, subject_count // (5 * site_count))
    ranks = np.arange(1, site_count + 1)
    weights = rng.permutation(ranks**-0.7 - (site_count + 1) ** -0.7 + 0.2 / site_count**1.5)
    return min_size + _apportion_total(subject_count - min_size * site_count, weights)


def _apportion_total(total: int, weights: Floats) -> NDArray[np.int64]:
    """Split `total` into integers in proportion to `weights`."""
    boundaries = np.round(total * np.cumsum(weights) / weights.sum())
    return np.asarray(np.diff(boundaries, prepend=0), dtype=np.int64)


@dataclass(frozen=True)
class _CohortGenerator:
    seed: int
    region_count: int
    anatomy_feature_count: int
    effect: float

    def create_rng(self, *stream_key: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *stream_key])

    def generate_site(
        self, name: str, site_index: int, subject_count: int, patient_count: int
    ) -> SiteData:
        participants = _draw_participants(
            self.create_rng(PARTICIPANT_STREAM, site_index), name, subject_count, patient_count
        )
        patient_mask = (participants["diagnosis"] == "patient").to_numpy()
        severities = self.effect * patient_mask * participants["bdi"].to_numpy(float) / 24
        covariates = np.column_stack([(participants["age"] - 36) / 14, participants["sex"] - 0.5])
        rng = self.create_rng(SCAN_STREAM, site_index)
        repetition_time = float(rng.choice([2.0, 2.0, 2.0, 2.5, 3.0]))
        atlas = "aal" if self.region_count == 116 else f"atlas{self.region_count}"
        return SiteData(
            name=name,
            participants=participants,
            series={atlas: self._draw_scans(rng, severities, covariates, repetition_time)},
            regions={atlas: ()},
            anatomy=pd.DataFrame(
                self._draw_anatomy(
                    self.create_rng(ANATOMY_STREAM, site_index), severities, covariates
                ),
                index=participants.index,
                columns=_build_feature_names(self.anatomy_feature_count),
            ),
            repetition_time=repetition_time,
            synthetic=True,
        )

    def _draw_scans(
        self,
        rng: np.random.Generator,
        severities: Floats,
        covariates: Floats,
        repetition_time: float,
    ) -> list[ScanArray]:
        """Draw scans from a factor model of networks, with loadings that vary by subject."""
        cohort_rng, shape = self.create_rng(COHORT_SCAN_STREAM), (self.region_count, NETWORK_COUNT)
        membership = np.eye(NETWORK_COUNT)[
            cohort_rng.permutation(self.region_count) % NETWORK_COUNT
        ]
        loadings = 0.6 * membership + cohort_rng.normal(0.15, 0.1, shape)
        covariate_effects = cohort_rng.normal(0, 0.04, (*shape, covariates.shape[1]))
        amplitudes = cohort_rng.lognormal(0, 0.25, self.region_count)

        loadings += rng.normal(0, 0.08, shape) + rng.normal(0, 0.03)
        amplitudes *= rng.lognormal(0, 0.1, self.region_count) * rng.lognormal(1, 1.5)
        time_point_count = int(rng.integers(140, 241))
        noise = _draw_autocorrelated_noise(
            rng, (time_point_count, len(severities), self.region_count), repetition_time
        )

        first, second = np.array(
            get_planted_connections(seed=self.seed, region_count=self.region_count)
        ).T
        shifts = CONNECTION_SHIFT * (-1.0) ** np.arange(len(first))
        scans = []
        for subject, severity in enumerate(severities):
            subject_loadings = (
                loadings + covariate_effects @ covariates[subject] + rng.normal(0, 0.12, shape)
            )
            region_std = np.sqrt(1 + np.square(subject_loadings).sum(axis=1))
            subject_loadings /= region_std[:, None]
            correlation = subject_loadings @ subject_loadings.T
            np.fill_diagonal(correlation, 1)
            # A shift within the two regions' unshared variance keeps the matrix positive definite.
            max_shift = 0.95 / (region_std[first] * region_std[second])
            correlation[second, first] += np.clip(severity * shifts, -max_shift, max_shift)
            correlation[first, second] = correlation[second, first]
            subject_amplitudes = amplitudes * rng.lognormal(0, 0.1, self.region_count)
            mixing_matrix = np.linalg.cholesky(correlation).T * subject_amplitudes
            scan = noise[:, subject] @ mixing_matrix.astype(np.float32)
            scans.append(scan - scan.mean(axis=0))
        return scans

    def _draw_anatomy(
        self, rng: np.random.Generator, severities: Floats, covariates: Floats
    ) -> NDArray[np.float32]:
        cohort_rng = self.create_rng(COHORT_ANATOMY_STREAM)
        feature_count = self.anatomy_feature_count
        factors = cohort_rng.normal(0, 0.2, (12, feature_count))
        covariate_effects = cohort_rng.normal(0, 0.25, (covariates.shape[1], feature_count))
        disease_effects = np.zeros(feature_count)
        planted_count = min(PLANTED_FEATURE_COUNT, -(-feature_count // 4))
        planted_columns = cohort_rng.permutation(feature_count)[:planted_count]
        disease_effects[planted_columns] = FEATURE_SHIFT * cohort_rng.choice([-1, 1], planted_count)
        scales = cohort_rng.lognormal(0, 2, feature_count)

        values = (
            rng.normal(0, 0.7, (len(severities), feature_count)) + covariates @ covariate_effects
        )
        values += rng.normal(size=(len(severities), len(factors))) @ factors
        values += np.outer(severities, disease_effects)
        values = values * rng.lognormal(0, 0.15, feature_count) + rng.normal(10, 0.5, feature_count)
        return np.asarray(values * scales, dtype=np.float32)


def _draw_participants(
    rng: np.random.Generator, site_name: str, subject_count: int, patient_count: int
) -> pd.DataFrame:
    """Draw the table. Only `bdi` depends on the diagnosis, so `effect=0` is a true null."""
    patient_mask = rng.permutation(subject_count) < patient_count
    bdi_scores = np.where(
        patient_mask, rng.normal(24, 7, subject_count).clip(10, 50), rng.poisson(3, subject_count)
    )
    diagnosis = np.where(patient_mask, "patient", "control")
    missing_values = convert_to_text(pd.Series([None] * subject_count)).array
    return pd.DataFrame(
        {
            "diagnosis": diagnosis,
            "age": (18 + rng.gamma(2.5, rng.uniform(4, 10), subject_count)).clip(max=85).round(),
            "sex": (rng.random(subject_count) < 0.39).astype(float),
            "education": rng.normal(13, 3.5, subject_count).clip(3, 22).round(),
            "mean_fd": rng.lognormal(rng.normal(-2.5, 0.2), 0.45, subject_count).round(3),
            "fold": missing_values,
            "scanner": missing_values,
            "bdi": [f"{score:.0f}" for score in bdi_scores],
            "diagnosis_as_written": diagnosis,
        },
        index=pd.Index(
            [
                f"sub-{site_name.removeprefix('site-')}{row:05}"
                for row in range(1, subject_count + 1)
            ],
            name="participant_id",
        ),
    )


def _draw_autocorrelated_noise(
    rng: np.random.Generator, shape: tuple[int, int, int], repetition_time: float
) -> ScanArray:
    """Draw [time, subject, region] AR(1) noise of unit variance, with BOLD's 3 s time constant."""
    autocorrelation = np.float32(np.exp(-repetition_time / 3))
    noise = rng.standard_normal(shape, dtype=np.float32)
    noise[1:] *= np.sqrt(1 - autocorrelation**2)
    for time_index in range(1, len(noise)):
        noise[time_index] += autocorrelation * noise[time_index - 1]
    return noise


def _build_feature_names(feature_count: int) -> list[str]:
    """Name features as PyRadiomics does: 2 tissues × 13 images × 93 measures make 2,418."""
    measures = [
        f"{family}_{name}{number + 1 if number else ''}"
        for number in range(max(measure_count for _, measure_count in FEATURE_FAMILIES.values()))
        for family, (name, measure_count) in FEATURE_FAMILIES.items()
        if number < measure_count
    ]
    names = (
        f"{tissue}{repeat or ''}_{image}_{measure}"
        for repeat in count()
        for image, measure, tissue in product(IMAGE_FILTERS, measures, TISSUES)
    )
    return list(islice(names, feature_count))
