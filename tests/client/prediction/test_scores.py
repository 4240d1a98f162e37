from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.metrics import roc_auc_score

import toy
from client.prediction.hospital import (
    convert_to_connectivity,
    predict_probabilities,
    remove_diagnoses,
    rename_subjects,
    select_rows,
)
from lgmf_client.prediction import Predictor
from lgmf_core.cohort.writing import write_site
from lgmf_core.support.errors import LgmfError

PATIENTS, CASES = slice(8), slice(8, None)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"evaluation__split": "cv", "evaluation__folds": 2},
        {"evaluation__split": "none", "model__direct_path": False},
        {"evaluation__split": "external", "evaluation__external_site": "{other}"},
        {"evaluation__split": "external", "evaluation__external_site": "{own}"},
        {"model__name": "linear", "data__anatomy": "off"},
        {"model__encoder": "tagcn"},
        *({"model__name": name} for name in ("tagcn", "gcn", "gat", "gin")),
        {"privacy__epsilon": 8},
        {"privacy__epsilon": 8, "privacy__graph_path": True},
    ],
    ids=str,
)
def test_probabilities_match_training_run(study_sites, changes, tmp_path):
    site = list(study_sites.values())[-1]
    names = {"{other}": next(iter(study_sites)), "{own}": site.name}
    changes = {key: names.get(value, value) for key, value in changes.items()}
    model = toy.run_simulation(study_sites, tmp_path, **changes).model
    predictions = Predictor(model, site).predict(select_rows(site, slice(3)))
    actual = predictions.table().set_index("participant_id")["probability"]
    expected = toy.read_predictions(tmp_path).loc[site.name].loc[actual.index, "probability"]
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    for patient in predictions.patients:
        assert sum(patient.weights.values()) == pytest.approx(1)
        assert all(connection.effect for connection in patient.connections)


def test_site_argument_matches_renamed_directory(study_sites, model):
    site = list(study_sites.values())[-1]
    patients, site_copy = select_rows(site, slice(3)), replace(site, name="copy")
    expected = predict_probabilities(Predictor(model, site), patients)
    assert predict_probabilities(Predictor(model, site_copy, site=site.name), patients).equals(
        expected
    )
    with pytest.raises(LgmfError, match="not at 'elsewhere'"):
        Predictor(model, site_copy, site="elsewhere")


def test_probability_is_independent_of_batch(model, external_site):
    """Some of the patients are among the cases, and their scans differ in repetition time."""
    predictor = Predictor(model, select_rows(external_site, slice(5, None)))
    times = np.resize([1.0, 3.0, np.nan], len(external_site))
    all_subjects = replace(
        toy.assign_columns(external_site, repetition_time=times), repetition_time=None
    )
    batch_probabilities = predict_probabilities(predictor, select_rows(all_subjects, PATIENTS))
    for row in range(8):
        repetition_time = None if np.isnan(times[row]) else times[row]
        single_probability = predict_probabilities(
            predictor, replace(select_rows(all_subjects, [row]), repetition_time=repetition_time)
        )
        assert single_probability.iloc[0] == pytest.approx(
            batch_probabilities[single_probability.index[0]], abs=1e-5
        )


@pytest.mark.parametrize("name", [None, "another-name"])
def test_patient_is_excluded_from_own_reference_cases(model, external_site, name):
    patient = select_rows(external_site, [0])
    patient = rename_subjects(patient, [name]) if name else patient
    [overlapping] = Predictor(model, external_site).predict(patient).patients
    [disjoint] = (
        Predictor(model, select_rows(external_site, slice(1, None))).predict(patient).patients
    )
    assert overlapping.probability == pytest.approx(disjoint.probability, abs=1e-5)
    assert [case[0] for case in overlapping.similar_cases] == [
        case[0] for case in disjoint.similar_cases
    ]


def test_external_site_harmonises_on_unlabelled_cases(model, external_site):
    rescaled = replace(external_site, anatomy=external_site.anatomy * 1.2)
    patients = select_rows(rescaled, slice(60))
    predictions = Predictor(
        model, remove_diagnoses(select_rows(rescaled, slice(60, None)))
    ).predict(patients)
    is_patient = (patients.participants["diagnosis"] == "patient").to_numpy()
    scores = predictions.table()["probability"].to_numpy()
    assert (scores[is_patient, None] > scores[~is_patient]).mean() > 0.9
    assert {case.diagnosis for case in predictions.patients[0].similar_cases} == {None}
    assert "not a site of the study" in predictions.notes[0]


def test_too_few_scans_error_states_required_count(model, external_site):
    with pytest.raises(LgmfError, match=r"needs 5 past scans, .* has 3 usable scans.* Add 2 more"):
        Predictor(model, select_rows(external_site, slice(8, 11))).predict(
            select_rows(external_site, PATIENTS)
        )
    with pytest.raises(LgmfError, match="has 4 usable scans of other subjects"):
        Predictor(model, select_rows(external_site, slice(5))).predict(
            select_rows(external_site, [0])
        )
    new_scanner = toy.assign_columns(select_rows(external_site, PATIENTS), scanner="Prisma")
    with pytest.raises(LgmfError, match="5 past scans from scanner 'Prisma'"):
        Predictor(model, select_rows(external_site, CASES)).predict(new_scanner)


