"""Federation and state directories that earlier releases wrote remain usable.

federations-1.zip has format 1 files. federations-2.zip was written by commit 3c4a542 on synthetic
data, which it includes: one finished private study, and a second whose coordinator was killed after
GNN round 2 of 8. The archives' site keys protect nothing. Never regenerate them; migrate instead.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from lgmf_client.cli import main as client_main
from lgmf_client.enforcement.audit_log import AUDIT_LOG_NAME, read_audit_log
from lgmf_client.enforcement.ledger import Ledger
from lgmf_core.cohort.reading import read_site
from lgmf_core.protocol.messages import AggregateResult
from lgmf_core.trained import TrainedModel
from lgmf_core.transport.invite import compute_ca_fingerprint
from lgmf_server.cli import main as server_main
from lgmf_server.transport.studies import StudyDirectory
from server.transport.live_federation import query_rows
from server.transport.test_finished_study import read_files

STORED_DIRECTORY = Path(__file__).parents[2] / "stored"
# Each site's spending in federations-2.zip, as 3c4a542 computed it.
FINISHED_MU_SQUARED = 2.775436033664786
UNFINISHED_MU_SQUARED = 5.47703924377996


def restore_archive(deployment, format_version, state):
    """Unpack `state`, and substitute the test's own address and an unexpired CA certificate."""
    directory, federation = deployment.directory, deployment.federation
    unpacked = directory / "stored"
    shutil.unpack_archive(STORED_DIRECTORY / f"federations-{format_version}.zip", unpacked)
    shutil.copytree(unpacked / state, directory, dirs_exist_ok=True)
    deployment.data |= {path.name: read_site(path) for path in unpacked.glob("data/*")}
    # The archives omit these results to save space.
    for name in ("report.html", "methods.txt", "metrics.json") if state == "finished" else ():
        if not (path := federation.results_directory / name).exists():
            path.write_text("{}" if name == "metrics.json" else "The stored text.")
    ca_certificate = federation.authority.certificate
    overrides = {"address": str(deployment.address), "authority": ca_certificate}
    for path in [federation.path / "roster.json", *federation.path.glob("invites/*")]:
        fields = json.loads(path.read_text())
        path.write_text(json.dumps({key: overrides.get(key, fields[key]) for key in fields}))
    for consent_directory in list(directory.glob("?/federations/*")):
        consent_directory.rename(
            consent_directory.with_name(compute_ca_fingerprint(ca_certificate))
        )


@pytest.mark.parametrize("format_version", [1, 2])
def test_finished_study_stays_finished_and_next_study_runs(deployment, capsys, format_version):
    restore_archive(deployment, format_version, "finished")
    federation, spent_before = deployment.federation, deployment.get_spent_budget("A")
    first_model = (federation.results_directory / "model.safetensors").read_bytes()
    for command in ("run", "status"):
        assert server_main([command, str(federation.path)]) == 0
    output = capsys.readouterr().out
    assert "This study has finished" in output and output.count("has the model") == 3
    first_results = deployment.create_session("A").results_directory

    deployment.run_study("ABC", new=True)

    for directory in (first_results, federation.studies_directory / "1" / "results"):
        assert (directory / "model.safetensors").read_bytes() == first_model
    expected = spent_before + deployment.runner.outcome.mu_squared
    assert deployment.get_spent_budget("A") == pytest.approx(expected)
    assert client_main(["status", "--home", str(deployment.directory / "A")]) == 0
    assert capsys.readouterr().out.count("Finished.") == 2


@pytest.mark.parametrize("format_version", [1, 2])
def test_removing_a_setting_from_a_finished_study_starts_a_new_one(deployment, format_version):
    restore_archive(deployment, format_version, "finished")
    study_file = deployment.federation.study_file
    study_file.write_text(study_file.read_text().replace("rounds: 2", "strategy: fedadam"))
    study = StudyDirectory.resume_or_create(deployment.federation, rounds=None, new=False)
    assert study.path.name == "2"


def test_unfinished_format_1_study_restarts_and_its_budget_stays_spent(deployment):
    restore_archive(deployment, 1, "unfinished")
    spent_before = deployment.get_spent_budget("A")

    deployment.run_study("ABC")

    assert "restarts as study 3" in deployment.study.notice
    expected = spent_before + deployment.runner.outcome.mu_squared
    assert deployment.get_spent_budget("A") == pytest.approx(expected)


