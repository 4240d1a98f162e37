"""Entry points: read one site directory, or find the sites of a simulation."""

import hashlib
import logging
import os
import re
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from lgmf_core.cohort import cache
from lgmf_core.cohort.discovery import find_site_files, find_tables, has_standard_layout
from lgmf_core.cohort.formats.filesystem import is_visible
from lgmf_core.cohort.loader import LoadResult, load_site_files, require_valid_site
from lgmf_core.cohort.problems import format_items
from lgmf_core.cohort.site_data import SiteData
from lgmf_core.cohort.site_file import SiteFile, find_site_file
from lgmf_core.support.errors import LgmfError

type SiteLoader = Callable[[], SiteData]

logger = logging.getLogger(__name__)


class _ScanOwner(NamedTuple):
    site: str
    participant: str
    is_diagnosed: bool


def inspect_site(directory: Path) -> LoadResult:
    """Load the readable part of a site with all its problems, from the cache if it is current.

    Raises:
        LgmfError: Only if nothing can be read, as when the participants table is missing.
    """
    directory = _resolve_directory(directory)
    settings = SiteFile.from_directory(directory)
    site_files = find_site_files(directory, settings)
    entry_path = cache.get_entry_path(directory)
    if entry_path is None:
        return load_site_files(site_files, settings)
    signature = cache.compute_signature(
        site_files.list_files(), settings.model_dump_json(exclude_unset=True)
    )
    result = cache.read_entry(entry_path, signature)
    if result is None:
        result = load_site_files(site_files, settings)
        cache.write_entry(entry_path, signature, directory, result)
    return result


def read_site(directory: Path, *, name: str | None = None) -> SiteData:
    """Read and validate a site, logging one warning for each kind of data that is excluded.

    Args:
        directory: The site directory.
        name: The site's name. It defaults to the directory's.

    Raises:
        LgmfError: The first validation error.
    """
    result = inspect_site(directory)
    site = require_valid_site(
        result.site, result.problems, advice=f"run lgmf-client check {directory}"
    )
    return replace(site, name=name or site.name)


def find_sites(data_directory: Path) -> dict[str, SiteLoader]:
    """Return a loader for each site of a cohort, by site name.

    Args:
        data_directory: A directory of site directories, one site directory, or one pooled table
            and its files. A pooled table is split by its site column.

    Raises:
        LgmfError: If it holds no site. A loader raises its site's first validation error.
    """
    data_directory = _resolve_directory(data_directory)
    subdirectories = [
        path for path in sorted(data_directory.iterdir()) if path.is_dir() and is_visible(path.name)
    ]
    has_site_directories = any(map(has_standard_layout, subdirectories))
    if has_standard_layout(data_directory) or (
        _is_candidate_site(data_directory) and not has_site_directories
    ):
        return _PooledCohort(data_directory).create_loaders()
    if misplaced_file := find_site_file(data_directory):
        raise LgmfError(
            f"{misplaced_file}: not read at this level. Copy it into each site directory."
        )
    site_directories = [directory for directory in subdirectories if _is_candidate_site(directory)]
    if not site_directories:
        raise LgmfError(
            f"{data_directory}: no sites found. Give each a directory with participants.tsv and "
            "timeseries/."
        )
    if skipped_names := [
        directory.name for directory in subdirectories if directory not in site_directories
    ]:
        logger.warning(
            f"{data_directory}: skipped {format_items(skipped_names)}, with no participants "
            "table or time series."
        )
    owners_by_digest: dict[bytes, list[_ScanOwner]] = {}
    return {
        directory.name: partial(_read_site_checking_duplicates, directory, owners_by_digest)
        for directory in site_directories
    }


def _resolve_directory(directory: Path) -> Path:
    if not directory.is_dir():
        cause = "a file, not a directory" if directory.exists() else "no such directory"
        raise LgmfError(f"{directory}: {cause}. Give the directory that holds the data.")
    return Path(os.path.normpath(directory.absolute()))


def _is_candidate_site(directory: Path) -> bool:
    return bool(
        has_standard_layout(directory) or find_site_file(directory) or find_tables(directory)
    )


def _read_site_checking_duplicates(
    directory: Path, owners_by_digest: dict[bytes, list[_ScanOwner]]
) -> SiteData:
    """Read a site, and report the scans that are identical to another site's."""
    site = read_site(directory)
    diagnosed_mask = site.participants["diagnosis_as_written"].notna()
    duplicates: dict[str, bool] = {}
    for scans in site.series.values():
        for subject, scan in zip(site.participants.index, scans, strict=True):
            owner = _ScanOwner(site.name, subject, diagnosed_mask[subject])
            scan_owners = owners_by_digest.setdefault(
                hashlib.sha256(scan[:8].tobytes()).digest(), []
            )
            scan_owners.append(owner)  # Before comparing, since sites load concurrently.
            for other in scan_owners:
                if other.site != site.name:
                    pair = f"{subject} is {other.participant} of {other.site}"
                    duplicates[pair] = owner.is_diagnosed and other.is_diagnosed
    fix = "List one of each pair under `exclude` in its site.yaml."
    if leaking_pairs := [pair for pair in duplicates if duplicates[pair]]:
        raise LgmfError(
            f"{directory}: duplicate scans would leak across splits "
            f"({format_items(leaking_pairs, 3)}). {fix}"
        )
    if duplicates:
        logger.warning(
            f"{directory}: another site holds the same scans ({format_items(duplicates, 3)}). {fix}"
        )
    return site


class _PooledCohort:
    """Sites that share one table. They are read together to detect duplicates across sites."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lock = threading.Lock()
        self._pending_sites = self._read_sites()

    def create_loaders(self) -> dict[str, SiteLoader]:
        return {name: partial(self._pop_site, name) for name in self._pending_sites}

    def _pop_site(self, name: str) -> SiteData:
        """Return a site and drop the reference to it, so that the caller can free its memory."""
        with self._lock:
            if name not in self._pending_sites:
                self._pending_sites = self._read_sites()
            return self._pending_sites.pop(name)

    def _read_sites(self) -> dict[str, SiteData]:
        cohort = read_site(self._directory)
        sites = cohort.participants.get("site")
        if sites is None or sites.isna().all():
            return {cohort.name: cohort}
        if sites.isna().any():
            raise LgmfError(
                f"{self._directory}: the participants table gives no site for "
                f"{format_items(sites.index[sites.isna()])}. Fill in its site column."
            )
        names = sites.map(_sanitise_site_name)
        return {name: _select_site(cohort, name, names == name) for name in sorted(set(names))}


def _sanitise_site_name(site: object) -> str:
    """Replace path characters, since a site's name becomes an output directory."""
    return re.sub(r"[/\\:]|^\.", "_", str(site))


def _select_site(cohort: SiteData, name: str, subject_mask: pd.Series) -> SiteData:
    participants, rows = cohort.participants[subject_mask], np.flatnonzero(subject_mask)
    return replace(
        cohort,
        name=name,
        participants=participants,
        series={atlas: [scans[row] for row in rows] for atlas, scans in cohort.series.items()},
        anatomy=cohort.anatomy[subject_mask],
        t1_paths={
            subject: path
            for subject, path in cohort.t1_paths.items()
            if subject in participants.index
        },
        exclusions=cohort.exclusions[cohort.exclusions["site"].map(_sanitise_site_name) == name],
    )
