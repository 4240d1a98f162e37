"""Training, validation and test splits. Each site derives them locally from a keyed hash."""

import hmac
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from lgmf_core.features.subjects import Column, Mask, Subjects
from lgmf_core.study import Split, Study
from lgmf_core.support.serialisation import Record

HOLDOUT_FOLD_COUNT = 5
INNER_FOLD_COUNT = 5
MAX_FOLDS = 20
PINNED_COLUMN_PREFIX = "$inner_fold/"  # Followed by a fold's name.

type IntArray = NDArray[np.int64]


class Fold(Record):
    """The test set of one trained model: one fold of every site, one whole site, or none.

    Attributes:
        test_fold: A value of the `fold` column if `from_column` is set, else a 1-based index.
        test_site: The name of the left-out site.
    """

    name: str
    test_fold: Annotated[str | None, Field(alias="part")] = None
    from_column: bool = False
    test_site: Annotated[str | None, Field(alias="site")] = None

    @property
    def has_test(self) -> bool:
        return self.test_fold is not None or self.test_site is not None


class SubjectSplit(NamedTuple):
    """One fold's split of a site's subjects. Each field has shape [subject].

    Attributes:
        calibration_mask: The subjects from whom batch effects are estimated.
        inner_folds: Each training subject's validation fold, and −1 for other subjects. The linear
            model is validated on each fold in turn, and the graph model on fold 0.
    """

    training_mask: Mask
    test_mask: Mask
    calibration_mask: Mask
    inner_folds: IntArray


def split_subjects(subjects: Subjects, study: Study, fold: Fold) -> SubjectSplit:
    """Split the labelled subjects into the training and test sets of `fold`."""
    if (pinned_column := PINNED_COLUMN_PREFIX + fold.name) in subjects.table:
        inner_folds = np.array(subjects.table[pinned_column], dtype=np.int64)
        training_mask = inner_folds >= 0
    else:
        training_mask = subjects.labelled_mask & ~_build_held_out_mask(subjects, study, fold)
        inner_folds = _assign_folds(
            subjects, study, "inner", training_mask, INNER_FOLD_COUNT, is_stratified=True
        )
    test_mask = subjects.labelled_mask & ~training_mask
    # A left-out site estimates its batch effects from its test scans, without their labels.
    calibration_mask = training_mask | (test_mask & (fold.test_site is not None))
    return SubjectSplit(training_mask, test_mask, calibration_mask, inner_folds)


def encode_splits(subjects: Subjects, study: Study, folds: Sequence[Fold]) -> dict[str, str]:
    """Return, by participant ID, a digit per fold: 1 + the subject's entry of `inner_folds`."""
    splits = [split_subjects(subjects, study, fold) for fold in folds]
    return {
        participant_id: "".join(str(1 + split.inner_folds[row]) for split in splits)
        for row, participant_id in enumerate(subjects.table.index)
    }


def pin_splits(subjects: Subjects, folds: Sequence[Fold], codes: Mapping[str, str]) -> Subjects:
    """Make `split_subjects` return the splits that `encode_splits` gave as `codes`.

    Without DP subjects are assigned by rank, so removing one would move others to the test set.
    """
    columns = {
        PINNED_COLUMN_PREFIX + fold.name: [
            int(codes[key][index]) - 1 for key in subjects.table.index
        ]
        for index, fold in enumerate(folds)
    }
    return replace(subjects, table=subjects.table.assign(**columns))


def hash_subjects(subjects: Subjects, study: Study, purpose: str) -> IntArray:
    """Return a pseudorandom integer per subject, from the seed, `purpose`, site and identifier."""
    sites = subjects.table[Column.SITE]
    return np.array(
        [compute_keyed_hash(study, purpose, site, name) for name, site in sites.items()], int
    )


def compute_keyed_hash(study: Study, *parts: object) -> int:
    """Return the first 56 bits of HMAC-SHA256 of `parts`, joined by "/", keyed by `study.seed`."""
    digest = hmac.digest(str(study.seed).encode(), "/".join(map(str, parts)).encode(), "sha256")
    return int.from_bytes(digest[:7])


def _build_held_out_mask(subjects: Subjects, study: Study, fold: Fold) -> Mask:
    if fold.test_fold is None:
        return np.array(subjects.table[Column.SITE] == fold.test_site)
    if fold.from_column:
        return np.array((subjects.table["fold"] == fold.test_fold).fillna(False), dtype=bool)
    is_cv = study.evaluation.split == Split.CV
    fold_count = study.evaluation.folds if is_cv else HOLDOUT_FOLD_COUNT
    # A hold-out split is not stratified, so that no test label can change the training set.
    folds = _assign_folds(
        subjects, study, "test", subjects.labelled_mask, fold_count, is_stratified=is_cv
    )
    return np.asarray(folds == int(fold.test_fold) - 1)


def _assign_folds(
    subjects: Subjects,
    study: Study,
    purpose: str,
    subject_mask: Mask,
    fold_count: int,
    *,
    is_stratified: bool,
) -> IntArray:
    """Assign each site's masked subjects to folds round-robin in hash order. Others get −1."""
    hashes = hash_subjects(subjects, study, purpose)
    strata = subjects.labels if is_stratified else np.zeros(len(subjects))
    sites = np.array(subjects.table[Column.SITE], dtype=str)
    folds = np.full(len(subjects), -1)
    for site in np.unique(sites):
        rows = np.flatnonzero(subject_mask & (sites == site))
        offset = compute_keyed_hash(study, purpose, site)
        # Under DP the hash alone decides: with ranks, one record would shift all later subjects.
        keys = (
            hashes[rows]
            if study.private
            else np.lexsort((hashes[rows], strata[rows])).argsort() + offset
        )
        folds[rows] = keys % fold_count
    return folds
