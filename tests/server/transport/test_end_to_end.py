"""Real processes over TLS on loopback. Starting them is slow, so each test has many steps."""

import json
import os
import re
import shutil
import signal
import stat
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from safetensors.numpy import load_file

from custom_encoder import install_example_encoder
from lgmf_client.enforcement.ledger import Ledger
from lgmf_core.cohort.reading import find_sites
from lgmf_core.privacy.accounting import compute_budget
from lgmf_core.study import Study
from lgmf_core.trained import TrainedModel
from lgmf_server.report.files import write_results
from lgmf_server.simulation.simulator import simulate
from server.transport.flower_deployment import run_on_supernodes
from server.transport.live_federation import LiveFederation, query_rows, write_small_cohort
from server.transport.loopback_proxy import LoopbackProxy
from server.transport.processes import ProcessManager
from server.transport.toy_federation import wait_until

TOLERANCE = 1e-6
ROUND_COUNT = 40
SMALL_MODEL = {"layers": 2, "width": 4}


@pytest.fixture
def processes(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(install_example_encoder(tmp_path / "package")), os.pathsep)
    with ProcessManager(tmp_path) as manager:
        yield manager


def test_killed_and_resumed_federation_matches_simulation(processes, tmp_path):
    live = LiveFederation(processes, write_small_cohort(tmp_path / "data", "ABC"), list("ABC"))
    live.set_study(
        {"model": SMALL_MODEL, "library": {"enabled": False}, "privacy": {"epsilon": "off"}}
    )
    for site in "ABC":
        live.set_policy(site, allow_non_private=True)

    with LoopbackProxy(live.address) as proxy:
        server = live.start_server_command("run", "--rounds", ROUND_COUNT)
        sites = {site: live.start_client(site, "--wait", 600) for site in "AB"}
        sites["C"] = live.start_client("C", "--wait", 600, HTTPS_PROXY=proxy.url)
        live.wait_for_aggregates(ROUND_COUNT, server)
        sites["A"].kill()
        assert server.get_listening_ports() == [live.address.port]
        assert sites["B"].get_listening_ports() == sites["C"].get_listening_ports() == []
        server.kill()
        saved_aggregates = live.read_aggregates()

        server = live.start_server_command("run", "--rounds", ROUND_COUNT)
        sites["A"] = live.start_client("A")
        study = Study.read(live.directory / "study.yaml").changed({"training.rounds": ROUND_COUNT})
        simulation_directory = tmp_path / "simulated"
        write_results(
            simulate(study, find_sites(tmp_path / "data"), simulation_directory),
            simulation_directory,
        )
        server.wait_for_exit()
        outputs = {site: process.wait_for_exit() for site, process in sites.items()}

    assert saved_aggregates.items() <= live.read_aggregates().items()
    assert f"hold-out/gnn round {ROUND_COUNT}" in live.read_aggregates().keys() - saved_aggregates
    model_file = live.directory / "results" / "model.safetensors"
    networked, expected = (
        load_file(model_file),
        load_file(simulation_directory / "model.safetensors"),
    )
    assert networked.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(networked[name], expected[name], rtol=0, atol=TOLERANCE)
    for site in "ABC":
        assert live.read_site_models(site) == [model_file.read_bytes()]
        [predictions] = live.get_state_directory(site).glob("results/*/predictions.csv")
        pd.testing.assert_frame_equal(
            pd.read_csv(predictions),
            pd.read_csv(simulation_directory / "sites" / site / "predictions.csv"),
            atol=TOLERANCE,
        )

    assert proxy.requests
    assert "What will leave this site" in outputs["B"]
    assert "Pinned A" in outputs["B"] and "Roster code" in outputs["B"]
    assert "Resuming" in outputs["A"]
    key_paths = [*tmp_path.glob("homes/*/keys/*.key"), *live.directory.glob("keys/*.key")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in key_paths} == {0o600}
    assert not list(live.directory.rglob("predictions.csv"))
    assert live.start_server_command("status").wait_for_exit().count("has the model") == 3


