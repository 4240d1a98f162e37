"""Validate what a private query's sensitivity assumes, before any site data is read.

An extra axis would broadcast one aggregate into many copies with independent noise, which could be
averaged. A wrong shape or a non-finite value could make a handler fail depending on the site's
subjects. Every value in these errors comes from the coordinator's message, never from site data.
"""

from functools import singledispatch

import numpy as np

from lgmf_core.features.global_statistics import GlobalStatistics, build_mean_only_parameters
from lgmf_core.features.label_balance import BATCH_BUCKET_COUNT
from lgmf_core.features.preprocessing import build_gnn
from lgmf_core.models.components import get_pair_indices
from lgmf_core.models.losses import MOMENT_COUNT
from lgmf_core.models.screened_features import ComponentFeatures, Moderator, ScreenedFeature
from lgmf_core.protocol import messages
from lgmf_core.protocol.plan import Plan, StageConfig
from lgmf_core.support.serialisation import Array, Record
from lgmf_core.trained import LinearModel

MAX_ABSOLUTE_VALUE = 1e9
MIN_PREVALENCE = 1e-3


def validate_stage_config(stage_config: StageConfig) -> None:
    """Check the global statistics and the models of `stage_config` against its plan.

    Raises:
        ValueError: A field has a value, shape or dtype that the plan does not allow.
    """
    plan = stage_config.plan
    _validate_arrays(stage_config)
    if stage_config.global_statistics:
        _validate_statistics("StageConfig.global_statistics", stage_config.global_statistics, plan)
    if (prevalences := stage_config.batch_prevalences) is not None:
        path = "StageConfig.batch_prevalences"
        _require_shape(path, prevalences, (len(plan.layout.sites), BATCH_BUCKET_COUNT))
        for value in (prevalences.min(), prevalences.max()):
            _require_range(path, "value", value, MIN_PREVALENCE, 1 - MIN_PREVALENCE)
    for index, model in enumerate(stage_config.models):
        path, statistics = f"StageConfig.models[{index}]", model.global_statistics
        _validate_statistics(f"{path}.global_statistics", statistics, plan)
        _validate_linear_model(f"{path}.linear_model", model.linear_model, statistics)
        path, graph = f"{path}.graph_model", model.graph_model
        is_valid = bool(graph) == bool(plan.study.model.encoder_name)
        expected = f"{'None' if graph else 'a GraphModel'} for model.name {plan.study.model.name!r}"
        _require(is_valid, path, f"type {type(graph).__name__}", expected)
        if graph:
            _validate_gnn(path, graph.weights, graph.prototypes, plan, statistics)
            _validate_linear_model(f"{path}.component_model", graph.component_model, statistics)


@singledispatch
def validate_query(query: Record, stage_config: StageConfig) -> None:
    """Check `query` against the plan and the global statistics of `stage_config`.

    Raises:
        ValueError: A field has a value, shape or dtype that the plan does not allow, or the
            query's type has no validator.
    """
    plan, path = stage_config.plan, type(query).__name__
    _validate_arrays(query)
    match query:
        case (
            messages.MeanConnectivityQuery()
            | messages.BatchLabelCountQuery()
            | messages.ScoreHistogramQuery()
            | messages.DemographicConcordanceQuery()
            | messages.ConcordanceQuery()
        ):
            pass
        case messages.EdgeSignQuery():
            edge_count = sum(block.size for block in plan.layout.blocks if block.kind == "edges")
            for edge_index in query.edge_indices:
                _require_range(f"{path}.edge_indices", "index", edge_index, 0, edge_count - 1)
        case messages.ParticipantsQuery():
            columns = sorted({*messages.DEMOGRAPHIC_COLUMNS, *plan.study.tables.columns})
            is_valid = bool(query.ranges) and query.ranges.keys() <= set(columns)
            _require(is_valid, f"{path}.ranges", f"keys {list(query.ranges)}", f"some of {columns}")
            for column, (low, high) in query.ranges.items():
                is_valid, field = 0 < high - low < np.inf, f"{path}.ranges[{column!r}]"
                _require(is_valid, field, f"bounds {low, high}", "a finite, positive width")
        case messages.MatchedPairsQuery():
            atlases, actual = list(plan.layout.atlases), f"value {query.atlas!r}"
            _require(query.atlas in atlases, f"{path}.atlas", actual, f"one of {atlases}")
        case _ if stage_config.global_statistics:
            _validate_fitting_query(query, plan, stage_config.global_statistics)
        case _:
            raise ValueError(f"{path} is not allowed while StageConfig.global_statistics is None")


