import json

import numpy as np
import openpyxl
import pandas as pd
import pytest

from lgmf_core.cohort.site_data import ExclusionReason


def test_spreadsheet_export_equals_standard_table(disk_site):
    table = disk_site.read_table().rename(columns={"participant_id": "SUB_ID", "sex": "Gender"})
    table["Group"] = table.pop("diagnosis").map({"patient": "depr", "control": " HC"})
    text = table.to_csv(sep=";", index=False).replace(".", ",")
    disk_site.remove_paths("participants.tsv")
    disk_site.prepare_path("Participants.csv").write_text(
        f"Study;;\n\n{text};;;\n", encoding="utf-8-sig"
    )
    disk_site.assert_same_participants(disk_site.read_site().participants)


def test_sheet_names_give_diagnoses(disk_site):
    table = disk_site.read_table()
    disk_site.remove_paths("participants.tsv")
    with pd.ExcelWriter(disk_site.prepare_path("phenotypes.xlsx")) as workbook:
        pd.DataFrame({"Notes": ["none"]}).to_excel(workbook, sheet_name="Read me")
        for sheet, group in {"MDD": "patient", "Controls": "control"}.items():
            rows = table[table["diagnosis"] == group].drop(columns="diagnosis")
            rows.to_excel(workbook, sheet_name=sheet, index=False, startrow=2)
    disk_site.assert_same_participants(disk_site.read_site().participants)


def test_single_patients_sheet_gives_no_diagnosis_and_keeps_leading_zeros(disk_site):
    disk_site.remove_paths("participants.tsv", "anatomy")
    workbook = openpyxl.Workbook()
    workbook.active.title = "Patients"
    workbook.active.append(["ID", "Age"])
    for row, subject in enumerate(disk_site.ids, start=2):
        workbook.active.append([int(subject.removeprefix("sub-")), 30])
        workbook.active.cell(row, 1).number_format = "0000000"
    workbook.save(disk_site.prepare_path("participants.xlsx"))
    participants = disk_site.read_site().participants
    assert [f"sub-{subject}" for subject in participants.index] == disk_site.ids
    assert participants["diagnosis"].isna().all()


def test_numeric_codes_require_a_declared_mapping(disk_site):
    table = disk_site.read_table()
    table["diagnosis"] = table["diagnosis"].map({"patient": "2", "control": "1.0"})
    table["sex"] = table["sex"].map({"M": "1", "F": "0"})
    disk_site.write_table(table)
    assert "participants.tsv, row 2: unknown diagnosis" in disk_site.read_error()
    assert "more: run lgmf-client check" in disk_site.read_error()
    disk_site.write_site_file("diagnosis: {1: control, 2: Patient}\nsex: {0: female, 1: male}")
    disk_site.assert_same_participants(disk_site.read_site().participants)


def test_site_file_maps_columns_and_labels_and_excludes_subjects(disk_site):
    labels = ["FEDN", "recurrent", "HC", "bipolar", "n/a", "HC"]
    disk_site.write_table(disk_site.read_table().assign(Status=labels, education="college"))
    assert "education 'college' is not a usable number" in disk_site.read_error()
    disk_site.write_site_file(
        "columns: {diagnosis: status, education: null}\n"
        "diagnosis: {FEDN: patient, Recurrent: patient, bipolar: exclude}\n"
        f"exclude: [{disk_site.ids[5]}]"
    )
    site = disk_site.read_site()
    participants = site.participants.fillna({"diagnosis": "", "diagnosis_as_written": ""})
    assert participants["diagnosis"].tolist() == ["patient", "patient", "control", ""]
    assert participants["diagnosis_as_written"].tolist() == ["FEDN", "recurrent", "HC", ""]
    assert participants["education"].isna().all()
    assert len(site.series["atlas12"]) == len(site.anatomy) == 4


