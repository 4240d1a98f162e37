"""Read and validate every participant's runs of every atlas."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd

from lgmf_core.cohort.correlations import average_correlations, convert_to_correlations
from lgmf_core.cohort.discovery import MATRIX_DIRECTORY, SiteFiles
from lgmf_core.cohort.identifiers import ParticipantIndex
from lgmf_core.cohort.participants import Participants
from lgmf_core.cohort.problems import SETTING_PLACEHOLDER, Problems, format_items
from lgmf_core.cohort.runs import Run, build_run
from lgmf_core.cohort.scan_selection import group_files_by_participant, sort_runs
from lgmf_core.cohort.site_data import ScanArray
from lgmf_core.cohort.site_file import AtlasFormat, SiteFile
from lgmf_core.cohort.validation.duplicates import report_duplicates
from lgmf_core.cohort.validation.regions import align_regions, filter_runs_by_kind


@dataclass(frozen=True)
class AtlasScans:
    """Each participant's valid runs of one atlas, in run order."""

    runs: dict[str, list[Run]]
    regions: tuple[str, ...]
    is_connectivity_only: bool

    def join_runs(self, participant: str) -> ScanArray:
        """Concatenate a participant's time series, or average their connectivity matrices.

        With one scan per participant, their runs cannot leak across a train/test split.
        """
        runs = [run.series for run in self.runs[participant]]
        if len(runs) == 1:
            return runs[0]
        return average_correlations(runs) if self.is_connectivity_only else np.concatenate(runs)


def read_scans(
    site_files: SiteFiles, participants: Participants, settings: SiteFile, problems: Problems
) -> tuple[dict[str, AtlasScans], pd.DataFrame]:
    """Read the scans of all participants, recording unusable files in `problems`.

    Returns:
        The scans by atlas, and a table by participant of the `repetition_time` and `mean_fd` that
        the pipeline recorded, averaged over the runs of the first atlas.
    """
    participant_index, atlases = ParticipantIndex(participants.locations), site_files.atlases
    files = {
        name: group_files_by_participant(name, atlas, participant_index, settings, problems)
        for name, atlas in atlases.items()
    }
    for name, files_by_participant in files.items():
        # Otherwise one subject's file would exclude all the others, and disclose its atlas's name.
        if settings.skip_without_scan and len(files_by_participant) == 1 < len(
            participants.locations
        ):
            problems.add_error(
                atlases[name].root,
                f"only {format_items(files_by_participant)} has a resting scan of {name}, so "
                "`skip_without_scan` would skip every other participant",
                "Remove that file, add the others' files, or list the others under `exclude` in "
                "site.yaml",
            )
    runs: dict[str, list[Run]] = {name: [] for name in files}
    run_metadata, first_atlas = [], next(iter(files))
    for participant in participants.table.index:
        if missing_atlases := [name for name in files if participant not in files[name]]:
            report_missing_scan(participant, missing_atlases, participants, settings, problems)
            continue
        # One file can contain several atlases in different columns, and is read only once.
        atlases_by_file = defaultdict(list)
        for name, atlas in atlases.items():
            with problems.collect_errors():
                run_files = files[name][participant]
                for file in sort_runs(run_files, name, atlas, site_files.directory, settings):
                    atlases_by_file[file].append(name)
        for file, names in atlases_by_file.items():
            with problems.collect_errors():
                matrix = file.read_matrix(settings.decimal, problems)
                for name in names:
                    selected = file.select_atlas_regions(name, matrix)
                    runs[name].append(
                        build_run(
                            participant, file.path, selected, atlases[name].settings, problems
                        )
                    )
            if first_atlas in names:
                run_metadata.append((participant, file.read_metadata(problems)))
    atlas_settings = {name: atlas.settings for name, atlas in atlases.items()}
    matrix_root = site_files.directory / MATRIX_DIRECTORY
    connectivity_atlases = [
        name for name, atlas in atlases.items() if atlas.root.parent == matrix_root
    ]
    metadata = pd.DataFrame(
        [fields for _, fields in run_metadata],
        index=[participant for participant, _ in run_metadata],
    )
    scans = validate_scans(runs, atlas_settings, connectivity_atlases, participants, problems)
    return scans, metadata.groupby(level=0).mean().round(6)


def validate_scans(
    runs: dict[str, list[Run]],
    atlas_settings: dict[str, AtlasFormat],
    connectivity_atlases: Collection[str],
    participants: Participants,
    problems: Problems,
) -> dict[str, AtlasScans]:
    """Keep each atlas's mutually consistent runs, and report the others and any duplicates.

    The runs of `connectivity_atlases` must be connectivity matrices. For any other atlas, the
    majority of its runs decides between matrices and time series.
    """
    valid_runs, scans = {}, {}
    for name, atlas_format in atlas_settings.items():
        atlas_runs = filter_runs_by_kind(runs[name], name in connectivity_atlases, problems)
        is_connectivity_only = any(run.is_matrix for run in atlas_runs)
        if is_connectivity_only:
            atlas_runs = convert_to_correlations(name, atlas_runs, atlas_format.values, problems)
        valid_runs[name] = align_regions(name, atlas_runs, atlas_format, problems)
        runs_by_participant = defaultdict(list)
        for run in valid_runs[name]:
            runs_by_participant[run.participant].append(run)
        regions = valid_runs[name][0].regions if valid_runs[name] else ()
        scans[name] = AtlasScans(dict(runs_by_participant), regions, is_connectivity_only)
    report_duplicates(
        valid_runs.values(), participants.table["diagnosis_as_written"].notna(), problems
    )
    return scans


def report_missing_scan(
    participant: str,
    atlases: list[str],
    participants: Participants,
    settings: SiteFile,
    problems: Problems,
) -> None:
    """Report a participant without a scan of `atlases`: an error unless `skip_without_scan`."""
    location = participants.locations[participant]
    cause = f"{participant} has no {format_items(atlases)} time series or matrix of a resting scan"
    if settings.skip_without_scan:
        problems.add_exclusion(location, f"{cause}, and is skipped", "Add the file to include them")
    else:
        fix = f"Add a file named after them, or write {SETTING_PLACEHOLDER}"
        problems.add_error(location, cause, fix, skip_without_scan=True)
