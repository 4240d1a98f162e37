import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from lgmf_client.cli import main
from lgmf_core.cohort.reading import find_sites, read_site
from lgmf_core.cohort.synthetic import create_synthetic_sites
from lgmf_core.cohort.validation.duplicates import find_duplicates
from lgmf_core.support.errors import LgmfError


def test_missing_directory_or_table_is_reported(disk_site, tmp_path):
    for read in (read_site, find_sites):
        with pytest.raises(LgmfError, match="absent: no such directory"):
            read(tmp_path / "absent")
    disk_site.remove_paths("participants.tsv")
    assert "participants.tsv: no such file" in disk_site.read_error()


def test_subject_without_scan_raises_or_is_reported(disk_site, caplog):
    disk_site.get_scan_path(1).rename(disk_site.get_scan_path(1).with_stem("sub-77"))
    assert f"row 3: {disk_site.ids[1]} has no atlas12 time series" in disk_site.read_error()
    disk_site.write_site_file("skip_without_scan: true")
    for _ in ("from the files", "from the cache"):
        caplog.clear()
        site = disk_site.read_site()
        assert len(site) == len(site.series["atlas12"]) == len(site.anatomy) == 5
        assert "sub-77.tsv" in caplog.text
        assert any(f"{disk_site.ids[1]} has no atlas12" in line for line in site.warnings)


def test_duplicates_are_detected_after_scaling_cropping_and_noise():
    (load,) = create_synthetic_sites(
        site_count=1, subject_count=100, region_count=40, anatomy_feature_count=0
    ).values()
    scans, rng = load().series["atlas40"], np.random.default_rng(0)
    drift = np.linspace(0, 50, len(scans[0]))[:, None] * scans[0].std()
    noisy = scans[3] + 0.3 * scans[3].std(axis=0) * rng.normal(size=scans[3].shape)
    altered = [scans[0], 1000 * scans[1], scans[2][10:-20], noisy, scans[4] - scans[4][:, :1] / 5]
    actual = find_duplicates([scan + drift[: len(scan)] for scan in scans + altered])
    assert set(actual) == {(row, 100 + row) for row in range(5)}


def test_duplicate_scan_is_an_error_only_with_diagnoses(disk_site):
    shutil.copy(disk_site.get_scan_path(0), disk_site.get_scan_path(4))
    assert (
        f"a duplicate of {disk_site.get_scan_path(0).name}, which would leak"
        in disk_site.read_error()
    )
    disk_site.write_table(disk_site.read_table().drop(columns="diagnosis"))
    site = disk_site.read_site()
    assert site.participants["diagnosis"].isna().all()
    assert any("a duplicate of" in line for line in site.warnings)


def test_find_sites_lists_visible_site_directories(disk_site, tmp_path):
    for name in ("A", "B", ".backup"):
        shutil.copytree(disk_site.path, tmp_path / "data" / name)
    (tmp_path / "data" / "README.txt").touch()
    assert list(find_sites(tmp_path / "data")) == ["A", "B"]
    assert list(find_sites(disk_site.path)) == ["hospital"]


def test_cross_site_duplicate_is_an_error_if_both_are_diagnosed(disk_site, tmp_path, caplog):
    data_directory, subject = tmp_path / "data", disk_site.ids[0]
    for name in ("B", "C"):
        shutil.copytree(disk_site.path, data_directory / name)
    disk_site.write_table(disk_site.read_table().drop(columns="diagnosis"))
    shutil.copytree(disk_site.path, data_directory / "A")
    loaders = find_sites(data_directory)
    assert [loaders[name]().name for name in "ABB"] == ["A", "B", "B"]
    assert f"{subject} is {subject} of A" in caplog.text
    with pytest.raises(LgmfError, match=rf"C: .*leak across splits \({subject} is {subject} of B"):
        loaders["C"]()

    (data_directory / "B" / "site.yaml").write_text(f"exclude: {disk_site.ids[:3]}")
    (data_directory / "C" / "site.yaml").write_text(f"exclude: {disk_site.ids[3:]}")
    assert [len(load()) for load in find_sites(data_directory).values()] == [6, 3, 3]


def test_abide_layout_is_split_by_site_column(disk_site):
    table = disk_site.read_table().drop(columns="participant_id")
    table = table.assign(SUB_ID=range(50001, 50007), SITE_ID=["UM_1"] * 2 + ["PITT"] * 4)
    disk_site.remove_paths("timeseries", "anatomy", "participants.tsv")
    table.to_csv(disk_site.prepare_path("Phenotypic_V1_0b.csv"))
    for row, scan in zip(table.itertuples(), disk_site.scans.values(), strict=True):
        np.savetxt(
            disk_site.prepare_path(f"Outputs/cpac/{row.SITE_ID}_00{row.SUB_ID}_rois_toy.1D"), scan
        )
    loaders = find_sites(disk_site.path)
    with ThreadPoolExecutor(2) as pool:
        first, second, reloaded = pool.map(lambda name: loaders[name](), ["UM_1", "PITT", "PITT"])
    disk_site.assert_same_scans(first.series["toy"] + second.series["toy"])
    assert (first.name, len(first), len(reloaded)) == ("UM_1", 2, 4)


