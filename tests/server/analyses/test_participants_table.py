"""The participants table matches pooled statistics, and suppresses small cells."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_ind

import toy
from lgmf_client.enforcement import request_handler
from lgmf_client.handlers import handle_query
from lgmf_core.cohort.site_data import ExclusionReason
from lgmf_core.protocol.messages import ParticipantsQuery
from lgmf_server.analyses.participants import SUPPRESSED_NOTE
from lgmf_server.analyses.private_participants import SITE_UNAVAILABLE_REASON
from lgmf_server.simulation import simulator

SITES = toy.make_cohort(subject_count=123)
LARGEST_SITE = max(SITES, key=lambda name: len(SITES[name]))


def compute_table(sites, **changes):
    table = toy.run_simulation(sites, analyses=["participants"], **changes).tables["participants"]
    return table.set_index(["measure", "group"]).sort_index()


def override_columns(**columns):
    """Overwrite the first rows of one site's columns."""
    participants = SITES[LARGEST_SITE].participants.copy()
    for name, values in columns.items():
        participants.loc[participants.index[: len(values)], name] = values
    return SITES | {LARGEST_SITE: toy.assign_columns(SITES[LARGEST_SITE], **participants)}


def test_group_statistics_match_pooled_data():
    sites = override_columns(bdi=["-9999"] * 20 + ["12,5"])
    table = compute_table(sites, tables__columns={"BDI": [0, 63]})
    participants = pd.concat(site.participants for site in sites.values())
    participants["BDI"] = (
        participants["bdi"].str.replace(",", ".").astype(float).where(lambda bdi: bdi >= 0)
    )
    groups = dict(list(participants.groupby("diagnosis")))
    for name, group in groups.items():
        assert table.loc[("subjects", name), "n"] == len(group)
        assert table.loc[("male", name), "mean"] == pytest.approx(group["sex"].mean(), rel=1e-4)
        for column in ("age", "education", "mean_fd", "BDI"):
            expected = group[column].agg(["count", "mean", "std"]).tolist()
            assert table.loc[(column, name), ["n", "mean", "sd"]].tolist() == pytest.approx(
                expected, 1e-4
            )
    welch_test = ttest_ind(groups["patient"]["age"], groups["control"]["age"], equal_var=False)
    difference = table.loc[("age", "difference")]
    assert difference["p"] == pytest.approx(welch_test.pvalue, 0.05)
    assert [difference["low"], difference["high"]] == pytest.approx(
        welch_test.confidence_interval(), 1e-4
    )


def test_exclusions_are_counted_by_reason():
    raw_diagnoses = ["patient"] * 5 + ["bipolar"] * 6 + [None] * 7
    sites = override_columns(
        mean_fd=[3.0] * 5,
        diagnosis_as_written=raw_diagnoses,
        diagnosis=raw_diagnoses[:5] + [None] * 13,
    )
    exclusions = pd.DataFrame(
        {"reason": [ExclusionReason.NO_SCAN] * 8 + [ExclusionReason.BY_NAME] * 9}
    ).rename(index=str)
    table = compute_table(
        sites | {LARGEST_SITE: replace(sites[LARGEST_SITE], exclusions=exclusions)},
        data__max_mean_fd=2,
    )
    counts = table.loc["left out", "n"]
    assert counts[["head motion", "another diagnosis", "no diagnosis"]].tolist() == [5, 6, 7]
    assert (
        counts[[ExclusionReason.NO_SCAN, ExclusionReason.BY_NAME]].tolist() == [8, 9]
        and SITE_UNAVAILABLE_REASON not in counts
    )
    assert table.loc["subjects", "n"].sum() + counts.sum() == 123 + 17


def test_subjects_of_failed_site_are_counted_as_unavailable(monkeypatch):
    sites = toy.make_cohort(site_count=5, subject_count=100)
    failing_site = min(sites)

    def handle_or_fail(query, context):
        if isinstance(query, ParticipantsQuery) and context.dataset.site_names == [failing_site]:
            raise RuntimeError("injected failure")
        return handle_query(query, context)

    monkeypatch.setattr(simulator, "_raise_error", lambda error: None)
    monkeypatch.setattr(request_handler, "handle_query", handle_or_fail)
    assert compute_table(sites).loc[("left out", SITE_UNAVAILABLE_REASON), "n"] == len(
        sites[failing_site]
    )


def test_small_count_triggers_complementary_suppression():
    missing_diagnoses = [None] * 10
    sites = override_columns(
        mean_fd=[3.0] * 2, diagnosis=missing_diagnoses, diagnosis_as_written=missing_diagnoses
    )
    table = compute_table(sites, data__max_mean_fd=2)
    assert (table.loc["left out", "note"][["head motion", "no diagnosis"]] == SUPPRESSED_NOTE).all()
    assert table.loc["subjects", "n"].sum() == 113


def test_lone_small_count_triggers_rounding_of_group_sizes():
    table = compute_table(override_columns(mean_fd=[3.0] * 2), data__max_mean_fd=2)
    assert table.loc[("left out", "head motion"), "note"] == SUPPRESSED_NOTE
    assert (table["n"].dropna() % 10 == 0).all() and table["low"].isna().all()


def test_small_sex_and_missing_value_counts_are_suppressed():
    male_sites = {
        name: toy.assign_columns(site, sex=1.0)
        for name, site in override_columns(age=[np.nan]).items()
    }
    participants = male_sites[LARGEST_SITE].participants
    participants.loc[participants.index[0], "sex"], group = 0.0, participants["diagnosis"].iloc[0]
    table = compute_table(male_sites)
    assert table.loc[("male", group), ["n", "mean"]].isna().all()
    assert ("male", "difference") not in table.index
    assert table.loc[("age", group), ["n", "low"]].isna().all()
    assert table.loc[("age", group), "mean"] > 18
