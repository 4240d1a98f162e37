"""A failed connection reports the failed step and its fix."""

import socket
from datetime import UTC, datetime, timedelta
from functools import partial
from types import SimpleNamespace

import httpx
import pytest

from lgmf_client.transport import node
from lgmf_client.transport.connection_errors import ConnectionFailedError, diagnose_error
from lgmf_client.transport.proxy import ConnectionRoute
from lgmf_core.support.errors import LgmfError
from lgmf_core.transport import fleet_api
from lgmf_core.transport.address import Address
from lgmf_core.transport.routes import Rejection, RejectionReason
from lgmf_server.transport import certificate_authority
from server.transport.loopback_proxy import LoopbackProxy
from server.transport.toy_federation import TIMEOUT_SECONDS, reserve_address


def get_enrolment_error(toy, route=None) -> ConnectionFailedError:
    with pytest.raises(ConnectionFailedError) as error_info:
        toy.enrol_site("A", route=route)
    assert "\n" not in str(error_info.value)
    return error_info.value


def test_dns_failure_is_a_transient_name_lookup_error(toy, monkeypatch):
    def fail_lookup(*arguments, **options):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", fail_lookup)
    error = get_enrolment_error(toy)
    assert (error.step, error.is_permanent) == ("name lookup", False)


def test_closed_port_is_a_transient_tcp_error(toy):
    error = get_enrolment_error(toy, ConnectionRoute(reserve_address()))
    assert (error.step, error.is_permanent) == ("TCP", False)
    assert "lgmf-server run" in str(error)


def test_https_proxy_is_used_with_its_credentials(toy, monkeypatch):
    with LoopbackProxy(toy.address) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", "//user:secret@"))
        toy.activate_site("A", ConnectionRoute.from_environment(toy.address))
    assert proxy.requests[0].startswith(f"CONNECT {toy.address} ")
    assert "Basic dXNlcjpzZWNyZXQ=" in proxy.requests[0]


def test_no_proxy_bypasses_the_proxy(toy, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"http://{reserve_address()}")
    monkeypatch.setenv("NO_PROXY", toy.address.host)
    assert toy.activate_site("A", ConnectionRoute.from_environment(toy.address)).node_id


def test_proxy_rejection_is_reported_without_the_password(toy, monkeypatch):
    with LoopbackProxy(toy.address) as proxy:
        proxy.error_status = "407 Proxy Authentication Required"
        monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", "//user:secret@"))
        error = get_enrolment_error(toy, ConnectionRoute.from_environment(toy.address))
    assert error.step == "proxy"
    assert "407" in str(error)
    assert "secret" not in str(error)


def test_unreachable_proxy_is_a_proxy_error(toy, monkeypatch):
    monkeypatch.setenv("https_proxy", str(reserve_address()))
    assert get_enrolment_error(toy, ConnectionRoute.from_environment(toy.address)).step == "proxy"


@pytest.mark.parametrize("setting", ["socks5://user:secret@127.0.0.1:1", "http://", "ftp://secret"])
def test_invalid_proxy_url_is_reported_without_the_password(monkeypatch, setting):
    monkeypatch.setenv("HTTPS_PROXY", setting)
    with pytest.raises(LgmfError, match="proxy step") as error_info:
        ConnectionRoute.from_environment(Address("127.0.0.1", 1))
    assert "secret" not in str(error_info.value)


def test_wrong_certificate_authority_is_a_permanent_error(toy, tmp_path):
    other_authority = certificate_authority.CertificateAuthority(tmp_path / "other")
    other_authority.create_root_certificate()
    toy.invites["A"].ca_certificate = other_authority.certificate

    error = get_enrolment_error(toy)

    assert (error.step, error.is_permanent) == ("certificate", True)
    assert "load balancer in front of the coordinator terminates TLS" in str(error)
    assert "proxy" not in str(error)
    assert toy.federation.registry.registrations["A"].public_identity is None


def test_read_timeout_is_logged_on_first_occurrence(toy, caplog):
    client = toy.activate_site("A")
    client._http.timeout = httpx.Timeout(TIMEOUT_SECONDS, read=0.2)  # Shorter than a long poll.
    operations = iter([client.pull_message, lambda: None])
    node.retry_with_backoff(lambda: next(operations)())
    assert "firewall or NAT that drops idle connections" in caplog.text


def test_host_name_mismatch_is_a_certificate_error(toy):
    error = get_enrolment_error(toy, ConnectionRoute(Address("localhost", toy.address.port)))
    assert error.step == "certificate"
    assert "not for localhost" in str(error)


def test_not_yet_valid_certificate_is_a_clock_error(toy, monkeypatch):
    monkeypatch.setattr(certificate_authority, "CLOCK_SKEW_MARGIN", timedelta(days=-2))
    toy.restart_server()
    assert get_enrolment_error(toy).step == "clock"


@pytest.mark.parametrize("minutes", [-10, 10])
def test_clock_skew_is_a_transient_error(toy, monkeypatch, minutes):
    skewed_time = datetime.now(UTC) + timedelta(minutes=minutes)
    clock = SimpleNamespace(now=lambda zone: skewed_time, fromisoformat=datetime.fromisoformat)
    monkeypatch.setattr(fleet_api, "datetime", clock)
    error = get_enrolment_error(toy)
    assert (error.step, error.is_permanent) == ("clock", False)


def test_revoked_key_is_a_permanent_error(toy):
    toy.enrol_site("A")
    toy.federation.revoke_site("A")
    error = get_enrolment_error(toy)
    assert (error.step, error.is_permanent) == ("revoked key", True)


def test_version_mismatch_is_rejected(toy):
    client = toy.enrol_site("A")
    client._http.headers["lgmf-version"] = "99.0"
    with pytest.raises(ConnectionFailedError) as error_info:
        client.activate_node()
    assert error_info.value.reason == RejectionReason.VERSION


def test_version_mismatch_error_names_the_server_version():
    rejection = Rejection(reason=RejectionReason.VERSION, version="99.0", time=0)
    response = httpx.Response(400, json=rejection.model_dump())
    status_error = httpx.HTTPStatusError("", request=None, response=response)
    error = diagnose_error(status_error, ConnectionRoute(Address("127.0.0.1", 1)))
    assert (error.step, error.is_permanent) == ("version", True)
    assert "99.0" in str(error)


def test_only_transient_errors_are_retried_and_each_is_logged_once(monkeypatch, caplog):
    monkeypatch.setattr(node.time, "sleep", lambda seconds: None)
    errors = [ConnectionFailedError("TCP", "cut.")] * 5
    errors.append(ConnectionFailedError("revoked key", "gone.", is_permanent=True))

    def raise_next_error(remaining_errors):
        raise remaining_errors.pop(0)

    with pytest.raises(ConnectionFailedError, match="revoked"):
        node.retry_with_backoff(partial(raise_next_error, errors))
    assert caplog.text.count("TCP step") == 1
    with pytest.raises(ConnectionFailedError, match="TCP"):
        node.retry_with_backoff(
            partial(raise_next_error, [ConnectionFailedError("TCP", "cut.")]), timeout_seconds=0
        )
