"""The set-up commands, and their handling of invalid input."""

import socket
import stat
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from lgmf_client.cli import main as client_main
from lgmf_client.enforcement.key_pins import pin_partner_keys
from lgmf_client.enforcement.state_directory import require_durable_storage
from lgmf_core.privacy.secure_aggregation.identity import Identity
from lgmf_core.study import Study
from lgmf_core.support.errors import LgmfError, RefusedError
from lgmf_core.transport.address import Address
from lgmf_core.transport.invite import Invite
from lgmf_server.cli import main as server_main
from lgmf_server.transport.federation_directory import FederationDirectory
from lgmf_server.transport.https_server import get_default_bind_address
from server.transport.live_federation import write_small_cohort
from server.transport.toy_federation import reserve_address


@pytest.fixture
def run_server_command(tmp_path):
    return lambda command, *options: server_main([command, str(tmp_path / "fed"), *options])


@pytest.fixture
def federation(run_server_command, tmp_path):
    assert run_server_command("init", "--address", str(reserve_address()), "--sites", "A, B,C") == 0
    return FederationDirectory(tmp_path / "fed")


def test_init_writes_a_private_study_and_owner_only_secrets(federation):
    assert Study.read(federation.study_file).epsilon == 8
    invite = Invite.read(federation.get_invite_path("A"))
    assert (invite.site, invite.partners) == ("A", ["B", "C"])
    assert invite.token not in (federation.path / "roster.json").read_text()
    for path in (federation.get_invite_path("A"), federation.path / "keys" / "authority.key"):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert stat.S_IMODE(federation.path.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ("--address example.org --sites A", "HOST:PORT"),
        ("--address https://example.org:1 --sites A", "HOST:PORT"),
        ("--address example.org:70000 --sites A", "HOST:PORT"),
        ("--address 0.0.0.0:1 --sites A", "--bind"),
        ("--address example.org:1 --sites A,../B", "not a valid site name"),
        ("--address example.org:1 --sites A,,B", "not a valid site name"),
        ("--address example.org:1 --sites A,B,A", "named twice"),
        ("--address example.org:1 --sites A,a", "only in case"),
        ("--address example.org:1 --sites A --days nan", "--days is nan"),
    ],
)
def test_failed_init_can_be_retried(run_server_command, capsys, options, expected_error):
    assert run_server_command("init", *options.split()) == 1
    assert expected_error in capsys.readouterr().err
    assert run_server_command("init", "--address", "[::1]:1", "--sites", "A") == 0


def test_init_does_not_overwrite_a_federation(run_server_command, federation):
    before = federation.authority.certificate
    assert run_server_command("init", "--address", "example.org:1", "--sites", "A") == 1
    assert federation.authority.certificate == before


def test_status_reflects_invites_and_revocations(run_server_command, federation, capsys):
    assert run_server_command("revoke", "B") == run_server_command("invite", "D") == 0
    assert run_server_command("revoke", "E") == 1
    capsys.readouterr()

    assert run_server_command("status") == 0

    output = capsys.readouterr().out
    assert "not running" in output
    assert "B     revoked" in output
    assert "D     invited until" in output
    assert Invite.read(federation.get_invite_path("D")).partners == ["A", "C"]


def test_run_lock_excludes_a_second_coordinator(run_server_command, federation, capsys):
    with federation.acquire_run_lock():
        assert federation.is_running()
        assert run_server_command("run") == 1
    assert "already running" in capsys.readouterr().err


def test_bind_address_in_use_is_reported(run_server_command, federation, capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        bind = Address(*listener.getsockname())
        assert run_server_command("run", "--bind", str(bind)) == 1
    assert f"Cannot listen on {bind}" in capsys.readouterr().err


def test_default_bind_address_is_wildcard_only_for_a_public_address():
    assert get_default_bind_address(Address("127.0.0.1", 1)).host == "127.0.0.1"
    assert get_default_bind_address(Address("localhost", 1)).host == "127.0.0.1"
    assert get_default_bind_address(Address("example.org", 1)).ip.is_unspecified


def test_join_validates_data_before_connecting_and_reports_the_failed_step(
    federation, tmp_path, capsys
):
    def run_join_command(data):
        invite, state_directory = federation.get_invite_path("A"), tmp_path / "home"
        assert (
            client_main(f"join {invite} --data {data} --home {state_directory} --wait 0".split())
            == 1
        )
        return capsys.readouterr().err

    assert "nowhere: no such" in run_join_command(tmp_path / "nowhere")
    assert not (tmp_path / "home").exists()
    assert "failed at the TCP step" in run_join_command(write_small_cohort(tmp_path, "A")["A"])


@pytest.mark.parametrize(
    ("old", "new", "expected_error"),
    [
        ('"version": 1', '"version": 2', "another version"),
        ("MII", "???", "not an invite"),
        ('"site": "A"', '"site": "../A"', "not an invite"),
        ("}", "", "not an invite"),
    ],
)
def test_invalid_invite_is_reported(federation, old, new, expected_error):
    path = federation.get_invite_path("A")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(LgmfError, match=expected_error):
        Invite.read(path)


def test_pinned_key_is_replaced_only_by_an_explicit_fingerprint(tmp_path):
    pins_path = tmp_path / "partners.json"
    first, second, added = (Identity.generate().build_public_identity(name) for name in "BBD")
    pin_partner_keys([first], pins_path, {"B"})

    with pytest.raises(RefusedError, match=f"'B' has changed its key.*{second.fingerprint}"):
        pin_partner_keys([second], pins_path, {"B"})
    with pytest.raises(RefusedError, match="'D' is not an accepted partner"):
        pin_partner_keys([first, added], pins_path, {"B"})

    pin_partner_keys([second, added], pins_path, {second.fingerprint, "D"})
    with pytest.raises(RefusedError, match="changed its key"):
        pin_partner_keys([first], pins_path, {"B"})


def test_unusable_state_directory_gives_a_one_line_error(federation, tmp_path, capsys):
    data, invite = write_small_cohort(tmp_path, "A")["A"], federation.get_invite_path("A")
    assert client_main(f"join {invite} --data {data} --home {invite}/home".split()) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "cannot be used as a home" in line


@pytest.mark.parametrize(
    ("filesystem", "is_synthetic", "is_refused"),
    [
        *[(filesystem, True, True) for filesystem in ("nfs4", "cifs", "smbfs", "fuse.sshfs", "9p")],
        *[("tmpfs", False, True), ("tmpfs", True, False), ("apfs", False, False)],
    ],
)
def test_ledger_requires_a_local_persistent_filesystem(
    tmp_path, monkeypatch, filesystem, is_synthetic, is_refused
):
    mounts = {"/": "ext4", str(tmp_path.resolve() / "mount"): filesystem}
    partitions = [
        SimpleNamespace(mountpoint=path, fstype=fstype) for path, fstype in mounts.items()
    ]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: partitions)
    (tmp_path / "link").symlink_to(tmp_path / "mount")
    require_durable_storage(tmp_path / "mountain", is_synthetic=False)
    with pytest.raises(LgmfError, match="local disk") if is_refused else nullcontext():
        require_durable_storage(tmp_path / "link" / "home", is_synthetic=is_synthetic)
