"""The schema of the study file: every setting and its default. docs/study.md describes each key."""

import math
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, field_validator, model_validator

from lgmf_core.regions.atlas import Region, read_label_table
from lgmf_core.support.serialisation import added_field
from lgmf_core.support.settings import Settings

DEFAULT_EPSILON = 8.0
MIN_DELTA = 1e-20  # Far above the δ that is reserved for the noise sampler.
MIN_SECURE_AGGREGATION_SITES = 3


def _collapse_whitespace(value: object) -> object:
    """Join the lines of a YAML block, so that rewrapping it does not change the consent digest."""
    return " ".join(value.split()) if isinstance(value, str) else "" if value is None else value


SafeName = Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")]
AnalysisName = Literal["classification", "participants", "effects"]
ClassLabels = str | Annotated[tuple[str, ...], Field(min_length=1)]
NonNegativeWeight = Annotated[float, Field(ge=0)]
Statement = Annotated[str, Field(max_length=2000), BeforeValidator(_collapse_whitespace)]


class DataSettings(Settings):
    """The `data` section: the atlases, anatomy, connectivity measure and head-motion limit."""

    atlases: tuple[str, ...] = ()
    anatomy: Literal["all", "shared", "off"] = "all"
    connectivity: Literal["steady_root", "root", "correlation"] = "steady_root"
    max_mean_fd: float | None = Field(None, gt=0)


class TaskSettings(Settings):
    """The `task` section: the column to predict, and the labels of its two classes."""

    column: str = "diagnosis"
    positive: ClassLabels = "patient"
    negative: ClassLabels = "control"

    @model_validator(mode="after")
    def _validate_disjoint_labels(self) -> Self:
        negatives, positives = (
            {label.casefold() for label in labels} for labels in self.class_labels
        )
        if common := negatives & positives:
            raise ValueError(
                f"positive and negative must be different labels, but both have {min(common)!r}"
            )
        return self

    @property
    def class_labels(self) -> list[tuple[str, ...]]:
        """The labels of class 0, then those of class 1."""
        classes = self.negative, self.positive
        return [(labels,) if isinstance(labels, str) else labels for labels in classes]

    @property
    def negative_name(self) -> str:
        return " or ".join(self.class_labels[0])

    @property
    def positive_name(self) -> str:
        return " or ".join(self.class_labels[1])


class Split(StrEnum):
    """How subjects are divided into training and test sets. LOSO is leave-one-site-out."""

    HOLDOUT = "holdout"
    CV = "cv"
    LOSO = "loso"
    EXTERNAL = "external"
    NONE = "none"


class TrainingStage(StrEnum):
    """Which part of the GNN a round trains: the local encoder, the subject GNN or both."""

    LOCAL = "local"
    GLOBAL = "global"
    BOTH = "both"


class EvaluationSettings(Settings):
    """The `evaluation` section: the split, and the subgroups and tests to report."""

    split: Split = Split.HOLDOUT
    folds: int = Field(5, ge=2, le=20)
    external_site: str | None = None
    breakdown: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    severity: str | None = None
    permutations: int = Field(0, ge=0, le=1000)

    @model_validator(mode="after")
    def _validate_external_site(self) -> Self:
        if (self.split == Split.EXTERNAL) != (self.external_site is not None):
            raise ValueError("`split: external` and `external_site` go together: set both or none")
        return self


class TableSettings(Settings):
    """The `tables` section: additional numeric columns to describe, each with its range."""

    columns: dict[str, tuple[float, float]] = Field(default_factory=dict, max_length=20)

    @model_validator(mode="after")
    def _validate_ranges(self) -> Self:
        for name, (minimum, maximum) in self.columns.items():
            if minimum >= maximum:
                raise ValueError(
                    f"columns.{name} is [{minimum:g}, {maximum:g}]; "
                    "give its minimum and then a greater maximum"
                )
        return self


class HarmonisationSettings(Settings):
    """The `harmonisation` section: ComBat, the covariates it preserves, and motion correction."""

    combat: bool = True
    motion: bool = True
    covariates: tuple[Literal["age", "sex", "education", "mean_fd"], ...] = ("age", "sex")


