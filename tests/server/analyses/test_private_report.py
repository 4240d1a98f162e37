"""A private report prints only what its cohort can afford, with intervals that cover the truth.

The aggregates are computed once from simulated scores, and only their noise is redrawn.
"""

from collections import defaultdict

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

import toy
from lgmf_core.protocol import messages
from lgmf_core.protocol.plan import Plan
from lgmf_core.stats.bootstrap import estimate_small_sample_auroc
from lgmf_core.stats.concordance import NoisedConcordance, compute_concordance_sums
from lgmf_core.stats.histograms import Bins
from lgmf_server.analyses import private_evaluation, private_participants, table_budget
from lgmf_server.report.page import render_report
from server.report.browser import ParsedHtml

DRAW_COUNT = 200
# The numbers of sites and subjects of three, six and all ABIDE sites.
COHORT_SIZES = [(3, 282), (6, 429), (24, 828)]
SITES = toy.make_cohort(subject_count=150, region_count=6)


@pytest.fixture(scope="module")
def base_plan():
    study = toy.make_study(privacy__epsilon=8, analyses=["participants", "classification"])
    with toy.open_aggregator(SITES, study) as (_, plan, _, _):
        return plan


def resize_plan(plan, site_count, subject_count):
    identities = plan.public_identities[:1] * site_count
    return Plan.model_construct(
        **{name: getattr(plan, name) for name in Plan.model_fields}
        | {"public_identities": identities, "subject_counts": (subject_count,)}
    )


def is_covered(interval, value):
    return interval[0] <= value <= interval[1]


@pytest.mark.parametrize(("site_count", "subject_count"), COHORT_SIZES)
def test_test_metrics_are_present_consistent_and_covered(base_plan, site_count, subject_count):
    plan, rng = resize_plan(base_plan, site_count, subject_count), np.random.default_rng(0)
    test_count, bin_count = subject_count // 5, private_evaluation.choose_bin_count(plan)
    labels, strata = np.arange(test_count) % 2.0, rng.integers(site_count, size=test_count)
    scores = rng.normal(size=test_count) + 0.8 * (labels - 0.5)
    bins = Bins(centres=norm.ppf((np.arange(bin_count) + 0.5) / bin_count))
    sums = compute_concordance_sums(scores[:, None], labels, strata)
    histogram = bins.count_scores(scores, labels)
    budget, fraction = 0.96 * plan.budget, private_evaluation.CONCORDANCE_FRACTION
    pair_std = plan.compute_total_noise_std(1, fraction * budget)
    histogram_budget = (1 - fraction) * private_evaluation.HISTOGRAM_FRACTIONS[bin_count] * budget
    histogram_std = plan.compute_total_noise_std(2**0.5, histogram_budget)
    within_site_auroc = estimate_small_sample_auroc(scores, labels, strata).value
    overall_auroc, sensitivity = roc_auc_score(labels, scores), np.mean(scores[labels == 1] > 0)

    coverage_flags = defaultdict(list)
    for _ in range(DRAW_COUNT):
        [concordance] = NoisedConcordance.from_release(rng.normal(sums, pair_std), pair_std)
        result = private_evaluation.build_private_result(
            concordance,
            rng.normal(histogram, histogram_std),
            bins,
            histogram_std,
            None,
            subject_count,
        )
        metrics = result.overall
        if interval := result.within_site_auroc_interval:
            coverage_flags["headline"].append(is_covered(interval, within_site_auroc))
        if metrics.auroc_interval:
            coverage_flags["overall"].append(is_covered(metrics.auroc_interval, overall_auroc))
            area = np.trapezoid(*np.transpose(metrics.roc_curve)[::-1])
            assert area == pytest.approx(metrics.auroc, abs=0.005)
        if interval := metrics.intervals.get("sensitivity"):
            coverage_flags["sensitivity"].append(is_covered(interval, sensitivity))
        assert all(count > subject_count for count in result.withheld.values())
        assert metrics.calibration_error is None
    assert len(coverage_flags["headline"]) >= 0.95 * DRAW_COUNT
    assert len(coverage_flags) == 3
    assert min(map(np.mean, coverage_flags.values())) >= 0.93