def test_missing_tokens_and_implausible_values_become_nan(disk_site):
    ages, scores = ["n/a", "-9999", "[]", "", "480", "89+"], ["12,5", "-9999", *"1234"]
    disk_site.write_table(disk_site.read_table().assign(age=ages, HAMD=scores))
    site = disk_site.read_site()
    np.testing.assert_array_equal(site.participants["age"], [np.nan] * 5 + [89])
    np.testing.assert_array_equal(
        site.participants["HAMD"].astype(float), [12.5, np.nan, 1, 2, 3, 4]
    )
    assert any("row 6: age 480 is implausible" in line for line in site.warnings)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda table: table.rename(columns={"participant_id": "who"}), "no column participant_id"),
        (lambda table: table.assign(diagnosis="unknown"), "unknown diagnosis 'unknown'"),
        (lambda table: table.assign(mean_fd="1,234"), "decimal mark or a thousands mark"),
        (lambda table: table.iloc[:0], "has no participants"),
        (
            lambda table: pd.concat([table, table[:1].assign(age="99")]),
            "row 8: sub-0100001 is a duplicate of the participant in row 2, with another age",
        ),
        (
            lambda table: table.replace({"sub-0100002": "sub-0100001_run-2"}),
            "duplicate of the participant in row 2",
        ),
        (lambda table: table.replace({"sub-0100002": ""}), "row 3: no participant_id"),
        (
            lambda table: table.rename(columns={"diagnosis": "dx"}).assign(group="HC"),
            "dx and group could each be the diagnosis",
        ),
    ],
)
def test_invalid_table_error_names_the_cause(disk_site, transform, message):
    disk_site.write_table(transform(disk_site.read_table()))
    assert message in disk_site.read_error()


@pytest.mark.parametrize(
    ("appended_bytes", "message"),
    [
        (b"sub-9\tHC\n", "row 8: 2 cells under a header of 7"),
        (b'sub-9\t"HC\n', "Close the quotation mark"),
        (b"M\xfcller\n", "Save it as UTF-8"),
        (b"\n" * 200_000, "over the limit of 200,000 rows"),
    ],
    ids=["short row", "open quote", "encoding", "too long"],
)
def test_malformed_text_error_names_the_cause(disk_site, appended_bytes, message):
    with disk_site.prepare_path("participants.tsv").open("ab") as file:
        file.write(appended_bytes)
    assert message in disk_site.read_error()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("exclude: [010]", "excludes 010, who is not in this table"),
        ("exclude: [sub-77]", "sub-77, who is not in this table"),
        ("repetition_time: 2000", "not milliseconds"),
        ("repetiton_time: 2", "did you mean 'repetition_time'"),
        ("atlases: {atlas12: {columns: 0-11}}", "counts from 1"),
        ("use_atlases: [aal]", "names the atlas aal"),
        ("columns: {age: Alter}", "no column Alter"),
    ],
)
def test_invalid_site_file_error_names_the_cause(disk_site, text, message):
    disk_site.write_site_file(text)
    assert message in disk_site.read_error()


@pytest.mark.parametrize("header", ["ScannerSerialNumber", "DeviceSerialNumber", "scanner_name"])
def test_scanner_column_is_found_by_alias(disk_site, header):
    disk_site.write_table(
        disk_site.read_table().assign(ManufacturersModelName="Trio", **{header: [1, 2] * 3})
    )
    assert disk_site.read_site().participants["scanner"].tolist() == ["1", "2"] * 3


def test_age_range_is_parsed_as_midpoint(disk_site):
    disk_site.write_table(
        disk_site.read_table().assign(age=["20-25", "30 - 34", "4 to 6", ">89", "031Y", "7"])
    )
    assert disk_site.read_site().participants["age"].tolist() == [22.5, 32, 5, 89, 31, 7]
    disk_site.write_table(disk_site.read_table().assign(age="1990-05"))
    assert "age '1990-05' is not a usable number" in disk_site.read_error()


