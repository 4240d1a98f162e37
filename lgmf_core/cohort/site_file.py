"""The schema of site.yaml, which declares what a site's files do not. Every key is optional."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator

from lgmf_core.cohort.aliases import MISSING_VALUE_TOKENS
from lgmf_core.support.settings import Settings

SITE_FILE_NAMES = ("site.yaml", "site.yml")
MAX_REPETITION_TIME_SECONDS = 20


def _normalise_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _wrap_scalar(value: object) -> object:
    return [] if value is None else [value] if isinstance(value, str | int) else value


AtlasName = Annotated[str, BeforeValidator(_normalise_case)]
Diagnosis = Annotated[
    Literal["patient", "control", "exclude"] | None, BeforeValidator(_normalise_case)
]
Sex = Annotated[Literal["male", "female"] | None, BeforeValidator(_normalise_case)]
ConnectivityScale = Literal["correlation", "fisher_z"]
# The site-level checks that `confirmed` can turn off.
CheckName = Literal["connectivity", "hemispheres", "anatomy", "age", "diagnosis"]


class ColumnNames(Settings):
    """The header of each column in the participants table, or null to use no column for it."""

    participant_id: str | None = None
    diagnosis: str | None = None
    age: str | None = None
    sex: str | None = None
    education: str | None = None
    fold: str | None = None
    scanner: str | None = None
    mean_fd: str | None = None
    repetition_time: str | None = None
    site: str | None = None


class AtlasFormat(Settings):
    """An entry of `atlases`: the location and layout of one atlas's files."""

    files: str | None = None
    columns: str | None = None
    regions: int | None = Field(default=None, ge=2)
    transposed: bool = False
    values: ConnectivityScale | None = None

    @field_validator("columns")
    @classmethod
    def _validate_column_range(cls, columns: str | None) -> str | None:
        bounds = re.fullmatch(r"(\d+) *- *(\d+)", columns or "")
        if columns is not None and not (bounds and 0 < int(bounds[1]) < int(bounds[2])):
            raise ValueError(f"write a range that counts from 1, such as 1-116, not {columns!r}")
        return columns

    @property
    def column_slice(self) -> slice | None:
        """The 0-based slice for the 1-based, inclusive range in `columns`, if it is set."""
        if self.columns is None:
            return None
        first, last = map(int, self.columns.split("-"))
        return slice(first - 1, last)


class SiteFile(Settings):
    """The settings in site.yaml. docs/data.md describes each key."""

    participants: str | None = None
    timeseries: str | None = None
    anatomy: str = "anatomy"

    sheets: list[str] = Field(default_factory=list)
    columns: ColumnNames = ColumnNames()
    diagnosis: dict[str, Diagnosis] = Field(default_factory=dict)
    sex: dict[str, Sex] = Field(default_factory=dict)
    gaps: list[str] = Field(default_factory=list)
    decimal: Literal[".", ","] | None = None

    exclude: list[str] = Field(default_factory=list)
    withdrawn: Annotated[list[str], BeforeValidator(_wrap_scalar)] = Field(default_factory=list)
    skip_without_scan: bool = False

    atlases: dict[AtlasName, AtlasFormat] = Field(default_factory=dict)
    use_atlases: list[AtlasName] = Field(default_factory=list)
    bids: dict[str, str] = Field(default_factory=dict)
    join_sessions: bool = False
    features: list[str] = Field(default_factory=list)

    repetition_time: float | None = Field(default=None, gt=0)
    denoising: str | None = None
    synthetic: bool = False
    confirmed: list[CheckName] = Field(default_factory=list)

    @field_validator("repetition_time")
    @classmethod
    def _validate_repetition_time(cls, seconds: float | None) -> float | None:
        if seconds is not None and seconds > MAX_REPETITION_TIME_SECONDS:
            raise ValueError(
                f"{seconds:g} exceeds {MAX_REPETITION_TIME_SECONDS}; give it in seconds, "
                "not milliseconds"
            )
        return seconds

    @field_validator("diagnosis", "sex", mode="before")
    @classmethod
    def _reject_boolean_keys(cls, labels: Any) -> Any:
        if isinstance(labels, dict) and any(isinstance(key, bool) for key in labels):
            raise ValueError("labels must be strings; quote yes, no, true and false")
        return labels

    @property
    def missing_value_tokens(self) -> frozenset[str]:
        """The case-folded cells that mean a missing value: the defaults and `gaps`."""
        return MISSING_VALUE_TOKENS | {token.casefold() for token in self.gaps}

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read the site file in `directory`, or return the defaults if it has none."""
        path = find_site_file(directory)
        return cls.read(path) if path else cls()


def read_withdrawn_ids(directory: Path) -> list[str]:
    """Return the identifiers under `withdrawn` in the site file, as it spells them."""
    return SiteFile.from_directory(directory).withdrawn


def find_site_file(directory: Path) -> Path | None:
    """Return the path of site.yaml or site.yml in `directory`, or None."""
    return next((directory / name for name in SITE_FILE_NAMES if (directory / name).exists()), None)
