"""Discover a site's files, in the standard layout or in a supported pipeline's output tree."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from lgmf_core.cohort.formats import tables
from lgmf_core.cohort.formats.filesystem import is_visible, walk_files
from lgmf_core.cohort.problems import SETTING_PLACEHOLDER, UnusableFileError, format_items
from lgmf_core.cohort.readers.abide import AbideFile
from lgmf_core.cohort.readers.afni import NettsFile
from lgmf_core.cohort.readers.bids import BidsFile
from lgmf_core.cohort.readers.conn import ConnFile
from lgmf_core.cohort.readers.dpabi import DpabiFile
from lgmf_core.cohort.readers.halfpipe import HalfpipeFile
from lgmf_core.cohort.readers.scan_file import ScanFile
from lgmf_core.cohort.readers.xcpd import XcpdFile
from lgmf_core.cohort.site_file import AtlasFormat, SiteFile

# A file is read by the first class whose `is_recognised` returns True.
SCAN_READERS = (
    DpabiFile,
    ConnFile,
    NettsFile,
    AbideFile,
    HalfpipeFile,
    XcpdFile,
    BidsFile,
    ScanFile,
)
SERIES_DIRECTORY = "timeseries"
MATRIX_DIRECTORY = "connectivity"
T1_DIRECTORY = "t1"
PARTICIPANTS_TABLE_PATTERN = re.compile("phenotyp|participant|demographic|subjects", re.IGNORECASE)


@dataclass(frozen=True)
class AtlasFiles:
    """One atlas's scan files. `root` is the directory that was searched for them."""

    root: Path
    files: list[ScanFile]
    settings: AtlasFormat


@dataclass(frozen=True)
class SiteFiles:
    """The paths of a site's input files."""

    directory: Path
    participants: Path
    atlases: dict[str, AtlasFiles]
    anatomy: list[Path]
    t1: list[Path]

    def list_files(self) -> list[Path]:
        """List every path that loading the site may open, including sidecars."""
        scans = dict.fromkeys(file for atlas in self.atlases.values() for file in atlas.files)
        scan_paths = [path for scan in scans for path in (scan.path, *scan.find_companion_files())]
        table_paths = (self.participants, self.participants.with_suffix(".json"))
        return [*table_paths, *self.anatomy, *scan_paths, *self.t1]


def find_site_files(directory: Path, settings: SiteFile) -> SiteFiles:
    """Discover the input files of the site in `directory`, without opening them.

    Raises:
        UnusableFileError: If there is no unique participants table or no scan, or if an atlas or
            directory that `settings` names is missing.
    """
    participants = _find_participants_table(directory, settings)
    anatomy = directory / settings.anatomy
    if "anatomy" in settings.model_fields_set and not anatomy.is_dir():
        raise UnusableFileError(anatomy, "no such directory", "Correct `anatomy` in site.yaml")
    t1_paths = [
        path for path in sorted(directory.glob(f"{T1_DIRECTORY}/*.npy")) if is_visible(path.name)
    ]
    atlases = _find_atlases(directory, settings)
    return SiteFiles(directory, participants, atlases, _list_entries(anatomy), t1_paths)


def has_standard_layout(directory: Path) -> bool:
    return (directory / SERIES_DIRECTORY).is_dir() or (directory / MATRIX_DIRECTORY).is_dir()


def find_tables(directory: Path) -> list[Path]:
    """List the files directly in `directory` that have a table's suffix."""
    return [path for path in _list_entries(directory) if path.suffix.lower() in tables.SUFFIXES]


def _list_entries(directory: Path) -> list[Path]:
    """List a directory's visible entries, except READMEs and licences."""
    return [
        path
        for path in sorted(directory.glob("*"))
        if is_visible(path.name) and not path.name.lower().startswith(("readme", "licen"))
    ]


def _find_participants_table(directory: Path, settings: SiteFile) -> Path:
    if settings.participants:
        return directory / settings.participants
    paths = find_tables(directory)
    exact_matches = [path for path in paths if path.stem.lower() == "participants"]
    partial_matches = [path for path in paths if PARTICIPANTS_TABLE_PATTERN.search(path.stem)]
    candidates = exact_matches or partial_matches or paths
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        fix = "Add it as TSV, CSV or xlsx, or give its path under `participants` in site.yaml"
        raise UnusableFileError(directory / "participants.tsv", "no such file", fix)
    cause = f"{format_items(path.name for path in candidates)} could each be the participants table"
    fix = f"Name the right one, as in {SETTING_PLACEHOLDER}"
    raise UnusableFileError(directory, cause, fix, participants=candidates[0].name)


