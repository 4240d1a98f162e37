"""Relate the test subjects' predicted probabilities to a severity scale, from sums within bands."""

import numpy as np

from lgmf_core.protocol.messages import SeverityQuery
from lgmf_core.protocol.plan import StageConfig
from lgmf_core.stats.histograms import Bins, FloatArray
from lgmf_server.aggregation.aggregator import Aggregator
from lgmf_server.analyses.interpretation.findings import ScoreBySeverity, SeverityGroup

# The centres of each class's bands, in standard deviations from its mean severity.
BAND_CENTRES = np.array([-1.2, -0.4, 0.4, 1.2])


def compute_score_by_severity(
    aggregator: Aggregator, stage_config: StageConfig, column: str
) -> ScoreBySeverity | None:
    """Compute each class's correlation with severity, and its mean probability in each band.

    Returns:
        None if neither class has `privacy.smallest_group` test subjects with a value in `column`.
    """
    study = stage_config.plan.study
    min_group_size = study.privacy.smallest_group
    class_names = study.task.negative_name, study.task.positive_name

    def query_products(label: str, centres: FloatArray) -> FloatArray:
        query = SeverityQuery(bins=Bins(centres=centres))
        return aggregator.aggregate_query(label, stage_config, query).values

    correlations, centres = {}, []
    for name, [products] in zip(class_names, query_products("severity", np.zeros(1)), strict=True):
        if products[0, 0] >= min_group_size:
            mean, covariance = _compute_mean_and_covariance(products)
            stds = np.sqrt(covariance.diagonal().clip(min=0))
            centres.append(mean[0] + stds[0] * BAND_CENTRES)
            if stds.min() > 1e-6:
                correlations[name] = float(covariance[0, 1] / stds.prod())
    if not centres:
        return None
    groups = []
    for label, bands in enumerate(query_products("severity bands", np.unique(centres))):
        for products in bands[bands[:, 0, 0] >= min_group_size]:
            count = round(products[0, 0])
            mean, covariance = _compute_mean_and_covariance(products)
            standard_error = float(np.sqrt(max(covariance[1, 1], 0) / (count - 1)))
            groups.append(
                SeverityGroup(label, count, float(mean[0]), float(mean[1]), standard_error)
            )
    return ScoreBySeverity(column, correlations, groups)


def _compute_mean_and_covariance(products: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the moments of (severity, probability) from Σ xxᵀ, x = (1, severity, probability)."""
    mean = products[0, 1:] / products[0, 0]
    return mean, products[1:, 1:] / products[0, 0] - np.outer(mean, mean)
