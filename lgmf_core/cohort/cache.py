"""Cache each site directory's `LoadResult` until any of its input files changes.

An entry is patient data, so it is never stored inside the data directory. It is a zip archive of
JSON and raw float32 arrays, so loading it executes no code.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
import pandas as pd
import platformdirs

from lgmf_core.cohort.loader import LoadResult
from lgmf_core.cohort.problems import Problem, Problems, Severity
from lgmf_core.cohort.site_data import ScanArray, SiteData
from lgmf_core.support.disk_cache import read_cache_archive, write_cache_archive

SITE_METADATA_FIELDS = (
    "name",
    "repetition_time",
    "denoising",
    "synthetic",
    "has_fold_column",
    "has_t1_directory",
)


def get_entry_path(directory: Path) -> Path | None:
    """Return the path of a site directory's cache entry.

    Any file with the same stem belongs to the entry, and is deleted with it.

    Returns:
        None if `LGMF_CACHE` is `off` or lies inside `directory`.
    """
    cache_root = os.environ.get("LGMF_CACHE") or platformdirs.user_cache_dir("lgmf")
    if cache_root == "off" or Path(cache_root).resolve().is_relative_to(directory.resolve()):
        return None
    # One entry for all symbolic links to a directory, so that none keeps a withdrawn participant.
    stem = hashlib.sha256(os.fsencode(directory.resolve())).hexdigest()[:32]
    return Path(cache_root, "sites", f"{stem}.zip")


def compute_signature(files: Iterable[Path], settings: str) -> str:
    """Digest the settings, the readers' source code and the metadata of each input file."""
    digest = hashlib.sha256(settings.encode())
    for source_path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source_path.read_bytes())
    for path in files:
        digest.update(os.fsencode(path))
        with suppress(OSError):  # The reader reports a broken link.
            status = path.stat()
            # Copying tools preserve the modification time, but none can set the change time.
            metadata = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
            digest.update(repr(metadata).encode())
    return digest.hexdigest()


def read_entry(entry_path: Path, signature: str) -> LoadResult | None:
    """Return the cached result, or None if the entry is missing, stale or corrupt."""
    return read_cache_archive(entry_path, signature, _decode_result)


def write_entry(entry_path: Path, signature: str, directory: Path, result: LoadResult) -> None:
    """Replace all files of the directory's entry. A full or read-only disk is ignored."""
    with suppress(OSError):
        entry_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _remove_orphaned_entries(entry_path.parent)
        for stale_path in entry_path.parent.glob(f"{entry_path.stem}.*"):
            stale_path.unlink(missing_ok=True)
        entry_path.with_suffix(".source").write_bytes(os.fsencode(directory))
        write_cache_archive(entry_path, signature, _encode_result(result))


def _remove_orphaned_entries(cache_directory: Path) -> None:
    """Delete the entries of deleted directories, so that no copy outlives a site's data."""
    for source_path in cache_directory.glob("*.source"):
        with suppress(OSError):  # Another process may be deleting the same files.
            if not Path(os.fsdecode(source_path.read_bytes())).exists():
                for path in cache_directory.glob(f"{source_path.stem}.*"):
                    path.unlink()


def _encode_result(result: LoadResult) -> Iterator[tuple[str, bytes]]:
    site = result.site
    contents = {
        "site": {name: getattr(site, name) for name in SITE_METADATA_FIELDS},
        "participants": _encode_table(site.participants),
        "exclusions": _encode_table(site.exclusions),
        "connectivity_only": site.connectivity_only,
        "confirmed_checks": site.confirmed_checks,
        "regions": site.regions,
        "shapes": {atlas: [scan.shape for scan in scans] for atlas, scans in site.series.items()},
        "features": site.anatomy.columns.tolist(),
        "t1_paths": {subject_id: str(path) for subject_id, path in site.t1_paths.items()},
        "problems": [astuple(problem) for problem in result.problems],
        "all_participants": _encode_table(result.all_participants),
        "multi_run_subjects": result.multi_run_subjects,
    }
    yield "contents", json.dumps(contents).encode()
    yield "anatomy", site.anatomy.to_numpy(np.float32).tobytes()
    for atlas, scans in site.series.items():
        for row, scan in enumerate(scans):
            yield f"{atlas}/{row}", scan.tobytes()


def _decode_result(archive: ZipFile) -> LoadResult:
    def read_array(name: str, shape: Iterable[int]) -> ScanArray:
        return np.frombuffer(archive.read(name), np.float32).reshape(tuple(shape)).copy()

    contents: dict[str, Any] = json.loads(archive.read("contents"))
    participants, features = _decode_table(contents["participants"]), contents["features"]
    index = participants.index
    site = SiteData(
        participants=participants,
        exclusions=_decode_table(contents["exclusions"]),
        connectivity_only=tuple(contents["connectivity_only"]),
        confirmed_checks=tuple(contents["confirmed_checks"]),
        series={
            atlas: [read_array(f"{atlas}/{row}", shape) for row, shape in enumerate(shapes)]
            for atlas, shapes in contents["shapes"].items()
        },
        regions={atlas: tuple(names) for atlas, names in contents["regions"].items()},
        anatomy=pd.DataFrame(read_array("anatomy", (len(index), len(features))), index, features),
        t1_paths={subject_id: Path(path) for subject_id, path in contents["t1_paths"].items()},
        **contents["site"],
    )
    problems = Problems(
        Problem(Severity(severity), *fields) for severity, *fields in contents["problems"]
    )
    all_participants = _decode_table(contents["all_participants"])
    return LoadResult(site, problems, all_participants, contents["multi_run_subjects"])


def _encode_table(table: pd.DataFrame) -> dict[str, Any]:
    columns = {name: (str(column.dtype), column.tolist()) for name, column in table.items()}
    return {"identifiers": table.index.tolist(), "columns": columns}


def _decode_table(encoded: dict[str, Any]) -> pd.DataFrame:
    index = pd.Index(encoded["identifiers"], name="participant_id", dtype="str")
    columns = encoded["columns"].items()
    return pd.DataFrame(
        {name: pd.Series(values, index, dtype) for name, (dtype, values) in columns}
    )
