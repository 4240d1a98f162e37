import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest

import toy
from client.prediction.hospital import (
    convert_to_connectivity,
    remove_diagnoses,
    rename_subjects,
    select_rows,
)
from lgmf_client.cli import main
from lgmf_client.prediction import Predictor, case_loader, measurement
from lgmf_core.cohort.writing import write_site
from lgmf_core.trained import HeldOutResult
from server.report.browser import ParsedHtml, open_in_browser


@pytest.fixture
def arguments(model, external_site, tmp_path):
    model.save(tmp_path / "model.safetensors")
    cases = rename_subjects(select_rows(external_site, slice(2, 7)), ["@case", "a", "b", "c", "d"])
    write_site(cases, tmp_path / "<script>")
    patients = rename_subjects(
        remove_diagnoses(select_rows(external_site, slice(2))), ["<script>", "=1+1"]
    )
    write_site(patients, tmp_path / "new")
    options = {"--model": "model.safetensors", "--cases": "<script>", "--out": "scores.csv"}
    option_arguments = [
        text for option, name in options.items() for text in (option, str(tmp_path / name))
    ]
    return ["predict", str(tmp_path / "new"), *option_arguments]


def test_command_writes_owner_only_files_with_escaped_names(arguments, tmp_path):
    (tmp_path / "labels.tsv").write_text(
        "name\n" + "\n".join(f"=<b>{index}" for index in range(24))
    )
    assert main([*arguments, "--labels", f"atlas24={tmp_path / 'labels.tsv'}"]) == 0
    table = pd.read_csv(tmp_path / "scores.csv")
    assert table["participant_id"].tolist() == ["<script>", "'=1+1"]
    assert table["probability"].between(0, 1).all()
    assert "'@case" in table.filter(regex=r"similar_\d$").to_numpy()
    assert table["connection_1"].str.startswith("'=<b>").all()
    assert {file.stat().st_mode & 0o777 for file in tmp_path.glob("scores.*")} == {0o600}

    page, console = open_in_browser(tmp_path / "scores.html")
    assert console == []
    assert not {"script", "b"} & set(page.tags)
    assert all(url.startswith(("#", "data:")) for url in page.urls)
    for phrase in ("Predictions at <script>", "=1+1", "@case", "Synthetic data"):
        assert phrase in page.text


def test_command_does_not_import_training_or_report_modules(arguments):
    program = "import sys; from lgmf_client.cli import main; main(); print(*sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )
    assert "Scored 2 patients" in process.stdout
    training_modules = {"matplotlib", "nilearn", "flwr", "torch_geometric", "opacus"}
    assert not training_modules & set(process.stdout.split())


def test_command_rejects_output_without_csv_suffix(arguments, capsys):
    assert main([*arguments[:-1], "scores.html"]) == 1
    assert "ends in .csv" in capsys.readouterr().err


@pytest.mark.parametrize("changes", [{}, {"privacy__epsilon": 8}], ids=str)
def test_fitted_state_is_cached_until_an_input_changes(
    study_sites, external_site, changes, tmp_path, monkeypatch
):
    monkeypatch.setenv("LGMF_CACHE", str(tmp_path / "cache"))
    model, directory = toy.run_simulation(study_sites, **changes).model, tmp_path / "cases"
    patient, cases, calls = (
        select_rows(external_site, [0]),
        select_rows(external_site, slice(1, 13)),
        [],
    )
    extract_features, fit_state = measurement.extract_features, case_loader.fit_state

    def extract_and_count(site, study, layout, name):
        calls.extend(["scan"] * len(site) * len(layout.atlases))
        return extract_features(site, study, layout, name)

    def predict_and_count(model):
        calls.clear()
        [prediction] = Predictor(model, directory).predict(patient).patients
        return prediction, calls.count("scan") - 1, calls.count("fit")

    monkeypatch.setattr(measurement, "extract_features", extract_and_count)
    monkeypatch.setattr(
        case_loader,
        "fit_state",
        lambda *call_arguments: calls.append("fit") or fit_state(*call_arguments),
    )
    write_site(cases, directory)
    initial, *call_counts = predict_and_count(model)
    assert (call_counts, predict_and_count(model)) == ([12, 1], (initial, 0, 0))
    entries = [next((tmp_path / "cache").rglob(f"*.{suffix}")) for suffix in ("fitted", "measured")]
    assert {entry.stat().st_mode & 0o777 for entry in entries} == {0o600}
    content = bytearray(entries[0].read_bytes())
    content[len(content) * 3 // 4] ^= 1
    entries[0].write_bytes(content)
    assert predict_and_count(model) == (initial, 0, 1)
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-100])
    assert predict_and_count(model) == (initial, 12, 1)
    assert predict_and_count(model.model_copy(update={"ensemble_weight": 0.5}))[1:] == (0, 1)
    write_site(
        replace(cases, series={"atlas24": external_site.series["atlas24"][14:26]}), directory
    )
    changed, *call_counts = predict_and_count(model)
    assert call_counts == [12, 1] and changed.probability != initial.probability