class Model(Settings):
    """The `model` section: the architecture and its hyperparameters."""

    name: SafeName = "lgmf"
    encoder: SafeName | None = None
    features: Literal["correlation", "embedding", "concatenation"] = "concatenation"
    direct_path: bool = True
    screening: bool = added_field(True)
    site_term: bool = True
    neighbours: int = Field(10, ge=1, le=100)
    components: int = Field(32, ge=0, le=128)
    layers: int = Field(3, ge=1, le=32)
    width: int = Field(16, ge=2, le=256)
    smooth_output: bool = False
    dropout: float = Field(0.3, ge=0, lt=1)
    window_seconds: float | None = Field(None, ge=4, le=600)
    tagcn_without: tuple[Literal["T", "A", "R", "S"], ...] = ()

    @field_validator("components")
    @classmethod
    def _validate_components(cls, components: int) -> int:
        if components == 1:
            raise ValueError("give 2 or more, or 0 to use every region, not 1")
        return components

    @property
    def has_linear_model(self) -> bool:
        """Whether the study requests the linear model, alone or in an ensemble with LGMF-GNN."""
        return self.name == "linear" or (self.name == "lgmf" and self.direct_path)

    @property
    def encoder_name(self) -> str | None:
        """The name of the scan encoder, or None if the model has no GNN."""
        if self.name == "linear":
            return None
        if self.name != "lgmf":
            return self.name
        # On every region, the default is the published encoder.
        return self.encoder or ("temporal_gnn" if self.components else "roi_gnn")


class LossSettings(Settings):
    """The `losses` section: the weight of each auxiliary loss. Zero disables a loss."""

    local: NonNegativeWeight = 0.2
    hsic: NonNegativeWeight = 0.1
    similarity: NonNegativeWeight = 0.01
    adversary: NonNegativeWeight = 0.05
    cmd: NonNegativeWeight | None = None


class TrainingSettings(Settings):
    """The `training` section: the federated strategy, its schedule and its step sizes."""

    rounds: int | None = Field(None, ge=1, le=10_000)
    strategy: Literal["fedadam", "fedavg", "fedprox"] = "fedadam"
    schedule: Literal["end_to_end", "two_stage"] = "end_to_end"
    local_steps: int | None = Field(None, ge=1, le=100)
    learning_rate: float = Field(0.01, gt=0)
    adaptivity: float = Field(1e-3, gt=0)
    local_learning_rate: float = Field(0.5, gt=0)
    weight_decay: NonNegativeWeight = 0.001
    proximal: NonNegativeWeight = 0.1
    graph_size: int = Field(128, ge=16, le=4096)

    @property
    def local_step_count(self) -> int:
        """The steps per site in each round: `local_steps`, else 1 for FedAdam and 5 otherwise."""
        return self.local_steps or (1 if self.strategy == "fedadam" else 5)


class PrototypeSettings(Settings):
    """The `library` section: the prototypes, which are noised group means of node embeddings."""

    enabled: bool = True
    noise: float = Field(4.0, ge=1)
    group_size: int = Field(50, ge=10)
    releases: int = Field(2, ge=1, le=20)


class BrainAgeSettings(Settings):
    """The `brain_age` section: the encoder that learns anatomical features from T1 images."""

    enabled: bool = False
    rounds: int = Field(200, ge=2, le=10_000)
    learning_rate: float = Field(0.003, gt=0, le=1)


