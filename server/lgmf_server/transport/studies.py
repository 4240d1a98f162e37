"""A federation's studies, numbered in order, and the choice between resuming and starting one."""

import json
import secrets
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from lgmf_core.protocol.accountant_state import PriorStudyAccount
from lgmf_core.protocol.plan import Plan
from lgmf_core.study import Study
from lgmf_core.support.errors import LgmfError
from lgmf_core.support.serialisation import StoredFile
from lgmf_server.aggregation.journal import Journal
from lgmf_server.transport.federation_directory import FederationDirectory

SettingsDict = dict[str, Any]
FORMAT_1_DEFAULTS = Path(__file__).with_name("defaults-1.json")


class StudyRecord(StoredFile):
    """The content of a study's study.json.

    Attributes:
        defaults: The default settings of the release that created the study.
        file_settings: study.yaml merged over `defaults`.
        settings: `file_settings` with --rounds applied.
        delivered_sites: The sites that have received the model.
        prior_accounts: Pairs of a site's name and its spending on an earlier study.
    """

    description = "a study's record"

    version: Literal[1, 2] = 2  # type: ignore[assignment]
    id: str = Field(default_factory=lambda: secrets.token_hex(16))
    defaults: SettingsDict = Field(
        default_factory=lambda: json.loads(FORMAT_1_DEFAULTS.read_bytes())
    )
    file_settings: Annotated[SettingsDict, Field(alias="written")]
    settings: SettingsDict
    is_finished: Annotated[bool, Field(alias="finished")] = False
    delivered_sites: Annotated[set[str], Field(alias="delivered")] = Field(default_factory=set)
    prior_accounts: Annotated[list[tuple[str, PriorStudyAccount]], Field(alias="earlier")] = Field(
        default_factory=list
    )

    @classmethod
    def from_study(cls, study: Study, rounds: int | None, defaults: SettingsDict) -> Self:
        file_settings = _merge_settings(defaults, study.model_dump(mode="json", exclude_unset=True))
        settings = _merge_settings(
            file_settings, {} if rounds is None else {"training": {"rounds": rounds}}
        )
        return cls(defaults=defaults, file_settings=file_settings, settings=settings)

    def matches_study(self, study: Study, rounds: int | None) -> bool:
        """Return whether `study` has these settings, ignoring defaults that a release changed."""
        requested = self.from_study(study, rounds, self.defaults)
        return requested.settings == self.settings or (
            rounds is None and requested.file_settings == self.file_settings
        )


@dataclass
class StudyDirectory:
    """One numbered study. `notice` is printed when the coordinator starts."""

    path: Path
    record: StudyRecord
    notice: str = ""

    @classmethod
    def resume_or_create(
        cls, federation: FederationDirectory, *, rounds: int | None, new: bool
    ) -> Self:
        """Return the last study if its settings are unchanged, and otherwise create the next.

        Args:
            federation: The federation's directory.
            rounds: Overrides `training.rounds` in study.yaml.
            new: Whether to create a study even if the last is unchanged or unfinished.

        Raises:
            LgmfError: If the last study is unfinished, its settings differ and `new` is False.
        """
        study, notice, prior_accounts = Study.read(federation.study_file), "", []
        if rounds is not None:
            study.changed({"training.rounds": rounds})  # Validates the range.
        record_paths = federation.studies_directory.glob("[0-9]*/study.json")
        number = max((int(path.parent.name) for path in record_paths), default=0)
        if number:
            path = federation.studies_directory / str(number)
            last_study = cls(path, StudyRecord.read(path / "study.json"))
            is_unchanged = last_study.record.matches_study(study, rounds)
            is_finished = last_study.record.is_finished
            is_outdated = last_study.record.version == 1 and not is_finished
            if is_unchanged and not new and not is_outdated:
                return last_study
            if is_unchanged and not new:
                rounds = last_study.record.settings["training"]["rounds"]
            if not is_finished and not last_study.read_plan():
                number -= 1  # It never began, so the new study reuses its number.
            elif is_outdated:
                notice = (
                    f"An earlier version of LGMF began study {number}, and its aggregates do not "
                    f"fit this version's model. It restarts as study {number + 1}. The privacy "
                    "budget that the sites spent on it stays spent."
                )
            elif not is_finished and not new:
                raise LgmfError(
                    f"Study {number} is unfinished, and its settings differ from these. Restore "
                    "them to resume it, or pass --new to abandon it. Spent budget stays spent."
                )
            prior_accounts = last_study.collect_accounts()
            if federation.results_directory.exists() and not (path / "results").exists():
                federation.results_directory.rename(path / "results")
        record = StudyRecord.from_study(study, rounds, Study().model_dump(mode="json"))
        record.prior_accounts = prior_accounts
        new_study = cls(federation.studies_directory / str(number + 1), record, notice)
        new_study.save_record()
        return new_study

    @cached_property
    def settings(self) -> Study:
        return Study.from_dict(self.record.settings, self.path / "study.json")

    @cached_property
    def journal(self) -> Journal:
        return Journal(self.journal_path)

    @property
    def journal_path(self) -> Path:
        return self.path / "journal.sqlite"

    def read_plan(self) -> Plan | None:
        """Return the validated plan, or None if the study has not begun."""
        validated_plan = self.journal.read_plan()
        return validated_plan.plan if validated_plan else None

    def collect_accounts(self) -> list[tuple[str, PriorStudyAccount]]:
        """Return the spending on this and all earlier studies, which a restored site may lack."""
        signed_keys, state = self.journal.read_signed_keys(), self.journal.get_state()
        if not (signed_keys and state.entries and (plan := self.read_plan())):
            return self.record.prior_accounts
        build_account = partial(
            PriorStudyAccount, key_context=plan.key_context, accountant_state=state
        )
        accounts = [(site, build_account(signed_key=key)) for site, key in signed_keys.items()]
        return self.record.prior_accounts + accounts

    def save_record(self) -> None:
        self.record.write(self.path / "study.json")


def _merge_settings(defaults: SettingsDict, overrides: SettingsDict) -> SettingsDict:
    return defaults | {
        key: _merge_settings(defaults[key], value)
        if isinstance(value, dict) and isinstance(defaults.get(key), dict)
        else value
        for key, value in overrides.items()
    }