def _find_atlases(directory: Path, settings: SiteFile) -> dict[str, AtlasFiles]:
    declared = {
        name: AtlasFiles(directory, _find_declared_files(directory, atlas.files), atlas)
        for name, atlas in settings.atlases.items()
        if atlas.files
    }
    declared_paths = {file.path for atlas in declared.values() for file in atlas.files}
    series_root, matrix_root = directory / SERIES_DIRECTORY, directory / MATRIX_DIRECTORY
    root = directory / (settings.timeseries or (series_root if series_root.is_dir() else ""))
    # Time series are more informative than the same atlas's matrices, so they override them.
    atlases = _search_directory(matrix_root, directory, settings, declared_paths)
    excluded_paths = declared_paths | set(walk_files(matrix_root))
    atlases |= _search_directory(root, directory, settings, excluded_paths) | declared

    # An atlas declared only by its `columns` shares the files of another such atlas.
    multi_atlas = next((atlas for atlas in atlases.values() if atlas.settings.columns), None)
    for name, atlas_format in settings.atlases.items():
        if name not in atlases and atlas_format.columns and multi_atlas:
            atlases[name] = AtlasFiles(multi_atlas.root, multi_atlas.files, atlas_format)
    if not atlases:
        raise UnusableFileError(
            root,
            "no time series of a recognisable atlas" if root.is_dir() else "no such directory",
            "Put them in timeseries/<atlas>/, or matrices in connectivity/<atlas>/, "
            f"or write {SETTING_PLACEHOLDER}",
            atlases={"aal": {"files": "DIRECTORY"}},
        )
    if missing := {*settings.atlases, *settings.use_atlases} - set(atlases):
        cause = (
            f"site.yaml names the atlas {format_items(sorted(missing))}, "
            f"but the files are {format_items(atlases)}"
        )
        raise UnusableFileError(root, cause, "Correct the name, or give that atlas its `files`")
    return {name: atlases[name] for name in sorted(settings.use_atlases or atlases)}


def _search_directory(
    root: Path, site_directory: Path, settings: SiteFile, excluded_paths: set[Path]
) -> dict[str, AtlasFiles]:
    """Group the scan files below `root` by atlas."""
    is_standard = root in (site_directory / SERIES_DIRECTORY, site_directory / MATRIX_DIRECTORY)
    atlases: dict[str, AtlasFiles] = {}
    for file in _detect_scan_files(path for path in walk_files(root) if path not in excluded_paths):
        has_atlas_directory = is_standard and file.path.parent != root
        atlas_directory = file.path.parts[len(root.parts)] if has_atlas_directory else None
        for name, columns in file.get_atlas_columns(atlas_directory).items():
            if name not in atlases:
                atlas_format = settings.atlases.get(name, AtlasFormat())
                atlas_format = atlas_format.model_copy(
                    update={"columns": atlas_format.columns or columns}
                )
                atlases[name] = AtlasFiles(root / (atlas_directory or ""), [], atlas_format)
            atlases[name].files.append(file)
    return atlases


def _find_declared_files(directory: Path, pattern: str) -> list[ScanFile]:
    """Resolve an atlas's `files` setting, which is a directory or a glob pattern."""
    if (directory / pattern).is_dir():
        files = list(_detect_scan_files(walk_files(directory / pattern)))
    else:
        # Path.glob rejects absolute patterns.
        names = glob.glob(pattern, root_dir=directory, recursive=True)  # noqa: PTH207
        paths = {directory / name for name in names}
        parents = {path.parent for path in paths}
        siblings = (path for parent in parents for path in _list_entries(parent))
        files = [file for file in _detect_scan_files(sorted(siblings)) if file.path in paths]
    if not files:
        fix = "Correct `files` in site.yaml"
        raise UnusableFileError(directory / pattern, "no time series", fix)
    return files


def _detect_scan_files(paths: Iterable[Path]) -> Iterator[ScanFile]:
    """Wrap each path in its reader, and yield those that are scans."""
    sibling_groups = defaultdict(list)
    for path in paths:
        sibling_groups[path.parent, path.name.partition("_")[0]].append(path)
    for siblings in sibling_groups.values():
        for path in siblings:
            candidates = (reader(path, siblings) for reader in SCAN_READERS)
            file = next(file for file in candidates if file.is_recognised())
            if file.is_scan():
                yield file
