"""Describe the effects that the graph model found: their regions, and how they act."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from lgmf_core.features.preprocessing import build_gnn
from lgmf_core.models.edge_readout import AGE_THRESHOLDS, MODERATORS, EdgeChannel, EdgeFeature
from lgmf_core.models.screened_features import Moderator, ScreenedFeature
from lgmf_core.regions.atlas import Region
from lgmf_core.regions.naming import resolve_regions
from lgmf_core.scoring.attribution import compute_feature_loadings, get_squared_loadings
from lgmf_core.trained import TrainedModel
from lgmf_server.analyses.interpretation.findings import Pathway

MAX_PATHWAYS, MAX_REGIONS, MAX_NAMED_REGIONS = 5, 24, 3
MIN_RELATIVE_LOADING = 0.3  # Relative to the component's maximum loading.
CHANNEL_DESCRIPTIONS = {
    EdgeChannel.STRENGTH: ("strength", ""),
    EdgeChannel.MAGNITUDE: ("strength of either sign", ""),
    EdgeChannel.VARIABILITY: ("time", "how much their coupling varies within the scan"),
    EdgeChannel.FREQUENCY: ("frequency", "how slow their shared signal is"),
    EdgeChannel.AMPLITUDE: ("amplitude", "how the size of their signals is coupled"),
}


def list_screened_features(model: TrainedModel) -> list[ScreenedFeature]:
    """Return the screened features of the model's component model, if it has one."""
    return [
        *linear_model.component_features.screened_features
        for linear_model, _ in model.scaled_linear_models
        if linear_model.component_features
    ]


def iter_significant_edges(model: TrainedModel) -> Iterator[tuple[str, EdgeFeature, Tensor, float]]:
    """Yield each significant edge feature's atlas, itself, its [2, region] loadings and its z."""
    if not (model.graph_model and model.graph_model.edge_z_scores):
        return
    readouts = build_gnn(model.study, model.layout, model.global_statistics).edge_readouts
    features = [
        (atlas, readout.node_count, feature)
        for atlas, readout in zip(model.layout.atlases, readouts, strict=True)
        for feature in readout.list_features()
    ]
    for index, z in model.graph_model.edge_z_scores:
        atlas, node_count, feature = features[index]
        if feature:
            loadings = get_squared_loadings(model.global_statistics, atlas, node_count)
            yield atlas, feature, loadings.T[[feature.first_node, feature.second_node]], z


def describe_pathways(model: TrainedModel) -> list[Pathway]:
    """Describe the strongest effect of each of up to `MAX_PATHWAYS` pairs of components."""
    regions = resolve_regions(model.layout.atlases, model.study.regions)
    candidates = [
        (atlas, loadings, _describe_edge_feature(feature, z, loadings, regions[atlas]), abs(z))
        for atlas, feature, loadings, z in iter_significant_edges(model)
    ]
    for screened in list_screened_features(model):
        if screened.moderator != Moderator.NONE:
            atlas, loadings = compute_feature_loadings(model.global_statistics, screened)
            description = _describe_moderator(screened, model.layout.anatomy)
            candidates.append((atlas, loadings, description, screened.z_score))
    pathways: dict[tuple[str, ...], Pathway] = {}
    for atlas, loadings, description, z in sorted(candidates, key=lambda entry: -entry[3]):
        names = _name_regions(loadings, regions[atlas])
        pathways.setdefault(names, Pathway(*description, names, z))
    return list(pathways.values())[:MAX_PATHWAYS]


def _name_regions(loadings: Tensor, regions: Sequence[Region]) -> tuple[str, ...]:
    relative_loadings = (loadings / loadings.amax(1, keepdim=True)).amax(0)
    columns = relative_loadings.argsort(descending=True)[:MAX_REGIONS].tolist()
    return tuple(
        regions[column].name
        for column in columns
        if relative_loadings[column] >= MIN_RELATIVE_LOADING
    )


def _describe_edge_feature(
    feature: EdgeFeature, z: float, loadings: Tensor, regions: Sequence[Region]
) -> tuple[str, str]:
    if feature.moderator is not None:
        if (moderator := MODERATORS[feature.moderator]) == "age":
            return moderator, f"reverses near {AGE_THRESHOLDS[feature.moderator]:g} years"
        return moderator, "reverses with it"
    if feature.channel != EdgeChannel.DIRECTION:
        return CHANNEL_DESCRIPTIONS[feature.channel]
    leading, following = (
        ", ".join(_name_regions(node[None], regions)[:MAX_NAMED_REGIONS])
        for node in (loadings if z > 0 else loadings.flip(0))
    )
    return "direction", f"in patients more than in controls, {leading} lead {following}"


def _describe_moderator(feature: ScreenedFeature, anatomy_names: Sequence[str]) -> tuple[str, str]:
    name = anatomy_names[(feature.moderator - Moderator.ANATOMY) % len(anatomy_names)]
    return "anatomy", f"reverses where {name} is {feature.threshold:+.1f} SD from its mean"