def test_private_model_needs_no_cases_for_harmonisation(study_sites, external_site):
    model, patients = (
        toy.run_simulation(study_sites, privacy__epsilon=8).model,
        select_rows(external_site, PATIENTS),
    )
    one_case_predictor, many_case_predictor = (
        Predictor(model, remove_diagnoses(select_rows(external_site, rows)))
        for rows in ([9], CASES)
    )
    pd.testing.assert_series_equal(
        predict_probabilities(one_case_predictor, patients),
        predict_probabilities(many_case_predictor, patients),
    )


# Under DP, the error in the estimated separation shifts the offsets of unbalanced cases.
@pytest.mark.parametrize(("epsilon", "tolerance"), [("off", 0.07), (8, 0.1)])
def test_probability_is_independent_of_case_prevalence(epsilon, tolerance):
    *sites, hospital = sorted(
        toy.make_cohort(4, 1000, region_count=24, effect_size=1.5).values(), key=len
    )
    model = toy.run_simulation({site.name: site for site in sites}, privacy__epsilon=epsilon).model
    diagnoses = hospital.participants["diagnosis"].to_numpy()
    patients, controls = (
        np.flatnonzero(diagnoses == diagnosis) for diagnosis in ("patient", "control")
    )
    new_patients = select_rows(hospital, np.sort(np.r_[patients[40:80], controls[40:80]]))
    is_patient = new_patients.participants["diagnosis"] == "patient"
    means, aurocs = [], []
    for patient_count, control_count in ((40, 40), (40, 8), (8, 40), (0, 40), (40, 0)):
        cases = select_rows(
            hospital, np.sort(np.r_[patients[:patient_count], controls[:control_count]])
        )
        actual = predict_probabilities(Predictor(model, cases), new_patients)
        means.append(actual.mean())
        aurocs.append(roc_auc_score(is_patient, actual))
    assert len(new_patients) == 80 and np.abs(np.array(means) - means[0]).max() < tolerance
    assert min(aurocs) > 0.7


def test_prevalence_scales_odds_and_shifts_threshold(model, external_site):
    default_table, low_prevalence_table = (
        Predictor(model, select_rows(external_site, CASES), prevalence=prevalence)
        .predict(select_rows(external_site, PATIENTS))
        .table()
        for prevalence in (None, 0.05)
    )
    shift = special.logit(low_prevalence_table["probability"]) - special.logit(
        default_table["probability"]
    )
    np.testing.assert_allclose(shift, special.logit(0.05) - special.logit(model.threshold), 1e-5)
    assert low_prevalence_table["above_threshold"].equals(default_table["above_threshold"])


@pytest.mark.parametrize("epsilon", ["off", 8])
def test_shuffled_region_order_is_rejected_for_cases_and_patients(
    study_sites, external_site, epsilon
):
    model = toy.run_simulation(study_sites, privacy__epsilon=epsilon).model
    order = np.random.default_rng(0).permutation(24)
    for site in (external_site, list(study_sites.values())[-1]):
        shuffled = replace(
            site, series={"atlas24": [scan[:, order] for scan in site.series["atlas24"]]}
        )
        with pytest.raises(LgmfError, match="region order"):
            Predictor(model, shuffled)
        with pytest.raises(LgmfError, match="region order"):
            Predictor(model, site).predict(shuffled)


def test_connectivity_only_directories_train_and_predict(study_sites, tmp_path):
    sites = {name: convert_to_connectivity(site) for name, site in study_sites.items()}
    model, site = toy.run_simulation(sites, tmp_path / "out").model, list(sites.values())[-1]
    write_site(site, tmp_path / site.name)
    assert not (tmp_path / site.name / "timeseries").exists()
    actual = predict_probabilities(
        Predictor(model, tmp_path / site.name), select_rows(site, slice(3))
    )
    expected = (
        toy.read_predictions(tmp_path / "out").loc[site.name].loc[actual.index, "probability"]
    )
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize("field", ["linear_model", "graph_model"])
def test_weights_of_wrong_shape_are_rejected(model, external_site, field):
    corrupted = getattr(model, field).model_copy(update={"weights": np.zeros(3)})
    with pytest.raises(LgmfError, match=r"weights have shape \(3,\); expected"):
        Predictor(model.model_copy(update={field: corrupted}), external_site)


def test_incompatible_site_error_names_the_mismatch(model, external_site):
    scans, names = external_site.series["atlas24"], tuple("abcdefghijklmnopqrstuvwx")
    atlases = {
        "atlas24": model.layout.atlases["atlas24"].model_copy(update={"region_names": names})
    }
    named_model = model.model_copy(
        update={"layout": model.layout.model_copy(update={"atlases": atlases})}
    )
    mismatches = {
        "Add timeseries/atlas24 or connectivity/atlas24": {"series": {"other": scans}},
        "23 regions where the model has 24": {
            "series": {"atlas24": [scan[:, 1:] for scan in scans]}
        },
        "'x' in column 1, where the model has 'a'": {"regions": {"atlas24": names[::-1]}},
        f"anatomy lacks {external_site.anatomy.columns[0]}": {
            "anatomy": external_site.anatomy.iloc[:, 1:]
        },
    }
    for message, changes in mismatches.items():
        with pytest.raises(LgmfError, match=message):
            Predictor(named_model, replace(external_site, **changes))
        with pytest.raises(LgmfError, match=message):
            Predictor(named_model, external_site).predict(replace(external_site, **changes))
