from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from lgmf_core.cohort.synthetic import create_synthetic_sites
from lgmf_core.study import Study
from lgmf_server.simulation.simulator import simulate

VALUES = np.array([4100.5, 4200, 3900, 4350, 4010, 3800])


@pytest.fixture
def write_anatomy(disk_site):
    disk_site.remove_paths("anatomy")
    disk_site.write_site_file("features: [volume, area]")

    def write_table(name, id_header, columns, rows=slice(None), ids=disk_site.ids):
        table = pd.DataFrame(columns, index=pd.Index(ids, name=id_header)).iloc[rows]
        table.to_csv(disk_site.prepare_path(f"anatomy/{name}"), sep="," if ".csv" in name else "\t")

    return write_table


def test_freesurfer_feature_names_come_from_header_not_file_name(disk_site, write_anatomy):
    write_anatomy("a.txt", "Measure:volume", {"Left-Amygdala": VALUES}, rows=slice(None, None, -1))
    write_anatomy("b.txt", "Measure:mean", {"Left-Amygdala": VALUES / 50})
    write_anatomy("c.tsv", "lh.aparc.area", {"lh_cuneus_area": VALUES + 1, "eTIV": VALUES * 400})
    write_anatomy(
        "d.tsv", "lh.aparc.DKTatlas.area", {"lh_cuneus_area": VALUES + 2, "eTIV": VALUES * 400}
    )
    expected = {
        "Left-Amygdala": VALUES,
        "Left-Amygdala_mean": VALUES / 50,
        "lh_cuneus_area": VALUES + 1,
        "eTIV": VALUES * 400,
        "aparc.DKTatlas_lh_cuneus_area": VALUES + 2,
    }
    anatomy = disk_site.read_site().anatomy
    assert list(anatomy) == list(expected)
    np.testing.assert_allclose(anatomy.T, list(expected.values()), rtol=1e-6)


def test_pyradiomics_diagnostics_are_dropped_and_tissue_is_prefixed(disk_site, write_anatomy):
    paths = [f"/data/{subject}/anat/map.nii.gz" for subject in disk_site.ids]
    for name, values in {"grey_matter.csv": VALUES, "features_WM.csv": VALUES + 1}.items():
        columns = {"Mask": "mask.nii", "diagnostics_Mask-original_VoxelNum": 9}
        write_anatomy(name, "Image", columns | {"original_glcm_Contrast": values}, ids=paths)
    anatomy = disk_site.read_site().anatomy
    assert set(anatomy) == {"gm_original_glcm_Contrast", "wm_original_glcm_Contrast"}
    np.testing.assert_array_equal(anatomy["gm_original_glcm_Contrast"], VALUES)


def test_batches_are_concatenated_and_conflicting_columns_are_prefixed(disk_site, write_anatomy):
    write_anatomy("first.tsv", "id", {"volume": VALUES}, rows=slice(3))
    write_anatomy("second.tsv", "id", {"volume": VALUES}, rows=slice(3, 5))
    site = disk_site.read_site()
    np.testing.assert_array_equal(site.anatomy["volume"], [*VALUES[:5], np.nan])
    assert any(f"{disk_site.ids[5]} has no anatomy" in line for line in site.warnings)
    write_anatomy("second.tsv", "id", {"volume": VALUES * 2})
    assert list(disk_site.read_site().anatomy) == ["table1:volume", "table2:volume"]


def test_single_subject_file_name_never_prefixes_a_column(disk_site, write_anatomy):
    for row, participant in enumerate(disk_site.ids):
        write_anatomy(f"{participant}.csv", "id", {"volume": VALUES}, rows=slice(row, row + 1))
    write_anatomy("rerun.csv", "id", {"volume": VALUES * 2}, rows=slice(2, 3))
    assert "other values for the same participant" in disk_site.read_error()


def test_spelling_variants_merge_into_one_feature(disk_site, write_anatomy):
    write_anatomy("first.tsv", "id", {"eTIV": VALUES}, rows=slice(3))
    write_anatomy("second.tsv", "id", {" etiv ": VALUES}, rows=slice(3, 6))
    assert disk_site.read_site().anatomy.to_dict("list") == {"eTIV": VALUES.tolist()}
    write_anatomy("second.tsv", "id", {"area": VALUES, "Area": VALUES + 1})
    assert "repeats the column Area" in disk_site.read_error()


