"""Check that a model is compatible with this version of LGMF and with a site's data."""

from pathlib import Path

from lgmf_core.cohort.problems import format_items
from lgmf_core.cohort.site_data import SiteData, normalise_feature_name
from lgmf_core.features.layout import Layout
from lgmf_core.features.preprocessing import build_gnn
from lgmf_core.models import brain_age
from lgmf_core.regions.atlas import Atlas
from lgmf_core.support.errors import LgmfError
from lgmf_core.trained import TrainedModel


def load_checked_model(source: TrainedModel | Path | str, site: str | None) -> TrainedModel:
    """Load a model if `source` is a path, and validate it.

    Raises:
        LgmfError: If its weights have the wrong shape, or `site` is not one of the study's sites.
    """
    model = source if isinstance(source, TrainedModel) else TrainedModel.load(Path(source))
    _check_weight_shapes(model)
    if site is not None and site not in model.layout.sites:
        raise LgmfError(
            f"The model was trained at {format_items(model.layout.sites)}, not at {site!r}. Give "
            "one of these as the site, or none if the hospital did not take part."
        )
    return model


def check_site_compatibility(site: SiteData, layout: Layout) -> None:
    """Check that `site` has the atlases, regions and anatomical features of `layout`.

    Anatomy may be absent altogether, as it may at a site of the study. T1 images are optional.
    """
    for name, atlas in layout.atlases.items():
        if name not in site.series:
            raise LgmfError(
                f"{site.name}: the model needs the atlas {name}, and the directory has only "
                f"{format_items(site.series)}. Add timeseries/{name} or connectivity/{name}."
            )
        _check_regions(site, name, atlas)
    if set(layout.anatomy) <= set(site.anatomy):
        return
    available = set(map(normalise_feature_name, [*site.anatomy, *brain_age.FEATURES]))
    missing = [name for name in layout.anatomy if normalise_feature_name(name) not in available]
    if missing and len(site.anatomy.columns):
        raise LgmfError(
            f"{site.name}: anatomy lacks {format_items(missing)}, which the model reads. Add the "
            "columns, with n/a where nothing was measured, or remove the anatomy directory."
        )


def _check_weight_shapes(model: TrainedModel) -> None:
    statistics = model.global_statistics
    layout, expected_sizes = statistics.restrict_layout(model.layout), []
    if model.linear_model and not model.linear_model.component_features:
        weights_per_feature = 1 + ("age" in statistics.log_ratio_moments)
        size = weights_per_feature * sum(block.size for block in layout.blocks)
        expected_sizes.append(("linear model", model.linear_model.weights, size))
    if model.graph_model:
        size = len(build_gnn(model.study, layout, statistics).get_weights())
        expected_sizes.append(("graph model", model.graph_model.weights, size))
    for name, weights, size in expected_sizes:
        if weights.shape != (size,):
            raise LgmfError(
                f"The {name}'s weights have shape {weights.shape}; expected ({size},). Use the "
                "LGMF version that the study's report names, or get the file again."
            )


def _check_regions(site: SiteData, atlas_name: str, atlas: Atlas) -> None:
    data_kind = "connectivity" if atlas_name in site.connectivity_only else "timeseries"
    location = f"{site.name}/{data_kind}/{atlas_name}"
    region_count = site.series[atlas_name][0].shape[1]
    if region_count != atlas.region_count:
        raise LgmfError(
            f"{location} has {region_count} regions where the model has {atlas.region_count}. "
            "Extract them with the study's atlas."
        )
    name_pairs = zip(site.regions[atlas_name], atlas.region_names, strict=False)
    for column, (actual, expected) in enumerate(name_pairs, 1):
        if actual != expected:
            raise LgmfError(
                f"{location} has region {actual!r} in column {column}, where the model has "
                f"{expected!r}. Give the regions the model's names and order."
            )
