"""Brain-age pretraining in a federation of real processes."""

import json

import numpy as np

from client.extraction.brain_age_cohort import write_cohort
from lgmf_core.cohort.reading import find_sites
from lgmf_core.study import Study
from lgmf_core.trained import TrainedModel
from lgmf_server.simulation.simulator import simulate
from server.transport.live_federation import LiveFederation
from server.transport.processes import ProcessManager


def test_networked_brain_age_encoder_matches_simulation(tmp_path):
    data = write_cohort(tmp_path, site_count=3, subject_count=60)
    site_directories = {directory.name: directory for directory in data.iterdir()}
    study = {
        "model": {"name": "linear"},
        "brain_age": {"enabled": True, "rounds": 4},
        "privacy": {"epsilon": "off"},
    }
    with ProcessManager(tmp_path) as processes:
        live = LiveFederation(processes, site_directories, list(site_directories))
        live.set_study(study)
        for site in site_directories:
            live.set_policy(site, allow_non_private=True)
        started = [
            live.start_server_command("run"),
            *(live.start_client(site, "--wait", 600) for site in site_directories),
        ]
        for process in started:
            process.wait_for_exit()

    expected = simulate(Study.model_validate(study), find_sites(data))
    results = live.directory / "results"
    [history] = json.loads((results / "metrics.json").read_text())["models"]
    errors = expected.histories[0].brain_age.errors_by_round
    np.testing.assert_allclose(history["brain_age"]["errors_by_round"], errors, rtol=1e-5)
    encoder = TrainedModel.load(results / "model.safetensors").global_statistics.brain_age_weights
    np.testing.assert_allclose(
        encoder, expected.model.global_statistics.brain_age_weights, atol=1e-5
    )
    assert sum("brain age" in label for label in live.read_aggregates()) == len(set(errors)) == 4
