import json
import subprocess
import sys

import pytest

import toy
from lgmf_core.cohort.writing import write_site
from lgmf_core.support.errors import LgmfError
from lgmf_core.trained import TrainedModel
from lgmf_server.cli import main


@pytest.fixture
def data_directory(tmp_path):
    for name, site in zip(["A", "B", "[red]C"], toy.make_cohort().values(), strict=True):
        write_site(site, tmp_path / "data" / name)
    return tmp_path / "data"


def run_simulate(data_directory, *options):
    return main(["simulate", "--data", str(data_directory), "--rounds", "2", *map(str, options)])


def test_run_writes_documented_files_to_a_new_directory(data_directory, monkeypatch, capsys):
    monkeypatch.chdir(data_directory.parent)
    (data_directory.parent / "results").mkdir()
    assert run_simulate(data_directory) == 0
    output_directory, stdout = data_directory.parent / "results-2", capsys.readouterr().out
    metrics = json.loads((output_directory / "metrics.json").read_text())
    assert (metrics["sites"], metrics["subjects"], metrics["rounds"]) == (3, 90, 2)
    assert metrics["epsilon"] is metrics["epsilon_per_model"] is None
    assert metrics["seconds_per_round"] > 0 and 0 <= metrics["auroc"] <= 1
    assert TrainedModel.load(output_directory / "model.safetensors").layout.sites == (
        "A",
        "B",
        "[red]C",
    )
    assert (output_directory / "report.html").is_file() and len(
        list(output_directory.glob("sites/*/predictions.csv"))
    ) == 3
    assert "[red]C" in stdout and "synthetic" in stdout


def drop_last_region(data_directory):
    path = next(data_directory.glob("B/timeseries/*/*"))
    lines = path.read_text().splitlines()
    path.write_text("\n".join(line.rsplit("\t", 1)[0] for line in lines))
    return data_directory, path.name


def write_unknown_diagnosis(data_directory):
    table = data_directory / "B" / "participants.tsv"
    table.write_text(table.read_text().replace("\tpatient", "\tbipolar", 1))
    return data_directory, "participants.tsv"


@pytest.mark.parametrize(
    "corrupt_input",
    [
        drop_last_region,
        write_unknown_diagnosis,
        lambda data_directory: (data_directory / "nowhere", "nowhere"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_no_results(data_directory, corrupt_input, capsys):
    input_directory, expected_name = corrupt_input(data_directory)
    assert run_simulate(input_directory, "--out", data_directory.parent / "out") == 1
    [line] = capsys.readouterr().err.strip().splitlines()
    assert expected_name in line and [path.name for path in data_directory.parent.iterdir()] == [
        "data"
    ]


def test_damaged_or_newer_model_file_is_rejected(tmp_path):
    path = tmp_path / "model.safetensors"
    toy.run_simulation(toy.make_cohort(), model__name="linear").model.save(path)
    content = path.read_bytes()
    for corrupted, expected in [
        (content[:-9], "damaged"),
        (content.replace(b"model/3", b"model/9"), "too new"),
    ]:
        path.write_bytes(corrupted)
        with pytest.raises(LgmfError, match=expected):
            TrainedModel.load(path)


@pytest.mark.parametrize("program_name", ["client", "server"])
def test_help_loads_no_heavy_library(program_name):
    source = (
        f"import atexit, sys; from lgmf_{program_name}.cli import main;"
        "atexit.register(lambda: print({'torch', 'numpy', 'pandas', 'flwr'} & set(sys.modules)));"
        "main(['--help'])"
    )
    result = subprocess.run(
        [sys.executable, "-c", source], capture_output=True, text=True, check=True
    )
    assert result.stdout.endswith("set()\n")
