"""Studies with the brain-age encoder, on synthetic images with a planted effect of age."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from client.extraction.brain_age_cohort import write_cohort
from lgmf_client.prediction import Predictor
from lgmf_core.cohort.reading import read_site
from lgmf_core.cohort.t1 import read_slices
from lgmf_core.features.harmonisation import add_brain_age_features
from lgmf_core.features.splits import split_subjects
from lgmf_core.features.subjects import Subjects, extract_features
from lgmf_core.models.brain_age import FEATURES, GlobalLocalTransformer
from lgmf_core.scoring.global_model import GlobalScorer
from lgmf_core.study import Study
from lgmf_server.report.files import write_results
from lgmf_server.simulation.simulator import simulate
from lgmf_server.training.global_statistics import TooFewSubjectsError

SHORT_STUDY = Study().changed(
    {"model.name": "linear", "brain_age.enabled": True, "brain_age.rounds": 4, "training.rounds": 2}
)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """The smallest site has no T1 images, and one participant at the largest has none."""
    data_directory = write_cohort(
        tmp_path_factory.mktemp("brain_age"), site_count=3, subject_count=120
    )
    shutil.rmtree(data_directory / "site-01" / "t1")
    min((data_directory / "site-03" / "t1").iterdir()).unlink()
    return data_directory


@pytest.fixture(scope="module")
def sites(data_directory):
    return {directory.name: read_site(directory) for directory in sorted(data_directory.iterdir())}


@pytest.fixture(scope="module")
def outcome(data_directory, sites):
    """The encoder's features are the only anatomy."""
    changes = {"model.name": "lgmf", "model.layers": 2, "data.anatomy": "off"}
    outcome = simulate_sites(
        SHORT_STUDY.changed(changes | {"brain_age.rounds": 60}),
        sites,
        output_directory=data_directory.parent / "out",
    )
    write_results(outcome, data_directory.parent / "out")
    return outcome


@pytest.fixture(scope="module")
def short_outcome(sites):
    return simulate_sites(SHORT_STUDY, sites)


def simulate_sites(study, sites, **options):
    loaders = {name: lambda site=site: site for name, site in sites.items()}
    return simulate(study, loaders, **options)


def extract_and_split_subjects(model, sites):
    parts = [
        extract_features(site, model.study, model.layout, name) for name, site in sites.items()
    ]
    subjects = Subjects.from_parts(parts)
    return subjects, split_subjects(subjects, model.study, model.fold)


def test_age_error_on_test_subjects_is_below_mean_baseline(outcome, sites):
    subjects, split = extract_and_split_subjects(outcome.model, sites)
    test_subjects = subjects.select_rows(split.test_mask & subjects.t1_mask)
    encoder = GlobalLocalTransformer()
    encoder.set_weights(outcome.model.global_statistics.brain_age_weights)
    ages = test_subjects.scale_covariates(["age"])[:, 0]
    rmse = (encoder(test_subjects.t1_slices.float()).age - ages).square().mean().sqrt()
    assert rmse < 0.7 * ages.std(correction=0)
    reported = outcome.metrics()["models"][0]["brain_age"]
    assert reported["error"] == min(reported["errors_by_round"]) < reported["error_of_mean_age"]


