import pytest

from lgmf_core.study import Study
from lgmf_core.support.errors import LgmfError


def read_study(tmp_path, text):
    (tmp_path / "study.yaml").write_text(text)
    return Study.read(tmp_path / "study.yaml")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("trainig: {rounds: 3}", "did you mean 'training'"),
        ("training: {round: 3}", "training: unknown key 'round'; did you mean 'rounds'"),
        ("rounds: 3", "did you mean 'training.rounds'"),
        ("training: {rounds: 0}", "training.rounds"),
        ("privacy: {epsilon: -1}", "a number from 0.1 to 50"),
        ("privacy: {epsilon: 8}\nprivacy: {}", "line 2 repeats key 'privacy'"),
        ("evaluation: {split: external}", "external_site"),
        ("model: [", "Correct the YAML"),
        ("- a list", "key: value"),
    ],
)
def test_invalid_setting_raises_a_one_line_error(tmp_path, text, expected):
    with pytest.raises(LgmfError, match=expected) as error:
        read_study(tmp_path, text)
    assert "study.yaml" in str(error.value) and "\n" not in str(error.value)


def test_yaml_booleans_are_parsed_by_field_type(tmp_path):
    study = read_study(
        tmp_path,
        "privacy: {epsilon: off, delta: 1e-6}\nlibrary: {enabled: no}\n"
        "task: {column: medication, positive: yes, negative: no}",
    )
    assert (study.epsilon, study.privacy.delta, study.library.enabled) == (None, 1e-6, False)
    assert (study.task.positive, study.task.negative) == ("yes", "no")


def test_study_is_private_by_default(tmp_path):
    assert (
        read_study(tmp_path, "").epsilon
        == read_study(tmp_path, "privacy:\n  epsilon:").epsilon
        == 8
    )


def test_study_round_trips_through_yaml(tmp_path):
    study = Study().changed({"privacy.epsilon": "off", "data.anatomy": "off", "name": "Étude"})
    assert read_study(tmp_path, study.to_yaml()) == study
