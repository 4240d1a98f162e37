from dataclasses import replace

import numpy as np
import pytest

import toy
from client.prediction.hospital import (
    convert_to_connectivity,
    predict_probabilities,
    remove_diagnoses,
    rename_subjects,
    select_rows,
)
from lgmf_client.prediction import Predictor
from lgmf_core.cohort.synthetic import get_planted_connections
from lgmf_core.features.subjects import extract_features
from lgmf_core.scoring.attribution import Explainer

PATIENTS, CASES = slice(20), slice(20, None)


@pytest.fixture(scope="module")
def predictor(model, external_site):
    return Predictor(model, select_rows(external_site, CASES))


def explain_site(model, site):
    subjects = extract_features(site, model.study, model.layout, site.name)
    case_mask = np.arange(len(site)) >= 4
    explainer = Explainer(model, subjects, case_mask, case_mask)
    patients = explainer.preprocess_subjects(subjects.select_rows(~case_mask))
    return explainer, patients, explainer.explain_subjects(patients)


def test_linear_model_effects_sum_to_its_logit(model, external_site):
    *_, attribution = explain_site(model.model_copy(update={"ensemble_weight": 0.0}), external_site)
    total = sum(attribution.modality_effects.values()) + model.linear_model.calibration.intercept
    np.testing.assert_allclose(total, attribution.scores.logit, atol=1e-4)


def test_component_model_effects_explain_logit_differences(study_sites, external_site):
    """A private linear model is the component model alone."""
    *_, attribution = explain_site(
        toy.run_simulation(study_sites, model__name="linear", privacy__epsilon=8).model,
        external_site,
    )
    effect_sums = sum(effects.sum(1) for effects in attribution.feature_effects.values()).numpy()
    assert np.std(attribution.scores.logit - effect_sums) < 0.25 * np.std(attribution.scores.logit)


def test_edge_readout_effects_explain_logit_differences(model, external_site):
    graph_model = model.graph_model.model_copy(update={"component_model": None})
    model = model.model_copy(update={"graph_model": graph_model, "ensemble_weight": 1.0})
    *_, attribution = explain_site(model, external_site)
    effect_sums = sum(effects.sum(1) for effects in attribution.feature_effects.values()).numpy()
    assert np.std(attribution.scores.logit - effect_sums) < 0.5 * np.std(attribution.scores.logit)


@pytest.mark.parametrize("components", [0, 12])
def test_gnn_effects_match_finite_differences(study_sites, external_site, components):
    settings = {"model__components": components, "model__encoder": "roi_gnn"}
    model = toy.run_simulation(study_sites, training__rounds=8, **settings).model
    graph_model = model.graph_model.model_copy(update={"component_model": None})
    model = model.model_copy(update={"graph_model": graph_model, "ensemble_weight": 1.0})
    explainer, patients, attribution = explain_site(model, external_site)
    for block in ("atlas24/edges", "anatomy"):
        values, logits = patients.harmonised_blocks[block], []
        for step in (0.0005, -0.0005):
            perturbed = explainer.preprocess_subjects(patients.subjects)
            perturbed.harmonised_blocks[block] = values.where(
                values.abs() >= 2.9, values * (1 + step)
            )
            logits.append(explainer.score_subjects(perturbed).logit)
        # The edge weights also change but carry no gradient, so the slope is not exact.
        expected = (attribution.feature_effects[block] * (values.abs() < 2.9)).sum(1).numpy()
        error = (logits[0] - logits[1]) / 0.001 - expected
        assert np.median(abs(error / expected)) < 0.25


def test_top_connections_are_the_planted_connections(predictor, external_site):
    planted = {
        (f"atlas24 {first + 1}", f"atlas24 {second + 1}")
        for first, second in get_planted_connections(region_count=24)
    }
    patients = predictor.predict(select_rows(external_site, PATIENTS)).patients
    is_planted = [
        connection.regions in planted for patient in patients for connection in patient.connections
    ]
    assert np.mean(is_planted) > 0.8


def test_noisy_repeat_scan_is_most_similar_to_its_case(predictor, external_site):
    case = select_rows(external_site, [30])
    [scan] = case.series["atlas24"]
    noise = np.random.default_rng(0).normal(0, 0.1 * scan.std(), scan.shape).astype(np.float32)
    repeat_scan = replace(rename_subjects(case, ["new"]), series={"atlas24": [scan + noise]})
    nearest = predictor.predict(repeat_scan).patients[0].similar_cases[0]
    assert nearest[:2] == (case.participants.index[0], case.participants["diagnosis"].iloc[0])
    assert nearest.similarity > 0.9


def test_only_corrupted_subjects_are_flagged_as_unusual(predictor, external_site):
    patients, rng = select_rows(external_site, PATIENTS), np.random.default_rng(0)
    scans, anatomy = list(patients.series["atlas24"]), patients.anatomy.copy()
    scans[0] = rng.normal(size=scans[0].shape).astype(np.float32)
    scans[1] = scans[1][:, rng.permutation(24)]
    anatomy.iloc[2] *= 1000
    corrupted = replace(patients, series={"atlas24": scans}, anatomy=anatomy)
    assert predictor.predict(corrupted).table()["unusual"].tolist() == [True] * 3 + [False] * 17


