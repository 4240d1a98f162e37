"""Check that test cases did not train a model, against the fingerprints that its sites kept."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from lgmf_core.cohort.fingerprints import FingerprintIndex, compute_fingerprints
from lgmf_core.cohort.problems import format_count, format_items
from lgmf_core.cohort.site_data import SiteData
from lgmf_core.cohort.training_fingerprints import FINGERPRINTS_NAME, TrainingFingerprints
from lgmf_core.support.errors import LgmfError
from lgmf_core.trained import TrainedModel, compute_model_digest


@dataclass(frozen=True)
class OverlapCheck:
    """The extent of a check that found no training subject among the test cases.

    Attributes:
        scan_count: The number of training scans that the cases were compared with.
        erased_count: The number of training subjects of `checked_sites` without a fingerprint.
    """

    scan_count: int
    erased_count: int
    checked_sites: list[str]
    unchecked_sites: list[str]

    @property
    def summary(self) -> str:
        """What was checked, and what was not."""
        if not self.scan_count:
            return (
                "Whether these subjects trained the model was not checked, because no "
                "fingerprints of its training scans could be compared with theirs. If any did, "
                "these figures are too high."
            )
        text = (
            f"None of these scans matches the {format_count(self.scan_count, 'training scan')} of "
            f"{format_items(self.checked_sites)}."
        )
        if self.unchecked_sites:
            text += f" Those of {format_items(self.unchecked_sites)} were not checked."
        if self.erased_count:
            text += f" {format_count(self.erased_count, 'erased scan')} could not be checked."
        return text


def read_training_fingerprints(model: TrainedModel, directory: Path) -> list[TrainingFingerprints]:
    """Read the fingerprints of `model` in a site's or a simulation's results directory."""
    paths = [*directory.glob(FINGERPRINTS_NAME), *directory.glob(f"sites/*/{FINGERPRINTS_NAME}")]
    digest, records = compute_model_digest(model), map(TrainingFingerprints.read, sorted(paths))
    return [record for record in records if record.model_digest == digest]


def check_training_overlap(
    model: TrainedModel,
    cases: SiteData,
    test_ids: Iterable[str],
    records: list[TrainingFingerprints],
) -> OverlapCheck:
    """Compare the scans of `test_ids` with the training scans in `records`.

    Raises:
        LgmfError: If any of them trained `model`.
    """
    all_fingerprints = compute_fingerprints(cases, next(iter(model.layout.atlases)))
    fingerprints = {participant_id: all_fingerprints[participant_id] for participant_id in test_ids}
    training = {
        (record.site, participant_id): fingerprint
        for record in records
        for participant_id, fingerprint in record.decode_fingerprints().items()
    }
    index = FingerprintIndex(training)
    matches = [
        f"{participant_id} is {training_id} of {site}"
        for participant_id, fingerprint in fingerprints.items()
        for site, training_id in index.find_matches(fingerprint)[:1]
    ]
    if matches:
        raise LgmfError(
            f"{cases.name}: {len(matches)} of the {len(fingerprints)} diagnosed cases trained this "
            f"model, so they cannot test it: {format_items(matches)}. Remove them, or list them "
            "under `exclude` in site.yaml. The study's own test of a site is site.html in its "
            "results directory."
        )
    # A matrix of very few regions has an empty fingerprint, which matches nothing.
    is_comparable = any(
        all(len(fingerprint[kind]) for fingerprint in (*fingerprints.values(), *training.values()))
        for kind in (0, 1)
    )
    checked_sites = sorted({record.site for record in records})
    return OverlapCheck(
        scan_count=len(training) * is_comparable,
        erased_count=sum(record.erased_count for record in records),
        checked_sites=checked_sites,
        unchecked_sites=sorted({*model.layout.sites} - {*checked_sites, model.fold.test_site}),
    )