class PrivacySettings(Settings):
    """The `privacy` section: differential privacy, secure aggregation and small-cell limits."""

    epsilon: float | Literal["off"] | None = None
    delta: float = Field(1e-5, ge=MIN_DELTA, le=1e-3)
    graph_path: bool = True
    secure_aggregation: bool = True
    quorum: int | None = Field(None, ge=MIN_SECURE_AGGREGATION_SITES)
    colluding_sites: int = Field(1, ge=0)
    smallest_group: int = Field(5, ge=2)

    @field_validator("epsilon", mode="before")
    @classmethod
    def _validate_epsilon(cls, value: Any) -> Any:
        if value is None or str(value).lower() == "off":
            return value and "off"
        try:
            if 0.1 <= float(value) <= 50:
                return float(value)
        except TypeError, ValueError:
            pass
        raise ValueError(f"give a number from 0.1 to 50, or `off`, not {value!r}")

    def compute_quorum(self, site_count: int) -> int:
        """Return the minimum number of sites whose aggregate may be unmasked.

        It is `quorum` if that is set, and otherwise min(n, max(3, ⌈0.8 n⌉)) for n = `site_count`.
        """
        return self.quorum or min(
            site_count, max(MIN_SECURE_AGGREGATION_SITES, math.ceil(0.8 * site_count))
        )


class Study(Settings):
    """All the settings of a study. Load one with `read`, and derive variants with `changed`."""

    name: str = Field("study", min_length=1, max_length=100)
    purpose: Statement = added_field("")
    investigator: Statement = added_field("")
    contact: Statement = added_field("")
    retention: Statement = added_field("")
    seed: int = Field(0, ge=0, lt=2**32)
    deadline_seconds: float = Field(120.0, gt=0)
    analyses: tuple[AnalysisName, ...] = Field(get_args(AnalysisName), min_length=1)
    data: DataSettings = DataSettings()
    task: TaskSettings = TaskSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    tables: TableSettings = TableSettings()
    harmonisation: HarmonisationSettings = HarmonisationSettings()
    model: Model = Model()
    losses: LossSettings = LossSettings()
    training: TrainingSettings = TrainingSettings()
    library: PrototypeSettings = PrototypeSettings()
    brain_age: BrainAgeSettings = BrainAgeSettings()
    privacy: PrivacySettings = PrivacySettings()
    regions: dict[str, tuple[Region, ...]] = Field(default_factory=dict)

    @classmethod
    def from_dict(cls, values: object, source: object) -> Self:
        """Validate `values`, after reading any label tables that `regions` gives as paths.

        Paths are followed only if `source` is a `Path`, and are relative to it. Sites therefore
        receive a table's rows, and a received study cannot make them read a file.
        """
        label_tables = values.get("regions") if isinstance(values, dict) else None
        if isinstance(values, dict) and isinstance(label_tables, dict) and isinstance(source, Path):
            regions = {
                atlas: read_label_table(source.parent / table) if isinstance(table, str) else table
                for atlas, table in label_tables.items()
            }
            values = values | {"regions": regions}
        return super().from_dict(values, source)

    @property
    def epsilon(self) -> float | None:
        """Each model's ε, or None without differential privacy. Unset means `DEFAULT_EPSILON`."""
        epsilon = self.privacy.epsilon
        return None if epsilon == "off" else epsilon or DEFAULT_EPSILON

    @property
    def private(self) -> bool:
        """Whether differential privacy applies."""
        return self.epsilon is not None

    @property
    def reported_columns(self) -> list[str]:
        """The participants columns to report on. At least one site must have each."""
        return [*self.evaluation.breakdown, *self.tables.columns]

    @property
    def has_brain_age(self) -> bool:
        """Whether the brain-age encoder runs. Single-modality models have no anatomy block."""
        return self.brain_age.enabled and self.model.name in ("lgmf", "linear")

    @property
    def has_prototypes(self) -> bool:
        """Whether prototypes are released. Only LGMF-GNN uses them."""
        return self.library.enabled and self.model.name == "lgmf"

    @property
    def loss_weights(self) -> LossSettings:
        """`losses`, with the encoder's default for `cmd`.

        A weight that aligns the default encoder's embeddings would flatten those of the others,
        whose logit depends on nothing else.
        """
        default = 10.0 if self.model.encoder_name == "temporal_gnn" else 0.05
        cmd = default if self.losses.cmd is None else self.losses.cmd
        return self.losses.model_copy(update={"cmd": cmd})

    @property
    def has_cmd(self) -> bool:
        """Whether the embeddings are aligned across sites, which needs the subject GNN."""
        return self.losses.cmd != 0 and self.model.name == "lgmf"
