from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest

import toy
from lgmf_core.features.layout import Layout
from lgmf_core.features.site_findings import DESCRIPTIONS, FindingKind
from lgmf_core.features.site_profile import SiteComparison
from lgmf_core.features.subjects import extract_features
from lgmf_core.regions.atlas import Atlas
from spatial_cohort import (
    ANATOMY,
    SWAPPED_ORDER,
    TEXT_ORDER,
    make_spatial_cohort,
    reorder_regions,
    replace_with_noise,
    swap_anatomy_sides,
)

SITES = {
    name: toy.assign_columns(site, age=8.0 + np.arange(len(site)) % 2)
    for name, site in make_spatial_cohort(site_count=4, subject_count=120).items()
}
TARGET = max(SITES.values(), key=len)
STUDY = toy.make_study(model__name="linear")
LAYOUT = Layout(
    sites=tuple(SITES),
    atlases={"aal": Atlas(region_count=116)},
    anatomy=tuple(ANATOMY),
    has_regional_features=True,
)


def invert_labels(site):
    inverted = site.participants["diagnosis"].map({"patient": "control", "control": "patient"})
    return toy.assign_columns(site, diagnosis=inverted)


def build_comparison(site, confirmed_checks=()):
    subjects = extract_features(site, STUDY, LAYOUT, site.name)
    return SiteComparison(site.name, subjects, STUDY, LAYOUT, confirmed_checks)


@cache
def build_other_comparisons():
    return [build_comparison(site) for site in SITES.values() if site is not TARGET]


def list_findings(site, confirmed_checks=()):
    """Return all sites' findings with `site` in place of `TARGET`, the reported one first."""
    comparisons = [build_comparison(site, confirmed_checks), *build_other_comparisons()]
    profiles = [comparison.build_profile() for comparison in comparisons]
    total = {name: sum(profile[name] for profile in profiles) for name in profiles[0]}
    findings = [
        item for each in comparisons for item in each.list_findings(total, is_in_total=True)
    ]
    return sorted(findings, key=lambda finding: (finding.kind, -abs(finding.score)))


@pytest.mark.parametrize(
    ("corrupt", "kind"),
    [
        (replace_with_noise, FindingKind.NO_SIGNAL),
        (partial(reorder_regions, order=TEXT_ORDER), FindingKind.REGION_ORDER),
        (swap_anatomy_sides, FindingKind.HEMISPHERES),
        (lambda site: replace(site, anatomy=site.anatomy / 1000), FindingKind.ANATOMY_UNITS),
        (
            lambda site: replace(site, anatomy=site.anatomy * np.r_[10, np.ones(59)]),
            FindingKind.ANATOMY_UNITS,
        ),
        (
            lambda site: toy.assign_columns(site, age=11 * site.participants["age"]),
            FindingKind.AGE_UNITS,
        ),
        (invert_labels, FindingKind.INVERTED_LABELS),
    ],
)
def test_fault_is_attributed_to_its_site_until_confirmed(corrupt, kind):
    site = corrupt(TARGET)
    finding = list_findings(site)[0]
    assert (finding.site, finding.kind) == (TARGET.name, kind)
    assert not list_findings(site, confirmed_checks=[DESCRIPTIONS[kind][0]])


def test_swapped_scans_are_found():
    findings = list_findings(reorder_regions(TARGET, SWAPPED_ORDER))
    assert (TARGET.name, FindingKind.HEMISPHERES) in [(item.site, item.kind) for item in findings]


def test_correct_sites_shuffled_labels_and_scanner_effects_give_no_finding():
    shuffled = np.random.default_rng(0).permutation(TARGET.participants["diagnosis"].to_numpy())
    assert not list_findings(TARGET)
    assert not list_findings(toy.assign_columns(TARGET, diagnosis=shuffled))
    assert not list_findings(replace(TARGET, anatomy=1.5 * TARGET.anatomy))


def test_effect_that_reverses_with_age_is_not_inverted_labels():
    assert not list_findings(toy.assign_columns(invert_labels(TARGET), age=40.0))


@pytest.mark.parametrize("subject_count", [0, 1, 4])
def test_group_below_smallest_group_has_an_empty_profile(subject_count):
    subjects = extract_features(TARGET, STUDY, LAYOUT, TARGET.name)
    subjects = subjects.select_rows(np.arange(len(subjects)) < subject_count)
    comparison = SiteComparison(TARGET.name, subjects, STUDY, LAYOUT, ())
    assert not any(values.any() for values in comparison.build_profile().values())
    assert not comparison.list_findings(build_comparison(TARGET).build_profile(), is_in_total=False)
