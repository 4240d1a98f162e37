"""Compare the forecast with the measured AUROC of private studies on subsets of a cohort."""

import argparse
import logging
from pathlib import Path

import numpy as np

from lgmf_core.cohort.reading import find_sites
from lgmf_core.protocol.forecast import estimate_utility
from lgmf_core.stats.bootstrap import estimate_small_sample_auroc
from lgmf_core.study import Study
from lgmf_server.simulation.interface import run_study

# Each entry: a slice of the sites in descending order of size, and ε.
SUBSETS = [
    (slice(3), 8),
    (slice(4, 7), 8),
    (slice(6), 8),
    (slice(6), 20),
    (slice(8), 8),
    (slice(12), 4),
    (slice(12), 8),
    (slice(1, None, 2), 8),
    (slice(0, None, 2), 12),
    (slice(None), 1),
    (slice(None), 3),
    (slice(None), 8),
]
SCORE_COLUMNS = ("probability_shared", "probability", "probability_alone")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[3])
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    sites = sorted((load() for load in find_sites(arguments.data).values()), key=len, reverse=True)
    print(
        "| Sites | Subjects | ε | Global: forecast | Measured | Gain: forecast | Measured | "
        "Local baseline |"
    )
    for ranks, epsilon in SUBSETS:
        subset, aurocs = sites[ranks], []
        for seed in arguments.seeds:
            settings = {"seed": seed, "privacy.epsilon": epsilon, "evaluation.split": "cv"}
            run = run_study(Study().changed(settings), subset)
            predictions = run.predictions.dropna(subset="diagnosis")
            labels = (predictions["diagnosis"] == "patient").to_numpy(float)
            strata = predictions.groupby(["site", "model"]).ngroup().to_numpy()
            aurocs.append(
                [
                    estimate_small_sample_auroc(predictions[column].to_numpy(), labels, strata)[0]
                    for column in SCORE_COLUMNS
                ]
            )
        global_auroc, personalised_auroc, baseline_auroc = np.mean(np.array(aurocs, dtype=float), 0)
        expected = estimate_utility(run.outcome.plan, list(map(len, subset)))
        print(
            f"| {len(subset)} | {sum(map(len, subset))} | {epsilon} | "
            f"{expected.global_auroc:.2f} | {global_auroc:.3f} | "
            f"{expected.personalised_gain:+.2f} | "
            f"{personalised_auroc - baseline_auroc:+.3f} | {baseline_auroc:.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
