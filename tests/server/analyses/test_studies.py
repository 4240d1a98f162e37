"""End-to-end simulations of typical study designs."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import toy
from lgmf_core.support.errors import LgmfError

SITES = toy.make_cohort(subject_count=150)
FIRST_SITE = next(iter(SITES))


@pytest.mark.parametrize(
    "settings",
    [
        *({"model__name": name} for name in ("lgmf", "linear", "tagcn", "gcn", "gat", "gin")),
        *({"model__features": mode} for mode in ("correlation", "embedding")),
        {"model__encoder": "tagcn"},
        {"model__direct_path": False},
        {"model__name": "tagcn", "model__tagcn_without": ["T", "S"]},
        {"training__strategy": "fedavg"},
        {"training__strategy": "fedprox", "training__graph_size": 16},
        {"training__schedule": "two_stage"},
        {"data__anatomy": "off", "harmonisation__covariates": []},
        {"data__max_mean_fd": 0.2, "harmonisation__covariates": ["age", "mean_fd"]},
    ],
    ids=str,
)
def test_every_model_and_mode_learns_planted_effect(settings):
    outcome = toy.run_simulation(SITES, training__rounds=10, **settings)
    history = outcome.histories[0]
    if curve := history.curves.get("training loss"):
        assert curve[-1][1] < curve[0][1]
    if outcome.model.linear_model:
        assert outcome.evaluation.overall.auroc > 0.8


@pytest.mark.parametrize("name", ["gcn", "gat", "gin"])
def test_baseline_gnns_train_within_privacy_budget(name):
    outcome = toy.run_simulation(SITES, model__name=name, privacy__epsilon=8)
    assert outcome.metrics()["rounds"] == 3 and 7.5 < outcome.metrics()["epsilon_spent"] <= 8


def test_study_handles_two_atlases_and_missing_values():
    def add_atlas_and_missing_values(name, site):
        anatomy = site.anatomy.iloc[:, :0] if name == FIRST_SITE else site.anatomy.copy()
        anatomy.iloc[::3] = np.nan
        [scans] = site.series.values()
        return replace(
            toy.assign_columns(site, education=np.nan, age=site.participants.age.iloc[1:]),
            series=site.series | {"half": [scan[:, :6] for scan in scans]},
            regions=site.regions | {"half": ()},
            anatomy=anatomy,
        )

    outcome = toy.run_simulation(
        {name: add_atlas_and_missing_values(name, site) for name, site in SITES.items()}
    )
    assert len(outcome.model.layout.modalities) == 4 and outcome.evaluation.overall.auroc > 0.8
    assert outcome.notes == [f"There is no anatomy at {FIRST_SITE}."]


@pytest.mark.parametrize(
    ("split", "model_count", "test_count"), [("cv", 6, 150), ("loso", 4, 150), ("holdout", 1, 30)]
)
def test_reported_auroc_matches_site_predictions(tmp_path, split, model_count, test_count):
    outcome = toy.run_simulation(
        toy.make_cohort(subject_count=150, effect_size=1), tmp_path, evaluation__split=split
    )
    predictions = toy.read_predictions(tmp_path)
    assert (
        len(outcome.histories) == model_count
        and abs(len(predictions) - test_count) <= 2
        and predictions.index.is_unique
    )
    expected_auroc = roc_auc_score(predictions.diagnosis == "patient", predictions.probability)
    assert outcome.metrics()["auroc"] == pytest.approx(expected_auroc, abs=0.005)


def test_cross_validation_is_stratified_or_follows_the_fold_column(tmp_path):
    toy.run_simulation(SITES, tmp_path / "a", evaluation__split="cv", model__name="linear")
    fold_sizes = toy.read_predictions(tmp_path / "a").groupby(["site", "diagnosis", "model"]).size()
    assert fold_sizes.groupby(["site", "diagnosis"]).agg(np.ptp).max() <= 1
    toy.run_simulation(
        toy.assign_fold_column(SITES), tmp_path / "b", evaluation__split="cv", model__name="linear"
    )
    assert list(toy.read_predictions(tmp_path / "b").loc[FIRST_SITE].model[:4]) == [
        f"fold {fold_name}" for fold_name in "0120"
    ]


def test_unlabelled_subjects_are_scored_but_excluded_from_training(tmp_path):
    site = SITES[FIRST_SITE]
    unlabelled_site = toy.assign_columns(site, diagnosis=site.participants.diagnosis.iloc[2:])
    scans = {atlas: scans[2:] for atlas, scans in site.series.items()}
    reduced_site = replace(
        site, participants=site.participants[2:], anatomy=site.anatomy[2:], series=scans
    )
    outcome = toy.run_simulation(
        SITES | {FIRST_SITE: unlabelled_site}, tmp_path, evaluation__split="none"
    )
    assert list(toy.read_predictions(tmp_path).loc[FIRST_SITE].index) == list(
        site.participants.index[:2]
    )
    assert outcome.metrics()["auroc"] is None
    assert toy.has_same_weights(
        outcome.model,
        toy.run_simulation(SITES | {FIRST_SITE: reduced_site}, evaluation__split="none").model,
    )


def test_custom_task_labels_and_breakdown_select_expected_subjects(tmp_path):
    def add_subtype(site):
        subtypes = np.where(np.arange(len(site)) % 2, "First episode", "recurrent")
        return toy.assign_columns(
            site, Subtype=np.where(site.participants.diagnosis == "patient", subtypes, "HC")
        )

    sites = {name: add_subtype(site) for name, site in SITES.items()}
    outcome = toy.run_simulation(
        sites,
        tmp_path,
        task={"column": "subtype", "positive": "first episode", "negative": "hc"},
        evaluation={"split": "cv", "breakdown": {"sex": ["F", "male"], "subtype": ["recurrent"]}},
        model__name="linear",
    )
    expected_count = sum(
        (site.participants.Subtype != "recurrent").sum() for site in sites.values()
    )
    women, men, recurrent = outcome.evaluation.group_metrics.values()
    assert women.tested + men.tested == outcome.evaluation.overall.tested == expected_count
    assert recurrent is None and outcome.evaluation.overall.auroc > 0.8


def test_each_scanner_is_a_separate_combat_batch():
    def add_second_scanner(site, is_declared):
        scanner_indices = np.arange(len(site)) % 2
        scaled_site = replace(site, anatomy=site.anatomy.mul(1 + scanner_indices, axis=0))
        return (
            toy.assign_columns(scaled_site, scanner=scanner_indices.astype(str))
            if is_declared
            else scaled_site
        )

    def fit_anatomy_scale(is_declared):
        sites = {name: add_second_scanner(site, is_declared) for name, site in SITES.items()}
        return (
            toy.run_simulation(sites, model__name="linear")
            .model.global_statistics.combat_parameters["anatomy"]
            .scale
        )

    assert np.median(fit_anatomy_scale(True) / fit_anatomy_scale(False)) < 0.8


def test_threshold_adapts_to_class_imbalance():
    def subsample_patients(site):
        diagnosis = site.participants.diagnosis
        labelled_mask = (diagnosis == "control") | (np.arange(len(site)) % 4 == 0)
        return toy.assign_columns(site, diagnosis=diagnosis.where(labelled_mask))

    sites = {
        name: subsample_patients(site)
        for name, site in toy.make_cohort(subject_count=500, effect_size=1).items()
    }
    outcome = toy.run_simulation(
        sites, evaluation__split="cv", model__name="linear", training__rounds=None
    )
    overall = outcome.evaluation.overall
    assert outcome.model.threshold < 0.27 and min(overall.sensitivity, overall.specificity) > 0.6


def test_random_labels_give_chance_within_site_auroc():
    rng, shuffled_sites = np.random.default_rng(0), {}
    for (name, site), prevalence in zip(
        toy.make_cohort(subject_count=600).items(), [0.2, 0.5, 0.8], strict=True
    ):
        labels = np.where(rng.random(len(site)) < prevalence, "patient", "control")
        shuffled_sites[name] = toy.assign_columns(site, diagnosis=labels)
    evaluation = toy.run_simulation(shuffled_sites, evaluation__split="cv").evaluation
    assert (
        evaluation.standalone_aurocs["site"] > 0.65
        and abs(evaluation.within_site_auroc - 0.5) < 0.07
    )


def drop_first_region(site):
    series = {atlas: [scan[:, 1:] for scan in scans] for atlas, scans in site.series.items()}
    return replace(site, series=series, regions=dict.fromkeys(series, ()))


def assign_region_names(site, step=1):
    return replace(site, regions={atlas: tuple("abcdefghijkl"[::step]) for atlas in site.series})


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (drop_first_region, "has 11 regions where other sites have 12"),
        (
            lambda site: assign_region_names(site, -1),
            "has region 'l' in column 1, where other sites have 'a'",
        ),
        (lambda site: replace(site, anatomy=site.anatomy.iloc[:, 1:]), "anatomy lacks"),
        (lambda site: replace(site, series={}), "is missing at"),
    ],
)
def test_layout_mismatch_error_names_the_site(transform, expected):
    sites = {name: assign_region_names(site) for name, site in SITES.items()}
    with pytest.raises(LgmfError, match=expected) as error:
        toy.run_simulation(sites | {FIRST_SITE: transform(sites[FIRST_SITE])})
    assert FIRST_SITE in str(error.value)


def test_anatomy_is_matched_by_name_and_denoising_differences_are_reported():
    site = SITES[FIRST_SITE]
    outcome = toy.run_simulation(
        SITES | {FIRST_SITE: replace(site, anatomy=site.anatomy.iloc[:, ::-1], denoising="gsr")}
    )
    assert toy.has_same_weights(outcome.model, toy.run_simulation(SITES).model)
    assert f"gsr at {FIRST_SITE}" in outcome.notes[0]
