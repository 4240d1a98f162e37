"""Vary one record over extreme values, and measure the change in the tables' private releases."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toy
from lgmf_client.dataset import LocalDataset
from lgmf_client.handlers import handle_query
from lgmf_client.handlers.context import QueryContext
from lgmf_core.protocol.envelope import ReplySchema
from lgmf_core.protocol.messages import DEMOGRAPHIC_COLUMNS, MatchedPairsQuery, ParticipantsQuery
from lgmf_core.protocol.plan import StageConfig
from lgmf_core.protocol.query_validation import validate_query
from lgmf_core.regions.atlas import YEO_NETWORK_ALIASES
from lgmf_core.stats.matched_pairs import compute_pair_sums

SITES = toy.make_cohort(subject_count=36, region_count=6)
SITE = toy.assign_columns(min(SITES.values(), key=len), age=30.0, sex=1.0, mean_fd=0.1)
DEFAULT_RANGES = dict.fromkeys([*DEMOGRAPHIC_COLUMNS, "bdi"], (0.0, 1.0))
QUERIES = [
    MatchedPairsQuery(atlas="atlas6"),
    ParticipantsQuery(ranges=DEFAULT_RANGES | {"age": (30, 31), "bdi": (0, 63)}),
    ParticipantsQuery(ranges=dict.fromkeys(DEFAULT_RANGES, (-1e300, 1e300))),
    ParticipantsQuery(ranges=dict.fromkeys(DEFAULT_RANGES, (0, 5e-324))),
]
DIAGNOSES = [("patient", "patient"), ("control", "control"), (None, "bipolar"), (None, None)]
COVARIATES = [
    {},
    {"age": 110, "sex": 0, "education": 30, "mean_fd": 1, "bdi": "63", "scanner": "new"},
    {"age": np.nan, "sex": np.nan, "education": np.nan, "mean_fd": np.nan, "bdi": "inf"},
    {"age": 1, "mean_fd": 20, "bdi": "severe"},
]


@pytest.fixture(scope="module")
def stage_config():
    networks = list(YEO_NETWORK_ALIASES)
    regions = [{"name": str(index), "network": networks[index % 2]} for index in range(6)]
    study = toy.make_study(
        analyses=["participants", "effects"],
        privacy__epsilon=8,
        regions={"atlas6": regions},
        tables__columns={"bdi": [0, 63]},
        data__max_mean_fd=2,
    )
    with toy.open_aggregator(SITES, study) as (_, plan, _, _):
        return StageConfig(plan=plan)


def compute_replies(site, stage_config):
    context = QueryContext(stage_config, LocalDataset({site.name: lambda: site}), np.inf)
    return [ReplySchema.flatten_reply(handle_query(query, context))[1] for query in QUERIES]


def measure_addition_change(values, labels):
    """Return the L2 change in one stratum's pair sums from adding the last subject."""
    strata = np.zeros(len(labels), dtype=int)
    before, after = (
        ReplySchema.flatten_reply(compute_pair_sums(values[:end], labels[:end], strata[:end]))[1]
        for end in (-1, None)
    )
    return np.linalg.norm(after - before)


def test_replacing_a_record_changes_each_table_by_at_most_its_sensitivity(stage_config):
    signal = np.random.default_rng(0).normal(size=(40, 1)).astype(np.float32)
    scans = [signal * np.float32(signs) for signs in ([1] * 6, [1, -1] * 3, [0] * 5 + [1])]
    replies = [compute_replies(SITE, stage_config)]
    for (diagnosis, raw_text), covariates, scan in itertools.product(DIAGNOSES, COVARIATES, scans):
        table = SITE.participants.copy()
        record = covariates | {"diagnosis": diagnosis, "diagnosis_as_written": raw_text}
        for name, value in record.items():
            table.loc[table.index[0], name] = value
        series = {"atlas6": [scan, *SITE.series["atlas6"][1:]]}
        neighbour = replace(SITE, participants=table, series=series)
        replies.append(compute_replies(neighbour, stage_config))
    for query, vectors in zip(QUERIES, map(np.stack, zip(*replies, strict=True)), strict=True):
        validate_query(query, stage_config)
        max_distance = np.linalg.norm(vectors[:, None] - vectors, axis=2).max()
        assert 0.3 * query.sensitivity < max_distance <= query.sensitivity * (1 + 1e-9)


@given(
    st.lists(st.tuples(st.booleans(), *[st.sampled_from([-9, 0, 0.1, 9, np.nan])] * 2), min_size=1)
)
def test_adding_a_subject_changes_pair_sums_by_at_most_half_the_sensitivity(rows):
    labels, *values = np.array(rows, dtype=float).T
    assert measure_addition_change(np.stack(values, 1), labels) <= MatchedPairsQuery.sensitivity / 2


def test_pair_sum_bound_is_nearly_tight_for_a_single_outlying_patient():
    values, labels = np.zeros((101, 3)), np.zeros(101)
    values[-1], labels[-1] = 9, 1
    assert 0.85 < measure_addition_change(values, labels) <= 1


@pytest.mark.parametrize(
    "query",
    [
        MatchedPairsQuery(atlas="another"),
        ParticipantsQuery(ranges=DEFAULT_RANGES | {"participant_id": (0, 1)}),
        ParticipantsQuery(ranges=DEFAULT_RANGES | {"age": (1, 1)}),
        ParticipantsQuery(ranges=DEFAULT_RANGES | {"age": (-1.7e308, 1.7e308)}),
    ],
)
def test_query_inconsistent_with_the_plan_is_rejected(stage_config, query):
    with pytest.raises(ValueError, match=r"Query\.(atlas|ranges)"):
        validate_query(query, stage_config)
