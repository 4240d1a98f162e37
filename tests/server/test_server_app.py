"""A study's order of events, and what survives a step that fails."""

import json
import stat
from dataclasses import replace

import pandas as pd
import pytest

import toy
from lgmf_client.handlers import effects
from lgmf_core.cohort.writing import write_site
from lgmf_core.protocol import envelope
from lgmf_core.support.errors import LgmfError
from lgmf_core.trained import TrainedModel
from lgmf_server.analyses import classification
from lgmf_server.analyses.context import AnalysisResult, AnalysisSpec
from lgmf_server.analyses.table_budget import TABLE_BUDGET_FRACTION
from lgmf_server.cli import main
from lgmf_server.console import format_remaining_time, print_outcome
from lgmf_server.progress import RemainingTimeEstimator
from lgmf_server.report import charts, page
from lgmf_server.report.files import write_results
from lgmf_server.server_app import ANALYSES, StudyCoordinator
from lgmf_server.simulation import simulator

SITES = toy.make_cohort()
LINEAR = toy.make_study(model__name="linear")


def raise_error(*_, **__):
    raise RuntimeError("out of order")


def record_events(study, journal_path=None, report=None):
    """Return the requests and the callbacks in their order, and the outcome."""
    nodes, events, outcomes = (
        simulator.create_simulated_sites(study, toy.make_loaders(SITES)),
        [],
        [],
    )

    def record_request(sent, send_request):
        if sent:
            events.append(
                envelope.Request.from_bytes(envelope.get_message_part(sent[0], "request"))
            )
        return send_request(sent)

    coordinator = StudyCoordinator(
        study,
        simulator.get_public_identities(nodes),
        journal_path,
        on_outcome=lambda outcome: outcomes.append(outcome) or report,
        on_model=events.append,
    )
    with simulator.open_local_grid(nodes) as grid:
        coordinator.run(toy.InterceptingGrid(grid, record_request))
    return events, outcomes[0]


def test_model_is_delivered_before_interpretation_and_report():
    events, _ = record_events(LINEAR, report="the page")
    kinds = [getattr(event, "kind", "saved") for event in events]
    assert kinds.index("saved") + 1 == kinds.index("Deliver") < kinds.index("Explain")
    assert kinds.index("Deliver") < kinds.index("SumParticipants")
    deliveries = [
        event.parse_query() for event in events if getattr(event, "kind", "") == "Deliver"
    ]
    assert [(query.report, query.is_final) for query in deliveries] == [
        ("", False),
        ("the page", True),
    ]
    assert kinds[-1] == "Deliver"


@pytest.mark.parametrize(
    ("module", "function", "step", "missing_file"),
    [
        (classification, "interpret_model", "interpretation", "figures/site-effects.svg"),
        (classification, "evaluate_models", "testing", "figures/performance.svg"),
        (effects, "compute_scatter_sums", "the effects table", "tables/effects.csv"),
        (charts, "plot_performance", "the figure “performance”", "figures/performance.svg"),
        (page, "render_page", "the report", "report.html"),
    ],
)
def test_failed_step_is_reported_and_other_results_survive(
    module, function, step, missing_file, tmp_path, monkeypatch, capsys
):
    for name, site in SITES.items():
        write_site(site, tmp_path / "data" / name)
    monkeypatch.setattr(module, function, raise_error)
    output_directory = tmp_path / "out"
    assert (
        main(
            [
                "simulate",
                f"--data={tmp_path / 'data'}",
                "--model=linear",
                f"--out={output_directory}",
            ]
        )
        == 1
    )
    assert TrainedModel.load(output_directory / "model.safetensors").layout.sites == tuple(SITES)
    assert (
        len(toy.read_predictions(output_directory))
        and (output_directory / "tables" / "participants.csv").exists()
    )
    failed = json.loads((output_directory / "metrics.json").read_text())["failed"]
    assert (
        failed == {step: "RuntimeError: out of order"}
        and not (output_directory / missing_file).exists()
    )
    assert f"{step} (RuntimeError: out of order)" in capsys.readouterr().out
    assert missing_file == "report.html" or step in (output_directory / "report.html").read_text(
        encoding="utf-8"
    )