def _validate_fitting_query(query: Record, plan: Plan, statistics: GlobalStatistics) -> None:
    path, site_count = type(query).__name__, len(plan.layout.sites)
    match query:
        case messages.OutlierCountQuery():
            shape = (site_count, len(plan.layout.atlases))
            _require_shape(f"{path}.min_similarity", query.min_similarity, shape)
        case messages.PairStatisticsQuery() | messages.EdgeScreeningQuery():
            has_components = bool(statistics.components)
            _require(has_components, path, "no components to use", "global_statistics.components")
        case messages.DpLinearGradientQuery():
            feature_count = _count_features(path, query.component_features, statistics)
            _require_shape(f"{path}.weights", query.weights, (feature_count,))
        case messages.DpLinearValidationQuery():
            feature_count = _count_features(path, query.component_features, statistics)
            _require_shape(f"{path}.weight_history", query.weight_history, (None, feature_count))
            _require_range(f"{path}.weight_history", "length", len(query.weight_history), 2, np.inf)
        case messages.DpGnnGradientQuery() | messages.GnnValidationQuery():
            _validate_gnn(path, query.weights, query.prototypes, plan, statistics)
            _validate_linear_model(f"{path}.component_model", query.component_model, statistics)
            if isinstance(query, messages.DpGnnGradientQuery):
                cmd_shape = (site_count, MOMENT_COUNT, plan.study.model.width)
                _require_shape(f"{path}.cmd_gradients", query.cmd_gradients, cmd_shape)
        case messages.EmbeddingMomentsQuery():
            _validate_gnn(path, query.weights, query.prototypes, plan, statistics)
        case messages.PrototypeQuery():
            _validate_gnn(path, query.weights, None, plan, statistics)
        case _:
            raise ValueError(f"{path} has no validator, so a private study does not allow it")


def _validate_arrays(record: Record) -> None:
    """Check the dtype and the magnitude of every array, which is named by its stored path."""
    for name, array in record.split_arrays()[1].items():
        field, is_valid = (
            f"{type(record).__name__}.{name}",
            array.dtype.kind == "f" and array.itemsize >= 4,
        )
        _require(is_valid, field, f"dtype {array.dtype}", "float32 or wider")
        _require_magnitude(field, array, MAX_ABSOLUTE_VALUE)


def _validate_statistics(path: str, statistics: GlobalStatistics, plan: Plan) -> None:
    """Allow connectivity only, so that the global model reads no locally harmonised feature."""
    layout, max_components = plan.layout, plan.study.model.components
    edge_counts = {block.name: block.size for block in layout.blocks if block.kind == "edges"}
    combat_path, combat_parameters = f"{path}.combat_parameters", statistics.combat_parameters
    _require_equal(combat_path, "keys", list(combat_parameters), list(edge_counts))
    for name, edge_count in edge_counts.items():
        template = build_mean_only_parameters(np.zeros(edge_count), plan.study.harmonisation)
        for field, array in combat_parameters[name]:
            expected_shape = getattr(template, field).shape
            _require_shape(f"{combat_path}[{name!r}].{field}", array, expected_shape)
    _require(statistics.brain_age_weights is None, f"{path}.brain_age_weights", "values", None)
    _require_equal(f"{path}.log_ratio_moments", "keys", list(statistics.log_ratio_moments), [])
    atlases = list(layout.atlases) if max_components else []
    _require_equal(f"{path}.components", "keys", list(statistics.components), atlases)
    for name, basis in statistics.components.items():
        field = f"{path}.components[{name!r}]"
        _require_shape(field, basis, (layout.atlases[name].region_count, None))
        _require_equal(field, "dtype", basis.dtype, np.dtype(np.float32))
        _require_range(field, "column count", basis.shape[1], 2, max_components)
        _require_magnitude(field, basis, 1.001)


