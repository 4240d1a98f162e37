"""Rebuild a finished study's missing result files, and load what a late site must receive.

The journal is replayed read-only and without sites, so nothing waits and no budget is spent.
"""

import json
import logging
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from lgmf_core.protocol.plan import Plan, StageConfig
from lgmf_core.support.errors import LgmfError
from lgmf_core.support.storage import write_atomically
from lgmf_core.trained import TrainedModel
from lgmf_server.aggregation.replay import IncompleteJournalError
from lgmf_server.outcome import Outcome
from lgmf_server.report.files import METRICS_NAME, MODEL_NAME, REPORT_NAME, write_results
from lgmf_server.server_app import StudyCoordinator
from lgmf_server.transport.studies import StudyDirectory

log = logging.getLogger(__name__)


class FinishedStudy:
    """The stored results of a finished study.

    Args:
        study: The study's directory.
        plan: Its plan.
        results_directory: Where its results were written.
        grid: Required by the ServerApp. No message is sent over it.
    """

    def __init__(
        self, study: StudyDirectory, plan: Plan, results_directory: Path, grid: Grid
    ) -> None:
        self._study, self._plan, self._grid = study, plan, grid
        self._directory = results_directory

    def restore_results(self) -> list[str]:
        """Write the missing files, and return their paths relative to the results directory.

        Existing files are kept, except for their lists of failed steps.

        Raises:
            LgmfError: A file is missing, and the journal does not reproduce the study.
        """
        metrics = self._read_metrics()
        missing_files = [
            name for name in self._list_expected_files() if not (self._directory / name).is_file()
        ]
        # A failed analysis is journalled, since it needs the sites. A failed write is not.
        retryable_steps = [
            step
            for step in metrics.get("failed", ())
            if not self._study.journal.read_reply(f"failed/{step}")
        ]
        if not missing_files and not retryable_steps:
            return []
        if self._replay is None:
            raise LgmfError(
                f"{self._directory} lacks {', '.join(missing_files or retryable_steps)}, and this "
                f"version of LGMF cannot reproduce the study from {self._study.journal_path}. "
                "Nothing was changed. Restore the files from a backup, or move that directory "
                "elsewhere and repeat `run` with the version that ran the study."
            )
        with tempfile.TemporaryDirectory(prefix=".lgmf-", dir=self._study.path) as path:
            outcome, _ = self._replay
            write_results(outcome, Path(path))
            outcome.failures.raise_blocking_error()
            return self._publish_missing_files(Path(path), metrics)

    def load_stage_config(self) -> StageConfig | None:
        """Return the configuration that delivers the model, or None if it cannot be reproduced."""
        if not self._has_model:
            return StageConfig(plan=self._plan)
        if len(self._plan.folds) == 1:
            model = TrainedModel.load(self._directory / MODEL_NAME)
            return StageConfig(plan=self._plan, models=(model,))
        # A site scores its subjects with every fold's model, which only the journal holds.
        return self._replay[1] if self._replay else None

    def read_report(self) -> str:
        path = self._directory / REPORT_NAME
        return path.read_text(encoding="utf-8") if path.is_file() else ""

    def read_failures(self) -> dict[str, str]:
        """Return the cause of each step that failed, by its name."""
        return dict(self._read_metrics().get("failed", {}))

    @property
    def _has_model(self) -> bool:
        return "classification" in self._plan.study.analyses

    @cached_property
    def _replay(self) -> tuple[Outcome, StageConfig] | None:
        """The replayed study, or None if it is incomplete or differs from the stored model."""
        outcomes: list[Outcome] = []
        coordinator = StudyCoordinator(
            self._study.settings,
            {},
            self._study.journal_path,
            on_outcome=outcomes.append,
            replay_only=True,
        )
        try:
            coordinator.run(self._grid)
        except (IncompleteJournalError, LgmfError, ValueError) as error:
            log.debug("The journal does not replay: %r", error)
            return None
        [outcome], model_path = outcomes, self._directory / MODEL_NAME
        if (
            outcome.classification
            and model_path.is_file()
            and TrainedModel.load(model_path).to_bytes() != outcome.model.to_bytes()
        ):
            return None
        assert coordinator.stage_config
        return outcome, coordinator.stage_config

    def _list_expected_files(self) -> list[str]:
        # Before version 0.3.0, metrics.json had no `files`.
        names = self._read_metrics().get("files", ["study.yaml", "methods.txt", REPORT_NAME])
        return sorted({*names, METRICS_NAME, *[MODEL_NAME] * self._has_model})

    def _read_metrics(self) -> dict[str, Any]:
        path = self._directory / METRICS_NAME
        try:
            return dict(json.loads(path.read_bytes())) if path.is_file() else {}
        except ValueError, TypeError:
            raise LgmfError(f"{path}: damaged. Delete it, and `run` rebuilds it.") from None

    def _publish_missing_files(
        self, source_directory: Path, stored_metrics: dict[str, Any]
    ) -> list[str]:
        metrics = json.loads((source_directory / METRICS_NAME).read_bytes())
        have_failures_changed = stored_metrics.get("failed", metrics["failed"]) != metrics["failed"]
        # The report lists the failed steps, so the version that wrote it may update it.
        is_report_outdated = (
            have_failures_changed and stored_metrics.get("versions") == metrics["versions"]
        )
        names = [
            name
            for name in metrics["files"]
            if not (self._directory / name).is_file()
            or (name == REPORT_NAME and is_report_outdated)
        ]
        for name in names:
            content = (source_directory / name).read_bytes()
            write_atomically(self._directory / name, content, private=True)
        if REPORT_NAME in names and have_failures_changed:
            self._study.record.delivered_sites = set()  # The sites have no report, or the old one.
            self._study.save_record()
        if stored_metrics:
            metrics = stored_metrics | {key: metrics[key] for key in ("failed", "files")}
        else:
            names.append(METRICS_NAME)
        content = json.dumps(metrics, indent=2).encode()
        write_atomically(self._directory / METRICS_NAME, content, private=True)
        return names
