import re

import pytest

from lgmf_server.cli import main


def run_forecast(capsys, *arguments):
    assert main(["forecast", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def test_recommended_subject_count_reaches_target_auroc(capsys):
    output = run_forecast(capsys, 140, 85, 57, 57, 45, 45)
    assert "is small for ε = 8: it has 429" in output and "near chance" not in output
    target_count = int(re.search(r"about (\d+) people", output)[1])
    assert "are enough" in run_forecast(capsys, *[target_count // 6 + 1] * 6)
    assert "are enough" not in run_forecast(capsys, *[target_count // 6 - 3] * 6)


def test_forecast_auroc_increases_with_epsilon(capsys):
    lines = run_forecast(capsys, *[35] * 24, "--epsilon", 1, 4, 8).splitlines()
    aurocs = [float(re.search(r"expect (0\.\d+)", line)[1]) for line in lines]
    assert aurocs == sorted(set(aurocs)) and len(aurocs) == 3
    assert ["near chance" in line for line in lines] == [True, False, False]


def test_dominant_site_has_zero_forecast_gain(capsys):
    assert "gain 0.00" in run_forecast(capsys, 2000, 10, 10)
    assert "gain 0.00" not in run_forecast(capsys, 700, 700, 700)


@pytest.mark.parametrize("arguments", [["0", "5"], ["5", "--epsilon", "nan"]])
def test_invalid_sizes_and_epsilon_are_rejected(arguments):
    assert main(["forecast", *arguments]) == 1
