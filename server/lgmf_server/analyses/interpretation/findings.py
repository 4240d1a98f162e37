"""The results of interpretation. A value is None where the study could not measure it.

Each field's name, or its alias if it has one, is a key of metrics.json.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from lgmf_core.support.serialisation import Array


@dataclass(frozen=True)
class RankedConnection:
    """A top-ranked connection between two regions of one atlas.

    Attributes:
        columns: The zero-based indices of the two regions in the atlas.
        importance: The value by which the connection was ranked.
        difference: The patients' mean minus the controls'.
        agreeing_set_count: The number of disjoint subject sets in which it has the same sign.
    """

    atlas: str
    columns: tuple[int, int]
    regions: tuple[str, str]
    stronger_in_patients: bool
    importance: Annotated[float, Field(alias="size")]
    difference: float | None
    agreeing_set_count: Annotated[int | None, Field(alias="agreeing_sets")]
    is_stable: Annotated[bool | None, Field(alias="stable")]


@dataclass(frozen=True)
class RankedFeatureGroup:
    """A region, whose members are its connections, or a family of anatomical features."""

    name: str
    importance: Annotated[float, Field(alias="size")]
    member_count: Annotated[int, Field(alias="members")]
    stable_member_count: Annotated[int | None, Field(alias="stable_members")]


@dataclass(frozen=True)
class ModalityFraction:
    """A modality's fraction over all subjects, and its minimum and maximum over disjoint sets."""

    mean: float
    set_range: Annotated[tuple[float, float] | None, Field(alias="extremes")]


@dataclass(frozen=True)
class SiteEffect:
    """A feature block's between-site fraction of variance (ω²), before and after harmonisation."""

    before: float
    after: float


@dataclass(frozen=True)
class SeverityGroup:
    """The mean severity and mean predicted probability of one class in one severity band."""

    label: int
    subject_count: Annotated[int, Field(alias="subjects")]
    severity: float
    probability: float
    standard_error: float


@dataclass(frozen=True)
class ScoreBySeverity:
    """Predicted probability against severity. `correlations` are Pearson's, within each class."""

    column: str
    correlations: dict[str, float]
    groups: list[SeverityGroup]


@dataclass(frozen=True)
class Pathway:
    """A description of one screened feature of the component model.

    Attributes:
        mechanism: The pair statistic or moderator through which the feature acts.
        regions: The regions with the highest loadings on its two components.
        z: Its screening z-score.
    """

    mechanism: Annotated[str, Field(alias="through")]
    detail: str
    regions: tuple[str, ...]
    z: float


class EdgeMap(NamedTuple):
    """One value for each edge of an atlas."""

    kind: Literal["measured", "learned", "weights"]
    atlas: str
    edges: Array


@dataclass(frozen=True)
class Interpretation:
    """All findings about the final model.

    Attributes:
        basis: What the findings were computed from.
        set_count: The number of disjoint subject sets, or None if stability was not assessed.
        connections: Ranked by their effect on the logit, through the linear and graph models.
        regions: Ranked by the summed effect of their connections.
        learned_connections: Ranked by the GNN's learned connectivity, as in the LGMF-GNN paper.
        learned_regions: Ranked by their degree in the difference of learned connectivity.
        omissions: Each finding that could not be computed, with the reason.
        edge_maps: The matrices of the figures. They are not written to metrics.json.
    """

    basis: Literal["held-out subjects", "training subjects", "released weights"]
    subject_count: Annotated[int | None, Field(alias="subjects")] = None
    set_count: Annotated[int | None, Field(alias="sets")] = None
    connections: list[RankedConnection] = field(default_factory=list)
    regions: list[RankedFeatureGroup] = field(default_factory=list)
    pathways: list[Pathway] = field(default_factory=list)
    learned_connections: list[RankedConnection] = field(default_factory=list)
    learned_regions: list[RankedFeatureGroup] = field(default_factory=list)
    modality_weights: dict[str, ModalityFraction] = field(default_factory=dict)
    modality_attention: dict[str, ModalityFraction] = field(default_factory=dict)
    anatomy: list[RankedFeatureGroup] = field(default_factory=list)
    site_effects: dict[str, SiteEffect] = field(default_factory=dict)
    severity: ScoreBySeverity | None = None
    omissions: Annotated[list[str], Field(alias="left_out")] = field(default_factory=list)
    edge_maps: Annotated[list[EdgeMap], Field(exclude=True)] = field(default_factory=list)
