"""Flower's own SuperLink and SuperNodes on loopback, over TLS."""

from collections.abc import Sequence
from pathlib import Path

from lgmf_server.transport.certificate_authority import CertificateAuthority
from server.transport.processes import ManagedProcess, ProcessManager
from server.transport.toy_federation import reserve_address, wait_until


def run_on_supernodes(
    processes: ProcessManager, app: Path, node_configs: Sequence[str], run_config: str
) -> ManagedProcess:
    """Start one SuperNode for each of `node_configs`, and return `flwr run`, which streams logs."""
    address, key_directory = reserve_address(), processes.directory / "superlink-keys"
    authority = CertificateAuthority(key_directory)
    authority.create_root_certificate()
    authority.create_server_context(address)
    superlink = processes.start_process(
        "flower-superlink",
        f"--host={address.host}",
        f"--port={address.port}",
        f"--ssl-ca-certfile={key_directory / 'authority.pem'}",
        f"--ssl-certfile={key_directory / 'coordinator.key'}",
        f"--ssl-keyfile={key_directory / 'coordinator.key'}",
        "--disable-runtime-dependency-installation",
    )
    wait_until(lambda: address.port in superlink.get_listening_ports())
    for index, node_config in enumerate(node_configs):
        processes.start_process(
            "flower-supernode",
            f"--superlink={address}",
            f"--root-certificates={key_directory / 'authority.pem'}",
            "--host=127.0.0.1",
            f"--port={reserve_address().port}",
            f"--node-config={node_config}",
            FLWR_HOME=str(processes.directory / f"flwr-{index}"),
        )

    config_path = processes.directory / "flwr" / "config.toml"
    config_path.parent.mkdir(exist_ok=True)
    config_path.write_text(
        "[superlink]\n"
        "default = 'loopback'\n"
        "[superlink.loopback]\n"
        f"address = '{address}'\n"
        f"root-certificates = '{key_directory / 'authority.pem'}'\n"
    )
    return processes.start_process(
        "flwr", "run", app, "loopback", "--stream", "--run-config", run_config
    )