@pytest.mark.parametrize(("site_count", "subject_count"), COHORT_SIZES)
def test_participant_rows_are_consistent_and_covered(base_plan, site_count, subject_count):
    plan, rng = resize_plan(base_plan, site_count, subject_count), np.random.default_rng(1)
    unaffordable, size = private_participants.find_unaffordable_columns(plan), subject_count // 2
    ranges = private_participants.PRIVATE_RANGES
    query = messages.ParticipantsQuery(
        ranges={name: bounds for name, bounds in ranges.items() if name not in unaffordable}
    )
    unit_values = {"age": rng.beta(2, 13, (2, size)), "sex": 1.0 * (rng.random((2, size)) < 0.85)}
    t = np.stack([unit_values[name] for name in query.ranges])
    bernstein_sums = np.stack([(1 - t) ** 2, 2 * t * (1 - t), t**2], -1).sum(2)
    counts = np.array([size, size, *[0] * len(messages.EXCLUSION_REASONS)])
    means = {"age": 5 + 80 * unit_values["age"].mean(1), "male": unit_values["sex"].mean(1)}
    expected = {
        (measure, group): value
        for measure, (controls, patients) in (means | {"subjects": (size, size)}).items()
        for group, value in zip(
            ("control", "patient", "difference"),
            (controls, patients, patients - controls),
            strict=True,
        )
    }
    noise_std = table_budget.predict_table_noise_std(plan, "participants", query.sensitivity)

    coverage_flags, false_exclusion_count = defaultdict(list), 0
    for _ in range(DRAW_COUNT):
        sums = messages.ParticipantSums(
            subject_counts=rng.normal(query.entry_scale * counts, noise_std),
            bernstein_sums=rng.normal(query.entry_scale * bernstein_sums, noise_std),
        )
        rows = private_participants.build_private_rows(plan, query, sums, noise_std, unaffordable)
        rows = {(row["measure"], row["group"]): row for row in rows}
        for key in rows.keys() & expected.keys():
            if "low" in (row := rows[key]):
                coverage_flags[key].append(row["low"] <= expected[key] <= row["high"])
            else:
                assert row["note"].startswith("withheld: needs about")
            if key[1] == "difference":
                difference = rows[key[0], "patient"]["mean"] - rows[key[0], "control"]["mean"]
                assert row["mean"] == pytest.approx(difference, abs=1e-2)
        assert sum(row.get("n", 0) for row in rows.values()) <= subject_count
        false_exclusion_count += sum("n" in row for key, row in rows.items() if "left out" in key)
    assert false_exclusion_count <= 2
    assert len(coverage_flags["male", "patient"]) >= 0.9 * DRAW_COUNT
    assert ("age" in query.ranges) == (site_count == 24)
    assert min(map(np.mean, coverage_flags.values())) >= 0.93


@pytest.mark.parametrize("epsilon", ["off", 50])
def test_scanner_that_predicts_random_labels_earns_no_verdict_or_finding(epsilon):
    """The synthetic effect marks the scanner, and the diagnosis follows only the scanner."""
    rng, sites = np.random.default_rng(0), {}
    for name, site in toy.make_cohort(subject_count=450, region_count=6, effect_size=8).items():
        scanner_mask = (site.participants["diagnosis"] == "patient").to_numpy()
        patient_mask = rng.random(len(site)) < np.where(scanner_mask, 0.85, 0.15)
        diagnoses = np.where(patient_mask, "patient", "control")
        sites[name] = toy.assign_columns(
            site,
            scanner=np.where(scanner_mask, "a", "b"),
            diagnosis=diagnoses,
            diagnosis_as_written=diagnoses,
            age=rng.normal(40 + 10 * patient_mask, 7),
        )
    outcome = toy.run_simulation(
        sites, model__name="linear", privacy__epsilon=epsilon, analyses=["classification"]
    )
    evaluation, interpretation = outcome.evaluation, outcome.interpretation
    assert is_covered(evaluation.within_site_auroc_interval, 0.5)
    assert evaluation.standalone_aurocs["demographics"] == pytest.approx(0.84, abs=0.08)
    assert not interpretation.connections and not interpretation.regions
    text = ParsedHtml(render_report(outcome)).text
    assert text.index("The model cannot be judged") < text.index("AUROC")
    assert "Demographics alone" in text and "not shown to work" in text


def test_site_auroc_in_the_report_equals_the_one_on_its_page(tmp_path):
    sites = {
        name: toy.assign_columns(
            site, scanner=["a", "b"] * (len(site) // 2) + ["a"] * (len(site) % 2)
        )
        for name, site in toy.make_cohort(subject_count=150, region_count=6, effect_size=1).items()
    }
    changes = {"evaluation__split": "cv", "evaluation__folds": 2, "analyses": ["classification"]}
    outcome = toy.run_simulation(sites, tmp_path, model__name="linear", **changes)
    assert outcome.evaluation.site_results
    for name, result in outcome.evaluation.site_results.items():
        page = ParsedHtml((tmp_path / "sites" / name / "site.html").read_text(encoding="utf-8"))
        assert f"Personalised model {result.auroc:.2f}" in page.text
