"""Compare patients with past cases, to find nearest neighbours and to flag outliers."""

from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from lgmf_core.features.combat import MIN_BATCH_SCANS
from lgmf_core.features.preprocessing import PreprocessedSubjects
from lgmf_core.features.subjects import Mask, Subjects
from lgmf_core.privacy.mechanisms import normalise_rows
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.support.serialisation import Array, Record

# A scan is an outlier if its nearest-neighbour similarity is below this fraction of the cases'
# median. Real scans seldom fall under 0.75, while noise and shuffled regions stay under 0.1.
MIN_SIMILARITY_RATIO = 0.65
MAX_MEDIAN_Z_SCORE = 3.0
# Small structures have heavy tails, and a small study often underestimates their std. The limit
# for one feature is therefore high, and doubles at a study of SMALL_STUDY_SIZE subjects.
MAX_FEATURE_Z_SCORE, SMALL_STUDY_SIZE = 15.0, 40
CASE_CHUNK_SIZE = 256


class ConnectivityPatterns(Record):
    """One atlas's edges before harmonisation, which would remove what all valid scans share.

    Attributes:
        normalised_edges: Unit-norm rows of shape [case, edge], in float16.
        min_similarity: The nearest-neighbour cosine below which a scan is an outlier. It is −1 if
            there are too few cases to tell.
    """

    normalised_edges: Array
    min_similarity: float

    @classmethod
    def from_cases(cls, cases: Subjects, atlas: str) -> Self:
        edges = normalise_rows(cases.blocks[f"{atlas}/edges"])
        nearest = (edges @ edges.T).fill_diagonal_(-1).max(1).values
        min_similarity = (
            MIN_SIMILARITY_RATIO * float(np.median(nearest))
            if len(cases) >= MIN_BATCH_SCANS
            else -1
        )
        return cls(normalised_edges=edges.half().numpy(), min_similarity=min_similarity)


def compute_similarities(patients: PreprocessedSubjects, case_features: FloatArray) -> FloatArray:
    """Compute [patient, case] cosines of harmonised features. `case_features` has unit rows."""
    return _compute_dot_products(normalize(patients.linear_features), case_features)


def flag_outlier_anatomy(patients: PreprocessedSubjects) -> Mask:
    """Mark patients with a large median |z|, as from wrong units, or with one extreme feature."""
    if "anatomy" not in patients.harmonised_blocks:
        return np.zeros(len(patients.subjects), dtype=bool)
    z_scores = patients.harmonised_blocks["anatomy"].abs()
    # Missing values, which include the brain-age encoder's columns, would bias the median to zero.
    missing_mask = patients.subjects.blocks["anatomy"].isnan()
    medians = z_scores.masked_fill(missing_mask, np.nan).nanmedian(1).values
    limit = MAX_FEATURE_Z_SCORE * (1 + SMALL_STUDY_SIZE / patients.global_statistics.subject_count)
    return np.asarray((medians > MAX_MEDIAN_Z_SCORE) | (z_scores > limit).any(1))


def flag_outlier_scans(
    patients: Subjects, patterns: dict[str, ConnectivityPatterns], other_case_mask: Mask
) -> Mask:
    """Mark patients who, in any atlas, resemble none of their cases in the [patient, case] mask."""
    outlier_mask = np.zeros(len(patients), dtype=bool)
    for atlas, cases in patterns.items():
        edges = normalise_rows(patients.blocks[f"{atlas}/edges"])
        cosines = _compute_dot_products(edges, cases.normalised_edges)
        outlier_mask |= cosines.max(1, where=other_case_mask, initial=-1) < cases.min_similarity
    return outlier_mask


def _compute_dot_products(patient_rows: Tensor, case_rows: FloatArray) -> FloatArray:
    chunks = torch.from_numpy(case_rows).split(CASE_CHUNK_SIZE)
    return torch.cat([patient_rows @ chunk.float().T for chunk in chunks], 1).numpy()
