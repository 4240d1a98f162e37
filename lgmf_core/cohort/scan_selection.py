"""Assign scan files to participants, and select the runs of one resting-state session."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from lgmf_core.cohort.discovery import AtlasFiles
from lgmf_core.cohort.identifiers import RUN_MARKER, SUBJECT_PREFIX, ParticipantIndex
from lgmf_core.cohort.problems import SETTING_PLACEHOLDER, Problems, UnusableFileError, format_items
from lgmf_core.cohort.readers.bids import parse_bids_entities
from lgmf_core.cohort.readers.scan_file import ScanFile
from lgmf_core.cohort.site_file import SiteFile
from lgmf_core.cohort.visits import BASELINE_PATTERN, get_natural_sort_key, sort_visit_labels

REST_TASK_LABEL = re.compile(
    r"^(rest(?!r)|eyes?(open|closed)|e[oc](rest|$)|rs(fmri)?\d*$)", re.IGNORECASE
)
REST_IN_NAME = re.compile(r"(?<![a-z])rest", re.IGNORECASE)
SESSION = re.compile(r"(?<![^\W_])(?:ses-([^\W_]+)|ses(?:sion)?[-_]?(\d+))", re.IGNORECASE)


def group_files_by_participant(
    atlas_name: str,
    atlas: AtlasFiles,
    participant_index: ParticipantIndex,
    settings: SiteFile,
    problems: Problems,
) -> dict[str, list[ScanFile]]:
    """Filter an atlas's files by `settings.bids` and by task, and group them by participant.

    A file is matched by its name, or else by its directories. Unmatched and ambiguous files and
    mixed sessions are recorded in `problems`.
    """
    files = [file for file in atlas.files if _matches_entities(file, atlas.root, settings.bids)]
    if "task" not in settings.bids:
        files = _select_resting_scans(files, atlas.root, problems)
    files = _drop_concatenated_runs(files)
    # A follow-up must not replace a missed baseline, even if no participant has both sessions.
    sessions = _list_sessions((file.path for file in files), atlas.root)
    has_baseline = any(map(BASELINE_PATTERN.search, sessions))
    if len(sessions) > 1 and has_baseline and not settings.join_sessions:
        problems.append(_build_sessions_error(atlas.root, sessions).problem)

    directory_matches = {
        file: _match_directories(file.path, atlas.root, participant_index) for file in files
    }
    participants_by_name = defaultdict(set)
    for file, matches in directory_matches.items():
        participants_by_name[file.path.name].update(matches)
    # The atlas's name is removed, so that cc200 does not match participant 200.
    atlas_suffix = re.compile(rf"(?<![^\W_])(rois_)?{re.escape(atlas_name)}$", re.IGNORECASE)
    files_by_participant = defaultdict(list)
    for file in files:
        matches = file.match_participants(participant_index, atlas_suffix.sub("", file.path.stem))
        # A name that occurs in several participants' directories identifies none of them.
        is_generic_name = not matches or len(participants_by_name[file.path.name]) > 1
        if is_generic_name and not SUBJECT_PREFIX.search(file.path.stem.casefold()):
            matches = directory_matches[file]
        if len(matches) == 1:
            files_by_participant[matches[0]].append(file)
        elif matches:
            cause = f"its name matches the participants {format_items(matches)}"
            problems.add_error(file.path, cause, "Start the name with sub-<participant_id>_")
        else:
            cause = "its name holds no participant_id of the table, so it is not used"
            problems.add_exclusion(
                file.path, cause, "Add the participant's row, or correct the name"
            )
    has_one_file_each = all(len(group) == 1 for group in files_by_participant.values())
    if len(sessions) > 1 and has_one_file_each and not (settings.join_sessions or has_baseline):
        cause = f"participants' scans come from different sessions ({format_items(sessions)})"
        fix = "If some are follow-ups, choose one under `bids` in site.yaml"
        problems.add_note(atlas.root, cause, fix)
    return files_by_participant


def sort_runs(
    files: list[ScanFile],
    atlas_name: str,
    atlas: AtlasFiles,
    site_directory: Path,
    settings: SiteFile,
) -> list[ScanFile]:
    """Sort one participant's files of one atlas into run order.

    Raises:
        UnusableFileError: If the paths differ in more than run markers, or in session without
            `settings.join_sessions`. Where a setting can select one file, the error suggests it.
    """
    if len(files) == 1:
        return files
    paths = [file.path for file in files]
    file_entities = [_parse_path_entities(path, atlas.root) for path in paths]
    sessions = _list_sessions(paths, atlas.root)
    if len(sessions) > 1 and not settings.join_sessions:
        raise _build_sessions_error(atlas.root, sessions)
    if len({RUN_MARKER.sub("", str(path)) for path in paths}) == 1:
        return sorted(files, key=lambda file: get_natural_sort_key(str(file.path)))
    if len({path.name for path in paths}) == 1:
        raise _build_directories_error(paths, atlas_name, atlas, site_directory)
    differing_entities = {
        key: next(entities[key] for entities in file_entities if key in entities)
        for key in sorted(set().union(*file_entities) - {"sub", "ses", "run", "dir"})
        if len({entities.get(key) for entities in file_entities}) > 1
    }
    cause = f"the same participant also has {format_items((path.name for path in paths[1:]), 2)}"
    if differing_entities:
        raise UnusableFileError(
            paths[0], cause, f"Choose, as in {SETTING_PLACEHOLDER}", bids=differing_entities
        )
    names = sort_visit_labels(path.name for path in paths)
    suffix = f"_{names[0].rpartition('_')[2]}"
    fix = "If they are runs, mark their names with _run-1, _run-2; if not, keep one"
    if sum(name.endswith(suffix) for name in names) != 1:
        raise UnusableFileError(paths[0], cause, fix)
    pattern = os.path.relpath(atlas.root / "**" / f"*{suffix}", site_directory)
    fix += f", or write {SETTING_PLACEHOLDER}"
    raise UnusableFileError(paths[0], cause, fix, atlases={atlas_name: {"files": pattern}})


def _list_sessions(paths: Iterable[Path], root: Path) -> list[str]:
    return sort_visit_labels(
        {_parse_path_entities(path, root).get("ses", "") for path in paths} - {""}
    )


def _build_sessions_error(root: Path, sessions: list[str]) -> UnusableFileError:
    return UnusableFileError(
        root,
        f"the scans come from the sessions {format_items(f'ses-{label}' for label in sessions)}",
        f"Illness can change between visits, so choose one, as in {SETTING_PLACEHOLDER}. "
        "If they are one visit, write `join_sessions: true`",
        bids={"ses": sessions[0]},
    )


def _parse_path_entities(path: Path, root: Path) -> dict[str, str]:
    """Parse the BIDS entities of a file's name and of its directories below `root`."""
    parts = _get_relative_parts(path, root)
    entities = {key: label for part in parts for key, label in parse_bids_entities(part).items()}
    if sessions := SESSION.findall("/".join(parts)):
        entities["ses"] = "".join(sessions[-1])
    return entities


