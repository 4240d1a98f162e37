"""The methods paragraph, the findings and the saved study describe only what ran."""

import re

import numpy as np
import pytest

import toy
from lgmf_core.study import Study
from lgmf_server.report import files
from lgmf_server.report.methods import build_methods_section
from server.analyses.test_missing_data import convert_to_matrices

ABSENT_DATA_PATTERN = r"\b(?:time series|volume|amplitudes?|age|sex|education|motion|covariates)\b"


@pytest.fixture(scope="module")
def matrix_sites():
    """Connectivity matrices in three folds, without time series or demographics."""
    blank_columns = dict.fromkeys(("age", "sex", "education", "mean_fd"), np.nan)
    return {
        name: toy.assign_columns(convert_to_matrices(site), **blank_columns)
        for name, site in toy.assign_fold_column(toy.make_cohort()).items()
    }


@pytest.fixture(scope="module")
def matrix_outcome(matrix_sites):
    return toy.run_simulation(
        matrix_sites, evaluation__split="cv", evaluation__folds=10, training__rounds=1
    )


def test_modality_that_no_subject_has_gets_no_attention_or_weight(matrix_outcome):
    interpretation = matrix_outcome.interpretation
    for fractions in (interpretation.modality_attention, interpretation.modality_weights):
        assert "anatomy" in fractions and "demographics" not in fractions
        assert sum(fraction.mean for fraction in fractions.values()) == pytest.approx(1, abs=1e-4)


def test_saved_study_has_the_fold_count_of_the_fold_column(matrix_outcome, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "render_figures", lambda outcome: {})
    html = files.write_results(matrix_outcome, tmp_path)
    assert Study.read(tmp_path / "study.yaml").evaluation.folds == 3
    assert "3-fold cross-validation" in html and "folds: 3" in html


def test_methods_name_no_time_series_or_covariate_that_the_cohort_lacks(matrix_outcome):
    paragraph = build_methods_section(matrix_outcome).paragraph
    assert not re.findall(ABSENT_DATA_PATTERN, paragraph)
    assert "as matrices by 3 sites" in paragraph and "mirror descent" in paragraph


def test_private_methods_say_that_the_network_was_not_trained(matrix_sites):
    outcome = toy.run_simulation(matrix_sites, privacy__epsilon=1)
    paragraph = build_methods_section(outcome).paragraph
    assert not re.findall(ABSENT_DATA_PATTERN, paragraph)
    assert "was not trained" in paragraph and "mirror descent" not in paragraph


def test_methods_name_the_temporal_encoder_and_only_the_recorded_covariates():
    sites = {
        name: toy.assign_columns(site, sex=np.nan, education=np.nan)
        for name, site in toy.make_cohort().items()
    }
    outcome = toy.run_simulation(sites, analyses=["classification"], training__rounds=1)
    paragraph = build_methods_section(outcome).paragraph
    assert "lagged covariances" in paragraph and "every volume" in paragraph
    assert "effects of age." in paragraph and "sex" not in paragraph
