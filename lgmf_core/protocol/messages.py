"""Every query that a site handles and its reply type, and so everything that leaves a site.

An `AggregateQuery` goes through secure aggregation, and the coordinator learns only the total over
sites. It is allowed in a private study only if it declares a `sensitivity`. Each site replies to
any other `Query` in plaintext.

The first paragraph of a query's docstring describes the site's reply, and is printed by
`lgmf-client status`. A field's `alias` is its name in journals, and must not change.
"""

import math
from string import ascii_lowercase
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, FiniteFloat

from lgmf_core.cohort.site_data import ExclusionReason
from lgmf_core.features.combat import CombatSums, PartialFeatures, PartialFeatureSums
from lgmf_core.features.site_findings import SiteFinding
from lgmf_core.models.losses import MOMENT_COUNT
from lgmf_core.models.screened_features import ComponentFeatures, ScreenedFeature
from lgmf_core.privacy.accounting import Partition
from lgmf_core.privacy.secure_aggregation.fixed_point import (
    MAX_SITES,
    NARROW,
    WIDE,
    Encoding,
    build_compact_encoding,
)
from lgmf_core.protocol.accountant_state import AccountantState
from lgmf_core.regions.atlas import Atlas
from lgmf_core.stats.concordance import CONCORDANCE_SENSITIVITY
from lgmf_core.stats.histograms import Bins
from lgmf_core.stats.matched_pairs import PairSums
from lgmf_core.stats.metrics import PredictionCounts
from lgmf_core.stats.regression import ScatterSums
from lgmf_core.study import TrainingStage
from lgmf_core.support.serialisation import Array, Record
from lgmf_core.trained import GraphModel, LinearModel

UNIT_VECTOR_SENSITIVITY = 2.0  # Each subject contributes a vector of L2 norm at most 1.
HISTOGRAM_SENSITIVITY = math.sqrt(2)  # Each subject increments one bin.
# Explanations are aggregated within disjoint subsets of subjects, each of which spans all sites.
MAX_SUBSETS = 5
MAX_FILTER_BUCKETS = 2**22

QUERY_TYPES: dict[str, type[Query[Any]]] = {}


class Query[Reply: Record](Record):
    """The base of all queries. `kind` is written to audit logs, so it must never change."""

    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        super().__init_subclass__()
        if kind:
            cls.kind, QUERY_TYPES[kind] = kind, cls

    @classmethod
    def get_reply_type(cls) -> type[Reply]:
        generics = (base.__pydantic_generic_metadata__ for base in cls.__mro__)  # type: ignore[attr-defined]
        reply: type[Reply] = next(generic["args"][0] for generic in generics if generic["args"])
        return reply


class AggregateQuery[Reply: Record](Query[Reply]):
    """A query whose replies' arrays are summed over sites.

    Attributes:
        partition: The subjects that the reply depends on, whose budget is charged.
        sensitivity: The maximum L2 change in the reply when one subject's record is replaced, or
            None if it is unbounded.
    """

    partition: ClassVar[Partition] = "training"
    sensitivity: ClassVar[float | None] = None
    default_encoding: ClassVar[Encoding] = NARROW

    @property
    def encoding(self) -> Encoding:
        return self.default_encoding


class BoundedAggregateQuery[Reply: Record](AggregateQuery[Reply]):
    """An aggregate within ±max_value_per_subject · subject_count, which fits 32-bit words."""

    max_value_per_subject: ClassVar[int]
    subject_count: int = Field(ge=1, lt=2**21)  # The public total over all sites.

    @property
    def encoding(self) -> Encoding:
        return build_compact_encoding(self.max_value_per_subject * self.subject_count)


class AggregateResult(Record):
    values: Array


class EmptyReply(Record):
    pass


# Secure aggregation. These messages hold no subject data.


class KeyExchangeReply(Record):
    signed_key: Array  # An ephemeral exchange key, signed for this plan.
    accountant_state: AccountantState


class KeyExchangeQuery(Query[KeyExchangeReply], kind="Muster"):
    """The site's ephemeral public key for this study, and its record of the budget spent."""

    accountant_state: AccountantState


