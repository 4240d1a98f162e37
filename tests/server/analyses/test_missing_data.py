"""Every model runs on cohorts with missing regions, and on connectivity matrices alone."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import toy
from lgmf_core.support.errors import LgmfError
from lgmf_server.server_app import StudyCoordinator
from lgmf_server.simulation import simulator
from lgmf_server.training import global_statistics

MODEL_SETTINGS = [
    {"model__name": name} for name in ("lgmf", "linear", "tagcn", "gcn", "gat", "gin")
]
MODEL_SETTINGS += [{"model__encoder": "tagcn"}, {"model__name": "tagcn", "model__components": 0}]


def convert_to_matrices(site):
    series = {
        atlas: [np.corrcoef(scan.T).astype("f4") for scan in scans]
        for atlas, scans in site.series.items()
    }
    return replace(site, series=series, connectivity_only=tuple(series))


@pytest.mark.parametrize("settings", MODEL_SETTINGS, ids=str)
def test_missing_regions_give_finite_predictions(settings, tmp_path):
    sites = toy.make_cohort()
    for site in sites.values():
        for scan in next(iter(site.series.values()))[::4]:
            scan[:, 3] = 0
    outcome = toy.run_simulation(sites, tmp_path, analyses=["classification"], **settings)
    assert not outcome.failures and np.isfinite(toy.read_predictions(tmp_path).probability).all()
    assert all(connection.importance < 10 for connection in outcome.interpretation.connections)


@pytest.mark.parametrize("epsilon", ["off", 50])
@pytest.mark.parametrize("matrix_site_count", [1, 3])
def test_connectivity_only_sites_are_trained_and_evaluated(matrix_site_count, epsilon, tmp_path):
    sites = toy.make_cohort(subject_count=300)
    names = sorted(sites, key=lambda name: -len(sites[name]))[:matrix_site_count]
    sites |= {
        name: toy.assign_columns(convert_to_matrices(sites[name]), age=np.nan, sex=np.nan)
        for name in names
    }
    outcome = toy.run_simulation(sites, tmp_path, privacy__epsilon=epsilon)
    assert not outcome.failures and "no time series" in " ".join(outcome.notes)
    means = toy.read_predictions(tmp_path).loc[names[0]].groupby("diagnosis").probability.mean()
    assert means["patient"] > means["control"] + 0.2


def test_partly_missing_anatomy_keeps_its_age_slope_and_scale():
    sites, rng = toy.make_cohort(subject_count=400), np.random.default_rng(0)
    for site in sites.values():
        ages = site.participants["age"].to_numpy(float)
        values = (ages - 35) / 15 + 0.5 * rng.normal(size=len(site))
        site.anatomy[site.anatomy.columns[0]] = np.where(
            rng.random(len(site)) < 0.68, np.nan, values
        )
    settings = {"model__name": "linear", "evaluation__split": "none"}
    model = toy.run_simulation(sites, analyses=["classification"], **settings).model
    column = model.layout.anatomy.index(site.anatomy.columns[0])
    parameters = model.global_statistics.combat_parameters["anatomy"]
    assert parameters.slopes[0, column] == pytest.approx(1, abs=0.15)
    assert parameters.scale[column] == pytest.approx(0.5, abs=0.08)


def test_fold_trained_without_partial_feature_sums_resumes_without_them(tmp_path, monkeypatch):
    sites, study = toy.make_cohort(), toy.make_study(model__name="linear")
    for site in sites.values():
        site.anatomy.iloc[::2, 0] = np.nan
    nodes, models = simulator.create_simulated_sites(study, toy.make_loaders(sites)), []
    identities, journal_path = simulator.get_public_identities(nodes), tmp_path / "journal.sqlite"
    coordinator = StudyCoordinator(
        study, identities, journal_path, on_model=models.append, metrics_only=True
    )
    with simulator.open_local_grid(nodes) as grid:
        with monkeypatch.context() as patch:  # As version 0.2.0 did.
            patch.setattr(global_statistics, "find_partial_features", lambda sums: None)
            coordinator.run(grid)
        coordinator.run(grid)
    assert models[0].to_bytes() == models[1].to_bytes()


def test_unknown_breakdown_column_raises_before_training():
    with pytest.raises(LgmfError, match="column 'sexx'"):
        toy.run_simulation(toy.make_cohort(), evaluation__breakdown={"sexx": ["F"]})


def test_task_labels_are_case_insensitive_and_can_be_merged():
    sites = {
        name: toy.assign_columns(
            site, diagnosis_as_written=np.resize(["First", "Later", "HC"], len(site))
        )
        for name, site in toy.make_cohort().items()
    }
    task = {"column": "Diagnosis", "positive": ["first", "later"], "negative": "hc"}
    model = toy.run_simulation(
        sites, task=task, model__name="linear", evaluation__split="none"
    ).model
    assert model.threshold == pytest.approx(2 / 3, abs=0.03)


def test_breakdown_group_with_one_patient_is_suppressed():
    sites = toy.make_cohort()
    for site_index, (name, site) in enumerate(sites.items()):
        patient_mask = site.participants.diagnosis == "patient"
        member_mask = ~patient_mask | ((patient_mask.cumsum() == 1) & (site_index == 0))
        sites[name] = toy.assign_columns(site, ward=np.where(member_mask, "a", "b"))
    settings = {"evaluation__breakdown": {"ward": ["a", "b"]}, "evaluation__split": "cv"}
    groups = toy.run_simulation(sites, model__name="linear", **settings).evaluation.group_metrics
    assert groups["ward = a"] is None and groups["ward = b"].tested > 5


def test_breakdown_of_a_column_that_is_blank_for_controls_uses_the_controls(tmp_path):
    sites = toy.make_cohort(effect_size=1)
    for site_index, (name, site) in enumerate(sites.items()):
        patient_mask = site.participants.diagnosis == "patient"
        answers = np.resize(["yes", "no"], len(site))
        sites[name] = toy.assign_columns(
            site,
            medication=np.where(patient_mask, answers, None if site_index else "no"),
            episode=np.where(patient_mask, answers, "none"),
            smoker=answers,
        )
    breakdown = dict.fromkeys(["medication", "episode", "smoker"], ("yes", "no"))
    settings = {"evaluation__breakdown": breakdown, "evaluation__split": "cv"}
    settings |= {"model__name": "linear", "analyses": ["classification"], "evaluation__folds": 2}
    groups = toy.run_simulation(sites, tmp_path, **settings).evaluation.group_metrics

    table = pd.concat({name: site.participants for name, site in sites.items()})
    scores = toy.read_predictions(tmp_path).probability.loc[table.index].to_numpy()
    control_mask = (table.diagnosis == "control").to_numpy()
    yes_mask = (table.smoker == "yes").to_numpy()
    expected_masks = {
        "medication = no": control_mask | ~yes_mask,
        "medication = yes": np.where(control_mask, table.medication.isna(), yes_mask),
        "episode = yes": control_mask | yes_mask,
        "smoker = yes": yes_mask,
    }
    for name, mask in expected_masks.items():
        wins = scores[mask & ~control_mask, None] > scores[mask & control_mask]
        assert groups[name].tested == mask.sum()
        assert groups[name].auroc == pytest.approx(wins.mean(), abs=0.01)


def test_region_count_above_limit_raises_before_aggregation():
    with pytest.raises(LgmfError, match="limits are 1,500"):
        toy.run_simulation(toy.make_cohort(subject_count=6, region_count=1501))
