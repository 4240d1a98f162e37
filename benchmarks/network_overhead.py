"""Time a round with no training in it, on LGMF's transport and on stock SuperNodes.

Both carry the same messages over TLS on loopback, with one process for each site. The stock side
has two advantages: it authenticates no node, and its processes do not import PyTorch.

    python benchmarks/network_overhead.py
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import lgmf_core  # noqa: F401  (switches Flower's telemetry off)

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import network_echo
from lgmf_client.enforcement.site_keys import SiteKeys
from lgmf_client.transport.fleet_client import FleetClient
from lgmf_client.transport.node import serve_messages
from lgmf_client.transport.proxy import ConnectionRoute
from lgmf_core.transport.address import Address
from lgmf_core.transport.invite import Invite
from server.transport.flower_deployment import run_on_supernodes
from server.transport.processes import ProcessManager
from server.transport.toy_federation import ToyFederation

ECHO_PROJECT = """
[project]
name = "echo"
version = "1.0.0"
[tool.flwr.app]
publisher = "lgmf"
components = {serverapp = "network_echo:server", clientapp = "network_echo:client"}
config = {sites = 0, rounds = 0, bytes = 0, out = ""}
"""


def time_lgmf_transport(directory: Path, settings: dict[str, int | str]) -> None:
    toy_federation = ToyFederation(directory)
    toy_federation.start_server()
    try:
        with ProcessManager(directory) as processes:
            for site in toy_federation.invites:
                processes.start_process(
                    "python",
                    __file__,
                    "--run-site",
                    toy_federation.federation.get_invite_path(site),
                )
            context = toy_federation.link.create_context()
            context.run_config.update(settings)
            network_echo.server(toy_federation.grid, context)
    finally:
        toy_federation.close()


def run_site(invite_file: Path) -> None:
    invite = Invite.read(invite_file)
    keys = SiteKeys.from_invite(invite, invite_file.parent)
    with FleetClient(
        ConnectionRoute(Address.parse(invite.address)), invite.ca_certificate, keys.node_key
    ) as client:
        client.enrol_site(keys.build_enrolment_request(invite))
        serve_messages(client, network_echo.client, is_finished=lambda: False, timeout_seconds=10)


def time_supernodes(directory: Path, settings: dict[str, int | str]) -> None:
    app_directory = directory / "echo"
    app_directory.mkdir()
    shutil.copy(network_echo.__file__, app_directory)
    (app_directory / "pyproject.toml").write_text(ECHO_PROJECT)
    run_config = " ".join(f"{name}={json.dumps(value)}" for name, value in settings.items())
    with ProcessManager(directory) as processes:
        node_configs = [f"site={index}" for index in range(3)]
        output = run_on_supernodes(
            processes, app_directory, node_configs, run_config
        ).wait_for_exit(1800)
    assert (directory / "seconds.json").exists(), output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--bytes", type=int, default=4_000_000, help="each way, for each site")
    parser.add_argument("--run-site", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.run_site:
        run_site(arguments.run_site)
        return

    medians = []
    for name, time_transport in (
        ("LGMF", time_lgmf_transport),
        ("Stock SuperNodes", time_supernodes),
    ):
        with tempfile.TemporaryDirectory() as directory:
            output_path = Path(directory, "seconds.json")
            sizes = {"sites": 3, "rounds": arguments.rounds, "bytes": arguments.bytes}
            time_transport(Path(directory), sizes | {"out": str(output_path)})
            seconds = json.loads(output_path.read_text())
        medians.append(statistics.median(seconds))
        print(
            f"{name}: {medians[-1]:.3f} s a round ({min(seconds):.3f} to {max(seconds):.3f}), "
            f"load average {os.getloadavg()[0]:.1f}"
        )
    print(f"LGMF's overhead is 1/{medians[1] / medians[0]:.0f} of stock SuperNodes'.")


if __name__ == "__main__":
    main()