def _get_relative_parts(path: Path, root: Path) -> list[str]:
    return [part for part in Path(os.path.relpath(path, root)).parts if part != ".."]


def _matches_entities(file: ScanFile, root: Path, expected: dict[str, str]) -> bool:
    """Return whether each of the `expected` entities is equal in the file's path or absent."""

    def matches_entity(key: str, label: str) -> bool:
        # task-restAP is one of the runs of `task: rest`.
        is_run = label.casefold() == "rest" and RUN_MARKER.fullmatch(f"{key}-{actual.get(key)}")
        return actual.get(key, label).casefold() == label.casefold() or bool(is_run)

    actual = _parse_path_entities(file.path, root) if expected else {}
    return all(matches_entity(key, label) for key, label in expected.items())


def _select_resting_scans(files: list[ScanFile], root: Path, problems: Problems) -> list[ScanFile]:
    tasks = {file: _parse_path_entities(file.path, root).get("task", "rest") for file in files}
    other_tasks = sorted({task for task in tasks.values() if not REST_TASK_LABEL.search(task)})
    resting_files = [file for file, task in tasks.items() if task not in other_tasks]
    if not other_tasks:
        unmarked_paths = [file.path for file in files if not REST_IN_NAME.search(file.path.name)]
        for path in unmarked_paths if 2 * len(unmarked_paths) < len(files) else ():
            cause = "is used as a resting scan, though unlike most its name does not say so"
            problems.add_note(path, cause, "If it is a task scan, remove it")
        return files
    task_list = format_items(f"task-{task}" for task in other_tasks)
    if resting_files:
        cause = f"only resting scans are used, and not those of {task_list}"
        problems.add_exclusion(
            root, cause, f"To confirm this, write {SETTING_PLACEHOLDER}", bids={"task": "rest"}
        )
        return resting_files
    # A single task for all participants may be intended, or be the site's own label for rest.
    add_problem = problems.add_note if len(other_tasks) == 1 else problems.add_error
    cause = f"no scan is a resting scan, according to the name {task_list}"
    add_problem(
        root,
        cause,
        f"If that task is intended, write {SETTING_PLACEHOLDER}",
        bids={"task": other_tasks[0]},
    )
    return files


def _drop_concatenated_runs(files: list[ScanFile]) -> list[ScanFile]:
    """Drop the concatenation of a subject's runs that XCP-D can write beside the runs."""
    concatenated_paths = {
        file.path.with_name(name)
        for file in files
        for pattern in (r"_run-\d+", r"_(run|dir)-[^_]+")
        if (name := re.sub(pattern, "", file.path.name)) != file.path.name
        and file.path.stem.endswith("_timeseries")
    }
    return [file for file in files if file.path not in concatenated_paths]


def _match_directories(path: Path, root: Path, participant_index: ParticipantIndex) -> list[str]:
    """Match the innermost directory below `root` whose name is a participant's identifier."""
    directories = reversed(_get_relative_parts(path.parent, root))
    return next(filter(None, map(participant_index.match_exactly, directories)), [])


def _build_directories_error(
    paths: list[Path], atlas_name: str, atlas: AtlasFiles, site_directory: Path
) -> UnusableFileError:
    """Build the error for scans that two pipelines, or two branches of one, have both written."""
    common_path = Path(os.path.commonpath(paths))
    branches = sort_visit_labels({path.relative_to(common_path).parts[0] for path in paths})
    first_branch = os.path.relpath(common_path / branches[0], site_directory)
    cause = f"the same scans are in {' and in '.join(branches)}"
    fix = f"Choose one directory, as in {SETTING_PLACEHOLDER}"
    if atlas.root.name.lower() == atlas_name or atlas.settings.files:
        return UnusableFileError(
            common_path, cause, fix, atlases={atlas_name: {"files": first_branch}}
        )
    return UnusableFileError(common_path, cause, fix, timeseries=first_branch)
