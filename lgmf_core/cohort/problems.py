"""Diagnostics for a site's files. Readers collect them, so that one run reports them all."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import PurePath
from typing import Any

import yaml

from lgmf_core.support.errors import LgmfError

SETTING_PLACEHOLDER = "<setting>"  # In `Problem.fix`, replaced by `Problem.setting` as YAML.
MIN_GROUP_SIZE = 3

type SuggestedSetting = Mapping[str, Any]


class Severity(StrEnum):
    ERROR = "error"  # The site cannot be used until this is fixed.
    EXCLUSION = "left out"  # Some data is not used. Every command logs this.
    NOTE = "note"  # Data is used, possibly unintentionally. Every command logs this.
    WARNING = "warning"


@dataclass(frozen=True)
class Problem:
    """One diagnostic.

    Attributes:
        location: The file or directory, with the sheet and row where known.
        cause: What is wrong, without a final full stop.
        fix: What to do, without a final full stop. Problems with the same fix are grouped.
        setting: The site.yaml fragment that would resolve the problem, if there is one.
    """

    severity: Severity
    location: str
    cause: str
    fix: str
    setting: SuggestedSetting = field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        fix = self.fix
        if self.setting:
            flow_yaml = yaml.safe_dump(
                self.setting, default_flow_style=True, width=math.inf, allow_unicode=True
            )
            fix = fix.replace(SETTING_PLACEHOLDER, f"`{flow_yaml.strip()[1:-1]}` in site.yaml")
        return " ".join(f"{self.location}: {self.cause}. {fix}.".splitlines())


class UnusableFileError(LgmfError):
    """A `Problem` that aborts the reading of one file."""

    def __init__(self, location: object, cause: str, fix: str, **setting: Any) -> None:
        self.problem = Problem(Severity.ERROR, str(location), cause, fix, setting)
        super().__init__(str(self.problem))


class Problems(list[Problem]):
    """A list of diagnostics. The keyword arguments of `add_*` become `Problem.setting`."""

    def add_error(self, location: object, cause: str, fix: str, **setting: Any) -> None:
        self.append(Problem(Severity.ERROR, str(location), cause, fix, setting))

    def add_exclusion(self, location: object, cause: str, fix: str, **setting: Any) -> None:
        self.append(Problem(Severity.EXCLUSION, str(location), cause, fix, setting))

    def add_note(self, location: object, cause: str, fix: str, **setting: Any) -> None:
        self.append(Problem(Severity.NOTE, str(location), cause, fix, setting))

    def add_warning(self, location: object, cause: str, fix: str, **setting: Any) -> None:
        self.append(Problem(Severity.WARNING, str(location), cause, fix, setting))

    def filter_by_severity(self, *severities: Severity) -> Problems:
        """Return the problems that have one of `severities`, in the order of `severities`."""
        return Problems(
            problem for severity in severities for problem in self if problem.severity == severity
        )

    def group_by_fix(self) -> Problems:
        """Collapse `MIN_GROUP_SIZE` or more problems with the same severity and fix into one."""
        groups = defaultdict(list)
        for problem in self:
            groups[problem.severity, problem.fix].append(problem)
        return Problems(problem for group in groups.values() for problem in _collapse_group(group))

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Record an `UnusableFileError` raised in the block, and continue after the block."""
        try:
            yield
        except UnusableFileError as error:
            self.append(error.problem)


def _collapse_group(group: list[Problem]) -> list[Problem]:
    if len(group) < MIN_GROUP_SIZE:
        return group
    first = group[0]
    other_locations = dict.fromkeys(
        _shorten_location(problem.location)
        for problem in group
        if problem.location != first.location
    )
    examples = f", as in {' and '.join(list(other_locations)[:2])}" if other_locations else ""
    cause = f"{first.cause} ({len(group):,} like this{examples})"
    return [
        replace(first, cause=cause, setting=merge_settings(problem.setting for problem in group))
    ]


def _shorten_location(location: str) -> str:
    """Return a file's name without its directory, or a row without its file."""
    return PurePath(location).name.rpartition(", ")[2]


def merge_settings(settings: Iterable[SuggestedSetting]) -> dict[str, Any]:
    """Deep-merge site.yaml fragments. Lists are united; in a conflict the later value wins."""

    def merge_values(old_value: Any, new_value: Any) -> Any:
        if isinstance(old_value, dict) and isinstance(new_value, dict):
            return old_value | {
                key: merge_values(old_value.get(key), value) for key, value in new_value.items()
            }
        return (
            [*dict.fromkeys(old_value + new_value)]
            if type(old_value) is type(new_value) is list
            else new_value
        )

    merged: dict[str, Any] = {}
    for setting in settings:
        merged = merge_values(merged, dict(setting))
    return merged


def format_items(items: Iterable[object], max_items: int = 5) -> str:
    """Join the first `max_items` items and count the rest, as in "a, b and 3 more"."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - max_items} more" if len(names) > max_items else ""
    return ", ".join(names[:max_items]) + suffix


def format_count(item_count: int, noun: str) -> str:
    """Format a count with its pluralised noun, as in "1,200 scans"."""
    return f"{item_count:,} {noun}{'' if item_count == 1 else 's'}"
