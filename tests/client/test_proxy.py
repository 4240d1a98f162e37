"""The choice between a direct route and the proxy. Nothing here opens a connection."""

import pytest

from lgmf_client.transport.proxy import ConnectionRoute
from lgmf_core.transport.address import Address


@pytest.mark.parametrize(
    ("no_proxy", "address", "is_direct"),
    [
        ("10.0.0.0/8", "10.1.2.3:8443", True),
        ("10.1.2.9/24", "10.1.2.3:8443", True),
        ("10.0.0.0/16", "10.1.2.3:8443", False),
        ("10.0.0.0/8", "10.example.org:8443", False),
        ("10.0.0.0/99,,[", "10.1.2.3:8443", False),
        ("2.3", "10.1.2.3:8443", False),
        ("10.1.2.3:8443", "10.1.2.3:8443", True),
        ("localhost,::1", "[::1]:8443", True),
        ("0:0:0:0:0:0:0:1", "[::1]:8443", True),
        ("[::1]", "[::1]:8443", True),
        ("[::1]:8443", "[::1]:8443", True),
        ("[::1]:443", "[::1]:8443", False),
        ("FD00::/8", "[fd12::5]:8443", True),
        ("::/0", "10.1.2.3:8443", False),
        ("*.example.org", "a.lgmf.example.org:8443", True),
        ("*.example.org:8443", "lgmf.example.org:8443", True),
        ("*.example.org", "example.org:8443", False),
        ("*.ample.org", "lgmf.example.org:8443", False),
        (".example.org", "example.org:8443", True),
        ("other.org, Example.ORG.", "lgmf.example.org:8443", True),
        ("other.org example.org", "example.org:8443", True),
        ("ample.org,.", "example.org:8443", False),
        ("example.org:443", "example.org:8443", False),
        ("other.org,*", "example.org:8443", True),
        ("", "example.org:8443", False),
    ],
)
def test_no_proxy_entry_decides_the_route(no_proxy, address, is_direct, monkeypatch):
    monkeypatch.setenv("https_proxy", "http://proxy.example.org:3128")
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.setenv("NO_PROXY", no_proxy)
    route = ConnectionRoute.from_environment(Address.parse(address))
    assert (route.proxy is None) == is_direct
