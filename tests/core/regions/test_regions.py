import pytest

from lgmf_core.features.layout import Layout
from lgmf_core.regions.atlas import YEO_NETWORK_ALIASES, Atlas
from lgmf_core.regions.naming import (
    get_atlas_citations,
    group_anatomy_features,
    load_bundled_regions,
    resolve_regions,
)
from lgmf_core.study import Study
from lgmf_core.support.errors import LgmfError


def resolve_names(atlas, region_count, headers=(), tables=None):
    atlases = {atlas: Atlas(region_count=region_count, region_names=headers)}
    layout = Layout(sites=(), atlases=atlases, anatomy=(), has_regional_features=False)
    return [region.name for region in resolve_regions(layout.atlases, tables or {})[atlas]]


def read_study_with_labels(table, directory):
    (directory / "labels.csv").write_text(table)
    (directory / "study.yaml").write_text("regions: {mine: labels.csv}")
    return Study.read(directory / "study.yaml")


def test_aal_positions_match_hemisphere_suffixes():
    lateral_regions = [
        region for region in load_bundled_regions("aal") if region.name[-2:] in ("_L", "_R")
    ]
    assert (len(load_bundled_regions("aal")), len(lateral_regions)) == (116, 108)
    assert all((region.position[0] < 0) == region.name.endswith("_L") for region in lateral_regions)


def test_aal_is_matched_only_by_region_count_or_codes():
    assert resolve_names("aal", 116)[0] == "Precentral_L"
    assert resolve_names("AAL", 116, tuple(map(str, range(116))))[-1] == "Vermis_10"
    assert resolve_names("aal", 2, ("9170", "2001")) == ["Vermis_10", "Precentral_L"]
    assert resolve_names("aal3", 166)[0] == "aal3 1"
    assert resolve_names("other", 116)[0] == "other 1"
    assert resolve_names("aal", 116, tuple(f"r{number}" for number in range(116)))[0] == "r0"


@pytest.mark.parametrize("region_count", [100, 400])
def test_schaefer_is_matched_only_if_its_order_is_known(region_count):
    table = load_bundled_regions(f"schaefer{region_count}")
    assert all((region.position[0] < 0) == ("_LH_" in region.name) for region in table)
    expected_names = [region.name for region in table]
    assert (
        resolve_names(f"schaefer20187networks{region_count}parcels", region_count) == expected_names
    )
    assert resolve_names("mine", region_count, tuple(expected_names[::-1])) == expected_names[::-1]
    assert (
        resolve_names(
            "mine", region_count, tuple(name.removeprefix("7Networks_") for name in expected_names)
        )
        == expected_names
    )
    for ambiguous_name in (
        f"schaefer{region_count}",
        f"schaefer201817networks{region_count}parcels",
    ):
        assert resolve_names(ambiguous_name, region_count)[0] == f"{ambiguous_name} 1"
    assert "Schaefer et al. 2018" in get_atlas_citations({"mine": table})


def test_networks_are_normalised_to_yeo_names(tmp_path):
    networks = {region.name: region.network for region in load_bundled_regions("aal")}
    assert (networks["Precentral_L"], networks["Vermis_10"]) == ("somatomotor", None)
    assert {region.network for region in load_bundled_regions("schaefer100")} == set(
        YEO_NETWORK_ALIASES
    )
    study = read_study_with_labels(
        "name,Network\na,DMN\nb,Dorsal Attention\nc,pons\nd,\n", tmp_path
    )
    actual = [region.network for region in study.regions["mine"]]
    assert actual == ["default", "dorsal_attention", None, None]
    assert set(study.regions["mine"][2].model_dump()) == {"name", "code", "position"}


def test_label_table_rows_are_embedded_in_the_study(tmp_path):
    study = read_study_with_labels("Index,Name,x,y,z\n7,Insula,-35,5,5\n3,Pons,,,\n", tmp_path)
    assert [region.position for region in study.regions["mine"]] == [(-35, 5, 5), None]
    assert resolve_names("mine", 2, ("3", "7"), study.regions) == ["Pons", "Insula"]
    (tmp_path / "labels.csv").unlink()
    (tmp_path / "again.yaml").write_text(study.to_yaml())
    assert Study.read(tmp_path / "again.yaml") == study


def test_label_table_accepts_aliases_and_decimal_commas(tmp_path):
    table = "ROI Label;ROI Name;R;A;S\n1.0;Insula;−35,5;5;5\n2.0;Pons;n/a;n/a;n/a\n"
    actual = [
        (region.code, region.name, region.position)
        for region in read_study_with_labels(table, tmp_path).regions["mine"]
    ]
    assert actual == [("1", "Insula", (-35.5, 5, 5)), ("2", "Pons", None)]


def test_received_study_cannot_reference_a_file(tmp_path):
    read_study_with_labels("name\nInsula\n", tmp_path)
    with pytest.raises(ValueError, match="regions"):
        Study.model_validate({"regions": {"mine": str(tmp_path / "labels.csv")}})


@pytest.mark.parametrize(
    ("table", "atlas", "message"),
    [
        ("a,b\n1,2\n", "mine", "`name` column"),
        ("name,x,y,z\nInsula,left,5,5\n", "mine", "row 2"),
        ("name\nInsula\n", "mine", "has 1 rows, but its time series have 2"),
        ("name\nInsula\nPons\n", "other", "label table for 'mine'"),
    ],
)
def test_invalid_label_table_error_names_the_cause(table, atlas, message, tmp_path):
    with pytest.raises(LgmfError, match=message):
        resolve_names(atlas, 2, tables=read_study_with_labels(table, tmp_path).regions)


def test_radiomic_features_are_grouped_by_measure():
    features = ["gm_original_glcm_contrast", "lh_area", "wm_wavelet-HHL_glcm_contrast"]
    assert group_anatomy_features(features) == {"glcm_contrast": [0, 2], "lh_area": [1]}