class MaskSeedReply(Record):
    value: Array


class MaskSeedQuery(Query[MaskSeedReply], kind="Reveal"):
    """The seed of the site's latest self mask, which unmasks only the total over sites."""

    request_digest: str = Field(pattern="^[0-9a-f]{64}$")


# Planning and preprocessing


class SiteDescription(Record):
    """A site's subject count and the structure of its files. Every field is treated as public."""

    subject_count: Annotated[int, Field(alias="subjects", ge=0)]
    atlases: dict[str, Atlas]
    anatomy: tuple[str, ...]
    has_t1: Annotated[bool, Field(alias="t1")] = False
    columns: tuple[str, ...] = ()  # Those of `Study.reported_columns` that the site has.
    connectivity_only: tuple[str, ...] = ()  # The atlases for which it has no time series.
    folds: tuple[str, ...]
    denoising: str | None
    is_synthetic: Annotated[bool, Field(alias="synthetic")]


class SiteDescriptionReply(Record):
    sites: dict[str, SiteDescription]


class SiteDescriptionQuery(Query[SiteDescriptionReply], kind="Describe"):
    """The site's subject count and the structure of its files."""


class FoldCountQuery(AggregateQuery[AggregateResult], kind="CountFolds"):
    """The subject count for each allowed value of the `fold` column."""

    fold_names: ClassVar[tuple[str, ...]] = (*map(str, range(100)), *ascii_lowercase)


class ScanFilter(Record):
    """The parameters of a Bloom filter of one field of each labelled subject's `Fingerprint`."""

    atlas: str
    source: Literal["series", "connectivity"]
    bucket_count: int = Field(ge=1, le=MAX_FILTER_BUCKETS)


class ScanFilterQuery(AggregateQuery[AggregateResult], kind="SumScanFilters"):
    """A Bloom filter of hashes of the site's scans, to find a subject who is at two sites."""

    default_encoding = build_compact_encoding(MAX_SITES)
    scan_filter: ScanFilter


class SharedScanCountQuery(AggregateQuery[AggregateResult], kind="CountSharedScans"):
    """By site, the number of scans whose hashes are also in another site's Bloom filter."""

    scan_filter: ScanFilter
    shared_buckets: Array  # The indices of the buckets that several sites have set.
    min_shared_hashes: int


class SiteProfileSums(Record):
    site_flags: Array  # [site]: 1 for each site in the sum.
    profile: dict[str, Array]


class SiteProfileQuery(AggregateQuery[SiteProfileSums], kind="SumProfiles"):
    """The site's mean connectivity and asymmetry, typical age and anatomy, and group contrast."""


class SiteFindingSums(Record):
    # [site, kind]: the fields of each `SiteFinding`, and zero where there is none.
    scores: Array
    indices: Array


class SiteComparisonQuery(AggregateQuery[SiteFindingSums], kind="CompareProfiles"):
    """Zeros or, if the site's data contradicts the other sites', in what way and by how much."""

    total: SiteProfileSums


class SiteFindingQuery(Query[EmptyReply], kind="ReportFinding"):
    """An empty receipt. The site that the finding names stops, and shows the likely cause."""

    finding: SiteFinding


class BrainAgeUpdate(Record):
    gradient: Array  # Summed over the encoder's training subjects.
    subject_count: Annotated[Array, Field(alias="subjects")]
    # [4]: Σ 1, Σ age, Σ age² and Σ error² over its validation subjects.
    validation_sums: Annotated[Array, Field(alias="validation")]


class BrainAgeTrainQuery(AggregateQuery[BrainAgeUpdate], kind="TrainBrainAge"):
    """The gradient of the brain-age encoder's loss on T1 slices, and its validation error."""

    weights: Array


class GlobalStatisticsSums(Record):
    blocks: dict[str, CombatSums]
    label_counts: Annotated[Array, Field(alias="labels")]  # [2]: controls and patients
    # [3]: Σ 1, Σ x and Σ x² of each log size.
    log_size_sums: Annotated[dict[str, Array], Field(alias="sizes")] = Field(default_factory=dict)


