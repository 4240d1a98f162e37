import pytest

from lgmf_core.cohort.site_file import SiteFile
from lgmf_core.study import Study
from lgmf_core.support.errors import LgmfError


def build_nested_aliases(template):
    lines = [
        f"  - &a{level} {template.format(', '.join([f'*a{level - 1}'] * 10))}"
        for level in range(1, 12)
    ]
    return "\n".join(["privacy:", " epsilon:", "  - &a0 {x: 1}", *lines])


MALFORMED_YAML = {
    "date": ("seed: 2024-13-45", "seed: .*'2024-13-45'"),
    "nesting": ("seed: " + "[" * 5000 + "]" * 5000, "nested over 30 deep"),
    "aliases": (build_nested_aliases("[{}]"), "aliases up to line"),
    "merges": (build_nested_aliases("{{<<: [{}]}}"), "aliases up to line"),
    "loop": ("seed: &a [*a]", "aliases up to line 1"),
    "digits": ("seed: " + "9" * 5000, "line 1 has an invalid number"),
    "tag": ("seed: !!float ''", "line 1 has an invalid number"),
    "escape": ('seed: "\\U99999999"', "Correct the YAML"),
    "list as key": ("[a]: 1", "unhashable key"),
    "set": ("seed: !!set x", "expected a mapping"),
    "repeat": ("seed: 1\nseed: 2", "line 2 repeats key 'seed'"),
}


@pytest.mark.parametrize("case", MALFORMED_YAML)
def test_malformed_yaml_raises_a_short_error(tmp_path, case):
    text, message = MALFORMED_YAML[case]
    (tmp_path / "study.yaml").write_text(text)
    with pytest.raises(LgmfError, match=message) as error_info:
        Study.read(tmp_path / "study.yaml")
    assert len(str(error_info.value)) < 500


def test_dates_stay_text_and_aliases_resolve(tmp_path):
    (tmp_path / "site.yaml").write_text("gaps: &days [2024-05-01]\nsheets: *days")
    assert SiteFile.from_directory(tmp_path).sheets == ["2024-05-01"]


def test_leading_zeros_are_kept_in_labels_and_never_octal(tmp_path):
    (tmp_path / "study.yaml").write_text("seed: 010\ntask: {positive: 010, negative: 1}")
    study = Study.read(tmp_path / "study.yaml")
    assert (study.seed, study.task.class_labels) == (10, [("1",), ("010",)])


@pytest.mark.parametrize(
    ("path", "message"),
    [("traning.rounds", "did you mean 'training'"), ("training.rounds.most", "training.rounds: ")],
)
def test_changed_rejects_unknown_paths(path, message):
    with pytest.raises(LgmfError, match=message):
        Study().changed({path: 3})
