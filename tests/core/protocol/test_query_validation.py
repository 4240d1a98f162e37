"""Validation errors name the message, the field, the offending value and what is allowed."""

import re

import numpy as np
import pytest

import toy
from lgmf_core.features.splits import Fold
from lgmf_core.protocol import messages
from lgmf_core.protocol.plan import Plan, StageConfig
from lgmf_core.protocol.query_validation import validate_query, validate_stage_config


@pytest.fixture(scope="module")
def outcome():
    return toy.run_simulation(toy.make_cohort(), privacy__epsilon=8, model__name="linear")


def replace_fields(record, **changes):
    fields = {name: getattr(record, name) for name in type(record).model_fields}
    return type(record)(**fields | changes)


@pytest.mark.parametrize(
    ("query", "expected_text"),
    [
        (
            messages.OutlierCountQuery(min_similarity=np.zeros((3, 1, 5))),
            "OutlierCountQuery.min_similarity has shape (3, 1, 5); expected (3, 1)",
        ),
        (
            messages.OutlierCountQuery(min_similarity=np.zeros((3, 1), np.float16)),
            "OutlierCountQuery.min_similarity has dtype float16; expected float32 or wider",
        ),
        (
            messages.OutlierCountQuery(min_similarity=np.full((3, 1), np.nan)),
            "OutlierCountQuery.min_similarity has magnitude nan; expected at most 1e+09",
        ),
        (
            messages.EdgeSignQuery(subset_count=1, edge_indices=(0, -1)),
            "EdgeSignQuery.edge_indices has index -1; expected 0 to ",
        ),
        (
            messages.MatchedPairsQuery(atlas="unknown"),
            "MatchedPairsQuery.atlas has value 'unknown'; expected one of [",
        ),
        (
            messages.ParticipantsQuery(ranges=dict.fromkeys(messages.DEMOGRAPHIC_COLUMNS, (1, 1))),
            "ParticipantsQuery.ranges['age'] has bounds (1.0, 1.0); expected a finite, positive",
        ),
        (
            messages.PrototypeQuery(weights=[0.0]),
            "PrototypeQuery has GNN weights; expected none for model.name 'linear'",
        ),
        (messages.GlobalStatisticsQuery(), "GlobalStatisticsQuery has no validator"),
    ],
)
def test_query_error_names_the_field_value_and_constraint(outcome, query, expected_text):
    stage_config = StageConfig(plan=outcome.plan, global_statistics=outcome.model.global_statistics)
    with pytest.raises(ValueError, match=re.escape(expected_text)):
        validate_query(query, stage_config)


def test_stage_config_error_names_the_nested_field(outcome):
    linear_model = replace_fields(outcome.model.linear_model, weights=np.zeros(2))
    model = replace_fields(outcome.model, linear_model=linear_model)
    expected_text = "StageConfig.models[0].linear_model.weights has shape (2,); expected ("
    with pytest.raises(ValueError, match=re.escape(expected_text)):
        validate_stage_config(StageConfig(plan=outcome.plan, models=(model,)))


def test_error_omits_control_characters_in_array_names(outcome):
    statistics = replace_fields(outcome.model.global_statistics, components={"\x1b[2J": [np.inf]})
    with pytest.raises(ValueError, match=re.escape("components.[2J has magnitude inf")):
        validate_stage_config(StageConfig(plan=outcome.plan, global_statistics=statistics))


def test_plan_error_names_the_duplicated_value(outcome):
    plan: Plan = outcome.plan
    with pytest.raises(ValueError, match=r"Plan\.folds has name 'hold-out' 2 times"):
        replace_fields(plan, folds=plan.folds * 2)
    with pytest.raises(ValueError, match=rf"public_identities has name '{plan.site_names[0]}' 2"):
        replace_fields(plan, public_identities=plan.public_identities * 2)


def test_stage_config_error_names_the_field_that_differs_from_the_plan(outcome):
    plan, model, fold = outcome.plan, outcome.model, Fold(name="other")
    with pytest.raises(ValueError, match=r"StageConfig\.fold is .*'other'"):
        StageConfig(plan=plan, fold=fold)
    with pytest.raises(ValueError, match=r"StageConfig\.models has length 2; expected 1"):
        StageConfig(plan=plan, models=(model, model))
    with pytest.raises(ValueError, match=r"models\[0\]\.fold .*name='other', expected 'hold-out'"):
        StageConfig(plan=plan, models=(replace_fields(model, fold=fold),))