class GlobalStatisticsQuery(AggregateQuery[GlobalStatisticsSums], kind="SumReference"):
    """ComBat's sufficient statistics, label counts, and moments of age, motion and scan length."""


class AnatomyStatisticsQuery(AggregateQuery[CombatSums], kind="SumAnatomy"):
    """ComBat's sufficient statistics for the anatomical features."""

    default_encoding = WIDE
    brain_age_weights: Array | None = None


class PartialFeatureReply(Record):
    blocks: dict[str, PartialFeatureSums]


class PartialFeatureQuery(AggregateQuery[PartialFeatureReply], kind="SumPartialFeatures"):
    """ComBat's covariate sums for each feature that some subjects lack, over those who have it."""

    default_encoding = WIDE
    blocks: dict[str, PartialFeatures]
    brain_age_weights: Array | None = None


class MeanSums(Record):
    blocks: dict[str, Array]
    labels: Array


class MeanConnectivityQuery(AggregateQuery[MeanSums], kind="SumMeans"):
    """The sum of each subject's connectivity and label, jointly scaled to unit norm."""

    sensitivity = UNIT_VECTOR_SENSITIVITY
    label_norm: ClassVar[float] = 0.25

    @classmethod
    def compute_block_norm(cls, block_count: int) -> float:
        """Return the norm per block at which all blocks and the label have a joint norm of 1."""
        return math.sqrt((1 - cls.label_norm**2) / block_count)


class BatchLabelCountQuery(AggregateQuery[AggregateResult], kind="CountBatchLabels"):
    """By site and by a hash of the scanner's name, the number of subjects with each label."""

    sensitivity = HISTOGRAM_SENSITIVITY


class OutlierCountQuery(AggregateQuery[AggregateResult], kind="CountStrangers"):
    """By site, the number of scans with a low inner product with the mean connectivity."""

    # A subject who moves between two models' partitions changes both counts.
    sensitivity = HISTOGRAM_SENSITIVITY
    min_similarity: Array  # [site, atlas]


# Feature screening


class PairStatisticsQuery(AggregateQuery[AggregateResult], kind="SumViews"):
    """By label, the sum of each subject's component-pair strengths and their magnitudes."""

    sensitivity = UNIT_VECTOR_SENSITIVITY
    statistic_norms: ClassVar[tuple[float, ...]] = tuple(map(math.sqrt, (0.55, 0.15)))


class FeatureScreeningQuery(AggregateQuery[AggregateResult], kind="SumLeads"):
    """The sum of signed label × scaled feature × moderator factor, for each candidate feature."""

    scaled_features: tuple[ScreenedFeature, ...]
    moderators: Array  # [factor]
    thresholds: Array  # [factor]


class EdgeScreeningQuery(AggregateQuery[AggregateResult], kind="SumConnections"):
    """The sum of each subject's signed label times their connectivity, scaled to unit norm."""

    sensitivity = UNIT_VECTOR_SENSITIVITY


# The component model or, where `component_features` is None, the linear model. There is one ridge
# problem per held-out validation fold, and a last one on all training subjects.


class RidgeProductQuery(BoundedAggregateQuery[AggregateResult], kind="SumRidge"):
    """XᵀMXv for each ridge problem's direction v, or XᵀMy if no direction is given."""

    max_value_per_subject = 4  # Each row of X has norm < 1.7, ‖v‖ ≤ 1 and |y| ≤ 2.
    component_features: ComponentFeatures | None
    directions: Array | None  # [problem, feature]


class RidgeValidationQuery(AggregateQuery[AggregateResult], kind="ValidateRidge"):
    """A histogram of out-of-fold scores for each candidate ridge model."""

    component_features: ComponentFeatures | None
    weights: Array  # [candidate, validation fold, feature]
    bins: Bins


class DpLinearGradientQuery(AggregateQuery[AggregateResult], kind="SumClippedErrors"):
    """The sum of features times clipped residuals: one gradient step of the component model."""

    sensitivity = UNIT_VECTOR_SENSITIVITY
    component_features: ComponentFeatures
    weights: Array


