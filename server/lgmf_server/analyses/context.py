"""The interface of an analysis: a function from `AnalysisContext` to `AnalysisResult`.

An analysis obtains data only through queries. To add one, define its messages in
`lgmf_core.protocol.messages`, handle them in `lgmf_client.handlers`, and register an `AnalysisSpec`
in `lgmf_server.server_app`. Its tables are then written and shown in the report, by the template
with its name if there is one.
"""

import logging
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import pandas as pd

from lgmf_core.protocol.plan import Plan, StageConfig
from lgmf_core.support.errors import LgmfError
from lgmf_server.aggregation.aggregator import Aggregator
from lgmf_server.aggregation.planning import ValidatedPlan
from lgmf_server.aggregation.replay import IncompleteJournalError

log = logging.getLogger(__name__)

# These come from the coordinator's storage and not from the step, so a later run can succeed.
BLOCKING_ERRORS = (OSError, sqlite3.OperationalError, IncompleteJournalError)


class StepFailures(dict[str, str]):
    """The error message of each optional step that failed, by the step's name.

    The names are journal labels and keys of metrics.json, so they must not change.
    """

    _blocking_error: Exception | None = None

    def run_step[Result](self, name: str, step: Callable[[], Result]) -> Result | None:
        """Call `step`. If it raises, record the error and return None, to keep other results."""
        try:
            return step()
        except Exception as error:
            self.record_failure(name, error)
            return None

    def record_failure(self, name: str, error: Exception) -> None:
        """Store and log the message of `error`, with its type unless it is an `LgmfError`."""
        is_user_facing = isinstance(error, LgmfError)
        self[name] = str(error) if is_user_facing else f"{type(error).__name__}: {error}"
        log.info("Continuing without %s. %s", name, self[name])
        if isinstance(error, BLOCKING_ERRORS):
            self._blocking_error = self._blocking_error or error

    def raise_blocking_error(self) -> None:
        """Raise the first recorded error of `BLOCKING_ERRORS`, so the study stays resumable."""
        if self._blocking_error:
            raise self._blocking_error


@dataclass(frozen=True)
class AnalysisContext:
    """The input of an analysis.

    Attributes:
        aggregator: Runs the queries.
        validated_plan: The plan, with each site's description.
        stage_config: The stage configuration that the sites already hold.
        report_progress: Takes the current activity and the completed fraction of this analysis.
        deliver_model: Saves the final model of a stage configuration and sends it to the sites.
        failures: The failed optional steps of the whole study.
        metrics_only: Whether to compute only the test metrics.
    """

    aggregator: Aggregator
    validated_plan: ValidatedPlan
    stage_config: StageConfig
    report_progress: Callable[[str, float], None]
    deliver_model: Callable[[StageConfig], None]
    failures: StepFailures
    metrics_only: bool = False

    @property
    def plan(self) -> Plan:
        return self.validated_plan.plan

    def run_optional_step[Result](self, name: str, step: Callable[[], Result]) -> Result | None:
        """Call `step`. Return None if it fails, or if the journal holds an earlier failure."""
        if cause := self.aggregator.journal.read_reply(f"failed/{name}"):
            self.failures[name] = cause.decode()
            return None
        result = self.failures.run_step(name, step)
        self.failures.raise_blocking_error()
        return result

    def persist_failures(self) -> None:
        """Write the failures to the journal, so that a replay skips those steps.

        Sites disconnect when the study ends, so a retry would wait for them indefinitely.
        """
        journal = self.aggregator.journal
        for name, cause in self.failures.items():
            if not journal.read_reply(f"failed/{name}"):
                journal.write_reply(f"failed/{name}", cause.encode(errors="replace"))


@dataclass(frozen=True, kw_only=True)
class AnalysisResult:
    """The output of an analysis. Each of `tables` is written to tables/<name>.csv."""

    tables: dict[str, pd.DataFrame] = field(default_factory=dict)


class AnalysisSpec(NamedTuple):
    """The registration of an analysis.

    Attributes:
        run: The analysis.
        time_fraction: Its approximate fraction of a whole study's duration.
        is_required: Whether its failure ends the study.
    """

    run: Callable[[AnalysisContext], AnalysisResult]
    time_fraction: float
    is_required: bool = False