def test_feature_name_case_and_whitespace_do_not_change_the_model():
    loaders = create_synthetic_sites(
        site_count=3, subject_count=60, region_count=12, anatomy_feature_count=4
    )
    name, site = max(loaders), loaders[max(loaders)]()
    respelled = replace(
        site, anatomy=site.anatomy.rename(columns=lambda column: f" {column.upper()} ")
    )
    study = Study().changed({"model.name": "linear", "evaluation.split": "none"})
    expected = simulate(study, loaders).model
    actual = simulate(study, loaders | {name: lambda: respelled}).model
    assert actual.layout.anatomy == tuple(sorted(site.anatomy))
    np.testing.assert_array_equal(actual.linear_model.weights, expected.linear_model.weights)


def test_decimal_points_are_parsed_despite_declared_decimal_comma(disk_site, write_anatomy):
    thickness = [2.623, 2.61, 2.587, 2.702, 2.555, 2.649]
    write_anatomy("a.tsv", "id", {"thickness": thickness})
    disk_site.write_site_file("decimal: ','\nfeatures: [thickness]")
    np.testing.assert_allclose(disk_site.read_site().anatomy["thickness"], thickness, rtol=1e-6)


def test_diagnosis_column_is_not_a_feature(disk_site, write_anatomy):
    write_anatomy("a.csv", "ID", {"Group": [1, 2] * 3, "Rater": "first", "volume": VALUES})
    site = disk_site.read_site()
    assert list(site.anatomy) == ["volume"]
    assert any("not used as features: Group, Rater" in line for line in site.warnings)


def test_failed_measurement_is_reported_and_unchanged(disk_site, write_anatomy):
    write_anatomy("a.tsv", "id", {"volume": [*VALUES[:5], 3]})
    site = disk_site.read_site()
    (warning,) = site.warnings
    assert f"{disk_site.ids[5]}'s anatomy looks failed, with volume near zero" in warning
    assert site.anatomy["volume"].iloc[5] == 3


def test_invalid_table_error_names_the_cause(disk_site, write_anatomy):
    write_anatomy("a.tsv", "id", {"volume": [*VALUES[:5], "failed"]})
    assert "a.tsv, row 7: volume 'failed' is not a usable number" in disk_site.read_error()
    write_anatomy("a.tsv", "id", {"volume": VALUES}, rows=[0, 1, 0])
    assert f"row 4: a second row for {disk_site.ids[0]}" in disk_site.read_error()
    write_anatomy("a.tsv", "id", {"volume": VALUES}, ids=list("abcdef"))
    assert "none of its identifiers" in disk_site.read_error()


@pytest.mark.parametrize(
    "measure",
    [
        *("Left-Hippocampus", "X3rd.Ventricle", "left hippocampus", "lh_G&S_cingul-Ant_meancurv"),
        *("BrainSegVolNotVent", "wm-lh-insula", "Right-CA1-head", "Lhippo", "R_insula_thickavg"),
        *("L_Hipp", "TIV", "original_shape_Sphericity", "wm_log-sigma-2-mm_histogram_mode"),
    ],
)
def test_only_measures_of_known_tools_become_features(disk_site, write_anatomy, measure, caplog):
    clinical = ["HAMD17", "Outcome", "Recur", "AD", "Left-handed", "WM", "original_BDI", "L_score"]
    write_anatomy("a.csv", "SubjID", dict.fromkeys(clinical, VALUES) | {measure: VALUES})
    assert list(disk_site.read_site().anatomy) == [measure]
    assert f"not used as features: {', '.join(clinical)}" in caplog.text


def test_feature_patterns_never_select_the_diagnosis(disk_site, write_anatomy):
    write_anatomy(
        "a.csv", "id", {"lesion [ml]": VALUES, "dti_1": VALUES, "dx": VALUES, "BDI": VALUES}
    )
    disk_site.write_site_file("features: ['Lesion [ml]', d*]")
    assert list(disk_site.read_site().anatomy) == ["lesion [ml]", "dti_1"]