def test_patient_without_anatomy_is_scored_with_warning(predictor, external_site):
    patient = select_rows(external_site, [0])
    [prediction] = predictor.predict(replace(patient, anatomy=patient.anatomy[[]])).patients
    assert prediction.warnings == ["Scored without anatomy."]
    assert 0 < prediction.probability < 1


@pytest.mark.parametrize("epsilon", ["off", 8])
def test_out_of_range_covariates_are_flagged(study_sites, external_site, epsilon):
    model = toy.run_simulation(study_sites, privacy__epsilon=epsilon).model
    patients = select_rows(external_site, slice(5))
    scans, anatomy = list(patients.series["atlas24"]), patients.anatomy.copy()
    scans[2], anatomy.iloc[3, 0] = scans[2][:40], 1e15
    corrupted = toy.assign_columns(
        replace(patients, series={"atlas24": scans}, anatomy=anatomy),
        age=[4, 35, 35, 35, 35],
        mean_fd=[0.1, 2, 0.1, 0.1, np.nan],
    )
    predictions = Predictor(model, select_rows(external_site, CASES)).predict(corrupted)
    *flagged, unflagged = predictions.patients
    for patient, phrase in zip(
        flagged, ("Age", "Head motion", "very short", "anatomy"), strict=True
    ):
        assert patient.unusual and phrase in " ".join(patient.warnings)
    assert not unflagged.unusual and not unflagged.warnings
    assert f"Head motion is unknown for {unflagged.participant_id}." in " ".join(predictions.notes)


@pytest.mark.parametrize("components", [0, 8])
@pytest.mark.parametrize("key", ["model__name", "model__encoder"])
def test_tagcn_reports_no_connection_of_missing_region(study_sites, external_site, key, components):
    model = toy.run_simulation(study_sites, **{key: "tagcn"}, model__components=components).model
    patient = select_rows(external_site, [0])
    scan = patient.series["atlas24"][0] * (np.arange(24) != 4)
    predictor = Predictor(
        model.model_copy(update={"ensemble_weight": 1.0}), select_rows(external_site, CASES)
    )
    [prediction] = predictor.predict(replace(patient, series={"atlas24": [scan]})).patients
    assert "Some regions of atlas24 have no signal." in prediction.warnings
    assert all("atlas24 5" not in connection.regions for connection in prediction.connections)
    effects = [
        *prediction.effects.values(),
        *(connection.effect for connection in prediction.connections),
    ]
    assert np.abs(effects).max() < 20


@pytest.mark.parametrize("transform_cases", [lambda cases: cases, remove_diagnoses])
def test_private_model_standardises_against_local_cases(
    study_sites, external_site, transform_cases
):
    model = toy.run_simulation(study_sites, privacy__epsilon=1).model
    predictor = Predictor(model, transform_cases(select_rows(external_site, CASES)))
    patients = predictor.predict(select_rows(external_site, PATIENTS)).patients
    z_scores = np.array(
        [connection.z_score for patient in patients for connection in patient.connections]
    )
    assert 1 < np.sqrt(np.mean(z_scores**2)) < 3
    # A wrong mean would shift all subjects equally, and inflate every similarity.
    assert np.median([patient.similar_cases[-1].similarity for patient in patients]) < 0.35


def test_connectivity_only_patient_is_scored_with_warning(predictor, external_site):
    patients = select_rows(external_site, PATIENTS)
    series_table, matrix_table = (
        predictor.predict(site).table() for site in (patients, convert_to_connectivity(patients))
    )
    assert matrix_table["warnings"].str.contains("connectivity alone").all()
    assert series_table["probability"].corr(matrix_table["probability"]) > 0.9


def test_mixed_series_and_matrices_use_one_connectivity_measure(study_sites, external_site):
    """The study has no time series, so only the edges could differ between the two forms."""
    model = toy.run_simulation(
        {name: convert_to_connectivity(site) for name, site in study_sites.items()}
    ).model
    cases, patients = (
        select_rows(external_site, CASES),
        remove_diagnoses(select_rows(external_site, PATIENTS)),
    )
    series_predictor, matrix_predictor = (
        Predictor(model, cases),
        Predictor(model, convert_to_connectivity(cases)),
    )
    expected = predict_probabilities(matrix_predictor, convert_to_connectivity(patients))
    for actual in (
        predict_probabilities(series_predictor, convert_to_connectivity(patients)),
        predict_probabilities(matrix_predictor, patients),
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_high_motion_is_flagged_without_reference_values(model, external_site):
    age_moments = {"age": model.global_statistics.log_ratio_moments["age"]}
    statistics = model.global_statistics.model_copy(update={"log_ratio_moments": age_moments})
    model_without_motion = model.model_copy(update={"global_statistics": statistics})
    predictor = Predictor(
        model_without_motion, toy.assign_columns(select_rows(external_site, CASES), mean_fd=np.nan)
    )
    patients = toy.assign_columns(select_rows(external_site, slice(2)), mean_fd=[1.5, 0.2])
    warnings = predictor.predict(patients).table()["warnings"]
    assert warnings.str.contains("Head motion").tolist() == [True, False]
