from dataclasses import replace
from functools import partial

import pytest

import toy
from client.prediction.hospital import select_rows
from lgmf_client.prediction import Predictor
from lgmf_core.support.errors import LgmfError
from spatial_cohort import SWAPPED_ORDER, make_spatial_cohort, reorder_regions, swap_anatomy_sides

*STUDY_SITES, HOSPITAL = sorted(make_spatial_cohort().values(), key=len)
CASES, PATIENTS = select_rows(HOSPITAL, slice(12, None)), select_rows(HOSPITAL, slice(12))
SWAPS = {"aal": partial(reorder_regions, order=SWAPPED_ORDER), "anatomy": swap_anatomy_sides}


@pytest.fixture(scope="module")
def model():
    sites = {site.name: site for site in STUDY_SITES}
    settings = {"analyses": ["classification"], "evaluation__split": "none"}
    return toy.run_simulation(sites, model__name="linear", **settings).model


@pytest.mark.parametrize("source", SWAPS)
def test_each_swapped_patient_is_marked_and_no_other(model, source):
    predictor = Predictor(model, CASES)
    assert not any("swapped" in str(row.warnings) for row in predictor.predict(PATIENTS).patients)
    for patient in predictor.predict(SWAPS[source](PATIENTS)).patients:
        assert patient.unusual and f"swapped in {source}" in str(patient.warnings)


@pytest.mark.parametrize("source", SWAPS)
def test_swapped_cases_are_rejected_unless_confirmed(model, source):
    cases = SWAPS[source](CASES)
    with pytest.raises(LgmfError, match=f"asymmetry in {source}.*left and right are swapped"):
        Predictor(model, cases)
    assert Predictor(model, replace(cases, confirmed_checks=("hemispheres",))).site == cases.name
