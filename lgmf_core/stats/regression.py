"""Least squares of many features on one design, from cross-products that add across sites.

    feature = intercept[stratum] + covariates · β + label · difference + residual

Centring within each stratum replaces its intercept (Frisch and Waugh 1933), so no aggregate has an
entry for a single scanner. Each feature is fitted on the subjects for whom it is observed.
"""

from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from scipy.special import stdtr, stdtrit

from lgmf_core.stats.histograms import FloatArray
from lgmf_core.support.serialisation import Array, Record

# A sum of squares below these tolerances is the rounding error of a constant.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-9, 1e-6
MIN_DEGREES_OF_FREEDOM = 2


class ScatterSums(Record):
    """One scatter matrix per feature. Its terms are the covariates, the label and the feature.

    Attributes:
        products: The upper triangle, centred within strata, of shape [term pair, feature].
        subject_counts: Shape [label, feature].
        stratum_counts: The number of non-empty strata, of shape [feature].
    """

    products: Array
    subject_counts: Annotated[Array, Field(alias="subjects")]
    stratum_counts: Annotated[Array, Field(alias="strata")]


class LabelEffect(NamedTuple):
    """The label's effect. Each field has shape [feature], with NaN where it is not estimable.

    Attributes:
        difference: The label's regression coefficient.
        cohens_d: `difference` divided by the residual standard deviation.
        information: The label's sum of squares after adjusting for the covariates.
        degrees_of_freedom: The residual degrees of freedom, df.
    """

    difference: FloatArray
    cohens_d: FloatArray
    information: FloatArray
    degrees_of_freedom: FloatArray

    @property
    def t_statistic(self) -> FloatArray:
        return self.cohens_d * np.sqrt(self.information)

    @property
    def p_value(self) -> FloatArray:
        return np.asarray(2 * stdtr(self.degrees_of_freedom, -np.abs(self.t_statistic)))

    @property
    def variance(self) -> FloatArray:
        """The sampling variance of `cohens_d`."""
        return 1 / self.information + self.cohens_d**2 / (2 * self.degrees_of_freedom)

    @property
    def margin(self) -> FloatArray:
        """The half-width of the 95% interval of `cohens_d`."""
        unique_degrees, inverse = np.unique(self.degrees_of_freedom, return_inverse=True)
        return np.asarray(stdtrit(unique_degrees, 0.975)[inverse] * np.sqrt(self.variance))

    def apply_hedges_correction(self) -> LabelEffect:
        """Replace d by Hedges' g = (1 − 3 / (4·df − 1)) · d, which matters at a small site."""
        factor = 1 - 3 / (4 * self.degrees_of_freedom - 1)
        return self._replace(cohens_d=factor * self.cohens_d)


def compute_scatter_sums(
    design: FloatArray, values: FloatArray, strata: NDArray[np.integer]
) -> ScatterSums:
    """Compute [X y]ᵀ[X y] for each feature y, with all columns centred within strata.

    Args:
        design: X, of shape [subject, term]. Its last column is the label.
        values: Shape [subject, feature]. Non-finite values are missing.
        strata: Shape [subject].
    """
    term_count, feature_count = design.shape[1], values.shape[1]
    rows, columns = np.triu_indices(term_count + 1)
    design_mask = columns < term_count
    first, second = rows[design_mask], columns[design_mask]
    sums = ScatterSums(
        products=np.zeros((len(rows), feature_count)),
        subject_counts=np.zeros((2, feature_count)),
        stratum_counts=np.zeros(feature_count),
    )
    for stratum in np.unique(strata):
        x, (y, observed) = design[strata == stratum], centre_columns(values[strata == stratum])
        counts = np.stack([1 - x[:, -1], x[:, -1]]) @ observed
        totals, size = x.T @ observed, counts.sum(0)
        means = totals / np.maximum(size, 1)
        sums.products[design_mask] += (x[:, first] * x[:, second]).T @ observed
        sums.products[design_mask] -= totals[first] * means[second]
        sums.products[~design_mask] += np.vstack([x.T @ y, np.einsum("nf,nf->f", y, y)])
        sums.subject_counts[:] += counts
        sums.stratum_counts[:] += size > 0
    return sums


def centre_columns(values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Subtract the column means from a [subject, feature] array, ignoring non-finite values.

    Returns:
        The centred values, zero where missing, and a 0/1 indicator of the observed values.
    """
    observed_mask = np.isfinite(values)
    centred = np.where(observed_mask, values, 0).astype(float)
    centred -= centred.sum(0) / np.maximum(observed_mask.sum(0), 1)
    centred *= observed_mask
    return centred, observed_mask.astype(float)


def estimate_label_effect(sums: ScatterSums, min_group_size: float) -> LabelEffect:
    """Estimate the label's effect, eliminating the covariates from the scatter matrix S in turn.

        difference = S[label, feature] / S[label, label],    d = difference / √(RSS / df)

    A constant or collinear covariate is dropped. A feature's result is NaN if either label has
    fewer than `min_group_size` subjects.
    """
    scatter = _unpack_scatter_matrices(sums)
    tolerances = RELATIVE_TOLERANCE * np.einsum("ttf->tf", scatter) + ABSOLUTE_TOLERANCE
    df = sums.subject_counts.sum(0) - sums.stratum_counts - 1
    for tolerance in tolerances[:-2]:
        varying_mask = scatter[0, 0] > tolerance
        slopes = scatter[0, 1:] / np.where(varying_mask, scatter[0, 0], np.inf)
        scatter = scatter[1:, 1:] - scatter[1:, :1] * slopes
        df = df - varying_mask
    (information, cross_product), (_, sum_of_squares) = scatter
    difference = cross_product / np.where(information > tolerances[-2], information, np.nan)
    rss = sum_of_squares - difference * cross_product
    estimable_mask = (rss > tolerances[-1]) & (df >= MIN_DEGREES_OF_FREEDOM)
    estimable_mask &= sums.subject_counts.min(0) >= min_group_size
    difference, rss, information, df = (
        np.where(estimable_mask, values, np.nan) for values in (difference, rss, information, df)
    )
    return LabelEffect(difference, difference / np.sqrt(rss / df), information, df)


def find_varying_covariates(sums: ScatterSums) -> NDArray[np.bool_]:
    """Return a [covariate] mask of those that vary within strata for at least one feature."""
    return np.asarray(
        np.einsum("ttf->tf", _unpack_scatter_matrices(sums))[:-2].max(1) > ABSOLUTE_TOLERANCE
    )


def _unpack_scatter_matrices(sums: ScatterSums) -> FloatArray:
    """Return the symmetric matrices, of shape [term, term, feature]."""
    term_count = int(np.sqrt(2 * len(sums.products)))
    rows, columns = np.triu_indices(term_count)
    scatter = np.empty((term_count, term_count, sums.products.shape[1]))
    scatter[rows, columns] = scatter[columns, rows] = sums.products
    return scatter
