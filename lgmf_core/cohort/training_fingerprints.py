"""The file in which a site keeps the fingerprints of the scans that trained a model."""

import base64
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from lgmf_core.cohort.fingerprints import Fingerprint
from lgmf_core.support.serialisation import StoredFile

FINGERPRINTS_NAME = "scan-fingerprints.json"

# Base64 of whole 32-bit words: 16 characters for each three, then the padded remainder.
type EncodedHashes = Annotated[
    str, Field(pattern=r"^([A-Za-z0-9+/]{16})*([A-Za-z0-9+/]{6}==|[A-Za-z0-9+/]{11}=)?$")
]


class TrainingFingerprints(StoredFile):
    """One site's training scans of one model. It stays in that site's results directory.

    Attributes:
        subjects: By participant ID, the fields of a `Fingerprint` in base64.
        erased_count: The number of training subjects whose entry has been erased.
    """

    description = "a list of scan fingerprints"
    remedy = "Restore it from a backup, or delete it."

    site: str
    model_digest: str
    subjects: dict[str, tuple[EncodedHashes, EncodedHashes]]
    erased_count: int = 0

    @classmethod
    def from_fingerprints(
        cls, site: str, model_digest: str, fingerprints: Mapping[str, Fingerprint]
    ) -> Self:
        subjects = {
            participant_id: [base64.b64encode(hashes.astype("<u4")) for hashes in fingerprint]
            for participant_id, fingerprint in fingerprints.items()
        }
        return cls.model_validate(
            {"site": site, "model_digest": model_digest, "subjects": subjects}
        )

    def decode_fingerprints(self) -> dict[str, Fingerprint]:
        return {
            participant_id: Fingerprint(
                *(np.frombuffer(base64.b64decode(text), "<u4") for text in fields)
            )
            for participant_id, fields in self.subjects.items()
        }


def erase_fingerprints(path: Path, participant_ids: Iterable[str]) -> int:
    """Remove these subjects from the file at `path`, and return how many of them it held."""
    record = TrainingFingerprints.read(path)
    erased_ids = record.subjects.keys() & set(participant_ids)
    if erased_ids:
        for participant_id in erased_ids:
            del record.subjects[participant_id]
        record.erased_count += len(erased_ids)
        record.write(path)
    return len(erased_ids)
