"""Without DP, a site refuses the thresholds with which one query would return one subject's row."""

import numpy as np
import pytest

import toy
from lgmf_client.dataset import LocalDataset
from lgmf_client.handlers import handle_query
from lgmf_client.handlers.context import QueryContext
from lgmf_core.models.screened_features import ComponentFeatures, Moderator, ScreenedFeature
from lgmf_core.protocol import messages
from lgmf_core.protocol.plan import StageConfig
from manual_coordinator import SITES, build_plan, build_site_handler, request_contribution

PLAN = build_plan(privacy__epsilon="off", tables__columns={"bdi": [0, 63]})
RANGES = {"age": (0, 150), "sex": (0, 1), "education": (0, 100), "mean_fd": (0, 100)}


def build_screening_query(thresholds, moderator=Moderator.ANATOMY, std=0.8):
    return messages.FeatureScreeningQuery(
        scaled_features=[ScreenedFeature(atlas="atlas12", pair=0, centre=0, std=std)],
        moderators=np.full(len(thresholds), int(moderator)),
        thresholds=np.array(thresholds, dtype=float),
    )


def build_ridge_query(thresholds):
    features = [
        ScreenedFeature(pair=0, centre=0, std=1, moderator=Moderator.ANATOMY, threshold=threshold)
        for threshold in thresholds
    ]
    definition = ComponentFeatures(centre=np.zeros(78), screened_features=features)
    return messages.RidgeProductQuery(
        subject_count=60, component_features=definition, directions=None
    )


@pytest.mark.parametrize(
    ("query", "field"),
    [
        (build_screening_query([0.12, 0.13]), "thresholds"),
        (build_screening_query([3.0]), "thresholds"),
        (build_screening_query([np.nan]), "thresholds"),
        (build_screening_query([0.12], Moderator.AGE), "moderators"),
        (build_screening_query([0.12], -1), "moderators"),
        (build_screening_query([0.12], std=1e-6), "std"),
        (build_ridge_query([0.12, 0.13]), "threshold"),
        (build_ridge_query([3.0]), "threshold"),
        (messages.ParticipantsQuery(ranges=RANGES | {"bdi": (30, 30.5)}), "ranges['bdi']"),
        (
            messages.ParticipantsQuery(ranges=RANGES | {"bdi": (0, 63), "age": (41.9, 42.1)}),
            "ranges['age']",
        ),
    ],
)
def test_narrow_selection_is_refused(query, field):
    site = build_site_handler(None, allow_non_private=True)
    refusal = request_contribution(site, PLAN, query=query).refusal
    assert f"{field} could select a single subject" in refusal.detail


def test_small_scale_in_the_global_statistics_does_not_narrow_the_grid():
    sites = dict(list(SITES.items())[:3])
    outcome = toy.run_simulation(sites, model__name="linear", analyses=["classification"])
    layout, statistics = outcome.plan.layout, outcome.model.global_statistics
    statistics = statistics.model_copy(update={"components": {}})
    site, parameters = next(iter(sites.values())), statistics.combat_parameters
    dataset = LocalDataset({site.name: lambda: site})
    # The first unharmonised anatomy column, with steps on either side of its centre.
    query = build_screening_query([-0.12, 0.12], Moderator.ANATOMY + len(layout.anatomy))

    def compute_step_difference(anatomy_parameters):
        changes = {"combat_parameters": parameters | {"anatomy": anatomy_parameters}}
        stage_config = StageConfig(
            plan=outcome.plan,
            fold=outcome.plan.folds[0],
            global_statistics=statistics.model_copy(update=changes),
        )
        [[low, high]] = handle_query(query, QueryContext(stage_config, dataset, np.inf)).values
        return abs(low - high)

    def measure_max_difference(scale_factor):
        """Centre the steps on the known anatomy of each of five subjects."""
        anatomy = parameters["anatomy"]
        return max(
            compute_step_difference(
                anatomy.model_copy(update={"mean": row, "scale": scale_factor * anatomy.scale})
            )
            for row in site.select_anatomy(layout.anatomy).to_numpy()[:5]
        )

    assert measure_max_difference(1) > 0.1
    assert measure_max_difference(1e-4) == 0