class DpLinearValidationQuery(AggregateQuery[AggregateResult], kind="ValidateSteps"):
    """A histogram of the component model's scores, each minus its subject's own influence."""

    sensitivity = HISTOGRAM_SENSITIVITY
    component_features: ComponentFeatures
    weight_history: Array  # [step + 1, feature]
    step_size: float
    bins: Bins


# The GNN and the ensemble


class ClientUpdate(Record):
    """One training round. Each field is a mean over the site's subjects times their count."""

    gradient: Array
    subject_count: Annotated[Array, Field(alias="subjects")]
    loss: Array
    cmd: Annotated[Array, Field(alias="discrepancy")]  # Between site and global moments.
    power_sums: Annotated[Array, Field(alias="powers")]  # Σ Hᵏ, for the next global moments.


class TrainQuery(BoundedAggregateQuery[ClientUpdate], kind="Train"):
    """The GNN's mean gradient over the site's local steps, and the moments of its embeddings."""

    max_value_per_subject = 1024  # A larger mean loss or gradient indicates divergence.
    round_index: int
    weights: Array
    prototypes: Array
    component_model: LinearModel | None
    moments: Array | None
    stage: TrainingStage


class DpGnnGradientQuery(AggregateQuery[AggregateResult], kind="SumClippedGradients"):
    """The sum of the GNN's per-subject gradients, each clipped to unit norm."""

    sensitivity = UNIT_VECTOR_SENSITIVITY
    weights: Array
    prototypes: Array
    component_model: LinearModel | None
    cmd_gradients: Array  # [site, moment, width]
    stage: TrainingStage


class EmbeddingMomentsQuery(AggregateQuery[AggregateResult], kind="SumMoments"):
    """By site, the sums of powers of the subjects' embeddings, for the CMD gradient."""

    sensitivity = UNIT_VECTOR_SENSITIVITY
    power_norm: ClassVar[float] = MOMENT_COUNT**-0.5
    weights: Array
    prototypes: Array


class PrototypeQuery(AggregateQuery[AggregateResult], kind="SumLibrary"):
    """Group sums of clipped node features, for the prototypes. They are noised in every study."""

    sensitivity = UNIT_VECTOR_SENSITIVITY
    weights: Array


class GnnValidationQuery(AggregateQuery[AggregateResult], kind="ValidateNetwork"):
    """A histogram of the graph model's scores on the validation subjects."""

    sensitivity = HISTOGRAM_SENSITIVITY
    weights: Array
    prototypes: Array
    component_model: LinearModel | None
    bins: Bins


class EnsembleValidationQuery(AggregateQuery[AggregateResult], kind="ValidateMix"):
    """The validation log loss for each candidate ensemble weight of the graph model."""

    linear_model: LinearModel
    graph_model: GraphModel
    ensemble_weights: Array


class MotionRegressionQuery(AggregateQuery[AggregateResult], kind="SumMotion"):
    """Σ m · logit and Σ m² over validation subjects; m is motion, centred by scanner and label."""

    linear_model: LinearModel | None
    graph_model: GraphModel | None
    ensemble_weight: float


# Evaluation and interpretation


class ConfounderRegressionQuery(AggregateQuery[AggregateResult], kind="SumConfounders"):
    """For each model, the cross-products of its training subjects' covariates and labels."""


class EvaluationQuery(AggregateQuery[PredictionCounts], kind="Test"):
    """A histogram of the test subjects' scores, and the confusion matrix."""

    partition = "test"
    bins: Bins


class ScoreHistogramQuery(AggregateQuery[AggregateResult], kind="CountScores"):
    """A histogram of the test subjects' scores, relative to the decision threshold."""

    partition = "test"
    sensitivity = HISTOGRAM_SENSITIVITY
    bins: Bins


class ConcordanceQuery(AggregateQuery[AggregateResult], kind="CountScannerPairs"):
    """Weighted counts of patient-control test pairs from one scanner, and of those ranked right."""

    partition = "test"
    sensitivity = CONCORDANCE_SENSITIVITY


class DemographicConcordanceQuery(AggregateQuery[AggregateResult], kind="CountDemographicPairs"):
    """Weighted counts of patient-control pairs from one scanner, by age, sex and education."""

    partition = "everyone"
    sensitivity = CONCORDANCE_SENSITIVITY
    includes_education: bool

    @property
    def covariates(self) -> tuple[str, ...]:
        return ("age", "sex", "education") if self.includes_education else ("age", "sex")


