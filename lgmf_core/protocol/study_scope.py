"""The queries, layout and folds that follow from a study's settings, in both privacy modes.

A site's administrator approves the settings. Everything else in a plan or a request is the
coordinator's choice, so the site checks it against them before it reads any data.
"""

from collections.abc import Callable
from typing import Any

from lgmf_core.models import brain_age
from lgmf_core.privacy_mode import PrivacyMode
from lgmf_core.protocol import messages
from lgmf_core.protocol.plan import Plan, StageConfig
from lgmf_core.protocol.selection_limits import check_selection_limits
from lgmf_core.study import Split, Study
from lgmf_core.support.errors import RefusedError

type QueryType = type[messages.Query[Any]]
type Condition = Callable[[PrivacyMode], object]


def uses_anatomy(study: Study) -> bool:
    """Return whether the study's layout may have measures from the anatomy tables."""
    is_used = study.model.name in ("lgmf", "linear") or "classification" not in study.analyses
    return is_used and study.data.anatomy != "off"


def compares_sites(mode: PrivacyMode) -> bool:
    """Return whether sites exchange profiles and scan hashes. A participants table needs none."""
    return not mode.is_private and bool({"effects", "classification"} & {*mode.study.analyses})


def _require(
    analysis: str | None, *, private: bool | None = None, when: Condition = lambda mode: True
) -> Condition:
    """Build a condition on the study's analyses, privacy mode and settings. None accepts any."""
    return lambda mode: (
        analysis in (None, *mode.study.analyses)
        and private in (None, mode.is_private)
        and when(mode)
    )


def _require_model(
    *, private: bool | None = None, when: Condition = lambda mode: True
) -> Condition:
    return _require("classification", private=private, when=when)


def _has_gnn(mode: PrivacyMode) -> bool:
    return mode.study.model.encoder_name is not None


def _has_test_set(mode: PrivacyMode) -> bool:
    return mode.study.evaluation.split != Split.NONE


def _has_component_model(mode: PrivacyMode) -> bool:
    return mode.has_component_model


def _screens_features(mode: PrivacyMode) -> bool:
    return mode.has_component_model and mode.study.model.screening


def _has_anatomy_block(mode: PrivacyMode) -> bool:
    return uses_anatomy(mode.study) or mode.study.has_brain_age


def _has_ridge_model(mode: PrivacyMode) -> bool:
    return mode.has_linear_model or mode.has_component_model


# When a study sends each query. A site refuses a query that has no entry.
QUERY_CONDITIONS: dict[QueryType, Condition] = {
    messages.KeyExchangeQuery: _require(None),
    messages.MaskSeedQuery: _require(None),
    messages.SiteDescriptionQuery: _require(None),
    messages.DeliveryQuery: _require(None),
    messages.FoldCountQuery: _require(
        None, private=False, when=lambda mode: mode.study.evaluation.split == Split.CV
    ),
    messages.ScanFilterQuery: compares_sites,
    messages.SharedScanCountQuery: compares_sites,
    messages.SiteProfileQuery: compares_sites,
    messages.SiteComparisonQuery: compares_sites,
    messages.SiteFindingQuery: compares_sites,
    messages.BrainAgeTrainQuery: _require_model(when=lambda mode: mode.study.has_brain_age),
    messages.GlobalStatisticsQuery: _require_model(private=False),
    messages.PartialFeatureQuery: _require_model(private=False),
    messages.AnatomyStatisticsQuery: _require_model(private=False, when=_has_anatomy_block),
    messages.MeanConnectivityQuery: _require_model(private=True),
    messages.BatchLabelCountQuery: _require_model(private=True),
    messages.OutlierCountQuery: _require_model(private=True),
    messages.PairStatisticsQuery: _require_model(when=_has_component_model),
    messages.FeatureScreeningQuery: _require_model(
        private=False, when=lambda mode: _screens_features(mode) and _has_anatomy_block(mode)
    ),
    messages.EdgeScreeningQuery: _require_model(when=_screens_features),
    messages.RidgeProductQuery: _require_model(private=False, when=_has_ridge_model),
    messages.RidgeValidationQuery: _require_model(private=False, when=_has_ridge_model),
    messages.DpLinearGradientQuery: _require_model(private=True, when=_has_component_model),
    messages.DpLinearValidationQuery: _require_model(private=True, when=_has_component_model),
    messages.TrainQuery: _require_model(private=False, when=_has_gnn),
    messages.DpGnnGradientQuery: _require_model(private=True, when=_has_gnn),
    messages.EmbeddingMomentsQuery: _require_model(private=True, when=_has_gnn),
    messages.PrototypeQuery: _require_model(when=lambda mode: mode.study.has_prototypes),
    messages.GnnValidationQuery: _require_model(when=_has_gnn),
    messages.EnsembleValidationQuery: _require_model(
        when=lambda mode: mode.has_linear_model and _has_gnn(mode)
    ),
    messages.MotionRegressionQuery: _require_model(
        private=False, when=lambda mode: mode.study.harmonisation.motion
    ),
    messages.EvaluationQuery: _require_model(private=False, when=_has_test_set),
    messages.ScoreHistogramQuery: _require_model(private=True, when=_has_test_set),
    messages.DemographicConcordanceQuery: _require_model(private=True, when=_has_test_set),
    messages.ConcordanceQuery: _require_model(private=True, when=_has_test_set),
    messages.ConfounderRegressionQuery: _require_model(private=False, when=_has_test_set),
    messages.GraphGainQuery: _require_model(private=False, when=_has_test_set),
    messages.DetailedEvaluationQuery: _require_model(private=False, when=_has_test_set),
    messages.SiteResultQuery: _require_model(private=False, when=_has_test_set),
    messages.ExplanationQuery: _require_model(private=False),
    messages.EdgeSignQuery: _require_model(private=True, when=_has_test_set),
    messages.SeverityQuery: _require_model(when=lambda mode: mode.study.evaluation.severity),
    messages.ParticipantsQuery: _require("participants"),
    messages.AnatomyVarianceQuery: _require("effects", private=False, when=_has_anatomy_block),
    messages.GroupRegressionQuery: _require("effects", private=False),
    messages.SiteEffectSizeQuery: _require("effects", private=False),
    messages.MatchedPairsQuery: _require("effects", private=True),
}


