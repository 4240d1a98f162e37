"""ComBat (Johnson et al. 2007) from aggregated sums, so that no site's table is ever pooled.

For a subject in batch b, with covariates x, each feature follows

    y = mean + (x − covariate_mean) · slopes + scale · (γ_b + δ_b · ε),    ε ~ N(0, 1)

A batch's intercept drops out once its covariates X and features Y are centred, so sums of XᵀX, XᵀY
and Y² give the pooled regression. The empirical Bayes step then needs only the batch itself.
A feature that some subjects lack needs its own XᵀX, over the subjects who have it.
"""

from typing import Annotated, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from lgmf_core.support.serialisation import Array, Record

MIN_BATCH_SCANS = 5
EMPIRICAL_BAYES_STEPS = 12
# Below this ratio of standard deviation to mean, a feature varies only by float32 rounding.
MIN_RELATIVE_STD = 1e-6
CHUNK_ENTRIES = 2**18
# With fewer observed values for each coefficient, a partly missing feature gets no slopes.
MIN_COUNT_PER_COEFFICIENT = 3


class CombatSums(Record):
    """One block's sufficient statistics, summed over batches. X and Y are centred per batch."""

    count: Array  # [feature]
    total: Array  # [feature], before centring
    sum_of_squares: Annotated[Array, Field(alias="squares")]  # [feature]: Σ Y²
    cross_products: Annotated[Array, Field(alias="cross")]  # [covariate, feature]: XᵀY
    gram: Array  # [covariate, covariate]: XᵀX
    covariate_count: Array  # [covariate]
    covariate_total: Array  # [covariate], before centring


class PartialFeatures(Record):
    """The features of one block that some subjects lack, and the covariates that vary."""

    feature_indices: Array
    covariate_indices: Array
    covariate_mean: Array  # One for each of `covariate_indices`.


class PartialFeatureSums(Record):
    """Sums over the subjects who have each of the `PartialFeatures`."""

    count: Array  # [feature]
    gram: Array  # [covariate pair, feature]: the upper triangle of XᵀX, centred per batch
    deviation_total: Array  # [covariate, feature]: Σ (x − covariate_mean)


class CombatParameters(Record):
    """The pooled regression of one block. `scale` is zero for a constant feature."""

    mean: Array  # [feature]
    scale: Array  # [feature]: the residual standard deviation
    slopes: Array  # [covariate, feature]
    covariate_mean: Array  # [covariate]


class BatchEffect(NamedTuple):
    """A batch's offset γ* and scale δ* in standardised units, each of shape [feature]."""

    offset: Tensor
    scale: Tensor


def compute_combat_sums(features: Tensor, covariates: Tensor, batches: list[Tensor]) -> CombatSums:
    """Compute a site's sufficient statistics. Missing (NaN) values contribute nothing.

    Args:
        features: Y, of shape [subject, feature].
        covariates: X, of shape [subject, covariate].
        batches: The row indices of each batch.
    """
    batch_sums, observed_mask = [], ~features.isnan().all(1)
    for batch in batches or [torch.arange(0)]:
        rows = batch[observed_mask[batch]]
        x = covariates[rows].double()
        covariate_count, covariate_total, centred_x = _centre_columns(x)
        chunk_sums = []
        for chunk in _split_columns(features):
            count, total, centred_y = _centre_columns(chunk[rows].double())
            chunk_sums.append((count, total, centred_y.square().sum(0), centred_x.T @ centred_y))
        count, total, sum_of_squares, cross_products = (
            torch.cat(parts, -1) for parts in zip(*chunk_sums, strict=True)
        )
        batch_sums.append(
            {
                "count": count,
                "total": total,
                "sum_of_squares": sum_of_squares,
                "cross_products": cross_products,
                "gram": centred_x.T @ centred_x,
                "covariate_count": covariate_count,
                "covariate_total": covariate_total,
            }
        )
    return CombatSums.model_validate(
        {name: np.sum([sums[name].numpy() for sums in batch_sums], 0) for name in batch_sums[0]}
    )


def find_partial_features(sums: CombatSums) -> PartialFeatures | None:
    """Return the features that some subjects lack, or None if `sums.gram` fits every feature."""
    subject_count = max(sums.count.max(), sums.covariate_count.max())
    feature_indices = np.flatnonzero((sums.count > 0.5) & (sums.count < subject_count - 0.5))
    covariate_indices = np.flatnonzero(sums.gram.diagonal() > _compute_tolerance(sums))
    if not feature_indices.size or not covariate_indices.size:
        return None
    return PartialFeatures(
        feature_indices=feature_indices,
        covariate_indices=covariate_indices,
        covariate_mean=_compute_covariate_mean(sums)[covariate_indices],
    )