def test_each_connectivity_measure_has_its_own_cache_files(
    model, external_site, tmp_path, monkeypatch
):
    """A patient with only a matrix needs the cases under a second connectivity measure."""
    monkeypatch.setenv("LGMF_CACHE", str(tmp_path / "cache"))
    write_site(select_rows(external_site, slice(1, 13)), tmp_path / "cases")
    patient = convert_to_connectivity(select_rows(external_site, [0]))
    expected = Predictor(model, tmp_path / "cases").predict(patient).patients
    for suffix in ("fitted", "measured"):
        assert len(list((tmp_path / "cache").rglob(f"*.{suffix}"))) == 2
    monkeypatch.delattr(case_loader, "measure_cases")
    assert Predictor(model, tmp_path / "cases").predict(patient).patients == expected


def test_page_states_prevalence_and_held_out_result(model, external_site, tmp_path):
    def render_text(model, **options):
        predictor = Predictor(model, select_rows(external_site, slice(2, 20)), **options)
        predictor.predict(select_rows(external_site, [0])).write_page(tmp_path / "page.html")
        return ParsedHtml((tmp_path / "page.html").read_text()).text

    result = HeldOutResult(
        subject_count=77, auroc=0.7, within_site_auroc=0.66, within_site_interval=(0.55, 0.81)
    )
    tested = render_text(
        model.model_copy(update={"held_out_result": result, "seeded_noise": True}), prevalence=0.2
    )
    for phrase in (
        "20.0% of whom",
        "77 held-out subjects",
        "0.66 (95% interval 0.55 to 0.81)",
        "no guarantee",
        "The model works",
        "Connections that moved",
    ):
        assert phrase in tested
    untested = render_text(
        model.model_copy(update={"held_out_result": None, "seeded_noise": False})
    )
    assert "holds no test result" in untested and "the study's prevalence" in untested
    assert "guarantee" not in untested


def test_unvalidated_model_carries_its_interval_and_names_no_connection(
    model, arguments, tmp_path, capsys
):
    result = HeldOutResult(
        subject_count=50, auroc=0.6, within_site_auroc=0.73, within_site_interval=(0.14, 1.0)
    )
    model.model_copy(update={"held_out_result": result}).save(tmp_path / "model.safetensors")
    assert main(arguments) == 0
    page = ParsedHtml((tmp_path / "scores.html").read_text()).text
    for text in (page, capsys.readouterr().out):
        assert "cannot be judged" in text and "0.73 (95% interval 0.14 to 1.00)" in text
    assert "Connections that moved" not in page
    table = pd.read_csv(tmp_path / "scores.csv")
    assert table.filter(like="connection_").isna().all(axis=None)
    assert table.filter(like="model_").iloc[0].tolist() == ["cannot be judged", 0.73, 0.14, 1]


@pytest.mark.parametrize("prevalence", ["0", "1", "20", "nan"])
def test_command_rejects_prevalence_outside_unit_interval(arguments, prevalence, capsys):
    assert main([*arguments, "--prevalence", prevalence]) == 1
    assert "between 0 and 1" in capsys.readouterr().err
