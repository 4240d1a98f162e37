"""Handlers that find scans which another site also holds. Only a study without DP may send them."""

import logging

import numpy as np
from numpy.typing import NDArray

from lgmf_client.handlers.context import QueryContext, handle_query
from lgmf_core.cohort.fingerprints import compute_fingerprints
from lgmf_core.cohort.site_data import SiteData
from lgmf_core.features.subjects import build_value_mask
from lgmf_core.protocol import messages
from lgmf_core.protocol.messages import AggregateResult
from lgmf_core.study import Study

log = logging.getLogger(__name__)


@handle_query.register
def handle_scan_filter(query: messages.ScanFilterQuery, context: QueryContext) -> AggregateResult:
    """Return the Bloom filter of the local scans' hashes, as zeros and ones: [bucket]."""
    bits = np.zeros(query.scan_filter.bucket_count)
    for buckets in _compute_buckets(query.scan_filter, context).values():
        bits[buckets] = 1
    return AggregateResult(values=bits)


@handle_query.register
def handle_shared_scan_count(
    query: messages.SharedScanCountQuery, context: QueryContext
) -> AggregateResult:
    """Count and log the scans with enough hashes in `query.shared_buckets`: [site]."""
    is_shared = np.zeros(query.scan_filter.bucket_count, dtype=bool)
    is_shared[query.shared_buckets] = True
    shared_ids = [
        participant_id
        for (_, participant_id), buckets in _compute_buckets(query.scan_filter, context).items()
        if is_shared[buckets].sum() >= query.min_shared_hashes
    ]
    if shared_ids:
        log.warning(
            "Another site also has the scans of %s. One of the two sites must list these subjects "
            "under `exclude` in its site.yaml.",
            ", ".join(shared_ids),
        )
    is_local = np.isin(context.plan.site_names, context.dataset.site_names)
    return AggregateResult(values=is_local * float(len(shared_ids)))


def list_labelled_ids(site: SiteData, study: Study) -> list[str]:
    """Return the subjects who have a label of the study's task. No others train or test a model."""
    table, task = site.participants, study.task
    values = [value for class_values in task.class_labels for value in class_values]
    masks = [build_value_mask(table, task.column, value) for value in values]
    return list(table.index[np.any(masks, 0)])


def _compute_buckets(
    scan_filter: messages.ScanFilter, context: QueryContext
) -> dict[tuple[str, str], NDArray[np.uint32]]:
    buckets = {}
    for name, site in context.dataset.load_sites().items():
        fingerprints = compute_fingerprints(site, scan_filter.atlas)
        for participant_id in list_labelled_ids(site, context.study):
            hashes = getattr(fingerprints[participant_id], scan_filter.source)
            buckets[name, participant_id] = hashes % scan_filter.bucket_count
    return buckets
