"""A site's local record of each study that it began."""

import itertools
import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field

from lgmf_core.protocol.plan import Plan
from lgmf_core.support.serialisation import StoredFile

LATEST_LINK_NAME = "latest"


class ParticipationRecord(StoredFile):
    """One study at this site. No field is sent to the coordinator.

    Attributes:
        data_digest: The digest of the site's data when the study began.
        directory_name: The name of the study's directory under results/.
        scoring_error: Why the site's own subjects were not scored, or empty if they were.
    """

    description = "a site's record of a study"

    plan_id: Annotated[str, Field(alias="study")]
    study_name: Annotated[str, Field(alias="name")]
    is_private: Annotated[bool, Field(alias="private")]
    data_digest: Annotated[str, Field(alias="data")]
    directory_name: Annotated[str, Field(alias="folder")]
    is_finished: Annotated[bool, Field(alias="finished")] = False
    scoring_error: Annotated[str, Field(alias="fault")] = ""

    @classmethod
    def read_all(cls, state_directory: Path) -> dict[str, Self]:
        """Return every record by plan ID."""
        records = map(cls.read, state_directory.glob("studies/*.json"))
        return {record.plan_id: record for record in records}

    @classmethod
    def load_or_create(cls, state_directory: Path, plan: Plan, data_digest: str) -> Self:
        """Return the record of `plan`, creating it on first use."""
        records = cls.read_all(state_directory)
        if plan.id not in records:
            used_names = [record.directory_name for record in records.values()]
            used_names += [path.name for path in state_directory.glob("results/*")]
            records[plan.id] = cls(
                plan_id=plan.id,
                study_name=plan.study.name,
                is_private=bool(plan.budget),
                data_digest=data_digest,
                directory_name=_choose_directory_name(plan.study.name, used_names),
            )
            records[plan.id].save(state_directory)
        return records[plan.id]

    def get_results_directory(self, state_directory: Path) -> Path:
        return state_directory / "results" / self.directory_name

    def describe_scoring_error(self, state_directory: Path) -> str:
        return (
            f"The study {self.study_name!r} finished without this site's own results. "
            f"{self.scoring_error} The model and the report are in "
            f"{self.get_results_directory(state_directory)}. The coordinator has not been told. If "
            "the files were wrong, the model was trained on them: correct them, and ask the "
            "coordinator to start a new study with `lgmf-server run --new`."
        )

    def is_aborted(self, state_directory: Path) -> bool:
        """Return whether a failed aggregation has ended this private study at the site."""
        return self._get_path(state_directory).with_suffix(".aborted").exists()

    def mark_aborted(self, state_directory: Path) -> None:
        self._get_path(state_directory).with_suffix(".aborted").touch(0o600)

    def mark_finished(self, state_directory: Path, scoring_error: str) -> None:
        """Save the outcome, and atomically point the `latest` symlink at the results.

        After a `scoring_error` the link stays, since the model may be trained on faulty files.
        """
        if not scoring_error:
            temporary_link = state_directory / f".{LATEST_LINK_NAME}"
            temporary_link.unlink(missing_ok=True)
            temporary_link.symlink_to(self.get_results_directory(Path()), target_is_directory=True)
            temporary_link.replace(state_directory / LATEST_LINK_NAME)
        self.is_finished, self.scoring_error = True, scoring_error
        self.save(state_directory)

    def save(self, state_directory: Path) -> None:
        self.write(self._get_path(state_directory))

    def _get_path(self, state_directory: Path) -> Path:
        return state_directory / "studies" / f"{self.plan_id[:12]}.json"


def _choose_directory_name(study_name: str, used_names: list[str]) -> str:
    """`study_name` comes from the coordinator, so path separators and dots are removed."""
    folded_names = {name.casefold() for name in used_names}
    stem = re.sub(r"\W+", "-", study_name).strip("-")[:50] or "study"
    candidates = (f"{stem}-{number}" if number > 1 else stem for number in itertools.count(1))
    return next(name for name in candidates if name.casefold() not in folded_names)
