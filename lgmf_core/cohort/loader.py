"""Load every readable file of a site directory, and collect the problems found."""

import logging
from dataclasses import dataclass, replace

import pandas as pd

from lgmf_core.cohort.anatomy import build_anatomy_features, read_anatomy_tables
from lgmf_core.cohort.discovery import T1_DIRECTORY, SiteFiles
from lgmf_core.cohort.identifiers import ParticipantIndex
from lgmf_core.cohort.participants import Participants, read_participants
from lgmf_core.cohort.problems import Problems, Severity, format_items
from lgmf_core.cohort.scans import AtlasScans, read_scans
from lgmf_core.cohort.site_data import ExclusionReason, SiteData
from lgmf_core.cohort.site_file import SiteFile
from lgmf_core.cohort.t1 import match_slices
from lgmf_core.cohort.validation.measurements import report_failed_anatomy
from lgmf_core.support.errors import LgmfError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadResult:
    """The readable part of a site, with the problems found while loading it.

    Attributes:
        site: The subjects that could be read. It is valid only if no problem is an error.
        problems: Every error, exclusion, note and warning.
        all_participants: The parsed table, including the subjects with no readable scan.
        multi_run_subjects: The subjects whose scan concatenates several runs.
    """

    site: SiteData
    problems: Problems
    all_participants: pd.DataFrame
    multi_run_subjects: list[str]


def load_site_files(site_files: SiteFiles, settings: SiteFile) -> LoadResult:
    """Parse the participants table, scans, anatomy and T1 slices, bypassing the cache."""
    problems = Problems()
    participants = read_participants(site_files.participants, settings, problems)
    scans, scan_metadata = read_scans(site_files, participants, settings, problems)
    participants = replace(
        participants, table=_fill_missing_values(participants.table, scan_metadata)
    )
    anatomy = build_anatomy_features(
        read_anatomy_tables(site_files.anatomy, problems), participants, settings, problems
    )
    site = assemble_site(
        site_files.directory.name, participants, scans, anatomy, settings, problems
    )
    subjects = site.participants.index
    report_failed_anatomy(site.anatomy, site_files.directory / settings.anatomy, problems)

    matched_t1_paths = match_slices(
        site_files.t1, ParticipantIndex(participants.locations), problems
    )
    if matched_t1_paths and (
        missing_ids := [subject for subject in subjects if subject not in matched_t1_paths]
    ):
        fix = "Extract them if you have them; the participants are used either way"
        problems.add_warning(
            site_files.t1[0].parent, f"no T1 slices of {format_items(missing_ids)}", fix
        )
    t1_paths = {
        subject: matched_t1_paths[subject] for subject in subjects if subject in matched_t1_paths
    }
    first_atlas = next(iter(scans.values()))
    return LoadResult(
        replace(
            site, t1_paths=t1_paths, has_t1_directory=(site_files.directory / T1_DIRECTORY).is_dir()
        ),
        Problems(dict.fromkeys(problems)),  # Atlases that share a file share its problems.
        participants.table,
        multi_run_subjects=[subject for subject in subjects if len(first_atlas.runs[subject]) > 1],
    )


def assemble_site(
    name: str,
    participants: Participants,
    scans: dict[str, AtlasScans],
    anatomy: pd.DataFrame,
    settings: SiteFile,
    problems: Problems,
) -> SiteData:
    """Build a `SiteData` from the participants who have a scan of every atlas."""
    all_subjects = participants.table.index
    subjects = all_subjects[
        [
            all(subject in atlas_scans.runs for atlas_scans in scans.values())
            for subject in all_subjects
        ]
    ]
    if subjects.empty and not problems.filter_by_severity(Severity.ERROR):
        fix = "Check the scans' names, and what site.yaml excludes"
        problems.add_error(name, "no participant with a scan remains", fix)
    return SiteData(
        name=name,
        participants=participants.table.loc[subjects],
        series={
            atlas: [atlas_scans.join_runs(subject) for subject in subjects]
            for atlas, atlas_scans in scans.items()
        },
        regions={atlas: atlas_scans.regions for atlas, atlas_scans in scans.items()},
        anatomy=anatomy.loc[subjects],
        repetition_time=settings.repetition_time,
        denoising=settings.denoising,
        synthetic=settings.synthetic,
        confirmed_checks=tuple(settings.confirmed),
        connectivity_only=tuple(
            atlas for atlas, atlas_scans in scans.items() if atlas_scans.is_connectivity_only
        ),
        exclusions=participants.listing.drop(subjects).fillna(
            {"reason": ExclusionReason.NO_SCAN.value}
        ),
        has_fold_column=participants.has_fold_column,
    )


def require_valid_site(site: SiteData, problems: Problems, advice: str) -> SiteData:
    """Log the exclusions and notes, and return `site` with `problems` as its `warnings`.

    Raises:
        LgmfError: The first error in `problems`, followed by `advice`.
    """
    if errors := problems.filter_by_severity(Severity.ERROR).group_by_fix():
        remainder = f"and {len(errors) - 1} more: " * (len(errors) > 1)
        raise LgmfError(f"{errors[0]} ({remainder}{advice})")
    for problem in problems.filter_by_severity(Severity.EXCLUSION, Severity.NOTE).group_by_fix():
        logger.warning(problem)
    return replace(site, warnings=tuple(map(str, problems)))


def _fill_missing_values(table: pd.DataFrame, scan_metadata: pd.DataFrame) -> pd.DataFrame:
    """Fill missing motion and repetition times from scan metadata. The table takes precedence."""
    columns = scan_metadata.reindex(table.index).items()
    return table.assign(
        **{name: table.get(name, values).fillna(values) for name, values in columns}
    )
