import numpy as np
import pandas as pd

from lgmf_core.cohort.reading import find_sites
from lgmf_core.cohort.synthetic import create_synthetic_sites, get_planted_connections
from lgmf_server.cli import main


def test_default_cohort_matches_the_papers_dimensions():
    sites = [load() for load in create_synthetic_sites(region_count=4).values()]
    participants = pd.concat(site.participants for site in sites)
    assert len(sites) == 24
    assert participants.index.is_unique
    assert participants["diagnosis"].value_counts().to_dict() == {"patient": 1260, "control": 1182}
    assert min(map(len, sites)) < 30 < 400 < max(map(len, sites))
    assert len(set(sites[0].anatomy.columns)) == 2418
    assert len({len(site.series["atlas4"][0]) for site in sites}) > 10


def test_effect_changes_only_planted_connections_of_patients():
    def compute_correlations(effect):
        (load,) = create_synthetic_sites(
            site_count=1, subject_count=200, region_count=40, anatomy_feature_count=0, effect=effect
        ).values()
        site = load()
        matrices = np.array([np.corrcoef(scan.T) for scan in site.series["atlas40"]])
        return matrices, (site.participants["diagnosis"] == "patient").to_numpy()

    (null, patient_mask), (planted, _) = compute_correlations(0), compute_correlations(3)
    np.testing.assert_array_equal(null[~patient_mask], planted[~patient_mask])
    change = np.triu((planted - null)[patient_mask].mean(axis=0))
    edges = get_planted_connections(region_count=40)
    assert [tuple(edge) for edge in np.argwhere(np.abs(change) > 0.02)] == edges
    assert [np.sign(change[edge]) for edge in edges] == [1, -1] * 8


def test_site_depends_on_seed_and_not_on_load_order():
    def load_last_scan(seed, load_others):
        *others, last = create_synthetic_sites(
            seed=seed, site_count=3, subject_count=30, region_count=6
        ).values()
        for load in others * load_others:
            load()
        return last().series["atlas6"][0]

    np.testing.assert_array_equal(load_last_scan(1, False), load_last_scan(1, True))
    assert not np.array_equal(load_last_scan(1, False), load_last_scan(2, False))


def test_synthesise_output_round_trips_and_is_never_overwritten(tmp_path, capsys):
    command = ["synthesise", str(tmp_path / "cohort"), "--sites", "2", "--subjects", "6"]
    assert main(command) == 0
    expected_loaders = create_synthetic_sites(site_count=2, subject_count=6)
    for name, load in find_sites(tmp_path / "cohort").items():
        actual, expected = load(), expected_loaders.pop(name)()
        assert (actual.synthetic, actual.repetition_time) == (True, expected.repetition_time)
        pd.testing.assert_frame_equal(actual.participants, expected.participants, check_like=True)
        pd.testing.assert_frame_equal(actual.anatomy, expected.anatomy)
        np.testing.assert_allclose(actual.series["aal"], expected.series["aal"], atol=1e-3)
    assert not expected_loaders
    assert main(command) == 1
    assert "already in use" in capsys.readouterr().err
