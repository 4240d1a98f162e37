"""Allocation of one model's privacy budget (Gaussian-DP μ²) to its releases.

Each release takes a fraction of the remaining budget, in proportion to its weight among the
releases still to come. Unspent budget therefore passes to later releases, and a repeated step makes
them noisier but never impossible.
"""

from enum import Enum, auto

from lgmf_core.privacy_mode import PrivacyMode
from lgmf_server.aggregation.aggregator import BudgetAllocator

RESERVE_FRACTION = 0.004  # Allows the last release to be repeated.


class Release(Enum):
    """The noised releases from the training partition, in execution order."""

    MEANS = auto()
    BATCH_LABELS = auto()
    REGION_ORDER = auto()
    PROBE = auto()
    MOMENTS = auto()
    PROTOTYPES = auto()
    GNN = auto()
    VALIDATION = auto()
    PAIR_STATISTICS = auto()
    EDGES = auto()
    COMPONENT_MODEL = auto()
    CALIBRATION = auto()


# These releases are conditional, so earlier ones reserve no budget for them.
OPTIONAL_RELEASE_WEIGHTS = {
    Release.REGION_ORDER: 1.5,
    Release.MOMENTS: 1.0,
    Release.PROTOTYPES: 2.0,
    Release.GNN: 42.0,
    Release.VALIDATION: 6.0,
    Release.EDGES: 25.0,
}


def get_release_weights(privacy_mode: PrivacyMode) -> dict[Release, float]:
    """Return the relative budgets of the unconditional releases, tuned on validation scores."""
    study, has_component_model = privacy_mode.study, privacy_mode.has_component_model
    weights: dict[Release, float] = {
        Release.MEANS: 23 if study.model.components else 5,
        Release.BATCH_LABELS: 7,
    }
    if has_component_model:
        weights |= {
            Release.PAIR_STATISTICS: 4.5,
            Release.COMPONENT_MODEL: 55,
            Release.CALIBRATION: 5,
        }
    if privacy_mode.encoder and not has_component_model:
        weights |= {Release.GNN: 70, Release.VALIDATION: 6}
    elif (
        privacy_mode.encoder
        and privacy_mode.encoder.edge_channels
        and study.model.features != "correlation"
    ):
        weights[Release.PROBE] = 7
    elif privacy_mode.encoder:
        weights[Release.GNN] = 4
    return weights


def build_release_allocator(
    privacy_mode: PrivacyMode,
    release: Release,
    remaining_steps: int = 1,
    step_count: int = 1,
    scale: float = 1.0,
) -> BudgetAllocator:
    """Build the allocator of one of the `step_count` steps of `release`.

    With w = `scale` · weight / `step_count`, and `remaining_steps` counting this step, it receives

        μ² = remaining μ² · (1 − RESERVE_FRACTION) · w / (w · remaining_steps + later weights)
    """
    weights = get_release_weights(privacy_mode)
    step_weight = scale * (OPTIONAL_RELEASE_WEIGHTS | weights)[release] / step_count
    later_weight = sum(weight for other, weight in weights.items() if other.value > release.value)
    return build_fraction_allocator(
        (1 - RESERVE_FRACTION) * step_weight / (step_weight * remaining_steps + later_weight)
    )


def build_fraction_allocator(fraction: float) -> BudgetAllocator:
    """Build an allocator that spends `fraction` of the remaining μ²."""
    return lambda remaining: fraction * remaining