def _validate_gnn(
    path: str, weights: Array, prototypes: Array | None, plan: Plan, statistics: GlobalStatistics
) -> None:
    study, modalities = plan.study, statistics.restrict_layout(plan.layout).modalities
    has_gnn = study.model.encoder_name is not None
    _require(has_gnn, path, "GNN weights", f"none for model.name {study.model.name!r}")
    expected_shape = build_gnn(study, plan.layout, statistics).get_weights().shape
    _require_shape(f"{path}.weights", weights, expected_shape)
    if prototypes is not None:
        _require_shape(f"{path}.prototypes", prototypes, (None, len(modalities), study.model.width))


def _validate_linear_model(
    path: str, model: LinearModel | None, statistics: GlobalStatistics
) -> None:
    if model:
        if not model.component_features:
            raise ValueError(f"{path}.component_features is None; a private study requires it")
        feature_count = _count_features(path, model.component_features, statistics)
        _require_shape(f"{path}.weights", model.weights, (feature_count,))


def _count_features(path: str, features: ComponentFeatures, statistics: GlobalStatistics) -> int:
    """Validate the `component_features` field under `path`, and return its feature count."""
    path += ".component_features"
    _validate_screened_features(f"{path}.screened_features", features.screened_features, statistics)
    _require_shape(f"{path}.centre", features.centre, (_count_pairs(statistics),))
    return len(features.centre) + len(features.screened_features)


def _validate_screened_features(
    path: str, features: tuple[ScreenedFeature, ...], statistics: GlobalStatistics
) -> None:
    # A feature's `pair` indexes the edges of its atlas, or the component pairs if it has none.
    sizes: dict[str | None, int] = {None: _count_pairs(statistics)}
    for atlas in statistics.components:
        sizes[atlas] = len(statistics.combat_parameters[f"{atlas}/edges"].mean)
    _require(sizes[None] > 0, path, "no component pairs to index", "global_statistics.components")
    for index, feature in enumerate(features):
        field, size = f"{path}[{index}]", sizes.get(feature.atlas, 0)
        actual = f"value {feature.pair} for atlas {feature.atlas!r}"
        _require(feature.pair < size, f"{field}.pair", actual, f"less than {size}")
        is_valid, actual = feature.moderator < Moderator.ANATOMY, f"value {feature.moderator}"
        _require(is_valid, f"{field}.moderator", actual, f"less than {Moderator.ANATOMY:d}")


def _count_pairs(statistics: GlobalStatistics) -> int:
    bases = statistics.components.values()
    return sum(get_pair_indices(basis.shape[1]).shape[1] for basis in bases)


def _require(is_valid: bool | np.bool_, field: str, actual: str, expected: object) -> None:
    if not is_valid:
        # The text is logged at the site, and the coordinator chooses the keys within `field`.
        message = f"{field:.300} has {actual:.300}; expected {expected}"
        raise ValueError("".join(filter(str.isprintable, message)))


def _require_shape(field: str, array: Array, expected: tuple[int | None, ...]) -> None:
    """An axis of `expected` that is None may have any length."""
    is_valid = array.ndim == len(expected) and all(
        length in (None, actual) for length, actual in zip(expected, array.shape, strict=True)
    )
    _require(is_valid, field, f"shape {array.shape}", str(expected).replace("None", "any"))


def _require_range(field: str, quantity: str, actual: float, low: float, high: float) -> None:
    _require(low <= actual <= high, field, f"{quantity} {actual}", f"{low} to {high}")


def _require_equal(field: str, quantity: str, actual: object, expected: object) -> None:
    _require(actual == expected, field, f"{quantity} {actual}", expected)


def _require_magnitude(field: str, array: Array, bound: float) -> None:
    magnitude = np.abs(array).max(initial=0)
    _require(magnitude <= bound, field, f"magnitude {magnitude}", f"at most {bound:g}")
