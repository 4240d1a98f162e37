import numpy as np

import toy
from lgmf_server.report.page import render_report
from lgmf_server.simulation.permutations import add_permutation_test, shuffle_labels

SITES = toy.make_cohort(subject_count=150)


def run_with_permutation_test(**changes):
    outcome = toy.run_simulation(
        SITES, model__name="linear", analyses=["classification"], **changes
    )
    return add_permutation_test(outcome, toy.make_loaders(SITES))


def test_real_auroc_exceeds_every_permuted_auroc():
    outcome = run_with_permutation_test(evaluation__permutations=4)
    real_auroc, *permuted_aurocs = outcome.tables["permutations"]["auroc"]
    assert real_auroc == outcome.evaluation.within_site_auroc and len(set(permuted_aurocs)) > 2
    assert 0.3 < np.mean(permuted_aurocs) < 0.7 and outcome.metrics()["permutation_p"] == 1 / 5
    assert "p = 0.200, from 4 runs" in render_report(outcome)


def test_failed_permutation_test_keeps_the_model():
    outcome = run_with_permutation_test(evaluation__permutations=4, evaluation__split="none")
    assert "Choose a split" in outcome.failures["the permutation test"] and outcome.model


def test_labels_are_permuted_within_scanner_among_included_subjects():
    site = max(SITES.values(), key=len)
    rows = np.arange(len(site))
    site = toy.assign_columns(
        site,
        scanner=np.where(rows % 3, "a", "b"),
        mean_fd=np.where(rows < 9, 5.0, 0.1),
        diagnosis=site.participants["diagnosis"].where(rows % 7 > 0),
    )
    before = site.participants
    after = shuffle_labels(
        lambda: site, toy.make_study(data__max_mean_fd=1), site.name, 1
    ).participants
    changed_mask = before["diagnosis"].fillna("") != after["diagnosis"].fillna("")
    assert changed_mask.sum() > 5 and not changed_mask[(rows < 9) | (rows % 7 == 0)].any()
    assert after.value_counts(["scanner", "diagnosis"]).to_dict() == (
        before.value_counts(["scanner", "diagnosis"]).to_dict()
    )
    assert after["age"].equals(before["age"])