def test_rest_meta_mdd_layout_is_split_by_site_and_atlas(tmp_path):
    data_directory, rng = tmp_path / "rest", np.random.default_rng(0)
    signals_directory = data_directory / "Results" / "ROISignals_FunImgARCWF"
    signals_directory.mkdir(parents=True)
    column_counts = {"S1-1-0001": 1833, "S1-2-0001": 1833, "S11-1-0001": 1568, "S11-2-0001": 1568}
    for subject, column_count in column_counts.items():
        all_signals = rng.normal(size=(70, column_count))
        savemat(signals_directory / f"ROISignals_{subject}.mat", {"ROISignals": all_signals})
    with pd.ExcelWriter(data_directory / "REST-meta-MDD-PhenotypicData.xlsx") as workbook:
        for start, sheet in enumerate(["MDD", "Controls"]):
            columns = {
                "ID": list(column_counts)[start::2],
                "Sex": 2,
                "Age": 30,
                "Education (years)": 12,
            }
            pd.DataFrame(columns).to_excel(workbook, sheet_name=sheet, index=False)
    (data_directory / "site.yaml").write_text("sex: {1: male, 2: female}")

    loaders = find_sites(data_directory)
    assert list(loaders) == ["S1", "S11"]
    site = loaders["S11"]()
    assert site.participants["diagnosis"].tolist() == ["patient", "control"]
    assert site.participants["education"].tolist() == [12, 12]
    all_signals -= all_signals.mean(axis=0)
    for atlas, (start, stop) in {"aal": (0, 116), "ho": (116, 228), "cc200": (228, 428)}.items():
        np.testing.assert_allclose(site.series[atlas][1], all_signals[:, start:stop], atol=1e-6)


def test_check_lists_all_problems(disk_site, capsys):
    assert main(["check", str(disk_site.path)]) == 0
    assert "0 errors, 0 warnings" in capsys.readouterr().out

    table = disk_site.read_table()
    table.loc[0, "diagnosis"], table.loc[1, "age"] = "bipolar", "340"
    disk_site.write_table(table)
    disk_site.get_scan_path(2).rename(disk_site.get_scan_path(2).with_stem("sub-77"))
    np.savetxt(disk_site.get_scan_path(3), disk_site.scans[disk_site.ids[3]].T)
    np.savetxt(disk_site.get_scan_path(4), disk_site.scans[disk_site.ids[4]][:30])
    shutil.copy(disk_site.get_scan_path(1), disk_site.get_scan_path(5))
    assert main(["check", str(disk_site.path)]) == 1
    output = capsys.readouterr().out
    for line in (
        "error: participants.tsv, row 2: unknown diagnosis 'bipolar'",
        "warning: participants.tsv, row 3: age 340 is implausible",
        "error: participants.tsv, row 4: sub-0100003 has no atlas12 time series",
        "left out: timeseries/atlas12/sub-77.tsv: its name holds no participant_id",
        "error: timeseries/atlas12/sub-0100004.tsv: looks transposed",
        "warning: timeseries/atlas12/sub-0100005.tsv: short",
        "error: timeseries/atlas12/sub-0100006.tsv: a duplicate of sub-0100002.tsv",
    ):
        assert line in output


def test_reading_imports_no_heavy_library(disk_site):
    program = (
        "import sys, pathlib; from lgmf_core.cohort.reading import read_site;"
        "read_site(pathlib.Path(sys.argv[1]));"
        "print({'torch', 'nilearn', 'sklearn', 'scipy', 'openpyxl'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", program, disk_site.path]
    assert subprocess.check_output(command, text=True).strip() == "set()"


def test_check_groups_similar_problems_and_suggests_site_file(disk_site, capsys):
    for row, scan in enumerate(disk_site.scans.values()):
        np.savetxt(disk_site.get_scan_path(row), scan.T)
    assert main(["check", str(disk_site.path)]) == 1
    output = capsys.readouterr().out
    assert output.count("looks transposed") == 1
    assert "(6 like this" in output
    assert "3 patients, 3 controls" in output
    assert "nobody has a diagnosis" not in output
    main(["check", str(disk_site.path), "--all"])
    assert capsys.readouterr().out.count("looks transposed") == 6

    disk_site.write_site_file(output.split("say this:\n\n")[1].split("\n\n")[0])
    site = disk_site.read_site()
    disk_site.assert_same_scans(site.series["atlas12"])
    assert site.repetition_time == disk_site.site.repetition_time
