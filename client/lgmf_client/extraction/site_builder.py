"""Write a site directory incrementally.

Each result has a JSON record with a digest of its source files and settings, so a later run skips
results that are up to date. The records' keys and the digest's input are a stored format.
"""

import hashlib
import io
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lgmf_client.extraction import radiomics
from lgmf_client.extraction.brain_age_slices import SLICE_AFFINE, extract_t1_slices
from lgmf_client.extraction.images import ImageFile
from lgmf_client.extraction.regional_series import (
    AtlasImage,
    extract_regional_series,
    find_confound_tables,
    get_denoising_options,
    read_scan_metadata,
)
from lgmf_core.cohort.discovery import SERIES_DIRECTORY, T1_DIRECTORY, find_tables
from lgmf_core.cohort.site_file import SiteFile, find_site_file
from lgmf_core.support.errors import LgmfError
from lgmf_core.support.storage import write_atomically


@dataclass(frozen=True)
class SiteBuilder:
    """Writes one site's files. Each `add_*` method returns False if its output was up to date."""

    directory: Path

    def restrict_permissions(self) -> None:
        """Create the directory with mode 0700, and set that mode on existing subdirectories."""
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in (SERIES_DIRECTORY, T1_DIRECTORY, "anatomy", self._state_directory.name):
            if (self.directory / name).is_dir():
                (self.directory / name).chmod(0o700)

    def declare_denoising(self, denoising: str) -> None:
        """Write `denoising` to a new site.yaml, or check that an existing one does not conflict."""
        site_file = find_site_file(self.directory)
        if site_file is None:
            _write_private_file(self.directory / "site.yaml", f"denoising: {denoising}\n".encode())
        elif (declared := SiteFile.read(site_file).denoising) not in (None, denoising):
            raise LgmfError(
                f"{site_file}: declares the denoising {declared!r}, not {denoising!r}. "
                "Use another --out, or change that line to extract every scan again."
            )

    def add_series(self, bold: ImageFile, atlases: dict[str, AtlasImage], denoising: str) -> bool:
        """Write a BOLD image's time series table and sidecar for each atlas."""
        sources = [bold.path, *find_confound_tables(bold.path)]
        pending = {}
        for name, atlas in atlases.items():
            path = self.directory / SERIES_DIRECTORY / name / f"{bold.name}_timeseries.tsv"
            digest = _compute_digest([*sources, atlas.path], get_denoising_options(denoising))
            if not (path.exists() and _is_up_to_date(path.with_suffix(".json"), digest)):
                path.unlink(missing_ok=True)  # A failed extraction must leave no stale result.
                pending[name] = path, digest
        if not pending:
            return False
        metadata = read_scan_metadata(bold.path)
        series = extract_regional_series(
            bold.path, {name: atlases[name] for name in pending}, denoising
        )
        for name, (path, digest) in pending.items():
            _write_record(path.with_suffix(".json"), digest, metadata)
            _write_table(path, series[name], index=False)
        return True

    def add_t1(self, t1_image: ImageFile) -> bool:
        """Write a T1 image's slices for the brain-age encoder."""
        path = self.directory / T1_DIRECTORY / f"{t1_image.participant}.npy"
        record_path = self._state_directory / T1_DIRECTORY / f"{t1_image.participant}.json"
        digest = _compute_digest([t1_image.path], SLICE_AFFINE.tolist())
        if path.exists() and _is_up_to_date(record_path, digest):
            return False
        path.unlink(missing_ok=True)
        buffer = io.BytesIO()
        np.save(buffer, extract_t1_slices(t1_image.path))
        _write_record(record_path, digest, {})
        _write_private_file(path, buffer.getvalue())
        return True

    def add_radiomics(self, tissue: str, tissue_map: ImageFile) -> bool:
        """Store a tissue map's features in its record, for `write_radiomics_table`."""
        record_path = self._state_directory / tissue / f"{tissue_map.participant}.json"
        digest = _compute_digest(
            [tissue_map.path], radiomics.MIRP_SETTINGS, radiomics.get_mirp_version()
        )
        if _is_up_to_date(record_path, digest):
            return False
        record_path.unlink(missing_ok=True)
        self._state_directory.mkdir(mode=0o700, exist_ok=True)
        features = radiomics.extract_radiomic_features(
            tissue_map.path, scratch_directory=self._state_directory
        )
        _write_record(record_path, digest, {"Features": features})
        return True

    def write_radiomics_table(self, tissue: str) -> None:
        """Write one table of all stored features of `tissue`, from this run and earlier ones."""
        rows = {
            path.stem: json.loads(path.read_bytes())["Features"]
            for path in sorted((self._state_directory / tissue).glob("*.json"))
        }
        path = self.directory / "anatomy" / f"radiomics_{tissue}.tsv"
        path.unlink(missing_ok=True)
        if rows:
            table = pd.DataFrame.from_dict(rows, orient="index").add_prefix(f"{tissue}_")
            _write_table(path, table.rename_axis("participant_id"), index=True)

    def write_participants_template(self, participants: Iterable[str]) -> Path | None:
        """Write a blank participants table and return its path, or None if the site has a table."""
        if find_tables(self.directory) or SiteFile.from_directory(self.directory).participants:
            return None
        index = pd.Index(sorted(set(participants)), name="participant_id")
        path = self.directory / "participants.tsv"
        _write_table(path, pd.DataFrame(index=index, columns=["diagnosis", "age", "sex"]), True)
        return path

    @property
    def _state_directory(self) -> Path:
        return self.directory / ".extraction"


def _compute_digest(sources: Sequence[Path], *settings: object) -> str:
    file_stats = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sources]
    return hashlib.sha256(repr((file_stats, settings)).encode()).hexdigest()


def _is_up_to_date(record_path: Path, digest: str) -> bool:
    try:
        return bool(json.loads(record_path.read_bytes())["SourceDigest"] == digest)
    except FileNotFoundError, ValueError, KeyError:
        return False


def _write_private_file(path: Path, content: bytes) -> None:
    """Write an owner-only file in owner-only directories, as file names are patient data too."""
    for directory in (path.parent.parent, path.parent):
        directory.mkdir(mode=0o700, exist_ok=True)
    write_atomically(path, content, private=True)


def _write_record(path: Path, digest: str, fields: dict[str, Any]) -> None:
    _write_private_file(path, json.dumps({**fields, "SourceDigest": digest}, indent=1).encode())


def _write_table(path: Path, table: pd.DataFrame, index: bool) -> None:
    text = table.to_csv(sep="\t", na_rep="n/a", float_format="%.7g", index=index)
    _write_private_file(path, text.encode())
