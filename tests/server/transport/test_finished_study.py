"""Missing results are rebuilt from the journal, without the sites and at no privacy cost."""

import errno
import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from lgmf_server.cli import main as server_main
from lgmf_server.report import files
from lgmf_server.transport import runner
from lgmf_server.transport.studies import StudyDirectory
from server.transport.live_federation import query_rows
from server.transport.threaded_federation import run_in_thread, wait_for_all
from server.transport.toy_federation import TIMEOUT_SECONDS


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }


def run_command(deployment, site_names=""):
    """Return the exit status of `lgmf-server run`, while `site_names` run `join`."""
    arguments = ["run", str(deployment.federation.path), "--yes", "--linger=0"]
    server_future = run_in_thread(lambda: server_main(arguments))
    wait_for_all([server_future, *map(deployment.start_client, site_names)])
    return server_future.result()


def read_attempts(deployment):
    journal_path = deployment.federation.studies_directory / "1/journal.sqlite"
    return query_rows(journal_path, "SELECT * FROM attempts")


@pytest.fixture(autouse=True)
def skip_rendering(monkeypatch):
    monkeypatch.setattr(files, "render_figures", lambda outcome: {})
    monkeypatch.setattr(files, "render_report", lambda outcome, figures: "<p>The report.</p>")


def test_full_disk_exits_with_an_error_and_next_run_delivers_the_report(
    deployment, monkeypatch, capsys
):
    write_atomically = files.write_atomically

    def write_unless_report(path, content, private):
        if path.name == "report.html":
            raise OSError(errno.ENOSPC, "No space left on device")
        write_atomically(path, content, private=private)

    client_futures = list(map(deployment.start_client, "ABC"))
    with monkeypatch.context() as patch:
        patch.setattr(files, "write_atomically", write_unless_report)
        assert run_command(deployment) == 1
    assert "No space left on device" in capsys.readouterr().err
    attempts, spent_budget = read_attempts(deployment), deployment.get_spent_budget("A")

    assert run_command(deployment) == 0

    wait_for_all(client_futures)
    assert "The report." in (deployment.directory / "A/latest/report.html").read_text()
    assert read_attempts(deployment) == attempts
    assert deployment.get_spent_budget("A") == spent_budget > 0


def test_failed_report_is_rebuilt_and_delivered_after_the_sites_have_left(deployment, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "render_report", lambda outcome, figures: 1 / 0)
        assert run_command(deployment, "ABC") == 1
        assert run_command(deployment) == 1
    results_directory, attempts = deployment.federation.results_directory, read_attempts(deployment)

    assert run_command(deployment, "ABC") == 0

    assert json.loads((results_directory / "metrics.json").read_text())["failed"] == {}
    assert "The report." in (deployment.directory / "C/latest/report.html").read_text()
    assert read_attempts(deployment) == attempts


def test_finished_study_changes_only_missing_files_and_never_waits(deployment, monkeypatch, capsys):
    deployment.federation.study_file.write_text(
        "{training: {rounds: 2}, model: {name: linear}, evaluation: {split: cv, folds: 2}, "
        "privacy: {epsilon: 2}}"
    )
    assert run_command(deployment, "ABC") == 0
    results_directory, attempts = deployment.federation.results_directory, read_attempts(deployment)
    expected_files = read_files(results_directory)

    shutil.rmtree(results_directory)
    assert run_command(deployment) == 0
    assert read_files(results_directory) == expected_files

    (results_directory / "tables/participants.csv").unlink()
    (results_directory / "methods.txt").write_text("Edited.")
    assert run_command(deployment) == 0
    assert "Rebuilt from the journal: tables/participants.csv." in capsys.readouterr().out
    expected_files["methods.txt"] = b"Edited."
    assert read_files(results_directory) == expected_files

    study = StudyDirectory.resume_or_create(deployment.federation, rounds=None, new=False)
    study.record.delivered_sites.remove("A")
    study.save_record()
    (deployment.directory / "A/latest/predictions.csv").unlink()
    assert run_command(deployment, "A") == 0
    assert (deployment.directory / "A/latest/predictions.csv").exists()

    # An earlier release's journal lacks the labels that this release introduced.
    study.save_record()
    with closing(sqlite3.connect(study.journal_path)) as database, database:
        for table in ("sums", "attempts"):
            database.execute(f"DELETE FROM {table} WHERE label LIKE 'results/%'")
    attempts = read_attempts(deployment)
    monkeypatch.setattr(runner, "RECONNECT_TIMEOUT_SECONDS", 2 * TIMEOUT_SECONDS)
    assert run_command(deployment) == 0
    assert "by hand" in capsys.readouterr().out
    (results_directory / "report.html").unlink()
    del expected_files["report.html"]
    assert run_command(deployment) == 1
    assert "lacks report.html" in capsys.readouterr().err
    assert read_files(results_directory) == expected_files
    assert read_attempts(deployment) == attempts