@pytest.mark.parametrize(
    ("patient_level", "control_level"),
    [
        ("major depressive disorder", "healthy control"),
        ("Patients with depression (MDD)", {"Description": "Healthy volunteers"}),
    ],
)
def test_bids_levels_map_numeric_codes(disk_site, patient_level, control_level):
    table = disk_site.read_table()
    codes = {"patient": "2", "control": "1", "M": "F", "F": "M"}
    coded = {"group": table.pop("diagnosis").map(codes), "sex": table["sex"].map(codes)}
    disk_site.write_table(table.assign(**coded))
    levels = {"group": {"2": patient_level, "1": control_level}, "sex": {"M": "woman", "F": "male"}}
    sidecar = json.dumps({name: {"Levels": mapping} for name, mapping in levels.items()})
    disk_site.prepare_path("participants.json").write_text(sidecar)
    disk_site.assert_same_participants(disk_site.read_site().participants)
    for ambiguous_level in ("remitted depression", "no depression", "patient controls"):
        disk_site.prepare_path("participants.json").write_text(
            sidecar.replace(patient_level, ambiguous_level)
        )
        assert "unknown diagnosis '2'" in disk_site.read_error()


@pytest.mark.parametrize(
    ("id_header", "column", "first", "later"),
    [
        ("participant_id", "session", "2", "10"),
        ("participant_id", "session_id", "ses-pre", "ses-post"),
        ("record_id", "redcap_event_name", "baseline_arm_1", "month_3_arm_1"),
    ],
)
def test_visit_rows_merge_into_baseline_row(disk_site, id_header, column, first, later):
    table = disk_site.read_table().rename(columns={"participant_id": id_header})
    follow_up = table[[id_header, "diagnosis"]].assign(age="99", bdi="0", **{column: later})
    visits = pd.concat([follow_up, table.assign(**{column: first})])
    disk_site.write_table(visits)
    participants = disk_site.read_site().participants
    disk_site.assert_same_participants(participants)
    assert participants["bdi"].tolist() == table["bdi"].tolist()

    disk_site.write_site_file(f"bids: {{ses: '{later.removeprefix('ses-')}'}}")
    participants = disk_site.read_site().participants
    assert (set(participants["bdi"]), participants["sex"].notna().all()) == ({"0"}, True)
    disk_site.write_table(
        pd.concat([table.assign(**{column: first}), follow_up.assign(diagnosis="HC")])
    )
    assert "with another diagnosis" in disk_site.read_error()


def test_encoding_error_names_the_row(disk_site):
    table = disk_site.read_table().assign(medicine=["none"] * 4 + ["fluoxétine", "none"])
    table.to_csv(
        disk_site.prepare_path("participants.tsv"), sep="\t", index=False, encoding="latin-1"
    )
    assert "participants.tsv, row 6: the encoding is not UTF-8" in disk_site.read_error()


def test_public_subject_count_ignores_diagnosis_and_missing_scans(disk_site):
    disk_site.write_table(disk_site.read_table().assign(diagnosis=["bipolar", *["HC"] * 5]))
    disk_site.write_site_file("diagnosis: {bipolar: exclude}\nskip_without_scan: true")
    disk_site.get_scan_path(1).unlink()
    for _ in ("from the files", "from the cache"):
        site = disk_site.read_site()
        assert (site.public_subject_count, list(site.participants.index)) == (6, disk_site.ids[2:])
        assert site.exclusions["reason"].tolist() == [
            ExclusionReason.BY_DIAGNOSIS,
            ExclusionReason.NO_SCAN,
        ]


def test_age_and_sex_columns_are_optional(disk_site):
    disk_site.write_table(disk_site.read_table()[["participant_id", "diagnosis"]])
    participants = disk_site.read_site().participants
    assert participants[["age", "sex", "fold", "scanner"]].isna().all(axis=None)
    assert participants["diagnosis"].notna().all()
