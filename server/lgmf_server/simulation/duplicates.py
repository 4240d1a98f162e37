"""Compare the scans of simulated sites directly, which is possible in either privacy mode."""

from collections.abc import Iterable

from lgmf_client.dataset import LocalDataset
from lgmf_client.handlers.duplicates import list_labelled_ids
from lgmf_core.cohort.fingerprints import FingerprintIndex, compute_fingerprints
from lgmf_core.cohort.problems import format_count, format_items
from lgmf_core.support.errors import LgmfError
from lgmf_server.aggregation.planning import ValidatedPlan


def require_distinct_scans(datasets: Iterable[LocalDataset], validated_plan: ValidatedPlan) -> None:
    """Raise `LgmfError` if two sites have a labelled subject with the same scan."""
    plan, fingerprints = validated_plan.plan, {}
    for name, site in (item for dataset in datasets for item in dataset.load_sites().items()):
        site_fingerprints = compute_fingerprints(site, next(iter(plan.layout.atlases)))
        for participant_id in list_labelled_ids(site, plan.study):
            fingerprints[name, participant_id] = site_fingerprints[participant_id]
    index = FingerprintIndex(fingerprints)
    pairs = [
        (first, second)
        for first, fingerprint in fingerprints.items()
        for second in index.find_matches(fingerprint)
        if first[0] < second[0]
    ]
    if pairs:
        descriptions = (f"{'/'.join(first)} = {'/'.join(second)}" for first, second in pairs)
        raise LgmfError(
            f"Two sites have the same scan, in {format_count(len(pairs), 'pair')} of subjects, so "
            f"a subject could both train and test the model: {format_items(descriptions, 100)}. "
            "List one of each pair under `exclude` in its site.yaml."
        )
