from dataclasses import replace

import numpy as np
import pytest

import toy
from lgmf_core.support.errors import LgmfError


@pytest.fixture(scope="module")
def sites():
    return toy.make_cohort(subject_count=60, region_count=16)


def copy_scan(sites, *, as_matrix=False):
    """Replace the last site's first scan with the first site's, less three volumes if a series."""
    source, *_, target = sites.values()
    [(atlas, scans)] = target.series.items()
    scans = [source.series[atlas][0][0 if as_matrix else 3 :], *scans[1:]]
    if as_matrix:
        scans = [np.corrcoef(scan.T).round(3).astype(np.float32) for scan in scans]
    target = replace(target, series={atlas: scans}, connectivity_only=(atlas,) * as_matrix)
    return sites | {target.name: target}


@pytest.mark.parametrize("as_matrix", [False, True])
def test_federation_finds_one_shared_scan_and_names_it_only_at_the_sites(sites, as_matrix, caplog):
    source, _, target = sites.values()
    with (
        pytest.raises(LgmfError, match=rf"\(1 at {source.name}, 1 at {target.name}\)") as error,
        toy.open_aggregator(copy_scan(sites, as_matrix=as_matrix), toy.make_study()),
    ):
        pytest.fail("The plan was negotiated.")
    for site in (source, target):
        assert f"the scans of {site.participants.index[0]}. " in caplog.text
        assert site.participants.index[0] not in str(error.value)


def test_shared_scan_without_a_label_is_allowed(sites):
    *_, target = (cohort := copy_scan(sites)).values()
    diagnoses = [None, *target.participants["diagnosis"][1:]]
    cohort[target.name] = toy.assign_columns(target, diagnosis=diagnoses)
    with toy.open_aggregator(cohort, toy.make_study()) as (_, plan, _, _):
        assert plan.is_validated


@pytest.mark.parametrize(("epsilon", "pooled"), [("off", True), (8, False)])
def test_simulation_refuses_a_shared_scan(sites, epsilon, pooled):
    source, _, target = (f"{name}/{site.participants.index[0]}" for name, site in sites.items())
    with pytest.raises(LgmfError, match=f"1 pair of subjects.*: {source} = {target}\\."):
        toy.run_simulation(copy_scan(sites), pooled=pooled, privacy__epsilon=epsilon)
