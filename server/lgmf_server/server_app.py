"""The coordinator's Flower ServerApp, which runs a study from start to finish.

It negotiates a plan with the sites, runs each analysis, and delivers the results. The GNN's round
loop is in `strategy.py`, and is reached by

    StudyCoordinator.run → run_classification → fit_model → GnnStrategy.start

`lgmf-server run` and the simulator use `create_server_app`. `app` is for Flower's own SuperLink.
"""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp

from lgmf_core.privacy.secure_aggregation.identity import PublicIdentity
from lgmf_core.protocol import envelope
from lgmf_core.protocol.messages import DeliveryQuery
from lgmf_core.protocol.plan import Plan, StageConfig
from lgmf_core.study import AnalysisName, Study
from lgmf_core.support.errors import LgmfError
from lgmf_core.support.storage import make_private_directory
from lgmf_core.trained import TrainedModel
from lgmf_core.transport.routes import IDENTITY_ACTION
from lgmf_server.aggregation.aggregator import Aggregator
from lgmf_server.aggregation.channel import Channel
from lgmf_server.aggregation.handshake import negotiate_plan
from lgmf_server.aggregation.journal import Journal
from lgmf_server.aggregation.planning import ValidatedPlan
from lgmf_server.aggregation.replay import IncompleteJournalError, ReplayJournal
from lgmf_server.aggregation.site_comparison import compare_sites
from lgmf_server.analyses.classification import run_classification
from lgmf_server.analyses.context import AnalysisContext, AnalysisResult, AnalysisSpec, StepFailures
from lgmf_server.analyses.effects import compare_groups
from lgmf_server.analyses.participants import describe_participants
from lgmf_server.console import print_outcome
from lgmf_server.outcome import Outcome
from lgmf_server.progress import Progress, RemainingTimeEstimator
from lgmf_server.report.files import MODEL_NAME, write_results

log = logging.getLogger(__name__)

ANALYSIS_TIME_FRACTION = 0.99
# In the order of the report.
ANALYSES: dict[AnalysisName, AnalysisSpec] = {
    "participants": AnalysisSpec(describe_participants, time_fraction=0.03),
    "effects": AnalysisSpec(compare_groups, time_fraction=0.04),
    "classification": AnalysisSpec(run_classification, time_fraction=0.93, is_required=True),
}