def test_replay_reports_failed_step_without_retrying_it(tmp_path, monkeypatch):
    nodes, outcomes, calls = (
        simulator.create_simulated_sites(LINEAR, toy.make_loaders(SITES)),
        [],
        [],
    )
    identities, journal = simulator.get_public_identities(nodes), tmp_path / "journal.sqlite"
    with simulator.open_local_grid(nodes) as grid:
        monkeypatch.setattr(classification, "interpret_model", raise_error)
        StudyCoordinator(LINEAR, identities, journal).run(grid)
        monkeypatch.setattr(
            classification, "interpret_model", lambda *arguments: calls.append(arguments)
        )
        late_site = dict([identities.popitem()])
        StudyCoordinator(LINEAR, late_site, journal, on_outcome=outcomes.append).run(grid)
    assert not calls and list(outcomes[0].failures) == ["interpretation"]
    assert len(outcomes[0].tables["effects_by_site"])


def test_failed_table_is_retried_after_an_interrupted_run(tmp_path, monkeypatch):
    study = toy.make_study(privacy__epsilon=8)
    nodes, outcomes = simulator.create_simulated_sites(study, toy.make_loaders(SITES)), []
    identities, journal = simulator.get_public_identities(nodes), tmp_path / "journal.sqlite"
    coordinator = StudyCoordinator(study, identities, journal, on_outcome=outcomes.append)
    with simulator.open_local_grid(nodes) as grid:
        with monkeypatch.context() as patch, pytest.raises(RuntimeError):
            patch.setattr(effects, "compute_pair_sums", raise_error)
            patch.setattr(classification, "fit_models", raise_error)
            coordinator.run(grid)
        coordinator.run(grid)
    assert "networks" in outcomes[0].tables and not outcomes[0].failures


def test_tables_only_study_trains_nothing_and_raises_if_all_tables_fail(
    tmp_path, monkeypatch, capsys
):
    outcome = toy.run_simulation(
        SITES, tmp_path, analyses=["participants", "effects"], evaluation__split="cv"
    )
    write_results(outcome, tmp_path)
    print_outcome(outcome)
    assert not outcome.failures and not (tmp_path / "model.safetensors").exists()
    assert outcome.metrics()["auroc"] is None and "groups differ in" in capsys.readouterr().out
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {"report.html", "effects.csv", "participants.csv"} <= {path.name for path in files}
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    with pytest.raises(LgmfError, match="trained no model"):
        _ = outcome.model
    monkeypatch.setattr(effects, "compute_scatter_sums", raise_error)
    with pytest.raises(LgmfError, match="out of order"):
        toy.run_simulation(SITES, analyses=["effects"])


def test_private_tables_run_first_within_their_budget_fraction():
    events, outcome = record_events(toy.make_study(privacy__epsilon=8))
    first, second, *_ = (event for event in events if getattr(event, "mu_squared", None))
    assert (first.kind, second.kind) == ("SumParticipants", "CountDemographicPairs")
    assert (
        0.9
        < (first.mu_squared + second.mu_squared) / (TABLE_BUDGET_FRACTION * outcome.plan.budget)
        <= 1
    )
    assert not outcome.failures


def test_simulated_private_run_claims_no_guarantee(capsys):
    outcome = toy.run_simulation(SITES, model__name="linear", privacy__epsilon=8)
    print_outcome(outcome)
    assert "there is no guarantee" in capsys.readouterr().out
    real = replace(outcome, is_simulated=False)
    assert real.privacy_statement.startswith("Differentially private")


def test_metrics_only_run_skips_tables():
    assert simulator.simulate(LINEAR, toy.make_loaders(SITES), metrics_only=True).tables == {}


def test_new_analysis_is_reported_by_the_generic_template(tmp_path, monkeypatch):
    table = pd.DataFrame({"scale": ["=bdi"], "mean": [12.5]})
    analysis = AnalysisSpec(
        lambda context: AnalysisResult(tables={"scales": table}), time_fraction=1
    )
    monkeypatch.setitem(ANALYSES, "effects", analysis)
    monkeypatch.setattr(page, "_select_template", lambda name: "plain.html")
    assert "12.500" in write_results(toy.run_simulation(SITES, analyses=["effects"]), tmp_path)
    assert (tmp_path / "tables" / "scales.csv").read_text() == "scale,mean\n'=bdi,12.5\n"


def test_remaining_time_follows_the_recent_rate():
    times = iter([0, 0.1, *range(10, 410, 10)])
    estimator = RemainingTimeEstimator(clock=lambda: next(times))
    assert (
        estimator.estimate_remaining_seconds(0) is estimator.estimate_remaining_seconds(0.5) is None
    )  # As when a journal is replayed.
    estimates = [estimator.estimate_remaining_seconds(0.5 + step / 100) for step in range(1, 41)]
    assert estimates[-1] == 100
    labels = [format_remaining_time(seconds) for seconds in (None, 1, 100, 10_000)]
    assert labels == ["", "about 5 s left", "about 2 min left", "about 3 h left"]
