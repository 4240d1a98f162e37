"""Check, before a study without DP begins, that no scan is at two sites.

The sites' Bloom filters are added by secure aggregation. Each site is then told which buckets more
than one site has set, and counts its scans whose hashes mostly fall in them. No identifier leaves a
site, and the total does not show which hashes belong to one scan or to one site.
"""

from typing import Literal

import numpy as np
from scipy.special import bdtrc

from lgmf_core.cohort.fingerprints import HASH_COUNT
from lgmf_core.cohort.problems import format_items
from lgmf_core.protocol.messages import (
    MAX_FILTER_BUCKETS,
    ScanFilter,
    ScanFilterQuery,
    SharedScanCountQuery,
)
from lgmf_core.protocol.plan import Plan, StageConfig
from lgmf_core.protocol.study_scope import compares_sites
from lgmf_core.support.errors import LgmfError
from lgmf_server.aggregation.aggregator import Aggregator
from lgmf_server.aggregation.planning import ValidatedPlan

BUCKETS_PER_HASH = 8
FALSE_POSITIVE_RATE = 1e-7  # For the whole study.


def check_shared_scans(
    aggregator: Aggregator, proposal: Plan, validated_plan: ValidatedPlan
) -> None:
    """Raise `LgmfError` if two sites have a labelled subject with the same scan.

    A private study is not checked: one subject sets many buckets, so the noise would hide them all.
    """
    if not compares_sites(proposal.privacy_mode) or proposal.site_count < 2:
        return
    plan = validated_plan.plan
    atlas, subject_count = next(iter(plan.layout.atlases)), sum(plan.subject_counts)
    matrix_site_count = sum(
        atlas in site.connectivity_only for site in validated_plan.sites.values()
    )
    sources: dict[Literal["series", "connectivity"], bool] = {
        "series": proposal.site_count - matrix_site_count >= 2,
        "connectivity": matrix_site_count > 0,
    }
    bucket_count = min(BUCKETS_PER_HASH * HASH_COUNT * subject_count, MAX_FILTER_BUCKETS)
    counts = np.zeros(proposal.site_count)
    for source in filter(sources.__getitem__, sources):
        scan_filter = ScanFilter(atlas=atlas, source=source, bucket_count=bucket_count)
        shared_counts = _count_shared_scans(aggregator, proposal, scan_filter, subject_count)
        counts = np.maximum(counts, shared_counts)
    if counts.any():
        locations = [
            f"{count:.0f} at {name}"
            for name, count in zip(proposal.site_names, counts, strict=True)
            if count
        ]
        raise LgmfError(
            f"Some scans are at more than one site ({format_items(locations, 10)}), so a subject "
            "could both train and test the model. Each site's log names its subjects. Keep each at "
            "one site, list them under `exclude` in the other's site.yaml, and run the study again."
        )


def _count_shared_scans(
    aggregator: Aggregator, proposal: Plan, scan_filter: ScanFilter, subject_count: int
) -> np.ndarray:
    stage_config, suffix = StageConfig(plan=proposal), f"{scan_filter.source} of {proposal.run_id}"
    site_counts = aggregator.aggregate_query(
        f"scan filter, {suffix}", stage_config, ScanFilterQuery(scan_filter=scan_filter)
    ).values
    # Each hash of a unique scan falls in a bucket of another site with at most this probability.
    occupancy = np.count_nonzero(site_counts) / len(site_counts)
    tail_probabilities = bdtrc(np.arange(HASH_COUNT), HASH_COUNT, occupancy)  # P(X > k)
    query = SharedScanCountQuery(
        scan_filter=scan_filter,
        shared_buckets=np.flatnonzero(site_counts > 1).astype(np.int32),
        min_shared_hashes=1 + int((tail_probabilities * subject_count > FALSE_POSITIVE_RATE).sum()),
    )
    return aggregator.aggregate_query(f"shared scans, {suffix}", stage_config, query).values
