"""Refuse a query without DP whose thresholds could select a single subject.

The difference of two nearby steps on a known value is zero for all subjects but one, and an exact
aggregate then returns that subject's data. These limits stop that within one query. They are no
guarantee: a coordinator can combine queries, or encode a step in a model's weights.
"""

from collections.abc import Iterator

import numpy as np

from lgmf_core.cohort.column_parsing import PLAUSIBLE_RANGES
from lgmf_core.models.screened_features import (
    MODERATOR_THRESHOLDS,
    ComponentFeatures,
    Moderator,
    ScreenedFeature,
)
from lgmf_core.protocol import messages
from lgmf_core.protocol.plan import Plan
from lgmf_core.support.errors import RefusedError
from lgmf_core.support.serialisation import Record

MIN_RELATIVE_STD = 0.4  # Of a screened feature's step, over its statistic's root mean square.
TOLERANCE = 1e-6


def check_selection_limits(query: Record, plan: Plan) -> None:
    """Raise `RefusedError` if a range or a step in `query` is narrower than a study needs."""
    if isinstance(query, messages.ParticipantsQuery):
        _check_ranges(query.ranges, plan)
    if isinstance(query, messages.FeatureScreeningQuery):
        _check_screening_thresholds(query)
        _check_feature_widths(query.scaled_features, plan)
    for definition in _iter_component_features(query):
        _check_model_thresholds(definition.screened_features)
        _check_feature_widths(definition.screened_features, plan)


def _check_ranges(ranges: dict[str, tuple[float, float]], plan: Plan) -> None:
    for name, (low, high) in ranges.items():
        minimum, maximum = plan.study.tables.columns.get(name, PLAUSIBLE_RANGES.get(name, (0, 1)))[
            :2
        ]
        is_valid, expected = low <= minimum and maximum <= high, f"{minimum:g} to {maximum:g}"
        _require(is_valid, f"ParticipantsQuery.ranges[{name!r}]", f"a range that covers {expected}")


def _check_screening_thresholds(query: messages.FeatureScreeningQuery) -> None:
    moderators, field = query.moderators, "FeatureScreeningQuery"
    is_valid = moderators.dtype.kind == "i" and all(map(_is_allowed_moderator, moderators.flat))
    _require(is_valid, f"{field}.moderators", "anatomical moderators only")
    distances = np.abs(query.thresholds[..., None] - MODERATOR_THRESHOLDS).min(-1)
    low, high = MODERATOR_THRESHOLDS[[0, -1]]
    expected = f"values on the grid of {len(MODERATOR_THRESHOLDS)} from {low:g} to {high:g}"
    _require(bool((distances <= TOLERANCE).all()), f"{field}.thresholds", expected)


def _check_model_thresholds(features: tuple[ScreenedFeature, ...]) -> None:
    """A model's threshold is interpolated between grid points, but each moderator has only one."""
    steps = {(feature.moderator, feature.threshold) for feature in features}
    limit = MODERATOR_THRESHOLDS[-1]
    is_valid = len(dict(steps)) == len(steps) and all(
        _is_allowed_moderator(moderator) and abs(threshold) <= limit + TOLERANCE
        for moderator, threshold in steps
    )
    expected = f"one value within ±{limit:g} for each anatomical moderator"
    _require(is_valid, "ScreenedFeature.threshold", expected)


def _check_feature_widths(features: tuple[ScreenedFeature, ...], plan: Plan) -> None:
    """An edge is a z-score, and a subject's pair statistics have unit norm."""
    component_count = plan.study.model.components
    max_pair_count = len(plan.layout.atlases) * component_count * (component_count + 1) / 2
    for feature in features:
        min_std = MIN_RELATIVE_STD * (1 if feature.atlas else max(max_pair_count, 1) ** -0.5)
        _require(feature.std >= min_std, "ScreenedFeature.std", f"at least {min_std:.3g}")


def _is_allowed_moderator(moderator: int) -> bool:
    return moderator == Moderator.NONE or moderator >= Moderator.ANATOMY


def _iter_component_features(record: Record) -> Iterator[ComponentFeatures]:
    for _, value in record:
        if isinstance(value, ComponentFeatures):
            yield value
        elif isinstance(value, Record):
            yield from _iter_component_features(value)


def _require(is_valid: bool, field: str, expected: str) -> None:
    if not is_valid:
        raise RefusedError(f"{field} could select a single subject; expected {expected}.")