class DetailedEvaluationSums(Record):
    within_sites: Array  # [3]: Σ n · AUROC, Σ n and Σ n² · Var(AUROC), over scanners and folds
    # [2]: concordant and all pairs of subjects from one scanner with similar motion.
    motion_matched_pairs: Annotated[Array, Field(alias="matched")]
    # The score histogram of each ensemble member and each confounder baseline.
    predictor_histograms: Annotated[dict[str, Array], Field(alias="alone")]
    groups: dict[str, PredictionCounts]


class DetailedEvaluationQuery(AggregateQuery[DetailedEvaluationSums], kind="TestInDetail"):
    """Test score histograms by ensemble member, confounder and subgroup, and within-site AUROC."""

    partition = "test"
    bins: Bins
    confounders: dict[str, Array]  # [model, covariate + 1]: regression weights


class GraphGainQuery(AggregateQuery[AggregateResult], kind="TestGraphGain"):
    """The test AUROC of the global model less that of the linear model, with its variance."""

    partition = "test"


class GroupContrast(Record):
    """Patients versus controls. Labels y and features x are centred within a site and a model."""

    cross_products: Annotated[Array, Field(alias="cross")]  # [subset, feature]: Σ y·x
    # [feature]: the variance of Σ y·x under permutation of the labels.
    null_variance: Annotated[Array, Field(alias="variance")]


class ExplanationSums(Record):
    subject_counts: Annotated[Array, Field(alias="subjects")]  # [subset, label]
    label_sum_of_squares: Annotated[Array, Field(alias="label_spread")]  # [1]: Σ y²
    # Contrasts of harmonised connectivity and anatomy.
    measured_contrasts: Annotated[dict[str, GroupContrast], Field(alias="measured")]
    # Contrasts of the graph model's learned connectivity.
    learned_contrasts: Annotated[dict[str, GroupContrast], Field(alias="learned")]
    # [edge]: Σ y · (the edge's contribution to the logit).
    edge_effects: Annotated[dict[str, Array], Field(alias="effects")]
    # [subset]: Σ |the modality's contribution to the logit|.
    modality_effects: Annotated[dict[str, Array], Field(alias="parts")]
    attention: dict[str, Array]  # [subset]: Σ of a modality's attention weight
    # [1 + family, 2]: concordant and all pairs, with each family of anatomical features masked.
    pair_counts: Annotated[Array, Field(alias="pairs")]
    # [before and after harmonisation, 4]: between and within sums of squares, and their counts.
    site_effects: dict[str, Array]


class ExplanationQuery(AggregateQuery[ExplanationSums], kind="Explain"):
    """Group contrasts and score attributions of test subjects, or training subjects if none."""

    partition = "test"
    subset_count: int = Field(ge=1, le=MAX_SUBSETS)


class EdgeSignQuery(AggregateQuery[AggregateResult], kind="SumSigns"):
    """By subset and label, the last model's test subject count and the signs of up to 10 edges."""

    partition = "test"
    sensitivity = UNIT_VECTOR_SENSITIVITY
    subset_count: int = Field(ge=1, le=MAX_SUBSETS)
    edge_indices: tuple[int, ...] = Field(min_length=1, max_length=10)

    @property
    def entry_scale(self) -> float:
        """The factor that bounds the L2 norm of a subject's contribution by 1."""
        return 1 / math.sqrt(1 + len(self.edge_indices))


class SeverityQuery(AggregateQuery[AggregateResult], kind="SumSeverity"):
    """By label and severity bin, the test subjects' cross-products of 1, severity and score."""

    partition = "test"
    default_encoding = WIDE
    max_severity: ClassVar[float] = 900  # Higher and negative values are missing-value codes.
    bins: Bins


class SiteResult(Record):
    """One site's test metrics. The stored field names are keys of metrics.json."""

    test_count: Annotated[int, Field(alias="tested")]
    auroc: float | None
    accuracy: float


