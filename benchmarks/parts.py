"""Ablate the prototypes, CMD, the adversary and ComBat on synthetic cohorts built to need them.

Each cohort is tested at a site that never trained. A gain is the AUROC with a part less that
without it, with a paired 95% interval over that site's subjects.
"""

import argparse
from dataclasses import replace

import numpy as np

from lgmf_core.cohort.synthetic import create_synthetic_sites
from lgmf_core.stats.bootstrap import (
    compute_percentile_interval,
    compute_resampled_aurocs,
    draw_bootstrap_weights,
)
from lgmf_core.study import Study
from lgmf_server.simulation.arguments import ABLATIONS
from lgmf_server.simulation.interface import run_study

REGION_COUNT, TEST_SUBJECT_COUNT = 32, 400
ABLATION_NAMES = ("no-library", "no-cmd", "no-adversary", "no-combat")
MODELS = {"default": {}, "as published": ABLATIONS["as-published"] | {"training.rounds": 30}}


def partition_population(sizes, prevalences):
    """Split one population into sites with these sizes and prevalences, plus a test site."""
    [load] = create_synthetic_sites(
        site_count=1,
        subject_count=3 * (sum(sizes) + TEST_SUBJECT_COUNT),
        region_count=REGION_COUNT,
        anatomy_feature_count=8,
        effect=1.2,
    ).values()
    population, sites = load(), {}
    [(atlas, scans)] = population.series.items()
    queues = [
        list(np.flatnonzero(population.participants.diagnosis == diagnosis))
        for diagnosis in ("patient", "control")
    ]
    names = [*(f"site-{index:02}" for index in range(len(sizes))), "new"]
    for name, size, prevalence in zip(
        names, [*sizes, TEST_SUBJECT_COUNT], [*prevalences, 0.5], strict=True
    ):
        counts = round(size * prevalence), size - round(size * prevalence)
        rows = sorted(
            queue.pop() for queue, count in zip(queues, counts, strict=True) for _ in range(count)
        )
        sites[name] = replace(
            population,
            name=name,
            participants=population.participants.iloc[rows],
            anatomy=population.anatomy.iloc[rows],
            series={atlas: [scans[row] / scans[row].std(0) for row in rows]},
        )
    return sites


def apply_scanners(site, mixing_matrices):
    """Assign subjects to scanners in rotation. Each scanner linearly mixes the regions."""
    scanners = np.arange(len(site)) % len(mixing_matrices)
    series = {
        atlas: [
            (scan @ mixing_matrices[index]).astype("f4")
            for scan, index in zip(scans, scanners, strict=True)
        ]
        for atlas, scans in site.series.items()
    }
    participants = site.participants.assign(scanner=scanners.astype(str))
    return replace(site, series=series, participants=participants)


def sample_mixing_matrix(rng, strength):
    return np.eye(REGION_COUNT) + strength * rng.normal(size=(REGION_COUNT, REGION_COUNT))


def make_tiny_sites(rng):
    sites = partition_population([8] * 20, [0.5] * 20)
    return {
        name: apply_scanners(site, [sample_mixing_matrix(rng, 0.02)])
        for name, site in sites.items()
    }


def make_distorting_scanners(rng):
    sites = partition_population([60] * 4, [0.5] * 4)
    return {
        name: apply_scanners(site, [sample_mixing_matrix(rng, 0.1) for _ in range(3)])
        for name, site in sites.items()
    }


def make_scanner_tied_to_diagnosis(rng):
    """Confound scanner vendor with diagnosis in training. The test site has both vendors."""
    vendor_matrices, sites = (
        [sample_mixing_matrix(rng, 0.06) for _ in "ab"],
        partition_population([60] * 4, [0.85, 0.15] * 2),
    )
    return {
        name: apply_scanners(
            site, vendor_matrices if name == "new" else [vendor_matrices[index % 2]]
        )
        for index, (name, site) in enumerate(sites.items())
    }


def bootstrap_aurocs(sites, changes, seed_count):
    """Return the new site's AUROC under each bootstrap draw, as a mean over seeds."""
    external = {"split": "external", "external_site": "new"}
    study = Study().changed({"evaluation": external, "analyses": ["classification"]} | changes)
    aurocs = []
    for seed in range(seed_count):
        rows = run_study(study.changed({"seed": seed}), sites).predictions
        scores, labels = rows.probability.to_numpy(), (rows.diagnosis == "patient").to_numpy(float)
        aurocs.append(
            compute_resampled_aurocs(
                scores,
                labels,
                np.zeros(TEST_SUBJECT_COUNT),
                draw_bootstrap_weights(TEST_SUBJECT_COUNT),
            )
        )
    return np.mean(aurocs, 0)


def format_gain(full_aurocs, ablated_aurocs):
    value, (low, high) = compute_percentile_interval(full_aurocs - ablated_aurocs)
    return f"{value:+z.3f} ({low:z.3f} to {high:z.3f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    seed_count = parser.parse_args().seeds
    print("| Cohort | Model | AUROC | Prototypes | CMD | Adversary | ComBat |")
    for make_cohort in (make_tiny_sites, make_distorting_scanners, make_scanner_tied_to_diagnosis):
        sites, models = make_cohort(np.random.default_rng(0)), dict(MODELS)
        if make_cohort is make_scanner_tied_to_diagnosis:  # ComBat hides the domain losses' effect.
            models["as published, no ComBat"] = MODELS["as published"] | ABLATIONS["no-combat"]
        for name, model in models.items():
            full_aurocs = bootstrap_aurocs(sites, model, seed_count)
            gains = [
                format_gain(
                    full_aurocs, bootstrap_aurocs(sites, model | ABLATIONS[ablation], seed_count)
                )
                if ABLATIONS[ablation].items() - model.items()
                else ""
                for ablation in ABLATION_NAMES
            ]
            cells = [
                make_cohort.__name__.removeprefix("make_").replace("_", " "),
                name,
                f"{full_aurocs[0]:.3f}",
                *gains,
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
