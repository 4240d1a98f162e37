import numpy as np
import pytest

import toy
from lgmf_client import batches


@pytest.mark.parametrize("settings", [{}, {"pooled": True}, {"model__name": "tagcn"}], ids=str)
def test_stacked_graphs_match_sequential_graphs(monkeypatch, settings):
    sites = toy.make_cohort(subject_count=200)
    settings = {"training__graph_size": 16, "model__dropout": 0, **settings}
    sequential = toy.run_simulation(sites, **settings)
    monkeypatch.setitem(batches.MAX_BATCH_ELEMENTS, "cpu", batches.MAX_BATCH_ELEMENTS["cuda"])
    stacked = toy.run_simulation(sites, **settings)
    assert np.allclose(
        stacked.model.graph_model.weights, sequential.model.graph_model.weights, atol=1e-4
    )
    for name, curve in stacked.histories[0].curves.items():
        assert np.allclose(curve, sequential.histories[0].curves[name], atol=1e-5)
