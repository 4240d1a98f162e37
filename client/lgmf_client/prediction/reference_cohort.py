"""A hospital's past cases, and the role of each in a patient's score."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lgmf_core.cohort.identifiers import get_subject_key
from lgmf_core.cohort.problems import format_count
from lgmf_core.cohort.site_data import SiteData
from lgmf_core.features.combat import MIN_BATCH_SCANS
from lgmf_core.features.splits import split_subjects
from lgmf_core.features.subjects import Column, Mask, Subjects
from lgmf_core.support.errors import LgmfError
from lgmf_core.trained import TrainedModel


class ReferenceCohort:
    """Past cases with their roles. At a site of the study, these are the roles of the training run.

    Attributes:
        usable_mask: The cases that the study's settings do not exclude.
        trained_mask: The cases on which the model was trained.
    """

    def __init__(self, model: TrainedModel, cases: Subjects, site: str) -> None:
        self.cases, self.site, self.is_study_site = cases, site, site in model.layout.sites
        self._needs_calibration = model.study.harmonisation.combat and not model.study.private
        self._batches = np.array(cases.table[Column.BATCH], dtype=str)
        self.usable_mask: Mask = ~np.array(cases.table[Column.EXCLUDED], dtype=bool)
        self._training_mask = self._preferred_mask = cases.labelled_mask
        if self.is_study_site:
            split = split_subjects(cases, model.study, model.fold)
            self._training_mask, self._preferred_mask = split.training_mask, split.calibration_mask
        self.trained_mask: Mask = self._training_mask & self.is_study_site
        self._rows_by_key: dict[object, list[int]] = {}
        for row, keys in enumerate(_get_identity_keys(cases)):
            for key in keys:
                self._rows_by_key.setdefault(key, []).append(row)

    def build_other_case_mask(self, patients: Subjects) -> Mask:
        """Mark, as [patient, case], the usable cases that match neither in identifier nor scan."""
        other_case_mask = np.tile(self.usable_mask, (len(patients), 1))
        for patient_index, keys in enumerate(_get_identity_keys(patients)):
            for key in keys:
                other_case_mask[patient_index, self._rows_by_key.get(key, [])] = False
        return other_case_mask

    def group_patients(self, other_case_mask: Mask) -> Iterator[tuple[Mask, Mask]]:
        """Group patients by the cases on which their scores are fitted.

        Most use all usable cases. A patient who is a training or calibration case needs a separate
        fit without that case.

        Yields:
            A group's mask of shape [patient], and its mask of shape [case].
        """
        fitted_mask = np.logical_or(*self.get_role_masks(self.usable_mask))
        needs_separate_fit = (fitted_mask & ~other_case_mask).any(1, keepdims=True)
        case_masks, group_indices = np.unique(
            np.where(needs_separate_fit, other_case_mask, self.usable_mask),
            axis=0,
            return_inverse=True,
        )
        for group_index, case_mask in enumerate(case_masks):
            yield group_indices.ravel() == group_index, case_mask

    def get_role_masks(self, case_mask: Mask) -> tuple[Mask, Mask]:
        """Return the training and calibration masks for `GlobalScorer`, within `case_mask`."""
        calibration_mask = np.zeros_like(case_mask)
        # The training run used a scanner's training subjects, however few they were.
        min_count = 1 if self.is_study_site else MIN_BATCH_SCANS
        for batch in np.unique(self._batches):
            batch_mask = case_mask & (self._batches == batch)
            preferred_mask = batch_mask & self._preferred_mask
            calibration_mask |= preferred_mask if preferred_mask.sum() >= min_count else batch_mask
        return self._training_mask & case_mask, calibration_mask

    def check_scan_count(self, participant_id: str, batch: str, case_mask: Mask) -> None:
        """Raise `LgmfError` if `case_mask` has too few scans from `batch` for harmonisation."""
        scan_count = int((case_mask & (self._batches == batch)).sum())
        if scan_count >= MIN_BATCH_SCANS or not self._needs_calibration:
            return
        site, _, scanner = batch.partition("/")
        source = f" from scanner {scanner!r}" if scanner else ""
        remedy = f"Add {MIN_BATCH_SCANS - scan_count} more to the cases, diagnosed or not"
        if set(self._batches) != {batch}:
            source = source or " with no scanner named"
            remedy += ", or correct the `scanner` column"
        raise LgmfError(
            f"Cannot score {participant_id}: harmonisation needs {MIN_BATCH_SCANS} past "
            f"scans{source}, and {site} has {format_count(scan_count, 'usable scan')} of other "
            f"subjects. {remedy}."
        )


def add_scan_digests(site: SiteData, atlas: str) -> SiteData:
    """Add `Column.SCAN_DIGEST`, which identifies a subject who appears under two identifiers."""
    digests = [hashlib.sha256(scan[:8].tobytes()).hexdigest() for scan in site.series[atlas]]
    return replace(site, participants=site.participants.assign(**{Column.SCAN_DIGEST: digests}))


def _get_identity_keys(subjects: Subjects) -> list[tuple[object, object]]:
    scan_digests = subjects.table[Column.SCAN_DIGEST].items()
    return [(get_subject_key(participant_id), digest) for participant_id, digest in scan_digests]
