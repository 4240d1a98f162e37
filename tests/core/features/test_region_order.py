from dataclasses import replace

import numpy as np
import pytest

import toy
from lgmf_core.support.errors import LgmfError
from lgmf_server.training.context import FoldContext

SITES = toy.make_cohort(site_count=5, subject_count=900, region_count=60, effect_size=1)
SMALLEST_SITE, *_, TARGET_SITE, LARGEST_SITE = sorted(SITES, key=lambda name: len(SITES[name]))
EXTERNAL_SPLIT = {"evaluation__split": "external", "evaluation__external_site": TARGET_SITE}
LINEAR_STUDY = {"model__name": "linear", "analyses": ["classification"]}


def run_transformed_study(transform, site_name=TARGET_SITE, output_directory=None, **settings):
    """Run a study in which `transform` is applied to every scan of one site."""
    site = SITES[site_name]
    series = {atlas: list(map(transform, scans)) for atlas, scans in site.series.items()}
    sites = SITES | {site_name: replace(site, series=series)}
    return toy.run_simulation(sites, output_directory, **LINEAR_STUDY, **settings)


def permute_regions(scan):
    return scan[:, np.random.default_rng(0).permutation(60)]


def regress_global_signal(scan):
    signal = (scan / scan.std(0)).mean(1, keepdims=True)
    return scan - signal @ np.linalg.lstsq(signal, scan)[0]


@pytest.mark.parametrize("epsilon", ["off", 8])
def test_permuted_site_stops_the_study(epsilon):
    with pytest.raises(LgmfError, match=f"{TARGET_SITE}.*region order"):
        run_transformed_study(permute_regions, privacy__epsilon=epsilon)


def draw_noise(scan):
    return np.random.default_rng(scan[0].view(np.uint32)).standard_normal(scan.shape, np.float32)


@pytest.mark.parametrize("transform", [permute_regions, draw_noise])
def test_faulty_external_site_is_not_evaluated(transform):
    outcome = run_transformed_study(transform, **EXTERNAL_SPLIT)
    assert outcome.evaluation is None and "region order" in str(outcome.failures)


@pytest.mark.parametrize("epsilon", ["off", 8])
def test_site_with_global_signal_regression_is_accepted(epsilon):
    outcome = run_transformed_study(regress_global_signal, privacy__epsilon=epsilon)
    assert outcome.evaluation.overall.tested > 100


@pytest.mark.parametrize("site_name", [SMALLEST_SITE, LARGEST_SITE])
def test_private_study_fails_for_permuted_site_that_the_noised_count_misses(site_name):
    with pytest.raises(LgmfError, match=f"{site_name}.*region order"):
        run_transformed_study(permute_regions, site_name, privacy__epsilon=4)


@pytest.mark.parametrize("deficit_z", [0, 1, 2, 3])
def test_underestimated_subject_count_causes_no_false_positive(monkeypatch, deficit_z):
    aggregate_release = FoldContext.aggregate_release

    def underestimate_counts(context, label, *arguments):
        reply, noise_std = aggregate_release(context, label, *arguments)
        if label == "reference":
            counts = reply.labels - deficit_z * noise_std / 2**0.5
            reply = reply.model_copy(update={"labels": counts})
        return reply, noise_std

    monkeypatch.setattr(FoldContext, "aggregate_release", underestimate_counts)
    sites = toy.make_cohort(subject_count=240, region_count=30)
    outcome = toy.run_simulation(sites, privacy__epsilon=8, **LINEAR_STUDY)
    assert outcome.model and not outcome.failures


def test_scoring_failure_names_the_site_and_other_predictions_are_written(tmp_path):
    outcome = run_transformed_study(permute_regions, output_directory=tmp_path, **EXTERNAL_SPLIT)
    assert "region order" in outcome.failures[f"the predictions of {TARGET_SITE}"]
    scored_sites = {path.parent.name for path in tmp_path.glob("sites/*/predictions.csv")}
    assert scored_sites == SITES.keys() - {TARGET_SITE}
