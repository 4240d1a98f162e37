"""Time a training round on two of this machine's cores and, if asked, on its GPU.

Data is synthetic. Dropout is on for the timings, and off for comparing the probabilities, since
each device has its own random numbers.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd
lazy import torch

lazy from lgmf_core.cohort.synthetic import create_synthetic_sites
lazy from lgmf_core.study import Study
lazy from lgmf_server.simulation.simulator import simulate

COHORTS = {"the demo": (24, 2442), "one site of 3,000": (1, 3000)}


def time_study(site_count, subject_count, use_gpu, use_dropout):
    """Return seconds per round, total seconds, peak GPU memory in GB, and the probabilities."""
    if not use_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

    study = Study() if use_dropout else Study().changed({"model.dropout": 0})
    with tempfile.TemporaryDirectory() as output_directory:
        loaders, start_time = (
            create_synthetic_sites(site_count=site_count, subject_count=subject_count),
            time.perf_counter(),
        )
        outcome = simulate(study, loaders, Path(output_directory), metrics_only=True)
        seconds = time.perf_counter() - start_time
        tables = map(pd.read_csv, sorted(Path(output_directory).glob("sites/*/predictions.csv")))
        probabilities = pd.concat(tables).probability.to_numpy()
    gigabytes = torch.cuda.max_memory_reserved() / 1e9 if use_gpu else 0
    return outcome.seconds_per_round, seconds, gigabytes, probabilities


def time_in_new_process(*args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(time_study, *args).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="time the GPU too")
    devices = {"two cores": False} | ({"GPU": True} if parser.parse_args().gpu else {})
    for name, shape in COHORTS.items():
        for device, use_gpu in devices.items():
            round_seconds, seconds, gigabytes, _ = time_in_new_process(*shape, use_gpu, True)
            print(
                f"{name}, {device}: {round_seconds:.3f} s a round, {seconds:.1f} s in all, "
                f"{gigabytes:.1f} GB of GPU memory"
            )
    if len(devices) > 1:
        cpu, gpu = (
            time_in_new_process(*COHORTS["the demo"], use_gpu, False)[-1]
            for use_gpu in devices.values()
        )
        print(f"The demo's probabilities differ by at most {abs(cpu - gpu).max():.5f}.")


if __name__ == "__main__":
    main()
