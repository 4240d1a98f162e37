"""Synthetic cohorts with a nonlinear coupling between two sets of regions."""

from dataclasses import replace

import numpy as np

import toy

REGION_COUNT, AGE_THRESHOLD = 24, 31
FIRST_REGIONS, SECOND_REGIONS = [1, 5, 9, 13], [2, 8, 14, 20]
PLANTED_REGION_NAMES = {
    f"atlas{REGION_COUNT} {region + 1}" for region in FIRST_REGIONS + SECOND_REGIONS
}


def make_cohort(kind, subject_count=360):
    """Plant a diagnosis effect that acts through `kind`, which `couple_regions` defines."""
    sites, rng = (
        toy.make_cohort(subject_count=subject_count, region_count=REGION_COUNT, effect_size=0),
        np.random.default_rng(1),
    )
    for name, site in sites.items():
        participants, [(atlas, scans)] = site.participants, site.series.items()
        moderator = site.anatomy.iloc[:, 3]
        is_low = (
            moderator < moderator.median()
            if kind == "anatomy"
            else participants.age < AGE_THRESHOLD
        )
        rows = zip(scans, participants.diagnosis == "patient", is_low, strict=True)
        sites[name] = replace(
            site, series={atlas: [couple_regions(*row, kind, rng) for row in rows]}
        )
    return sites


def couple_regions(scan, is_patient, is_low, kind, rng):
    first, second = rng.normal(size=(2, len(scan), 1))
    if kind in ("age", "anatomy"):
        second = first if is_patient == is_low else -first
    elif kind == "time" and is_patient:
        second = first * (-1) ** ((np.arange(len(scan))[:, None] + rng.integers(40)) // 20)
    elif kind == "direction":
        second = np.roll(first, 1 if is_patient else -1)
    elif kind == "strength of either sign" and is_patient:
        second = first * rng.choice([-1, 1])
    elif kind == "amplitude":
        second = 2 * np.abs(first if is_patient else second)
    z_scores = scan / scan.std(0)
    z_scores[:, FIRST_REGIONS] += 1.5 * first
    z_scores[:, SECOND_REGIONS] += 1.5 * second
    return z_scores - z_scores.mean(0)