@dataclass
class StudyCoordinator:
    """Runs one study.

    Attributes:
        study: The requested settings.
        identities: Each site's public identity, by Flower node ID.
        journal_path: The checkpoint file. With one, a second run resumes the first.
        on_progress: Receives each progress update.
        on_outcome: Receives the results, and may return a report for the sites.
        on_model: Receives the final model once it is tested, just before the sites do.
        check_plan: Receives a new plan before it is stored, and may raise to cancel the study.
        metrics_only: Skips the tables, the interpretation and the final fit on all subjects.
        replay_only: Raises `IncompleteJournalError` instead of adding to the journal or waiting.
        stage_config: After a run, the configuration that delivers the results.
        undelivered_sites: After a run, the sites that missed the last delivery.
    """

    study: Study
    identities: Mapping[int, PublicIdentity]
    journal_path: Path | None = None
    on_progress: Callable[[Progress], None] = lambda progress: None
    on_outcome: Callable[[Outcome], str | None] = lambda outcome: None
    on_model: Callable[[TrainedModel], None] = field(default=lambda model: None, kw_only=True)
    check_plan: Callable[[ValidatedPlan], None] = field(default=lambda plan: None, kw_only=True)
    metrics_only: bool = field(default=False, kw_only=True)
    replay_only: bool = field(default=False, kw_only=True)
    stage_config: StageConfig | None = field(default=None, init=False)
    undelivered_sites: list[str] = field(default_factory=list, init=False)
    _fraction_done: float = field(default=0.0, init=False)
    _estimator: RemainingTimeEstimator = field(default_factory=RemainingTimeEstimator, init=False)

    def create_server_app(self) -> ServerApp:
        """Return a ServerApp whose main function is `run`."""
        server_app = ServerApp()

        @server_app.main()
        def main(grid: Grid, _: Context) -> None:
            self.run(grid)

        return server_app

    def run(self, grid: Grid) -> None:
        """Run the study on the sites that `grid` reaches."""
        channel = Channel(grid, self.identities, self.study.deadline_seconds)
        journal = (ReplayJournal if self.replay_only else Journal)(self.journal_path)
        aggregator = Aggregator(channel, journal, self._report_wait_status)
        self.on_progress(Progress("reading the sites' files", 0.0))
        validated_plan = negotiate_plan(
            aggregator,
            self.study,
            self.identities.values(),
            final_fit=not self.metrics_only,
            check_plan=self.check_plan,
        )
        for note in validated_plan.notes:
            log.warning("%s", note)
        plan = validated_plan.plan
        compare_sites(aggregator, plan)
        failures, stage_config = StepFailures(), StageConfig(plan=plan)

        def send_delivery(step_name: str, query: DeliveryQuery) -> None:
            send_query = partial(aggregator.query_connected_sites, stage_config, query)
            replies = failures.run_step(step_name, send_query) or {}
            site_names = (identity.name for identity in plan.public_identities)
            self.undelivered_sites = [name for name in site_names if name not in replies]

        def deliver_model(config_with_models: StageConfig) -> None:
            nonlocal stage_config
            stage_config = config_with_models
            self.on_model(stage_config.models[-1])
            send_delivery("delivering the model", DeliveryQuery(is_final=False))

        context = AnalysisContext(
            aggregator,
            validated_plan,
            stage_config,
            self._report_progress,
            deliver_model,
            failures,
            self.metrics_only,
        )
        completed = {}
        for name, analysis, report_progress in self._schedule_analyses(plan):
            context = replace(context, stage_config=stage_config, report_progress=report_progress)
            step = partial(analysis.run, context)
            if analysis.is_required:
                completed[name] = step()
            elif result := context.run_optional_step(f"the {name} table", step):
                completed[name] = result
        if not completed:
            cause = next(iter(failures.values()), "Add `classification` to its `analyses`.")
            raise LgmfError(f"The study has no result. {cause}")
        context.persist_failures()
        self.stage_config = stage_config

        self._report_progress("writing the results", ANALYSIS_TIME_FRACTION)
        results: dict[str, AnalysisResult] = {
            name: completed[name] for name in ANALYSES if name in completed
        }
        outcome = Outcome.from_results(validated_plan, results, failures, aggregator.journal)
        send_delivery("delivering the report", DeliveryQuery(report=self.on_outcome(outcome) or ""))
        self._report_progress("finished", 1.0)

    def _schedule_analyses(
        self, plan: Plan
    ) -> Iterator[tuple[str, AnalysisSpec, Callable[[str, float], None]]]:
        """Run the classifier first or, under DP, last, so that it spends the remaining budget."""
        selected = [
            (name, analysis)
            for name, analysis in ANALYSES.items()
            if name in plan.study.analyses and (analysis.is_required or not self.metrics_only)
        ]
        selected.sort(key=lambda pair: pair[1].is_required, reverse=not plan.budget)
        start, total = 0.0, sum(analysis.time_fraction for _, analysis in selected)

        def report_progress(start: float, span: float, activity: str, fraction: float) -> None:
            overall_fraction = ANALYSIS_TIME_FRACTION * (start + span * fraction) / total
            self._report_progress(activity, overall_fraction)

        for name, analysis in selected:
            yield name, analysis, partial(report_progress, start, analysis.time_fraction)
            start += analysis.time_fraction

    def _report_wait_status(self, absent_sites: list[str]) -> None:
        if self.replay_only:
            raise IncompleteJournalError(f"a reply from {', '.join(absent_sites)}")
        self._estimator = RemainingTimeEstimator()
        self.on_progress(Progress(f"waiting for {', '.join(absent_sites)}", self._fraction_done))

    def _report_progress(self, activity: str, fraction_done: float) -> None:
        self._fraction_done = fraction_done
        remaining_seconds = self._estimator.estimate_remaining_seconds(fraction_done)
        self.on_progress(Progress(activity, fraction_done, remaining_seconds))


# The run config gives the number of `sites`, and a `folder` on the SuperLink's machine, which holds
# study.yaml and receives the journal and the results.
app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    study_directory = Path(str(context.run_config["folder"]))
    study, output_directory = (
        Study.read(study_directory / "study.yaml"),
        study_directory / "results",
    )
    make_private_directory(study_directory)

    def save_outcome(outcome: Outcome) -> str:
        report = write_results(outcome, output_directory)
        outcome.failures.raise_blocking_error()
        print_outcome(outcome)
        return report

    site_count = int(context.run_config["sites"])
    coordinator = StudyCoordinator(
        study,
        _collect_identities(grid, site_count, study.deadline_seconds),
        study_directory / "journal.sqlite",
        lambda progress: print(progress.activity),
        save_outcome,
        on_model=lambda model: model.save(output_directory / MODEL_NAME),
    )
    coordinator.run(grid)
    if coordinator.undelivered_sites:
        print(f"The model has not reached {', '.join(coordinator.undelivered_sites)}. Run again.")
    print(f"The results are in {output_directory}.")


def _collect_identities(
    grid: Grid, site_count: int, timeout_seconds: float
) -> dict[int, PublicIdentity]:
    print(f"Waiting for {site_count} SuperNodes.")
    identities: dict[int, PublicIdentity] = {}
    while len(identities) < site_count:
        time.sleep(1)
        requests = [
            Message(RecordDict(), node_id, f"{envelope.MESSAGE_TYPE}.{IDENTITY_ACTION}")
            for node_id in set(grid.get_node_ids()) - set(identities)
        ]
        for reply in grid.send_and_receive(requests, timeout=timeout_seconds) if requests else ():
            node_id = reply.metadata.src_node_id
            try:
                content = envelope.get_message_part(reply, "identity")
                identities[node_id] = PublicIdentity.model_validate_json(content)
            except ValueError:
                raise LgmfError(
                    f"SuperNode {node_id} sent no valid identity. Check that it has LGMF "
                    "installed, and name, data and home in its --node-config."
                ) from None
    if len({identity.name for identity in identities.values()}) < len(identities):
        raise LgmfError("Two SuperNodes have the same name. Change one's --node-config.")
    return identities
