"""Synthetic sites whose connectivity follows AAL's geometry, with a left-right asymmetry."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

import toy
from lgmf_core.regions.naming import load_bundled_regions

REGIONS = load_bundled_regions("aal")
SWAPPED_ORDER = np.r_[np.arange(108) ^ 1, 108:116]  # The vermis has no side.
TEXT_ORDER = np.array(sorted(range(116), key=lambda index: str(index + 1)))
ANATOMY = [f"{side}_area{index}_volume" for side in ("lh", "rh") for index in range(30)]


def make_spatial_cohort(site_count=3, subject_count=90):
    """Return sites by name. In patients, twenty regions share an additional signal."""
    rng = np.random.default_rng(0)
    positions = np.array([region.position for region in REGIONS])
    mixing = np.exp(-cdist(positions, positions) / 12)
    mixing += 0.4 * np.exp(-cdist(positions * (-1, 1, 1), positions) / 12)
    mixing *= rng.lognormal(0, 0.4, mixing.shape)
    volumes = rng.lognormal(8, 0.2, len(ANATOMY))

    def draw_scan(diagnosis):
        scan = rng.normal(size=(100, 116)) @ mixing
        scan[:, :20] += 0.5 * (diagnosis == "patient") * rng.normal(size=(100, 1))
        return (scan - scan.mean(0)).astype(np.float32)

    return {
        name: replace(
            site,
            series={"aal": list(map(draw_scan, site.participants["diagnosis"]))},
            regions={"aal": ()},
            anatomy=pd.DataFrame(
                volumes * rng.lognormal(0, 0.1, (len(site), len(ANATOMY))),
                site.participants.index,
                ANATOMY,
            ),
        )
        for name, site in toy.make_cohort(site_count, subject_count, region_count=4).items()
    }


def reorder_regions(site, order):
    return replace(site, series={"aal": [scan[:, order] for scan in site.series["aal"]]})


def swap_anatomy_sides(site):
    return replace(site, anatomy=site.anatomy.set_axis(np.roll(ANATOMY, 30), axis="columns"))


def replace_with_noise(site):
    rng = np.random.default_rng(0)
    scans = [rng.standard_normal(scan.shape, np.float32) for scan in site.series["aal"]]
    return replace(site, series={"aal": scans})
