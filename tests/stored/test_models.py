"""Files that earlier releases wrote, with the probabilities that they gave. Never regenerate them.

Commit 3c4a542 wrote the format-2 models, the recalibration and the comparison cell, from synthetic
sites. Both format-2 models have screened features.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open
from scipy.stats import spearmanr

from lgmf_client.prediction import Predictor
from lgmf_client.prediction.recalibration import Recalibration
from lgmf_core.cohort.site_data import SiteData
from lgmf_core.study import Study
from lgmf_core.support.errors import LgmfError
from lgmf_core.trained import TrainedModel
from lgmf_server.simulation import comparison

FIXTURE_DIRECTORY = Path(__file__).parent
FORMAT_1_PROBABILITIES = json.loads((FIXTURE_DIRECTORY / "model-1.json").read_text())
FORMAT_2_PROBABILITIES = json.loads((FIXTURE_DIRECTORY / "model-2.json").read_text())
FORMAT_2_MODELS = ["model-2", "model-2-private"]


def make_site(name, seed, subject_count=20):
    rng = np.random.RandomState(seed)  # NumPy never changes this generator.
    index = pd.Index([f"{name}-{row:02}" for row in range(subject_count)], name="participant_id")
    labels = np.arange(subject_count) % 2
    columns = {
        "diagnosis": np.where(labels, "patient", "control"),
        "age": rng.uniform(20, 60, subject_count),
        "sex": rng.randint(2, size=subject_count).astype(float),
    }
    missing_columns = dict.fromkeys(["education", "mean_fd", "fold", "scanner"], np.nan)
    scans = rng.normal(size=(subject_count, 60, 6)).astype(np.float32)
    scans[..., 0] += 0.5 * labels[:, None] * scans[..., 1]
    anatomy = pd.DataFrame(rng.normal(9, size=(subject_count, 3)), index, ["a", "b", "c"])
    table = pd.DataFrame(columns | missing_columns, index)
    return SiteData(name, table, {"six": list(scans)}, {"six": ()}, anatomy, synthetic=True)


def get_model_path(name):
    return FIXTURE_DIRECTORY / f"{name}.safetensors"


def predict_probabilities(model, **options):
    predictor = Predictor(model, cases=make_site("cases", 7), **options)
    return predictor.predict(make_site("new", 8)).table()["probability"].to_numpy()


def read_model_file(path):
    """Return the JSON metadata and the tensors, without the checksum of the two."""
    with safe_open(path, "numpy") as file:
        metadata = {key: json.loads(value) for key, value in file.metadata().items()}
        return metadata, {name: file.get_tensor(name) for name in set(file.keys()) - {"$sha256"}}


@pytest.mark.parametrize("name", FORMAT_1_PROBABILITIES)
def test_format_1_model_preserves_ranking(name):
    actual, expected = predict_probabilities(get_model_path(name)), FORMAT_1_PROBABILITIES[name]
    assert spearmanr(actual, expected).statistic > 0.98
    assert np.abs(actual - expected).mean() < 0.05


@pytest.mark.parametrize("name", FORMAT_1_PROBABILITIES)
def test_format_1_model_preserves_scores_when_saved_in_current_format(name, tmp_path):
    TrainedModel.load(get_model_path(name)).save(path := tmp_path / "model")
    assert (predict_probabilities(path) == predict_probabilities(get_model_path(name))).all()
    assert path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("name", FORMAT_2_MODELS)
def test_format_2_model_preserves_probabilities(name):
    model = TrainedModel.load(get_model_path(name))
    assert model.graph_model.component_model.component_features.screened_features
    assert model.study.private == name.endswith("private")
    expected = FORMAT_2_PROBABILITIES[name]
    np.testing.assert_allclose(predict_probabilities(model), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", FORMAT_2_MODELS)
def test_format_2_model_round_trips_with_same_field_and_tensor_names(name, tmp_path):
    TrainedModel.load(get_model_path(name)).save(tmp_path / "model")
    metadata, tensors = read_model_file(tmp_path / "model")
    expected_metadata, expected_tensors = read_model_file(get_model_path(name))
    assert [*metadata.values()] == [*expected_metadata.values()]
    assert tensors.keys() == expected_tensors.keys()
    for tensor_name, tensor in tensors.items():
        np.testing.assert_array_equal(tensor, expected_tensors[tensor_name], strict=True)


def test_stored_recalibration_applies_to_its_model_and_round_trips(tmp_path):
    path = FIXTURE_DIRECTORY / "recalibration-1.json"
    actual = predict_probabilities(get_model_path("model-2"), recalibration=path)
    np.testing.assert_allclose(actual, FORMAT_2_PROBABILITIES["recalibrated"], rtol=0, atol=1e-5)
    Recalibration.read(path).write(tmp_path / "saved.json")
    assert (tmp_path / "saved.json").read_text() == path.read_text()


def test_format_2_comparison_cell_is_read_whole(tmp_path, monkeypatch):
    sites = {name: make_site(name, seed) for seed, name in enumerate("abc")}
    settings = {"model.name": "linear", "privacy.epsilon": "off", "training.rounds": 3}
    study = Study().changed(settings | {"analyses": ["classification"]})
    cell = comparison.ComparisonCell("linear", "federated", study)
    runner = comparison.ComparisonRunner(sites, tmp_path)
    new_scores = runner.get_scores(cell, lambda progress: None)
    # The file name is a digest of the source code, so the fixture takes the name of the new file.
    [cache_path] = tmp_path.iterdir()
    assert cache_path.stat().st_mode & 0o077 == 0
    shutil.copyfile(FIXTURE_DIRECTORY / "comparison-cell-2.json", cache_path)
    monkeypatch.delattr(comparison, "simulate")
    stored_scores = runner.get_scores(cell, lambda progress: None)
    stored_values = json.loads(cache_path.read_text())["scores"]
    expected = new_scores.assign(
        probability=stored_values["probability"],
        probability_alone=stored_values["probability_alone"],
    )
    pd.testing.assert_frame_equal(stored_scores, expected)


@pytest.mark.parametrize("uses_current_format", [False, True])
def test_file_with_zeroed_second_half_is_rejected(uses_current_format, tmp_path):
    path = get_model_path("model-1")
    if uses_current_format:
        TrainedModel.load(path).save(path := tmp_path / "saved")
    content = path.read_bytes()
    (tmp_path / "model").write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with pytest.raises(LgmfError, match="damaged"):
        TrainedModel.load(tmp_path / "model")


def test_flipped_bit_fails_checksum(tmp_path):
    TrainedModel.load(get_model_path("model-1")).save(path := tmp_path / "model")
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)
    with pytest.raises(LgmfError, match="damaged"):
        TrainedModel.load(path)