def test_private_budget_holds_across_kill_invite_and_revocation(processes, tmp_path):
    live = LiveFederation(processes, write_small_cohort(tmp_path / "data", "ABCD"), list("ABC"))
    live.set_study({"model": SMALL_MODEL, "training": {"rounds": ROUND_COUNT}})
    server = live.start_server_command("run")
    sites = {site: live.start_client(site, "--wait", 600) for site in "ABC"}
    live.wait_for_aggregates(5, server)
    sites["A"].process.send_signal(signal.SIGSTOP)  # Blocks the study.
    status_pattern = r"(?i)waiting for (a reply from )?A\nPrivacy: ε = [1-7.0]\S* of 8 spent"
    wait_until(
        lambda: re.search(status_pattern, live.start_server_command("status").wait_for_exit())
    )
    server.kill()
    sites["A"].process.send_signal(signal.SIGCONT)
    saved_aggregates = live.read_aggregates()
    attempts = query_rows(live.get_journal_path(), "SELECT * FROM attempts")

    live.start_server_command("invite", "D").wait_for_exit()
    added_site = live.start_client("D", "--wait", 600)
    server = live.start_server_command("run")
    server.wait_for_exit()
    for process in sites.values():
        process.wait_for_exit()

    assert saved_aggregates.items() <= live.read_aggregates().items()
    new_attempts = query_rows(live.get_journal_path(), "SELECT label FROM attempts")[
        len(attempts) :
    ]
    assert new_attempts
    assert not {label for [label] in new_attempts} & saved_aggregates.keys()
    budget = compute_budget(epsilon=8, delta=1e-5)
    for site in "ABC":
        ledger = Ledger(live.get_state_directory(site) / "ledger.sqlite")
        assert 0.5 * budget < ledger.get_total_spent() <= budget * 1.000001
    metrics = json.loads((live.directory / "results" / "metrics.json").read_text())
    assert metrics["sites"] == 3
    assert metrics["epsilon_spent"] <= metrics["epsilon"] + 1e-6 == 8 + 1e-6

    # A second study, with a plug-in encoder and D in place of C. A's policy refuses it at first.
    first_model = (live.directory / "results" / "model.safetensors").read_bytes()
    live.start_server_command("revoke", "C").wait_for_exit()
    for site in "BD":
        live.set_policy(site, encoders=["profile"])
    live.set_study({"name": "second", "model": {"encoder": "profile"}})
    server = live.start_server_command("run")
    sites = {site: live.start_client(site, "--wait", 600) for site in "ABC"}
    assert "revoked key step" in sites["C"].wait_for_exit(expected_status=1)
    server.wait_for_output("A refuses")
    live.set_policy("A", encoders=["profile"])
    for process in (server, sites["A"], sites["B"], added_site):
        process.wait_for_exit()

    assert (live.directory / "studies/1/results/model.safetensors").read_bytes() == first_model
    assert live.read_site_models("D") == [
        (live.directory / "results" / "model.safetensors").read_bytes()
    ]
    assert len(live.read_site_models("A")) == 2
    assert (live.get_state_directory("A") / "latest").resolve().name == "second"
    model = TrainedModel.load(live.get_state_directory("A") / "latest" / "model.safetensors")
    assert model.study.model.encoder_name == "profile" and model.graph_model
    assert Ledger(live.get_state_directory("A") / "ledger.sqlite").get_total_spent() > 1.4 * budget


def test_apps_run_on_flowers_superlink_and_supernode(processes, tmp_path):
    """One site and one round, because Flower's own SuperNode takes seconds per message."""
    data = write_small_cohort(tmp_path, "A")["A"]
    state_directory, study = tmp_path / "home", tmp_path / "study"
    settings = {"analyses": ["classification"], "model": {"name": "linear"}}
    settings |= {"training": {"rounds": 1}, "evaluation": {"split": "none"}}
    for directory, name, text in (
        (state_directory, "policy.yaml", "{fewest_partners: 0, allow_unmasked: true}"),
        (study, "study.yaml", yaml.safe_dump(settings)),
    ):
        directory.mkdir()
        (directory / name).write_text(text)
    app = shutil.copytree(Path(__file__).parents[3] / "deploy" / "flower", tmp_path / "app")

    node_config = f'name="A" data="{data}" home="{state_directory}"'
    output = run_on_supernodes(
        processes, app, [node_config], f'folder="{study}" sites=1'
    ).wait_for_exit()

    assert (study / "results" / "metrics.json").exists(), output
    [delivered] = state_directory.glob("results/*/model.safetensors")
    assert delivered.read_bytes() == (study / "results" / "model.safetensors").read_bytes()
