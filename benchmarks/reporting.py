"""Time what follows training: interpretation, the tables and the report. Data is synthetic."""

import tempfile
import time
from pathlib import Path

from lgmf_core.cohort.synthetic import create_synthetic_sites
from lgmf_core.study import Study
from lgmf_server.report.files import write_results
from lgmf_server.simulation.simulator import simulate

COHORTS = {"small": (5, 300), "large": (18, 3000)}


def main():
    for name, (site_count, subject_count) in COHORTS.items():
        start_times = {}
        outcome = simulate(
            Study().changed({"training.rounds": 2}),
            create_synthetic_sites(site_count=site_count, subject_count=subject_count, seed=7),
            on_progress=lambda progress, start_times=start_times: start_times.setdefault(
                progress.activity, time.perf_counter()
            ),
        )
        with tempfile.TemporaryDirectory() as directory:
            write_results(outcome, Path(directory))
        writing_seconds = time.perf_counter() - start_times["finished"]
        interpreting_seconds = (
            start_times["describing the participants"] - start_times["interpreting"]
        )
        table_seconds = (
            start_times["writing the results"] - start_times["describing the participants"]
        )
        print(
            f"{name}: interpreting {interpreting_seconds:.1f} s, the tables {table_seconds:.1f} s, "
            f"writing the results {writing_seconds:.1f} s"
        )


if __name__ == "__main__":
    main()
