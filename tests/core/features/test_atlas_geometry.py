from dataclasses import replace

import numpy as np
import pytest

import toy
from client.prediction.hospital import convert_to_connectivity
from lgmf_client.cli import main as client_main
from lgmf_core.cohort.writing import write_site
from lgmf_core.features.atlas_geometry import check_atlas_geometry, list_geometry_problems
from lgmf_core.support.errors import LgmfError
from spatial_cohort import (
    REGIONS,
    TEXT_ORDER,
    make_spatial_cohort,
    reorder_regions,
    replace_with_noise,
)

[SITE] = make_spatial_cohort(site_count=1, subject_count=8).values()


@pytest.mark.parametrize(
    ("order", "cause"),
    [
        (TEXT_ORDER, "sorted as text"),
        (np.argsort([region.name for region in REGIONS]), "sorted by name"),
        (np.r_[0:116:2, 1:116:2], "grouped by hemisphere"),
        (np.roll(np.arange(116), 1), "shifted by 1"),
        (np.random.default_rng(0).permutation(116), "correlates with proximity"),
    ],
)
@pytest.mark.parametrize("convert", [lambda site: site, convert_to_connectivity])
def test_wrong_region_order_is_rejected_with_its_cause(order, cause, convert):
    check_atlas_geometry(convert(SITE))
    with pytest.raises(LgmfError, match=f"region order.*{cause}"):
        check_atlas_geometry(convert(reorder_regions(SITE, order)))


def test_any_order_is_accepted_if_a_header_or_label_table_declares_it():
    site, regions = reorder_regions(SITE, TEXT_ORDER), [REGIONS[index] for index in TEXT_ORDER]
    header = tuple(region.name for region in regions)
    assert not list_geometry_problems(replace(site, regions={"aal": header}))
    assert not list_geometry_problems(site, {"aal": tuple(regions)})


def test_simulated_data_without_geometry_is_accepted():
    [factor_site] = toy.make_cohort(site_count=1, subject_count=8, region_count=116).values()
    assert not list_geometry_problems(factor_site)
    assert not list_geometry_problems(replace_with_noise(SITE))


def test_check_fails_until_site_yaml_confirms_the_order(tmp_path, capsys):
    write_site(reorder_regions(SITE, TEXT_ORDER), tmp_path / "site")
    assert client_main(["check", str(tmp_path / "site")]) == 1
    assert "sorted as text" in capsys.readouterr().out
    (tmp_path / "site/site.yaml").write_text("confirmed: [connectivity]")
    assert client_main(["check", str(tmp_path / "site")]) == 0
