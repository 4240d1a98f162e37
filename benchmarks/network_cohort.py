"""Run a study to its end with one `lgmf-client` process for each site under DIR.

python benchmarks/network_cohort.py DIR              # the study that `init` writes
python benchmarks/network_cohort.py DIR --study FILE
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

import lgmf_core  # noqa: F401  (switches Flower's telemetry off)

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from server.transport.live_federation import LiveFederation, query_rows
from server.transport.processes import ProcessManager

TIMEOUT_SECONDS = 3600


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", metavar="DIR", type=Path)
    parser.add_argument("--study", type=Path)
    arguments = parser.parse_args()
    site_directories = {
        path.parent.name: path.parent for path in arguments.data.glob("*/participants.tsv")
    }

    with tempfile.TemporaryDirectory() as directory, ProcessManager(Path(directory)) as processes:
        federation = LiveFederation(processes, site_directories, sorted(site_directories))
        if arguments.study:
            shutil.copy(arguments.study, federation.directory / "study.yaml")
            for site in site_directories:
                federation.set_policy(site, allow_non_private=True)
        start_time = time.monotonic()
        server = federation.start_server_command("run")
        clients = [
            federation.start_client(site, "--wait", TIMEOUT_SECONDS) for site in site_directories
        ]
        peak_bytes = 0
        while server.is_running and time.monotonic() < start_time + TIMEOUT_SECONDS:
            with suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, psutil.Process(server.process.pid).memory_info().rss)
            time.sleep(0.5)
        for process in (server, *clients):
            process.wait_for_exit()
        seconds = time.monotonic() - start_time

        results_directory = federation.directory / "results"
        metrics = json.loads((results_directory / "metrics.json").read_text())
        model = (results_directory / "model.safetensors").read_bytes()
        delivered_count = sum(
            federation.read_site_models(site) == [model] for site in site_directories
        )
        [(repeat_count,)] = query_rows(
            federation.get_journal_path(), "SELECT count(*) - count(DISTINCT label) FROM attempts"
        )

    print(
        f"{len(site_directories)} site processes finished in {seconds:.0f} s; "
        f"{delivered_count} hold the model."
    )
    for key in ("subjects", "rounds", "seconds_per_round", "bytes_per_site", "epsilon", "auroc"):
        print(f"{key}: {metrics[key]}")
    print(
        f"{repeat_count} aggregations were repeated. "
        f"The coordinator peaked at {peak_bytes / 1e6:.0f} MB."
    )
    print(f"Load average {os.getloadavg()[0]:.1f}.")
    sys.exit(delivered_count != len(site_directories))


if __name__ == "__main__":
    main()
