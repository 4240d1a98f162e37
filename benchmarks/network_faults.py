"""Inject random process kills and disconnections into a three-site study, and check recovery.

No completed aggregation may be lost or repeated. Without DP, the final model must equal the
simulator's. With DP, every ledger must agree with the journal and stay within the budget. The
coordinator is not killed in the second half of the faults, so that its memory can be sampled.

    python benchmarks/network_faults.py [--private]
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
from safetensors.numpy import load_file

from lgmf_client.enforcement.ledger import Ledger
from lgmf_core.privacy.accounting import compose_mu_squared, is_within_budget
from lgmf_server.aggregation.journal import Journal

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from server.transport.live_federation import LiveFederation, query_rows, write_small_cohort
from server.transport.loopback_proxy import LoopbackProxy
from server.transport.processes import ProcessManager
from server.transport.toy_federation import wait_until

SITES = "ABC"
ROUNDS_PER_FAULT = 12
TOLERANCE = 1e-6
MEMORY_TOLERANCE_MB = 10


class FaultInjector:
    def __init__(self, federation: LiveFederation, proxy: LoopbackProxy, seed: int) -> None:
        self.federation, self.proxy, self.rng = federation, proxy, random.Random(seed)
        self.fault_counts: Counter[str] = Counter()
        self.memory_samples: list[tuple[float, int]] = []
        self.server = federation.start_server_command("run")
        self.clients = {site: self.start_client(site) for site in SITES}
        federation.wait_for_aggregates(2, self.server)

    def start_client(self, site: str):
        return self.federation.start_client(site, HTTPS_PROXY=self.proxy.url)

    def count_rows(self, table: str) -> int:
        return query_rows(self.federation.get_journal_path(), f"SELECT count(*) FROM {table}")[0][0]

    def inject_fault(self, *, spare_coordinator: bool) -> None:
        """Cause one fault at a random moment, and wait until the study makes progress."""
        time.sleep(self.rng.uniform(0, 0.2))
        kinds = ["site killed", "connections cut"] + ["coordinator killed"] * (
            not spare_coordinator
        )
        kind = self.rng.choice(kinds)
        self.fault_counts[kind] += 1
        assert self.server.is_running, "the study ended before the faults did"
        finished, attempt_count = self.federation.read_aggregates(), self.count_rows("attempts")
        if kind == "connections cut":
            self.proxy.close_tunnels()
        elif kind == "site killed":
            site = self.rng.choice(SITES)
            self.clients[site].kill()
            self.clients[site] = self.start_client(site)
        else:
            self.server.kill()
            self.server = self.federation.start_server_command("run")
        # One aggregation may have been nearly complete, so only a second one proves recovery.
        target_count = self.count_rows("sums") + 2
        wait_until(lambda: self.count_rows("sums") >= target_count)

        assert finished.items() <= self.federation.read_aggregates().items(), (
            "an aggregate was lost"
        )
        new_attempts = query_rows(self.federation.get_journal_path(), "SELECT label FROM attempts")[
            attempt_count:
        ]
        assert not finished.keys() & {label for [label] in new_attempts}, (
            "an aggregate was repeated"
        )
        if spare_coordinator:
            resident_megabytes = psutil.Process(self.server.process.pid).memory_info().rss / 1e6
            self.memory_samples.append((resident_megabytes, self.count_rows("sums")))


def compare_with_simulator(federation: LiveFederation, data_directory: Path) -> str:
    simulation_directory = data_directory.with_name("simulated")
    options = (
        "--data",
        data_directory,
        "--study",
        federation.directory / "study.yaml",
        "--out",
        simulation_directory,
    )
    federation.processes.start_process("lgmf-server", "simulate", *options).wait_for_exit(1800)
    networked = load_file(federation.directory / "results" / "model.safetensors")
    expected = load_file(simulation_directory / "model.safetensors")
    max_difference = max(np.abs(networked[key] - expected[key]).max(initial=0) for key in expected)
    assert max_difference <= TOLERANCE, f"the model is {max_difference:.1g} from the simulator's"
    return f"The largest difference from the simulator's model is {max_difference:.1g}."


def compare_ledgers(federation: LiveFederation) -> str:
    journal = Journal(federation.get_journal_path())
    mu_squared, budget = compose_mu_squared(journal.get_entries()), journal.read_plan().plan.budget
    spent = [
        Ledger(federation.get_state_directory(site) / "ledger.sqlite").get_total_spent()
        for site in SITES
    ]
    assert is_within_budget(mu_squared, budget) and np.allclose(spent, mu_squared), (
        spent,
        mu_squared,
        budget,
    )
    query = "SELECT count(*) FROM charges GROUP BY label, model, pool HAVING count(*) > 1"
    repeat_count = len(query_rows(federation.get_journal_path(), query))
    return (
        f"Every ledger agrees with the journal, at {mu_squared / budget:.1%} of the budget. "
        f"{repeat_count} aggregations were charged more than once."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--private", action="store_true")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory, ProcessManager(Path(directory)) as processes:
        data_directory = Path(directory, "data")
        federation = LiveFederation(
            processes, write_small_cohort(data_directory, SITES, region_count=64), list(SITES)
        )
        round_count = ROUNDS_PER_FAULT * arguments.faults
        epsilon = 8 if arguments.private else "off"
        settings = {"library": {"enabled": False}, "privacy": {"epsilon": epsilon}}
        federation.set_study(settings | {"training": {"rounds": round_count}})
        for site in SITES:
            federation.set_policy(site, allow_non_private=True)

        with LoopbackProxy(federation.address) as proxy:
            injector = FaultInjector(federation, proxy, arguments.seed)
            for fault_index in range(arguments.faults):
                injector.inject_fault(spare_coordinator=fault_index >= arguments.faults // 2)
            for process in (injector.server, *injector.clients.values()):
                process.wait_for_exit(1800)
        aggregate_count = injector.count_rows("sums") - 1
        attempt_count = injector.count_rows("attempts")
        model = (federation.directory / "results" / "model.safetensors").read_bytes()
        assert all(federation.read_site_models(site) == [model] for site in SITES), (
            "a site lacks the model"
        )
        summary = (
            compare_ledgers(federation)
            if arguments.private
            else compare_with_simulator(federation, data_directory)
        )

    megabytes, counts = zip(*injector.memory_samples, strict=True)
    window = max(len(megabytes) // 3, 1)
    early_megabytes = statistics.median(megabytes[:window])
    late_megabytes = statistics.median(megabytes[-window:])
    print(", ".join(f"{count} × {kind}" for kind, count in injector.fault_counts.items()))
    print(
        f"{round_count} rounds: {aggregate_count} aggregations in {attempt_count} attempts, "
        "none lost or repeated."
    )
    print(summary)
    print(
        f"The coordinator's memory went from {early_megabytes:.0f} to {late_megabytes:.0f} MB "
        "(medians of the first and last third) "
        f"over {len(megabytes)} faults and {counts[-1] - counts[0]} aggregations. "
        f"Load average {os.getloadavg()[0]:.1f}."
    )
    sys.exit(late_megabytes - early_megabytes > MEMORY_TOLERANCE_MB)


if __name__ == "__main__":
    main()