def test_finished_format_2_study_keeps_its_plan_id_audit_log_and_model(deployment):
    restore_archive(deployment, 2, "finished")
    study = StudyDirectory.resume_or_create(deployment.federation, rounds=None, new=False)
    plan = study.read_plan()

    for site in "ABC":
        spending = Ledger(deployment.directory / site / "ledger.sqlite").get_spending_by_plan()
        assert spending == {plan.id: pytest.approx(FINISHED_MU_SQUARED)}
    assert len(list(read_audit_log(deployment.directory / "A" / AUDIT_LOG_NAME))) == 38
    model = TrainedModel.load(deployment.federation.results_directory / "model.safetensors")
    assert model.study == plan.study and model.graph_model


def test_finished_format_2_study_delivers_its_stored_model_and_report(deployment):
    restore_archive(deployment, 2, "finished")
    study = StudyDirectory.resume_or_create(deployment.federation, rounds=None, new=False)
    study.record.delivered_sites.remove("A")
    study.save_record()
    attempts = query_rows(study.journal_path, "SELECT * FROM attempts")
    stored_files = read_files(deployment.federation.results_directory)
    (deployment.directory / "A/latest/model.safetensors").unlink(missing_ok=True)

    deployment.run_study("A")

    assert read_files(deployment.federation.results_directory) == stored_files
    stored_model, delivered_model = (
        TrainedModel.load(directory / "model.safetensors")
        for directory in (
            deployment.federation.results_directory,
            deployment.directory / "A/latest",
        )
    )
    assert delivered_model.to_bytes() == stored_model.to_bytes()
    assert "The stored text." in (deployment.directory / "A/latest/report.html").read_text()
    assert not deployment.runner.undelivered_nodes
    assert query_rows(study.journal_path, "SELECT * FROM attempts") == attempts
    assert deployment.get_spent_budget("A") == pytest.approx(FINISHED_MU_SQUARED)


def test_unfinished_format_2_study_resumes_and_counts_its_spending_once(deployment):
    restore_archive(deployment, 2, "unfinished")
    study = StudyDirectory.resume_or_create(deployment.federation, rounds=None, new=False)
    plan = study.read_plan()
    aggregates = dict(query_rows(study.journal_path, "SELECT label, reply FROM sums"))
    attempt_count = len(query_rows(study.journal_path, "SELECT * FROM attempts"))
    assert deployment.get_spent_budget("A") == pytest.approx(UNFINISHED_MU_SQUARED)

    deployment.run_study("ABC")

    assert deployment.study.path.name == "2" and deployment.study.record.is_finished
    assert aggregates.items() <= set(
        query_rows(study.journal_path, "SELECT label, reply FROM sums")
    )
    attempts = query_rows(study.journal_path, "SELECT label FROM attempts ORDER BY sequence")
    new_labels = [label for [label] in attempts[attempt_count:]]
    assert new_labels[:2] == ["hold-out/batch labels", "hold-out/graph round 3"]
    assert not aggregates.keys() & new_labels
    study_mu_squared = deployment.runner.outcome.mu_squared
    assert 0.95 * plan.budget < study_mu_squared <= plan.budget
    for site in "ABC":
        spending = Ledger(deployment.directory / site / "ledger.sqlite").get_spending_by_plan()
        assert spending.pop(plan.id) == pytest.approx(study_mu_squared)
        assert list(spending.values()) == pytest.approx([FINISHED_MU_SQUARED])


def test_format_2_study_with_a_feature_that_is_no_longer_screened_finishes(deployment):
    restore_archive(deployment, 2, "unfinished")
    study = StudyDirectory.resume_or_create(deployment.federation, rounds=None, new=False)
    steps = query_rows(
        study.journal_path, "SELECT label, reply FROM sums WHERE label LIKE '%readout round%'"
    )
    with closing(sqlite3.connect(study.journal_path)) as connection, connection:
        for label, reply in steps:  # Each screened feature had one entry in the gradient.
            values = np.pad(AggregateResult.from_bytes(reply).values, (0, 1))
            reply_bytes = AggregateResult(values=values).to_bytes()
            connection.execute("UPDATE sums SET reply = ? WHERE label = ?", [reply_bytes, label])
            connection.execute("UPDATE receipts SET checksum = NULL WHERE label = ?", [label])

    deployment.run_study("ABC")

    labels = query_rows(study.journal_path, "SELECT label FROM sums")
    assert ("hold-out/component model validation",) in labels
    assert deployment.study.record.is_finished
    assert deployment.runner.outcome.mu_squared <= study.read_plan().budget
