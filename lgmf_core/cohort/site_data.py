"""One site's subjects, in the form that every reader produces and the rest of LGMF consumes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lgmf_core.cohort.readers.freesurfer import update_legacy_name

type ScanArray = NDArray[np.float32]


class ExclusionReason(StrEnum):
    """Why a subject in the participants table is excluded."""

    BY_NAME = "excluded by name"
    BY_DIAGNOSIS = "excluded by diagnosis"
    NO_SCAN = "no usable scan"


# It is not an `ExclusionReason`, each of which is a released count. Unlike a participant who is
# excluded by name, a withdrawn one stays in the public count.
WITHDRAWN_REASON = "withdrawn"


@dataclass(frozen=True)
class SiteData:
    """All of one site's data, with one row per subject.

    Attributes:
        name: The site's name.
        participants: Indexed and sorted by `participant_id`. It always has `diagnosis` ("patient"
            or "control"), `fold` and `scanner` as text, and `age`, `sex` (1 male, 0 female),
            `education` and `mean_fd` as floats. Other columns stay text. Missing values are NaN.
        series: Each atlas's scans in the same order, of shape [time_point_count, region_count].
            Each region is centred but not scaled, and a missing region is all zeros. A subject's
            runs are concatenated in time.
        regions: Each atlas's region names, or () if its files have none.
        anatomy: The same index, and one named float column per feature, or no columns.
        repetition_time: The repetition time that the site declares, in seconds.
        denoising: The site's description of its denoising.
        synthetic: Whether the data is generated.
        warnings: The problems that the readers found. They name subjects, so they stay local.
        t1_paths: The file of T1 slices of each subject who has one. Few studies read them.
        connectivity_only: The atlases whose entries in `series` are correlation matrices of shape
            [region_count, region_count], with a unit diagonal. A missing region's row and column
            are zeros.
        exclusions: The `site` and the `reason`, an `ExclusionReason` or `WITHDRAWN_REASON`, of
            each excluded subject. They are in no other field, so they are never trained on,
            scored or calibrated on.
        has_fold_column: Whether the table has a fold column, even an empty one.
        has_t1_directory: Whether the site has a T1 directory, even an empty one.
        confirmed_checks: The checks that site.yaml turns off, because the site really differs.
    """

    name: str
    participants: pd.DataFrame
    series: dict[str, list[ScanArray]]
    regions: dict[str, tuple[str, ...]]
    anatomy: pd.DataFrame
    repetition_time: float | None = None
    denoising: str | None = None
    synthetic: bool = False
    warnings: tuple[str, ...] = ()
    t1_paths: dict[str, Path] = field(default_factory=dict)
    connectivity_only: tuple[str, ...] = ()
    exclusions: pd.DataFrame = field(
        default_factory=lambda: pd.DataFrame(columns=["site", "reason"])
    )
    has_fold_column: bool = False
    has_t1_directory: bool = False
    confirmed_checks: tuple[str, ...] = ()

    @property
    def public_subject_count(self) -> int:
        """The disclosed subject count, which no subject's diagnosis or missing file changes."""
        return len(self) + int((self.exclusions["reason"] != ExclusionReason.BY_NAME).sum())

    @property
    def has_folds(self) -> bool:
        return self.has_fold_column or bool(self.participants["fold"].notna().any())

    @property
    def has_t1(self) -> bool:
        return self.has_t1_directory or bool(self.t1_paths)

    @property
    def repetition_times(self) -> list[float | None]:
        """Each subject's repetition time in seconds: the site's, else their own, else None."""
        subject_values = self.participants.get("repetition_time", [np.nan] * len(self))
        return [
            self.repetition_time or (None if np.isnan(seconds) else float(seconds))
            for seconds in subject_values
        ]

    def __len__(self) -> int:
        return len(self.participants)

    def select_anatomy(self, names: Sequence[str]) -> pd.DataFrame:
        """Return the features `names`, under any spelling, with NaN for those that are missing."""
        normalised = self.anatomy.rename(columns=normalise_feature_name)
        selected = normalised.reindex(
            index=self.participants.index, columns=list(map(normalise_feature_name, names))
        )
        return selected.set_axis(names, axis="columns")


@lru_cache(maxsize=2**16)
def normalise_feature_name(name: str) -> str:
    """Return the key that all spellings of a feature name share. R replaces - with a dot."""
    return re.sub(r"[-. ]", "-", update_legacy_name(name.strip()).casefold())


def convert_to_text(values: pd.Series) -> pd.Series:
    """Convert to strings and preserve missing values, which `astype` does not before pandas 3."""
    texts = [np.nan if pd.isna(value) else str(value) for value in values]
    return pd.Series(texts, values.index, dtype="str", name=values.name)