class SiteResultReply(Record):
    sites: dict[str, SiteResult]


class SiteResultQuery(Query[SiteResultReply], kind="ShareResult"):
    """The site's own test metrics, if its policy allows. Refused in a private study."""


# Descriptive and effect-size tables

DEMOGRAPHIC_COLUMNS = ("age", "sex", "education", "mean_fd")
ADJUSTMENT_COVARIATES = ("age", "sex", "mean_fd")
EXCLUSION_REASONS = ("head motion", "another diagnosis", "no diagnosis", *map(str, ExclusionReason))
MAX_FEATURES_PER_QUERY = 2**15
MAX_SITE_EFFECTS = 4


class ParticipantSums(Record):
    """A value at fraction t of its range adds (1 − t)², 2t(1 − t) and t², which sum to 1."""

    # Controls, patients, then the subjects excluded for each of `EXCLUSION_REASONS`.
    subject_counts: Annotated[Array, Field(alias="people")]
    bernstein_sums: Annotated[Array, Field(alias="powers")]  # [column, label, 3]


class ParticipantsQuery(AggregateQuery[ParticipantSums], kind="SumParticipants"):
    """Counts of included and excluded subjects, and moments of age and other columns by label."""

    partition = "everyone"
    default_encoding = WIDE
    # Each subject's entries are non-negative, with a joint L2 norm of at most 1.
    sensitivity = HISTOGRAM_SENSITIVITY
    ranges: dict[str, tuple[FiniteFloat, FiniteFloat]]

    @property
    def entry_scale(self) -> float:
        """The factor that bounds the L2 norm of a subject's contribution by 1."""
        return 1 / math.sqrt(1 + len(self.ranges))


class FeatureSlice(Record):
    """A contiguous range of one atlas's edges or network pairs, or of the anatomical features."""

    kind: Literal["connections", "networks", "anatomy"]
    atlas: str = ""
    start: int = Field(0, ge=0)
    count: int = Field(MAX_FEATURES_PER_QUERY, ge=1, le=MAX_FEATURES_PER_QUERY)


class AnatomyVarianceQuery(AggregateQuery[AggregateResult], kind="SumSpreads"):
    """The within-scanner variance of each anatomical feature, which sets its scale."""

    partition = "everyone"
    default_encoding = WIDE
    features: FeatureSlice


class RegressionSums(Record):
    pooled: ScatterSums
    # [4, feature]: weighted powers of each site's effect size.
    site_effect_powers: Annotated[Array, Field(alias="own")]


class GroupRegressionQuery(AggregateQuery[RegressionSums], kind="SumRegressions"):
    """Cross-products of diagnosis, age, sex, motion and each feature, centred within scanners."""

    partition = "everyone"
    features: FeatureSlice
    feature_scales: Array | None = None  # [feature]


class MatchedPairsQuery(AggregateQuery[PairSums], kind="SumMatchedPairs"):
    """Clipped differences in network connectivity between matched patients and controls."""

    partition = "everyone"
    sensitivity = UNIT_VECTOR_SENSITIVITY
    atlas: str
    # Two subjects match if they share a scanner and a bin of each of these columns.
    bin_edges: ClassVar[dict[str, tuple[float, ...]]] = {
        "age": (10, 14, 18, 25, 35, 45, 55, 65),
        "sex": (0.5,),
        "mean_fd": (0.08, 0.16, 0.32),
    }


class SiteEffectSizeReply(Record):
    sites: dict[str, Array]  # [2, feature]: Hedges' g, and the half-width of its 95% interval


class SiteEffectSizeQuery(Query[SiteEffectSizeReply], kind="ShareEffects"):
    """The site's own effect sizes for up to 4 features, if its policy allows. Refused if private.

    Only the first feature of each slice is used.
    """

    features: tuple[FeatureSlice, ...] = Field(min_length=1, max_length=MAX_SITE_EFFECTS)


# Delivery of the results


class DeliveryQuery(Query[EmptyReply], kind="Deliver"):
    """An empty receipt. The site saves the final model, its own predictions and any report."""

    report: str = ""
    is_final: bool = True  # False for the model, after which the site waits for the report.
