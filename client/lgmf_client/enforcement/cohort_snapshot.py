"""The subjects with whom a study began at a site. Only a withdrawal may change them."""

import hashlib
from pathlib import Path
from typing import Self

from lgmf_client.dataset import LocalDataset
from lgmf_client.enforcement.participation import ParticipationRecord
from lgmf_core.cohort.problems import format_items
from lgmf_core.features.splits import encode_splits
from lgmf_core.protocol.plan import Plan
from lgmf_core.support.errors import LgmfError
from lgmf_core.support.serialisation import StoredFile

SNAPSHOT_DIRECTORY = "cohorts"


class CohortSnapshot(StoredFile):
    """One study's subjects at this site. No field is sent to the coordinator.

    Attributes:
        listing_digest: The SHA-256 of the identifiers in the site's public count.
        subjects: By participant ID, the digest of the subject's data and their `encode_splits`.
    """

    description = "a study's list of subjects"

    listing_digest: str
    subjects: dict[str, tuple[str, str]]

    @classmethod
    def from_dataset(cls, dataset: LocalDataset, plan: Plan) -> Self:
        # Under DP a subject's split depends on no other subject, so it need not be stored.
        folds = () if plan.study.private else plan.folds
        splits = encode_splits(dataset.get_subjects(plan), plan.study, folds)
        return cls(
            listing_digest=_compute_listing_digest(dataset),
            subjects={
                key: (digest, splits[key]) for key, digest in dataset.subject_digests.items()
            },
        )

    def list_changes(self, dataset: LocalDataset) -> list[str]:
        """Return the subjects who were added, changed, or removed other than by withdrawal."""
        recorded = {key: digest for key, (digest, _) in self.subjects.items()}
        differing_ids = {key for key, _ in recorded.items() ^ dataset.subject_digests.items()}
        changes = sorted(differing_ids - dataset.withdrawn_ids)
        is_same_listing = self.listing_digest == _compute_listing_digest(dataset)
        return changes or ([] if is_same_listing else ["the list of participants"])


def bind_study_data(
    state_directory: Path, plan: Plan, dataset: LocalDataset
) -> ParticipationRecord:
    """Load every subject, check them against the study's start, and restore their splits.

    Raises:
        LgmfError: The data has changed since the study began, other than by a withdrawal.
    """
    data_digest = dataset.compute_digest(plan)
    record = ParticipationRecord.load_or_create(state_directory, plan, data_digest)
    path = state_directory / SNAPSHOT_DIRECTORY / f"{plan.id[:12]}.json"
    if path.exists():
        snapshot = CohortSnapshot.read(path)
        changes = snapshot.list_changes(dataset)
    else:
        # A study of version 0.2 has only `data_digest`, which no longer matches after a withdrawal.
        # It can continue under DP, where a withdrawal changes no other subject's split.
        is_valid = record.data_digest == data_digest or (
            plan.study.private and dataset.withdrawn_ids
        )
        snapshot = CohortSnapshot.from_dataset(dataset, plan)
        changes = [] if is_valid else ["its files"]
        if is_valid:
            snapshot.write(path)
    if changes:
        raise LgmfError(
            f"The site's data has changed since the study {plan.study.name!r} began "
            f"({format_items(changes)}), so resuming could test the model on its training "
            "subjects. Restore the files and site.yaml and join again, or ask the coordinator to "
            "start a new study with `lgmf-server run --new`. To remove a person, list them under "
            "`withdrawn` in site.yaml, and keep them there."
        )
    if not plan.study.private:
        dataset.pin_splits(plan, {key: splits for key, (_, splits) in snapshot.subjects.items()})
    return record


def _compute_listing_digest(dataset: LocalDataset) -> str:
    return hashlib.sha256(repr(sorted(dataset.listed_ids.items())).encode()).hexdigest()
