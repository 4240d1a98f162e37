"""Erase withdrawn participants from every file of a state directory that has a row for each."""

from collections.abc import Collection, Iterable
from pathlib import Path

import pandas as pd

from lgmf_client.enforcement.cohort_snapshot import SNAPSHOT_DIRECTORY, CohortSnapshot
from lgmf_core.cohort.identifiers import get_subject_key
from lgmf_core.cohort.training_fingerprints import (
    FINGERPRINTS_NAME,
    TrainingFingerprints,
    erase_fingerprints,
)
from lgmf_core.support.errors import LgmfError
from lgmf_core.support.storage import write_atomically


def erase_participants(state_directory: Path, participant_ids: Collection[str]) -> list[Path]:
    """Erase the participants from all studies, and return the files that held any of them."""
    if not participant_ids:
        return []
    erasers = {
        f"{SNAPSHOT_DIRECTORY}/*.json": _erase_from_snapshot,
        f"results/*/{FINGERPRINTS_NAME}": _erase_from_fingerprints,
        "results/*/predictions.csv": _erase_from_predictions,
    }
    return [
        path
        for pattern, erase in erasers.items()
        for path in sorted(state_directory.glob(pattern))
        if erase(path, participant_ids)
    ]


def _match_ids(stored_ids: Iterable[str], participant_ids: Collection[str]) -> set[str]:
    subject_keys = set(map(get_subject_key, participant_ids))
    return {stored_id for stored_id in stored_ids if get_subject_key(stored_id) in subject_keys}


def _erase_from_snapshot(path: Path, participant_ids: Collection[str]) -> bool:
    snapshot = CohortSnapshot.read(path)
    if matches := _match_ids(snapshot.subjects, participant_ids):
        for participant_id in matches:
            del snapshot.subjects[participant_id]
        snapshot.write(path)
    return bool(matches)


def _erase_from_fingerprints(path: Path, participant_ids: Collection[str]) -> bool:
    matches = _match_ids(TrainingFingerprints.read(path).subjects, participant_ids)
    return bool(erase_fingerprints(path, matches))


def _erase_from_predictions(path: Path, participant_ids: Collection[str]) -> bool:
    try:
        table = pd.read_csv(path, dtype=str, keep_default_na=False)
        stored_ids = table["participant_id"]
    except ValueError, KeyError:
        raise LgmfError(
            f"{path}: no longer as LGMF wrote it, so withdrawn participants cannot be erased from "
            "it. Delete their rows, and move the file out of the state directory."
        ) from None
    if matches := _match_ids(stored_ids, participant_ids):
        content = table[~stored_ids.isin(matches)].to_csv(index=False)
        write_atomically(path, content.encode(), private=True)
    return bool(matches)
