"""Build a site from arrays and DataFrames, with the same validation as for files."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from lgmf_core.cohort.anatomy import build_anatomy_features
from lgmf_core.cohort.formats.matrices import Matrix, validate_matrix_values
from lgmf_core.cohort.formats.tables import Table
from lgmf_core.cohort.identifiers import ParticipantIndex
from lgmf_core.cohort.loader import assemble_site, require_valid_site
from lgmf_core.cohort.participants import Participants, parse_participants
from lgmf_core.cohort.problems import Problems, UnusableFileError, format_count, format_items
from lgmf_core.cohort.runs import Run, build_run
from lgmf_core.cohort.scans import report_missing_scan, validate_scans
from lgmf_core.cohort.site_data import SiteData
from lgmf_core.cohort.site_file import AtlasFormat, SiteFile
from lgmf_core.cohort.validation.measurements import report_failed_anatomy
from lgmf_core.support.errors import LgmfError

type ScanArrays = Sequence[ArrayLike] | Mapping[str, ArrayLike]


def build_site(
    name: str,
    participants: pd.DataFrame,
    *,
    timeseries: Mapping[str, ScanArrays] | None = None,
    connectivity: Mapping[str, ScanArrays] | None = None,
    regions: Mapping[str, Sequence[str]] | None = None,
    anatomy: pd.DataFrame | None = None,
    **site_file: Any,
) -> SiteData:
    """Build the `SiteData` that `read_site` would return for the same data in files.

    Args:
        name: The site's name.
        participants: One row per subject, with identifiers in a column or the index.
        timeseries: For each atlas, arrays of shape [time_point_count, region_count], in the row
            order of `participants` or keyed by identifier.
        connectivity: As `timeseries`, with arrays of shape [region_count, region_count].
        regions: For each atlas, its region names. A DataFrame's column names take precedence.
        anatomy: Anatomical features, with identifiers in a column or the index.
        **site_file: The keys of site.yaml.

    Raises:
        LgmfError: The first validation error.
    """
    settings = SiteFile.from_dict({"decimal": "."} | site_file, name)
    scans_by_atlas = _lowercase_keys(connectivity) | _lowercase_keys(timeseries)
    if not scans_by_atlas:
        raise LgmfError(f"{name}: no scans. Give `timeseries` or `connectivity`, by atlas.")
    if missing_atlases := {
        *settings.use_atlases,
        *settings.atlases,
        *_lowercase_keys(regions),
    } - set(scans_by_atlas):
        raise LgmfError(
            f"{name}: no scans of {format_items(sorted(missing_atlases))}. Correct the atlas name."
        )
    problems = Problems()
    table = _convert_to_table(participants, Path(name, "participants"))
    parsed = parse_participants([table], {}, settings, problems)
    atlas_formats = {
        atlas: settings.atlases.get(atlas, AtlasFormat())
        for atlas in sorted(settings.use_atlases or scans_by_atlas)
    }
    runs: dict[str, list[Run]] = {atlas: [] for atlas in atlas_formats}
    for atlas, atlas_format in atlas_formats.items():
        location, region_names = Path(name, atlas), _lowercase_keys(regions).get(atlas, ())
        scans = _key_scans_by_participant(
            scans_by_atlas[atlas], location, parsed, len(participants), problems
        )
        for subject in parsed.table.index:
            if subject not in scans:
                report_missing_scan(subject, [atlas], parsed, settings, problems)
                continue
            with problems.collect_errors():
                matrix = _convert_to_matrix(scans[subject], region_names, location / subject)
                runs[atlas].append(
                    build_run(subject, location / subject, matrix, atlas_format, problems)
                )
    connectivity_atlases = scans_by_atlas.keys() - _lowercase_keys(timeseries).keys()
    valid_scans = validate_scans(runs, atlas_formats, connectivity_atlases, parsed, problems)
    tables = [] if anatomy is None else [_convert_to_table(anatomy, Path(name, "anatomy"))]
    features = build_anatomy_features(tables, parsed, settings, problems)
    site = assemble_site(name, parsed, valid_scans, features, settings, problems)
    report_failed_anatomy(site.anatomy, Path(name, "anatomy"), problems)
    return require_valid_site(
        site, problems, advice="build_site takes site.yaml's keys as keywords"
    )


def _lowercase_keys(by_atlas: Mapping[str, Any] | None) -> dict[str, Any]:
    return {atlas.lower(): value for atlas, value in (by_atlas or {}).items()}


def _convert_to_table(frame: pd.DataFrame, location: Path) -> Table:
    if frame.index.name is None and not pd.api.types.is_numeric_dtype(frame.index):
        frame = frame.rename_axis("id")  # A low-priority alias, so a column takes precedence.
    if frame.index.name is not None and frame.index.name not in frame:
        frame = frame.reset_index()
    cells = frame.to_numpy(dtype=object, na_value="", copy=True)
    texts = np.frompyfunc(lambda cell: str(cell).strip().removesuffix(".0"), 1, 1)(cells)
    return Table(location, None, [str(name) for name in frame], texts, list(range(len(frame))))


def _key_scans_by_participant(
    scans: ScanArrays,
    location: Path,
    participants: Participants,
    row_count: int,
    problems: Problems,
) -> dict[str, ArrayLike]:
    if not isinstance(scans, Mapping):
        if not len(scans) == row_count == len(participants.locations):
            cause = (
                f"{format_count(len(scans), 'scan')} for "
                f"{format_count(len(participants.locations), 'participant')}"
            )
            fix = "Give one row and one scan for each, or key the scans by identifier"
            raise UnusableFileError(location, cause, fix)
        return dict(zip(participants.locations, scans, strict=True))
    participant_index, scan_by_subject = ParticipantIndex(participants.locations), {}
    for key, scan in scans.items():
        if not (matches := participant_index.match_exactly(str(key))):
            problems.add_exclusion(
                location / str(key), "is no participant_id", "Add a row, or correct it"
            )
        elif matches[0] in scan_by_subject:
            problems.add_error(
                location / str(key), f"a second scan of {matches[0]}", "Join or drop runs"
            )
        else:
            scan_by_subject[matches[0]] = scan
    return scan_by_subject


def _convert_to_matrix(scan: ArrayLike, region_names: Iterable[object], location: Path) -> Matrix:
    values = validate_matrix_values(location, np.asarray(scan))
    column_names = [name for name in getattr(scan, "columns", ()) if isinstance(name, str)]
    headers = tuple(map(str, column_names or region_names))
    if headers and len(headers) != values.shape[1]:
        cause = f"has {values.shape[1]} columns for {format_count(len(headers), 'region name')}"
        raise UnusableFileError(location, cause, "Give one name for each column")
    return Matrix(values, headers)