def test_feature_names_do_not_depend_on_one_subject(disk_site, write_anatomy):
    for row, subject in enumerate(disk_site.ids):
        columns = {"Lhippo": VALUES, "ICV": VALUES}
        outlier_columns = {"icv": VALUES, "LHIPPO": VALUES, "lh_smith_area": VALUES}
        write_anatomy(
            f"{subject}.csv", "id", columns if row else outlier_columns, rows=slice(row, row + 1)
        )
    assert list(disk_site.read_site().anatomy) == ["Lhippo", "ICV"]
    disk_site.remove_paths("anatomy")
    write_anatomy("a.csv", "id", {"ICV": VALUES})
    write_anatomy("b.csv", "id", {"ICV": [*VALUES[:5], 5000]})
    assert (
        f"other values for the same participant, such as {disk_site.ids[5]}'s"
        in disk_site.read_error()
    )


@pytest.mark.parametrize("name", ["aseg.vol.table", "aseg.stats", "volumes"])
def test_table_is_read_with_any_suffix_and_skipped_files_are_reported(
    disk_site, write_anatomy, name
):
    write_anatomy(name, "Measure:volume", {"Left-Caudate": VALUES})
    disk_site.prepare_path("anatomy/old.xls").write_bytes(b"\xd0\xcf\x11\xe0")
    site = disk_site.read_site()
    assert site.anatomy.to_dict("list") == {"Left-Caudate": VALUES.tolist()}
    assert any("old.xls: not read as a table" in line for line in site.warnings)


@pytest.mark.parametrize(
    ("id_header", "first_number"), [("Measure:volume", 0), ("lh.aparc.area", 0), ("ID", 0), ("", 1)]
)
def test_row_numbers_are_rejected_as_identifiers(disk_site, write_anatomy, id_header, first_number):
    disk_site.write_table(disk_site.read_table().assign(participant_id=range(1, 7)))
    for row in range(6):
        disk_site.get_scan_path(row).rename(disk_site.get_scan_path(row).with_stem(str(row + 1)))
    write_anatomy(
        "aseg.tsv", id_header, {"eTIV": VALUES}, ids=range(first_number, first_number + 6)
    )
    assert "aseg.tsv: holds the row numbers" in disk_site.read_error()
    assert "--subjects" in disk_site.read_error()
    write_anatomy("aseg.tsv", "Measure:volume", {"eTIV": VALUES}, ids=range(1, 7))
    np.testing.assert_array_equal(disk_site.read_site().anatomy["eTIV"], VALUES)


def test_enigma_failure_marker_is_a_missing_value(disk_site, write_anatomy):
    write_anatomy("LandRvolumes.csv", "SubjID", {"Lhippo": [*VALUES[:4], "x", "X"]})
    np.testing.assert_array_equal(
        disk_site.read_site().anatomy["Lhippo"], [*VALUES[:4], np.nan, np.nan]
    )


def test_legacy_freesurfer_names_map_to_current_names(disk_site, write_anatomy):
    legacy_names = ["Left-Thalamus-Proper", "lhCorticalWhiteMatterVol", "IntraCranialVol"]
    current_names = ["Left-Thalamus", "lhCerebralWhiteMatterVol", "EstimatedTotalIntraCranialVol"]
    write_anatomy(
        "aseg.tsv", "Measure:volume", {"Left-Thalamus": 0} | dict.fromkeys(legacy_names, VALUES)
    )
    site = disk_site.read_site()
    assert site.anatomy.to_dict("list") == dict.fromkeys(current_names, VALUES.tolist())
    np.testing.assert_array_equal(
        site.select_anatomy(legacy_names), site.anatomy
    )  # For older models.


@pytest.mark.parametrize("feature", ["Lhippo", "volume", "original_glcm_Contrast"])
def test_extreme_value_raises_or_warns(disk_site, write_anatomy, feature, caplog):
    write_anatomy("a.csv", "id", {feature: [*VALUES[:5], -1e15]})
    assert f"{disk_site.ids[5]}'s {feature} is -1e+15" in disk_site.read_error()
    write_anatomy("a.csv", "id", {feature: [*VALUES[:5], 1e5]})
    disk_site.read_site()
    assert f"{disk_site.ids[5]}'s anatomy looks failed" in caplog.text


def test_extreme_value_is_rejected_for_a_single_subject(disk_site, write_anatomy):
    write_anatomy("a.csv", "id", {"Lhippo": [1e15] * 6})
    disk_site.write_site_file(f"exclude: {disk_site.ids[1:]}")
    assert "Lhippo is 1e+15" in disk_site.read_error()
