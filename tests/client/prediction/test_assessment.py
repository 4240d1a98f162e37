from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import special

import toy
from client.prediction.hospital import predict_probabilities, remove_diagnoses, select_rows
from lgmf_client.cli import main
from lgmf_client.prediction import Predictor
from lgmf_client.prediction.assessment import assess
from lgmf_client.prediction.recalibration import Recalibration
from lgmf_core.cohort.writing import write_site
from lgmf_core.support.errors import LgmfError
from server.report.browser import ParsedHtml


def test_cross_validated_scores_match_predictor_on_remaining_folds(model, external_site):
    assessment = assess(model, external_site)
    fold_mask = (assessment.predictions["model"] == "fold 2").to_numpy()
    expected = predict_probabilities(
        Predictor(model, select_rows(external_site, ~fold_mask)),
        select_rows(external_site, fold_mask),
    )
    np.testing.assert_allclose(
        assessment.predictions["probability"][fold_mask], expected, atol=1e-5
    )
    aurocs = assessment.result.table()
    assert (aurocs["low"] > 0.6).all() and (aurocs["low"] < aurocs["auroc"]).all()


def test_predict_applies_recalibration_written_by_evaluate(model, external_site, tmp_path, capsys):
    """The diagnoses are shuffled, so the model is overconfident."""
    shuffled = np.random.default_rng(0).permutation(
        external_site.participants["diagnosis"].to_numpy()
    )
    cases = toy.assign_columns(external_site, diagnosis=shuffled, diagnosis_as_written=shuffled)
    write_site(select_rows(cases, slice(10, None)), tmp_path / "clinic")
    write_site(remove_diagnoses(select_rows(external_site, slice(10))), tmp_path / "new")
    model.save(tmp_path / "model.safetensors")
    options = ["--model", str(tmp_path / "model.safetensors"), "--out"]
    predict_command = [
        "predict",
        str(tmp_path / "new"),
        "--cases",
        str(tmp_path / "clinic"),
        *options,
    ]

    def predict_logits():
        assert main([*predict_command, str(tmp_path / "scores.csv")]) == 0
        return special.logit(pd.read_csv(tmp_path / "scores.csv")["probability"])

    original_logits = predict_logits()
    assert main(["evaluate", str(tmp_path / "clinic"), *options, str(tmp_path / "test")]) == 0
    recalibration, recalibrated_logits = (
        Recalibration.read(tmp_path / "model.clinic.recalibration.json"),
        predict_logits(),
    )
    np.testing.assert_allclose(
        recalibrated_logits,
        recalibration.slope * original_logits + recalibration.intercept,
        atol=1e-2,
    )
    assert (
        recalibrated_logits.std() < original_logits.std() / 3
        and "are recalibrated on" in capsys.readouterr().out
    )
    page = ParsedHtml((tmp_path / "test" / "site.html").read_text()).text
    assert all(phrase in page for phrase in ("Local baseline", "Global model", "Observed fraction"))

    toy.run_simulation({external_site.name: external_site}).model.save(
        tmp_path / "model.safetensors"
    )
    assert main([*predict_command, str(tmp_path / "scores.csv")]) == 1
    assert "made for another model" in capsys.readouterr().err


def test_assess_rejects_training_site_and_too_few_cases(model, study_sites, external_site):
    with pytest.raises(LgmfError, match="trained this model"):
        assess(model, list(study_sites.values())[-1])
    with pytest.raises(LgmfError, match=r"needs 10 cases with diagnosis = 'control'.* has 0"):
        assess(model, remove_diagnoses(external_site))


@pytest.fixture(scope="module")
def results_directory(study_sites, tmp_path_factory):
    """The results of a private study, whose model memorises too little to reveal its subjects."""
    directory = tmp_path_factory.mktemp("results")
    outcome = toy.run_simulation(
        study_sites, directory, privacy__epsilon=8, model__name="linear", evaluation__split="none"
    )
    outcome.model.save(directory / "model.safetensors")
    return directory


def test_evaluate_refuses_one_renamed_and_trimmed_training_scan(
    results_directory, study_sites, external_site, tmp_path, capsys
):
    training_site = next(iter(study_sites.values()))
    series = {
        atlas: [training_site.series[atlas][-1][3:], *scans[1:]]
        for atlas, scans in external_site.series.items()
    }
    write_site(replace(external_site, series=series), tmp_path / "clinic")
    options = ["--model", str(results_directory / "model.safetensors"), "--out", str(tmp_path)]
    assert main(["evaluate", str(tmp_path / "clinic"), *options]) == 1
    case_id, training_id = external_site.participants.index[0], training_site.participants.index[-1]
    assert f": {case_id} is {training_id} of {training_site.name}." in capsys.readouterr().err
    assert not (tmp_path / "site.html").exists()


def test_assess_claims_only_what_it_checked(
    results_directory, study_sites, external_site, model, tmp_path
):
    model_path = results_directory / "model.safetensors"
    scan_count = sum(site.participants["diagnosis"].notna().sum() for site in study_sites.values())
    result = assess(model_path, external_site).result
    assert f"matches the {scan_count} training scans" in result.overlap_note
    assert "not checked" not in result.overlap_note and "which is" in result.summary

    site_name, *other_names = sorted(study_sites)
    site_directory = results_directory / "sites" / site_name
    result = assess(model_path, external_site, results_directory=site_directory).result
    assert f"Those of {', '.join(other_names)} were not checked" in result.overlap_note
    with pytest.raises(LgmfError, match=r"has no scan-fingerprints\.json of this model"):
        assess(model, external_site, results_directory=site_directory)

    assess(model, external_site).write(tmp_path)
    page = ParsedHtml((tmp_path / "site.html").read_text()).text
    assert "trained the model was not checked" in page
    assert "which is a" not in page and "None of" not in page