def compute_partial_sums(
    features: Tensor, covariates: Tensor, batches: list[Tensor], partial: PartialFeatures
) -> PartialFeatureSums:
    """Sum the covariates of the subjects who have each feature of `partial`.

    The first three arguments are those of `compute_combat_sums`.
    """
    missing_mask = features.isnan()
    has_block = ~missing_mask.all(1)
    missing_mask = missing_mask[:, torch.tensor(partial.feature_indices)]
    covariates = covariates[:, torch.tensor(partial.covariate_indices)].double()
    deviations = (covariates - torch.tensor(partial.covariate_mean)).nan_to_num()
    first, second = torch.triu_indices(covariates.shape[1], covariates.shape[1])
    gram = covariates.new_zeros(len(first), missing_mask.shape[1])
    deviation_total = covariates.new_zeros(covariates.shape[1], missing_mask.shape[1])
    count = covariates.new_zeros(missing_mask.shape[1])
    for batch in batches:
        rows = batch[has_block[batch]]
        _, _, x = _centre_columns(covariates[rows])
        start = 0
        for chunk in _split_columns(missing_mask):
            observed, columns = (~chunk[rows]).double(), slice(start, start + chunk.shape[1])
            totals, batch_count = x.T @ observed, observed.sum(0)
            count[columns] += batch_count
            gram[:, columns] += (x[:, first] * x[:, second]).T @ observed
            gram[:, columns] -= totals[first] * totals[second] / batch_count.clamp(min=1)
            deviation_total[:, columns] += deviations[rows].T @ observed
            start = columns.stop
    return PartialFeatureSums(
        count=count.numpy(), gram=gram.numpy(), deviation_total=deviation_total.numpy()
    )


def fit_pooled_regression(
    sums: CombatSums,
    partial_sums: PartialFeatureSums | None = None,
    *,
    shrunk_index: int | None = None,
) -> CombatParameters:
    """Solve slopes = (XᵀX)⁺ XᵀY and scale = √(RSS / count) from the sums over all sites.

    Args:
        sums: The sufficient statistics of the features that every subject has.
        partial_sums: Those of `find_partial_features(sums)`. Without them, the slopes of a
            partly missing feature are biased towards zero.
        shrunk_index: The covariate whose slopes get James-Stein shrinkage, if any.
    """
    count = np.maximum(sums.count, 1)
    mean, inverse = sums.total / count, np.linalg.pinv(sums.gram, 1e-10, hermitian=True)
    slopes = inverse @ sums.cross_products
    slope_variances = np.repeat(inverse.diagonal()[:, None], len(count), 1)  # Per unit of scale².
    if partial_sums and (partial := find_partial_features(sums)):
        columns = partial.feature_indices
        cells = np.ix_(partial.covariate_indices, columns)
        inverses = _invert_partial_grams(partial_sums, count[columns], _compute_tolerance(sums))
        slopes[cells] = np.einsum("fij,jf->if", inverses, sums.cross_products[cells])
        slope_variances[cells] = np.einsum("fii->if", inverses)
        # `mean` is defined at `covariate_mean`, from which these subjects' covariates can differ.
        deviations = partial_sums.deviation_total / np.maximum(partial_sums.count, 1)
        mean[columns] -= (slopes[cells] * deviations).sum(0)
    rss = np.maximum(sums.sum_of_squares - (slopes * sums.cross_products).sum(0), 0)
    scale = np.sqrt(rss / count)
    scale[scale <= MIN_RELATIVE_STD * np.abs(mean)] = 0
    if shrunk_index is not None:
        standard_errors = scale * np.sqrt(slope_variances[shrunk_index].clip(0))
        slopes[shrunk_index] *= _compute_shrinkage(slopes[shrunk_index], standard_errors)
    return CombatParameters(
        mean=mean.astype(np.float32),
        scale=scale.astype(np.float32),
        slopes=slopes.astype(np.float32),
        covariate_mean=_compute_covariate_mean(sums),
    )


