"""The noise of one aggregate, which each site adds and the coordinator verifies."""

from typing import Any

from lgmf_core.privacy.accounting import compute_noise_std
from lgmf_core.privacy.prototypes import compute_release_std
from lgmf_core.protocol.messages import AggregateQuery, PrototypeQuery
from lgmf_core.study import Study


def compute_required_noise_std(
    study: Study, query: AggregateQuery[Any], mu_squared: float | None
) -> float:
    """Return the σ that the total of `query` needs. Prototypes are noised without DP too."""
    min_noise_std = compute_release_std(study.library) if isinstance(query, PrototypeQuery) else 0.0
    if not (study.private and query.sensitivity and mu_squared):
        return min_noise_std
    return max(compute_noise_std(query.sensitivity, mu_squared), min_noise_std)
