import numpy as np
import pandas as pd
import pytest

import toy
from lgmf_core.cohort.writing import write_site
from lgmf_core.support.errors import LgmfError
from lgmf_server.cli import main
from lgmf_server.simulation import comparison
from lgmf_server.simulation.comparison_table import build_comparison_rows
from lgmf_server.simulation.interface import compare, run_study


def test_cells_are_cached_until_data_or_code_changes(tmp_path, monkeypatch):
    sites = toy.make_cohort(subject_count=150, effect_size=2)
    sites["site-01"] = toy.assign_columns(sites["site-01"], diagnosis="patient")
    for name, site in sites.items():
        write_site(site, tmp_path / "data" / name)
    pooled_flags, simulate = [], comparison.simulate

    def interrupt_second_run(*args, **kwargs):
        pooled_flags.append(kwargs["pooled"])
        if len(pooled_flags) == 2:
            raise KeyboardInterrupt
        return simulate(*args, **kwargs)

    monkeypatch.setattr(comparison, "simulate", interrupt_second_run)
    command = ["compare", "--data", str(tmp_path / "data"), "--out", str(tmp_path / "out")]
    command += ["--epsilon", "off", "--rounds", "3", "--models", "linear"]
    full_command, federated_command = (
        [*command, "--ablations", "no-motion"],
        [*command, "--training", "federated"],
    )
    assert main(full_command) == 130 and main(full_command) == 0 and main(full_command) == 0
    assert pooled_flags == [False, True, True, False]
    rows = pd.read_csv(tmp_path / "out" / "comparison.csv")
    assert list(rows.Model) == ["linear", "linear", "ridge", "no-motion"]
    assert list(rows.Training) == ["federated", "pooled", "alone", "federated"]
    assert rows.filter(like="95%").columns[0] == "In sites (95%)"
    assert rows["In sites (95%)"][0][:4] == rows["In sites (95%)"][1][:4]

    legacy_cell = '{"scores": {"subject": [], "patient": [], "probability": []}, "too_small": []}'
    for content in (legacy_cell, "{"):
        for cell in (tmp_path / "out" / "cells").iterdir():
            cell.write_text(content)
        assert main(federated_command) == 0
    assert len(pooled_flags) == 6
    table = tmp_path / "data" / "site-02" / "participants.tsv"
    table.write_text(table.read_text().replace("\tpatient", "\tcontrol", 1))
    assert main(federated_command) == 0 and len(pooled_flags) == 7
    monkeypatch.setattr(comparison, "compute_source_digest", lambda *parts: "other code")
    assert main(federated_command) == 0 and len(pooled_flags) == 8


def test_only_the_federated_row_is_noised():
    sites = toy.assign_fold_column(toy.make_cohort(subject_count=180, effect_size=3))
    private_study, non_private_study = (
        toy.make_study(
            model__name="linear",
            evaluation__split="cv",
            evaluation__folds=3,
            privacy__epsilon=epsilon,
        )
        for epsilon in (0.1, "off")
    )
    results, control = (
        compare(study, sites).set_index("training") for study in (private_study, non_private_study)
    )
    assert results["epsilon"].notna().tolist() == [True, False, False]
    for mode in ("pooled", "alone"):
        assert results["within_sites"][mode] == pytest.approx(
            control["within_sites"][mode], abs=0.01
        )
    assert results["within_sites"]["alone"] > 0.7
    reported_auroc = run_study(non_private_study, sites).metrics["auroc_within_sites"]
    assert control["within_sites"]["federated"] == pytest.approx(reported_auroc, abs=1e-3)
    np.testing.assert_array_equal(control.filter(like="difference").iloc[0], 0)


def test_row_name_reflects_the_resolved_model():
    study = toy.make_study(privacy__epsilon=8, privacy__graph_path=False)
    rows = build_comparison_rows(study, [], [], ["no-cmd", "as-published"])
    assert [row.variant for row in rows] == [
        "linear",
        "lgmf",
        "ridge",
        "no-cmd (linear)",
        "as-published",
    ]
    with pytest.raises(LgmfError, match="called 'no-cdm'"):
        build_comparison_rows(study, [], [], ["no-cdm"])