def test_federated_training_equals_pooled_training(short_outcome, sites):
    assert short_outcome.plan.is_masked
    pooled = simulate_sites(SHORT_STUDY, sites, pooled=True)
    actual, expected = (run.histories[0].brain_age for run in (short_outcome, pooled))
    np.testing.assert_allclose(actual.errors_by_round, expected.errors_by_round, rtol=1e-4)
    assert actual.kept_round > 1
    actual, expected = (
        run.model.global_statistics.brain_age_weights for run in (short_outcome, pooled)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_t1_image_changes_only_its_subjects_anatomy_node(outcome, sites):
    model = outcome.model
    subjects, split = extract_and_split_subjects(model, sites)
    scorer = GlobalScorer(model, subjects, split.training_mask, split.calibration_mask)
    test_subjects = subjects.select_rows(split.test_mask & subjects.t1_mask)
    swapped = replace(
        test_subjects, t1_slices=test_subjects.t1_slices[[1, *range(1, len(test_subjects))]]
    )
    before, after = (scorer.preprocess_subjects(batch) for batch in (test_subjects, swapped))
    nodes = [
        scorer.gnn.embed_subjects(batch.build_inputs(np.arange(len(test_subjects))))
        for batch in (before, after)
    ]
    changed_mask = (nodes[0].features - nodes[1].features).abs().amax(2) > 1e-5
    assert changed_mask.nonzero().tolist() == [[0, model.layout.modalities.index("anatomy")]]
    assert (
        scorer.score_subjects(before).graph_logit[0] != scorer.score_subjects(after).graph_logit[0]
    )


def test_features_are_appended_to_anatomy_and_missing_without_image(short_outcome, sites):
    model = short_outcome.model
    assert model.layout.anatomy == (*sorted(sites["site-01"].anatomy), *FEATURES)
    subjects, _ = extract_and_split_subjects(model, sites)
    weights = model.global_statistics.brain_age_weights
    anatomy = add_brain_age_features(subjects, weights).blocks["anatomy"]
    assert torch.equal(anatomy[:, :4], subjects.blocks["anatomy"][:, :4])
    assert anatomy[:, 4:].isfinite().any(1).tolist() == subjects.t1_mask.tolist()
    assert (~subjects.t1_mask).sum() == len(sites["site-01"]) + 1
    assert "There are no T1 images at site-01." in short_outcome.notes
    assert any("masks hide little" in note for note in short_outcome.notes)


def test_model_is_independent_of_test_subjects_images_and_ages(short_outcome, sites, tmp_path):
    subjects, split = extract_and_split_subjects(short_outcome.model, sites)
    site = sites["site-03"]
    test_subjects = [
        participant
        for participant in subjects.table.index[split.test_mask]
        if participant in site.t1_paths
    ]
    np.save(tmp_path / "other.npy", -3 * read_slices(site.t1_paths[test_subjects[0]]))
    participants = site.participants.copy()
    participants.loc[test_subjects, "age"] = 99
    t1_paths = site.t1_paths | dict.fromkeys(test_subjects, tmp_path / "other.npy")
    modified_outcome = simulate_sites(
        SHORT_STUDY,
        sites | {"site-03": replace(site, participants=participants, t1_paths=t1_paths)},
    )
    models = [
        run.model.model_copy(update={"held_out_result": None})
        for run in (modified_outcome, short_outcome)
    ]
    assert models[0].to_bytes() == models[1].to_bytes()


def test_predictor_applies_saved_encoder(outcome, data_directory):
    output_directory = data_directory.parent / "out"
    expected = pd.read_csv(
        output_directory / "sites" / "site-03" / "predictions.csv", index_col=0
    ).probability
    for _ in ("cache miss", "cache hit"):
        predictor = Predictor(output_directory / "model.safetensors", data_directory / "site-03")
    site = read_site(data_directory / "site-03")
    rows = np.flatnonzero(site.participants.index.isin(expected.index))
    series = {atlas: [scans[row] for row in rows] for atlas, scans in site.series.items()}
    test_site = replace(site, participants=site.participants.iloc[rows], series=series)

    for patient in predictor.predict(test_site).patients:
        participant = patient.participant_id
        assert patient.probability == pytest.approx(expected[participant], abs=1e-4)
        assert ("Scored without anatomy." in patient.warnings) == (participant not in site.t1_paths)
    assert (
        "Scored without a T1 image."
        in predictor.predict(replace(test_site, t1_paths={})).patients[0].warnings
    )


def test_studies_without_encoder_never_open_images(sites, tmp_path):
    sites_with_missing_files = {
        name: replace(site, t1_paths=dict.fromkeys(site.t1_paths, tmp_path / "missing.npy"))
        for name, site in sites.items()
    }
    private_outcome = simulate_sites(
        SHORT_STUDY.changed({"privacy.epsilon": 8}), sites_with_missing_files
    )
    assert "the brain-age encoder" in private_outcome.plan.disabled_options
    for run in (
        private_outcome,
        simulate_sites(SHORT_STUDY.changed({"brain_age.enabled": False}), sites_with_missing_files),
    ):
        assert run.model.global_statistics.brain_age_weights is None
        assert not set(run.model.layout.anatomy) & set(FEATURES)


@pytest.mark.parametrize("image_count", [0, 4])
def test_too_few_images_raise_error(sites, image_count):
    reduced_sites = {
        name: replace(site, t1_paths=dict(list(site.t1_paths.items())[:image_count]))
        for name, site in sites.items()
    }
    with pytest.raises(TooFewSubjectsError, match="a T1 image and an age: a site needs 5"):
        simulate_sites(SHORT_STUDY, reduced_sites)