def standardise_features(
    features: Tensor, parameters: CombatParameters, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Compute z = (features − mean) / scale, in `out` if it is given.

    Returns:
        The z-scores, of shape [subject, feature] and NaN where a feature is missing or constant,
        and slopes / scale, of shape [covariate, feature].
    """
    mean, scale, slopes = map(
        features.new_tensor, (parameters.mean, parameters.scale, parameters.slopes)
    )
    scale = scale.where(scale > 0, torch.nan)
    return torch.sub(features, mean, out=out).div_(scale), (slopes / scale).nan_to_num()


def estimate_batch_effect(residuals: Tensor) -> BatchEffect:
    """Estimate one batch's γ* and δ* by empirical Bayes, with priors fitted across features.

    Args:
        residuals: Standardised residuals of shape [subject, feature]. A feature with fewer than
            `MIN_BATCH_SCANS` observed values gets γ* = 0 and δ* = 1.
    """
    effect = BatchEffect(
        residuals.new_zeros(residuals.shape[1]), residuals.new_ones(residuals.shape[1])
    )
    chunks = map(_centre_columns, _split_columns(residuals))
    chunk_sums = [(count, total, centred.square_().sum(0)) for count, total, centred in chunks]
    count, total, squares = map(torch.cat, zip(*chunk_sums, strict=True))
    estimable_mask = count >= MIN_BATCH_SCANS
    if not estimable_mask.any():
        return effect
    count, total, squares = (sums[estimable_mask].double() for sums in (count, total, squares))
    raw_offset = total / count
    offset, variance = raw_offset, squares / (count - 1)

    if len(offset) > 1:  # A single feature cannot provide a prior.
        offset, variance = _compute_posterior(raw_offset, squares, count)
    effect.offset[estimable_mask] = offset.to(residuals)
    effect.scale[estimable_mask] = variance.clamp(min=1e-6).sqrt().to(residuals)
    return effect


def _compute_covariate_mean(sums: CombatSums) -> Array:
    return np.asarray(sums.covariate_total / np.maximum(sums.covariate_count, 1))


def _compute_tolerance(sums: CombatSums) -> float:
    """Return the sum of squares below which a covariate varies only by rounding."""
    return 1e-10 * float(sums.gram.max())


def _invert_partial_grams(
    sums: PartialFeatureSums, observation_counts: Array, tolerance: float
) -> Array:
    """Return each feature's (XᵀX)⁺, as [feature, covariate, covariate]."""
    covariate_count = len(sums.deviation_total)
    first, second = np.triu_indices(covariate_count)
    grams = np.zeros((len(observation_counts), covariate_count, covariate_count))
    # The counts differ only if a site was absent from one of the two aggregations.
    triangles = sums.gram * observation_counts / np.maximum(sums.count, 1)
    grams[:, first, second] = grams[:, second, first] = triangles.T
    grams[sums.count.round() < MIN_COUNT_PER_COEFFICIENT * (covariate_count + 1)] = 0
    inverses: Tensor = torch.linalg.pinv(torch.from_numpy(grams), atol=tolerance, hermitian=True)
    return inverses.numpy()


def _compute_shrinkage(slopes: Array, standard_errors: Array) -> float:
    """Return the James-Stein factor max(1 − F / Σ t², 0), over the F estimable slopes."""
    estimable_mask = standard_errors > 0
    squared_norm = np.square(slopes[estimable_mask] / standard_errors[estimable_mask]).sum()
    return float(max(1 - estimable_mask.sum() / squared_norm, 0)) if squared_norm else 0.0


def _split_columns(features: Tensor) -> tuple[Tensor, ...]:
    """Split the columns into chunks that fit in the CPU cache, however large the atlas."""
    return torch.split(features, CHUNK_ENTRIES // (len(features) + 1) + 1, 1)


def _centre_columns(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each column's count and total, and the centred values with zeros for NaN."""
    count = (0 * values).add_(1).nansum(0)  # Much faster than counting booleans.
    total = values.nansum(0)
    return count, total, (values - total / count).nan_to_num_()


def _compute_posterior(
    raw_offset: Tensor, squares: Tensor, observation_counts: Tensor
) -> tuple[Tensor, Tensor]:
    """Iterate the posterior means of γ and δ² to their fixed point."""
    variance = raw_variance = squares / (observation_counts - 1)
    # A normal prior on offsets and an inverse gamma prior on variances, by the method of moments.
    prior_mean, prior_variance = raw_offset.mean(), raw_offset.var()
    shape = 2 + raw_variance.mean().square() / raw_variance.var().clamp(min=1e-12)
    rate = raw_variance.mean() * (shape - 1)
    data_weight, deviation = observation_counts * prior_variance, raw_offset - prior_mean
    denominator = observation_counts / 2 + shape - 1
    min_variance = (rate + squares / 2) / denominator
    deviation_term = observation_counts * deviation.square() / 2 / denominator
    for _ in range(EMPIRICAL_BAYES_STEPS):
        shrinkage = variance / (data_weight + variance).clamp_(min=1e-12)
        variance = min_variance.addcmul(deviation_term, shrinkage.square())
    return raw_offset - shrinkage * deviation, variance