def list_allowed_queries(mode: PrivacyMode) -> list[QueryType]:
    """Return the types of query that the study may send."""
    return [query_type for query_type, condition in QUERY_CONDITIONS.items() if condition(mode)]


def check_query_scope(query: messages.Query[Any], plan: Plan) -> None:
    """Raise `RefusedError` unless the plan's study sends `query`."""
    study = plan.study
    if type(query) not in list_allowed_queries(plan.privacy_mode):
        raise RefusedError(
            f"{query.kind} is not part of the approved {'' if study.private else 'non-'}private "
            f"study, whose analyses are {', '.join(study.analyses)}."
        )
    if isinstance(query, messages.ParticipantsQuery):
        columns = sorted({*messages.DEMOGRAPHIC_COLUMNS, *study.tables.columns})
        # A private study omits the columns that its cohort cannot afford.
        is_valid = (
            {*query.ranges} <= {*columns} if study.private else sorted(query.ranges) == columns
        )
        _check_field(is_valid, "ParticipantsQuery.ranges", columns)
    if isinstance(query, messages.ScanFilterQuery | messages.SharedScanCountQuery):
        atlases = list(study.data.atlases)
        is_valid = not atlases or query.scan_filter.atlas in atlases
        _check_field(is_valid, "ScanFilter.atlas", f"one of {atlases}")
    if not study.private:
        check_selection_limits(query, plan)


def check_stage_scope(stage_config: StageConfig) -> None:
    """Raise `RefusedError` unless the stage's layout, folds and models follow from its study."""
    plan = stage_config.plan
    study, layout = plan.study, plan.layout
    if plan.is_validated and study.data.atlases:
        expected = sorted(set(study.data.atlases))
        _check_field(sorted(layout.atlases) == expected, "Plan.layout.atlases", expected)
    if not uses_anatomy(study):
        allowed = brain_age.FEATURES if study.has_brain_age else ()
        _check_field({*layout.anatomy} <= {*allowed}, "Plan.layout.anatomy", list(allowed))
    if not study.model.has_linear_model:
        _check_field(not layout.has_regional_features, "Plan.layout.has_regional_features", False)
    if "classification" not in study.analyses:
        is_valid = len(plan.folds) <= 1 and not any(fold.has_test for fold in plan.folds)
        _check_field(is_valid, "Plan.folds", "one fold without a test set")
        _check_field(not stage_config.models, "StageConfig.models", "none")
    fold_count = study.evaluation.folds if study.evaluation.split == Split.CV else 1
    test_folds = {fold.test_fold for fold in plan.folds if not fold.from_column} - {None}
    is_valid = test_folds <= {str(number) for number in range(1, fold_count + 1)}
    _check_field(is_valid, "Plan.folds", f"test folds from 1 to {fold_count}")


def _check_field(is_valid: bool, field: str, expected: object) -> None:
    if not is_valid:
        raise RefusedError(f"{field} does not follow from the approved study; expected {expected}.")
