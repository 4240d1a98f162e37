"""A federation of real `lgmf-server` and `lgmf-client` processes on loopback."""

import sqlite3
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import yaml

from lgmf_core.cohort.synthetic import create_synthetic_sites
from lgmf_core.cohort.writing import write_site
from server.transport.processes import ManagedProcess, ProcessManager
from server.transport.toy_federation import reserve_address, wait_until


def write_small_cohort(directory: Path, site_names: str, region_count: int = 12) -> dict[str, Path]:
    """Write a synthetic site for each letter of `site_names`."""
    loaders = create_synthetic_sites(
        site_count=len(site_names),
        subject_count=40 * len(site_names),
        region_count=region_count,
        anatomy_feature_count=6,
    )
    for name, load in zip(site_names, loaders.values(), strict=True):
        write_site(load(), directory / name)
    return {name: directory / name for name in site_names}


def query_rows(database: Path, query: str) -> list[tuple]:
    with closing(sqlite3.connect(database, timeout=60)) as connection:
        return connection.execute(query).fetchall()


class LiveFederation:
    def __init__(
        self, processes: ProcessManager, data: Mapping[str, Path], sites: list[str]
    ) -> None:
        self.processes, self.data = processes, dict(data)
        self.directory = processes.directory / "federation"
        self.address = reserve_address()
        self.start_server_command(
            "init", "--address", self.address, "--sites", ",".join(sites)
        ).wait_for_exit()

    def start_server_command(self, name: str, *arguments: object) -> ManagedProcess:
        extra_flags = ["--yes"] * (name == "run")  # Small cohorts are forecast to be near chance.
        return self.processes.start_process(
            "lgmf-server", name, self.directory, *extra_flags, *arguments
        )

    def start_client(self, site: str, *arguments: object, **environment: str) -> ManagedProcess:
        invite = self.directory / "invites" / f"{site}.invite"
        path_options = ("--data", self.data[site], "--home", self.get_state_directory(site))
        return self.processes.start_process(
            "lgmf-client", "join", invite, *path_options, "--yes", *arguments, **environment
        )

    def get_state_directory(self, site: str) -> Path:
        return self.processes.directory / "homes" / site

    def set_study(self, study: dict) -> None:
        (self.directory / "study.yaml").write_text(yaml.safe_dump(study))

    def set_policy(self, site: str, **policy: object) -> None:
        self.get_state_directory(site).mkdir(parents=True, exist_ok=True)
        (self.get_state_directory(site) / "policy.yaml").write_text(yaml.safe_dump(policy))

    def get_journal_path(self, study: int = 1) -> Path:
        return self.directory / "studies" / str(study) / "journal.sqlite"

    def read_aggregates(self, study: int = 1) -> dict[str, bytes]:
        return dict(query_rows(self.get_journal_path(study), "SELECT label, reply FROM sums"))

    def wait_for_aggregates(self, aggregate_count: int, server: ManagedProcess) -> None:
        server.wait_for_output("reading the sites' files")
        count_query = "SELECT count(*) FROM sums WHERE label != 'agreement'"
        wait_until(
            lambda: (
                query_rows(self.get_journal_path(), count_query)[0][0] >= aggregate_count
                or not server.is_running
            )
        )
        assert server.is_running, server.output

    def read_site_models(self, site: str) -> list[bytes]:
        return [
            path.read_bytes()
            for path in self.get_state_directory(site).glob("results/*/model.safetensors")
        ]
