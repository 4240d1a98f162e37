"""Personalised scores are invariant to a site's case mix, its scanner and head motion."""

from dataclasses import replace

import numpy as np
import pytest

import toy
from lgmf_core.stats.histograms import count_concordant_pairs

LINEAR_SETTINGS = {
    "model__name": "linear",
    "analyses": ["classification"],
    "training__rounds": None,
}


def compute_auroc(rows, column="probability"):
    concordant_count, pair_count = count_concordant_pairs(
        rows[column].to_numpy(), (rows.diagnosis == "patient").to_numpy()
    )
    return concordant_count / pair_count


def select_rows(site, rows):
    series = {
        atlas: [scans[row] for row in np.flatnonzero(rows)] for atlas, scans in site.series.items()
    }
    return replace(
        site, participants=site.participants[rows], anatomy=site.anatomy[rows], series=series
    )


@pytest.mark.parametrize(
    "settings",
    [{"evaluation__split": "loso"}, {"evaluation__split": "cv", "model__site_term": False}],
)
def test_patient_only_site_retains_diagnosis_effect(settings, tmp_path):
    [pooled_site] = toy.make_cohort(site_count=1, subject_count=320, region_count=20).values()
    site_indices = np.arange(len(pooled_site)) % 4
    site_masks = {f"site-{index}": site_indices == index for index in range(3)}
    site_masks["clinic"] = (site_indices == 3) & (
        pooled_site.participants.diagnosis == "patient"
    ).to_numpy()
    sites = {
        name: replace(select_rows(pooled_site, rows), name=name)
        for name, rows in site_masks.items()
    }
    toy.run_simulation(sites, tmp_path, **LINEAR_SETTINGS, **settings)
    assert (toy.read_predictions(tmp_path).loc["clinic"].probability > 0.5).mean() > 0.8


def add_motion_artefact(site, rng):
    """Patients move more, and motion adds one signal to half of the regions."""
    is_patient = (site.participants.diagnosis == "patient").to_numpy()
    motion = rng.lognormal(-2.3 + 0.5 * is_patient, 0.5)
    [scans] = site.series.values()
    for scan, variance_fraction in zip(
        scans, (0.15 * (np.log(motion) + 4)).clip(0, 0.9), strict=True
    ):
        signal = variance_fraction**0.5 * scan[:, :6].std(0) * rng.normal(size=(len(scan), 1))
        scan[:, :6] = (1 - variance_fraction) ** 0.5 * scan[:, :6] + signal
    return toy.assign_columns(site, mean_fd=motion)


@pytest.mark.parametrize("epsilon", ["off", 8])
def test_motion_correction_removes_motion_and_retains_diagnosis_effect(epsilon, tmp_path):
    rng = np.random.default_rng(0)
    sites = {
        name: add_motion_artefact(site, rng)
        for name, site in toy.make_cohort(subject_count=600, effect_size=2).items()
    }
    results = {}
    for corrects_motion in (False, True):
        settings = {"privacy__epsilon": epsilon, "harmonisation__motion": corrects_motion}
        toy.run_simulation(
            sites,
            tmp_path,
            evaluation__split="cv",
            evaluation__folds=3,
            **LINEAR_SETTINGS,
            **settings,
        )
        rows = toy.read_predictions(tmp_path)
        rows["motion"] = [sites[site].participants.mean_fd[name] for site, name in rows.index]
        controls = rows[rows.diagnosis == "control"][["probability", "motion"]].rank()
        centred_ranks = controls - controls.groupby(level="site").transform("mean")
        results[corrects_motion] = centred_ranks.corr().iloc[0, 1], compute_auroc(rows)
    assert results[False][0] > 0.25 and abs(results[True][0]) < 0.15 and results[True][1] > 0.7


def test_personalised_model_matches_local_baseline_when_global_model_is_noise(tmp_path):
    sites = toy.make_cohort(subject_count=300, effect_size=3)
    toy.run_simulation(
        sites, tmp_path, privacy__epsilon=0.1, evaluation__split="cv", **LINEAR_SETTINGS
    )
    rows = toy.read_predictions(tmp_path)
    assert (
        compute_auroc(rows, "probability_shared") < 0.65 < compute_auroc(rows, "probability_alone")
    )
    assert compute_auroc(rows) > compute_auroc(rows, "probability_alone") - 0.03
