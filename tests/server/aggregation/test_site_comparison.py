from dataclasses import replace

import pytest

import toy
from lgmf_core.support.errors import LgmfError
from lgmf_server.aggregation.site_comparison import compare_sites
from spatial_cohort import TEXT_ORDER, make_spatial_cohort, reorder_regions

SITES = toy.make_cohort()
SITE = SITES["site-02"]
FAULTY_SITES = SITES | {SITE.name: replace(SITE, anatomy=SITE.anatomy / 1000)}
TABLES_ONLY = {"analyses": ["participants", "effects"]}


@pytest.mark.parametrize("pooled", [False, True])
def test_faulty_site_stops_a_study_of_tables_until_it_confirms(pooled):
    with pytest.raises(LgmfError, match=r"site-02: .* 0\.00\d+ times.*confirmed: \[anatomy\]"):
        toy.run_simulation(FAULTY_SITES, pooled=pooled, **TABLES_ONLY)
    confirmed_site = replace(FAULTY_SITES[SITE.name], confirmed_checks=("anatomy",))
    outcome = toy.run_simulation(SITES | {SITE.name: confirmed_site}, pooled=pooled, **TABLES_ONLY)
    assert not outcome.failures


def test_only_the_faulty_site_stops_and_the_coordinator_names_it(tmp_path):
    study, errors = toy.make_study(), []
    with toy.open_aggregator(FAULTY_SITES, study, tmp_path / "journal") as federation:
        aggregator, plan, nodes, _ = federation
        for node in nodes.values():
            node.on_error = errors.append
        with pytest.raises(LgmfError, match=r"site-02: .*units.*run --new"):
            compare_sites(aggregator, plan)
        assert [str(error).partition(":")[0] for error in errors] == ["site-02"]
        with pytest.raises(LgmfError, match="site-02"):  # A restart replays the finding.
            compare_sites(aggregator, plan)


@pytest.mark.parametrize(
    "settings",
    [
        {"privacy__epsilon": 8},
        {"evaluation__split": "external", "evaluation__external_site": SITE.name},
    ],
)
def test_private_data_and_test_subjects_cannot_stop_a_study(settings):
    with toy.open_aggregator(FAULTY_SITES, toy.make_study(**settings)) as (aggregator, plan, *_):
        compare_sites(aggregator, plan)
        assert (aggregator.journal.get_bytes_per_site() == 0) == plan.study.private


def test_private_simulation_stops_for_region_order_before_any_analysis():
    sites, activities = make_spatial_cohort(subject_count=12), []
    sites["site-02"] = reorder_regions(sites["site-02"], TEXT_ORDER)
    study = toy.make_study(privacy__epsilon=8)
    with pytest.raises(LgmfError, match=r"site-02: .*sorted as text"):
        toy.simulator.simulate(study, toy.make_loaders(sites), on_progress=activities.append)
    assert len(activities) == 1
