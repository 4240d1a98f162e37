import numpy as np
import pytest
import torch

import toy
from fake_cuda import FAKE_GPU, FakeGpuMode
from lgmf_client import batches
from lgmf_server.simulation.simulated_site import SimulatedSite

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
SITES = toy.make_cohort(subject_count=150, region_count=30, effect_size=2)
SETTINGS = [
    *({"model__name": name} for name in ("lgmf", "linear", "tagcn", "gcn", "gat", "gin")),
    *({"privacy__epsilon": 8, "model__name": name} for name in ("lgmf", "linear", "tagcn")),
    {"model__encoder": "tagcn"},
    {"model__components": 0},
    {"training__graph_size": 16, "training__rounds": 12},
    {"training__schedule": "two_stage", "training__rounds": 12},
    {"training__strategy": "fedprox"},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_no_operation_mixes_devices(tmp_path, monkeypatch, settings):
    handle_request = SimulatedSite.handle_request

    def handle_on_fake_gpu(site, *args):
        site.dataset.device = FAKE_GPU
        with FakeGpuMode():
            return handle_request(site, *args)

    monkeypatch.setattr(SimulatedSite, "handle_request", handle_on_fake_gpu)
    monkeypatch.setattr(FakeGpuMode, "operation_count", 0)
    monkeypatch.setitem(batches.MAX_BATCH_ELEMENTS, "cpu", batches.MAX_BATCH_ELEMENTS["cuda"])
    outcome = toy.run_simulation(SITES, tmp_path, **settings)
    assert not outcome.failures and FakeGpuMode.operation_count > 100


@requires_cuda
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_cuda_probabilities_match_cpu(tmp_path, monkeypatch, settings):
    # Each device has its own random numbers, so dropout is off.
    torch.cuda.reset_peak_memory_stats()
    baseline_bytes = torch.cuda.memory_allocated()
    toy.run_simulation(SITES, tmp_path / "cuda", model__dropout=0, **settings)
    assert torch.cuda.max_memory_allocated() > baseline_bytes
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    toy.run_simulation(SITES, tmp_path / "cpu", model__dropout=0, **settings)
    cuda, cpu = (toy.read_predictions(tmp_path / device).probability for device in ("cuda", "cpu"))
    assert np.abs(cuda - cpu).max() < 2e-3


@requires_cuda
def test_seeded_cuda_training_is_deterministic():
    assert toy.has_same_weights(toy.run_simulation(SITES).model, toy.run_simulation(SITES).model)
