"""Time `lgmf-client predict` from a cold start, on synthetic subjects shaped like the demo's."""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from lgmf_core.cohort.synthetic import create_synthetic_sites
from lgmf_core.cohort.writing import write_site
from lgmf_core.study import Study
from lgmf_server.simulation.simulator import simulate

CLIENT = Path(sys.executable).with_name("lgmf-client")


def write_subjects(directory: Path, rows: slice, subject_count: int, *, diagnosed: bool) -> None:
    (load,) = create_synthetic_sites(site_count=1, subject_count=subject_count).values()
    site = load()
    participants = site.participants.iloc[rows]
    subset = replace(
        site,
        participants=participants if diagnosed else participants.assign(diagnosis=None),
        series={atlas: scans[rows] for atlas, scans in site.series.items()},
        anatomy=site.anatomy.iloc[rows],
    )
    write_site(subset, directory)


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_predict(patient_directory: Path) -> float:
    """Return the command's CPU seconds, including start-up. The patients are never cached."""
    work_directory = patient_directory.parent
    (patient_directory / "participants.tsv").touch()
    options = ["--model", "model.safetensors", "--cases", "cases", "--out", "scores.csv"]
    start_seconds = get_child_cpu_seconds()
    subprocess.run(
        [CLIENT, "predict", patient_directory, *options],
        cwd=work_directory,
        env=os.environ | {"LGMF_CACHE": str(work_directory / "cache")},
        check=True,
        stdout=subprocess.DEVNULL,
    )
    return get_child_cpu_seconds() - start_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=3000)
    parser.add_argument("--patients", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    case_count, subject_count = arguments.cases, arguments.cases + arguments.patients

    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        # The time to score does not depend on how well the model was trained.
        study = Study().changed({"training.rounds": 3})
        outcome = simulate(
            study, create_synthetic_sites(site_count=3, subject_count=150), metrics_only=True
        )
        outcome.model.save(work_directory / "model.safetensors")
        write_subjects(work_directory / "cases", slice(case_count), subject_count, diagnosed=True)
        write_subjects(
            work_directory / "one",
            slice(case_count, case_count + 1),
            subject_count,
            diagnosed=False,
        )
        write_subjects(
            work_directory / "many", slice(case_count, None), subject_count, diagnosed=False
        )
        repeats = range(arguments.repeats)
        timings = {
            "1 patient, cases never read": [time_predict(work_directory / "one")],
            "1 patient": [time_predict(work_directory / "one") for _ in repeats],
            f"{arguments.patients:,} patients": [
                time_predict(work_directory / "many") for _ in repeats
            ],
        }
    print(f"{case_count} synthetic cases, in CPU seconds; load average {os.getloadavg()[0]:.1f}")
    for task, seconds in timings.items():
        range_text = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"{task:30}{statistics.median(seconds):6.2f} s  ({range_text})")


if __name__ == "__main__":
    main()
