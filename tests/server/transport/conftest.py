import os

import pytest

from server.transport.threaded_federation import ThreadedFederation
from server.transport.toy_federation import ToyFederation


@pytest.fixture(autouse=True)
def clear_proxy_variables(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def toy(tmp_path):
    federation = ToyFederation(tmp_path)
    federation.start_server()
    yield federation
    federation.close()


@pytest.fixture
def deployment(tmp_path, request, monkeypatch):
    monkeypatch.setattr("lgmf_server.aggregation.client_manager.POLL_INTERVAL_SECONDS", 0.02)
    federation = ThreadedFederation(tmp_path, getattr(request, "param", "ABC"))
    yield federation
    federation.stop_clients()
