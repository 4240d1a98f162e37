"""Check that the sites' data are compatible and build the plan, before any budget is spent."""

from collections import Counter
from collections.abc import Hashable, Mapping

from lgmf_core.cohort.problems import format_items
from lgmf_core.cohort.site_data import normalise_feature_name
from lgmf_core.features.layout import Layout
from lgmf_core.features.splits import MAX_FOLDS, Fold
from lgmf_core.models import brain_age
from lgmf_core.models.encoders.encoder import validate_encoder
from lgmf_core.protocol.forecast import build_forecast
from lgmf_core.protocol.messages import SiteDescription
from lgmf_core.protocol.plan import Plan
from lgmf_core.regions.atlas import Atlas
from lgmf_core.study import MIN_SECURE_AGGREGATION_SITES, Split, Study
from lgmf_core.support.errors import LgmfError
from lgmf_core.support.serialisation import Record

type SiteDescriptions = Mapping[str, SiteDescription]

FINAL_FOLD = Fold(name="final")
MAX_REGIONS, MAX_EDGES = 1500, 2_500_000


class ValidatedPlan(Record):
    """A plan, and the site descriptions from which `build_validated_plan` derived it."""

    plan: Plan
    sites: dict[str, SiteDescription]

    @property
    def subject_count(self) -> int:
        return sum(site.subject_count for site in self.sites.values())

    @property
    def is_synthetic(self) -> bool:
        return any(site.is_synthetic for site in self.sites.values())

    @property
    def notes(self) -> list[str]:
        """Warnings for the report about conditions that do not prevent the study."""
        sites_by_denoising: dict[str, list[str]] = {}
        for name, site in self.sites.items():
            sites_by_denoising.setdefault(site.denoising or "not declared", []).append(name)
        forecast = build_forecast(self.plan)
        notes = [forecast.text] if forecast and forecast.is_near_chance else []
        if len(sites_by_denoising) > 1:
            summary = "; ".join(
                f"{method} at {format_items(names)}" for method, names in sites_by_denoising.items()
            )
            notes.append(f"The sites' denoising differs: {summary}.")
        without_anatomy = [name for name, site in self.sites.items() if not site.anatomy]
        if without_anatomy and set(self.plan.layout.anatomy) - set(brain_age.FEATURES):
            notes.append(f"There is no anatomy at {format_items(without_anatomy)}.")
        without_series = [name for name, site in self.sites.items() if site.connectivity_only]
        if without_series:
            notes.append(
                f"There are no time series at {format_items(without_series)}, so these features "
                "are left out there: amplitude, smoothness, temporal windows and variability."
            )
        without_t1 = [name for name, site in self.sites.items() if not site.has_t1]
        if without_t1 and self.plan.study.has_brain_age:
            notes.append(f"There are no T1 images at {format_items(without_t1)}.")
            t1_site_count = len(self.sites) - len(without_t1)
            if self.plan.is_masked and t1_site_count < MIN_SECURE_AGGREGATION_SITES:
                notes.append("So few sites have T1 images that masks hide little of their sums.")
        return notes


def build_validated_plan(
    proposal: Plan, sites: SiteDescriptions, *, final_fit: bool = True
) -> ValidatedPlan:
    """Complete `proposal` with the layout, folds and subject counts that follow from `sites`.

    This is the only place where `Plan.subject_counts` is derived from the descriptions.

    Args:
        proposal: A plan without a layout.
        sites: Each site's description, by name.
        final_fit: If False, plan only the models that have test subjects.

    Raises:
        LgmfError: The sites' data are incompatible with each other or with the settings.
    """
    study, sites = proposal.study, dict(sorted(sites.items()))
    if encoder := proposal.privacy_mode.encoder:
        validate_encoder(encoder, study.model)
    _require_columns(study, sites)
    atlas_names = study.data.atlases or sorted(
        {name for site in sites.values() for name in site.atlases}
    )
    layout = Layout(
        sites=tuple(sites),
        atlases={name: _merge_atlas(name, sites) for name in atlas_names},
        anatomy=_select_anatomy(study, sites) + (brain_age.FEATURES if study.has_brain_age else ()),
        has_regional_features=study.model.has_linear_model
        and any(set(atlas_names) - set(site.connectivity_only) for site in sites.values()),
    )
    _check_layout_size(layout)
    plan = Plan(
        run_id=proposal.run_id,
        requested_study=proposal.requested_study,
        public_identities=proposal.public_identities,
        layout=layout,
        folds=tuple(fold for fold in _build_folds(study, sites) if final_fit or fold.has_test),
        subject_counts=tuple(site.subject_count for site in sites.values()),
    )
    return ValidatedPlan(plan=plan, sites=sites)


def _require_columns(study: Study, sites: SiteDescriptions) -> None:
    available = {column for site in sites.values() for column in site.columns}
    if missing := [column for column in study.reported_columns if column not in available]:
        raise LgmfError(
            f"No site's participants table has a column {missing[0]!r}. Correct it under "
            "evaluation.breakdown or tables.columns in the study."
        )


def _check_layout_size(layout: Layout) -> None:
    region_count = max(atlas.region_count for atlas in layout.atlases.values())
    edge_count = sum(block.size for block in layout.blocks if block.kind == "edges")
    if region_count > MAX_REGIONS or edge_count > MAX_EDGES:
        raise LgmfError(
            f"The study has an atlas of {region_count:,} regions and {edge_count:,} connections, "
            f"and the limits are {MAX_REGIONS:,} and {MAX_EDGES:,}. Choose coarser or "
            "fewer atlases under data.atlases."
        )


def _merge_atlas(name: str, sites: SiteDescriptions) -> Atlas:
    """Return the atlas `name`, requiring every site's region count and region names to agree."""
    if missing_sites := [site for site in sites if name not in sites[site].atlases]:
        raise LgmfError(
            f"The atlas {name} is missing at {format_items(missing_sites)}. Add it there, or list "
            "the atlases that every site holds under data.atlases in the study."
        )
    atlases = {site: description.atlases[name] for site, description in sites.items()}
    region_count, outlier = _find_mode(
        {site: atlas.region_count for site, atlas in atlases.items()}
    )
    if outlier:
        raise LgmfError(
            f"{outlier}/timeseries/{name} has {atlases[outlier].region_count} regions where other "
            f"sites have {region_count}. Extract its series with the same atlas."
        )
    site_regions = {
        site: atlas.region_names for site, atlas in atlases.items() if atlas.region_names
    }
    if not site_regions:
        return Atlas(region_count=region_count)
    expected, outlier = _find_mode(site_regions)
    if outlier:
        actual = site_regions[outlier]
        index = next(index for index in range(region_count) if actual[index] != expected[index])
        raise LgmfError(
            f"{outlier}/timeseries/{name} has region {actual[index]!r} in column {index + 1}, "
            f"where other sites have {expected[index]!r}. Use the same names and order."
        )
    return Atlas(region_count=region_count, region_names=expected)


def _select_anatomy(study: Study, sites: SiteDescriptions) -> tuple[str, ...]:
    """Return the anatomical features that are common to all sites that have any."""
    spellings: dict[str, str] = {}  # The first site's spelling is the canonical one.
    columns = {
        name: frozenset(
            spellings.setdefault(normalise_feature_name(column), column) for column in site.anatomy
        )
        for name, site in sites.items()
        if site.anatomy
    }
    is_used = study.model.name in ("lgmf", "linear") or "classification" not in study.analyses
    if not columns or study.data.anatomy == "off" or not is_used:
        return ()
    expected, outlier = _find_mode(columns)
    if outlier and study.data.anatomy == "all":
        missing, extra = sorted(expected - columns[outlier]), sorted(columns[outlier] - expected)
        difference = (
            f"lacks {format_items(missing)}" if missing else f"alone has {format_items(extra)}"
        )
        raise LgmfError(
            f"{outlier}/anatomy {difference}. Give every site the same columns, or set "
            "data.anatomy to `shared` in the study."
        )
    return tuple(sorted(frozenset.intersection(*columns.values())))


def _build_folds(study: Study, sites: SiteDescriptions) -> tuple[Fold, ...]:
    evaluation = study.evaluation
    if "classification" not in study.analyses:
        return (FINAL_FOLD,)
    if evaluation.split in (Split.LOSO, Split.EXTERNAL) and len(sites) < 2:
        raise LgmfError(
            f"evaluation.split '{evaluation.split}' needs at least two sites, and the study has "
            f"{len(sites)}. Choose another split."
        )
    match evaluation.split:
        case Split.NONE:
            return (FINAL_FOLD,)
        case Split.HOLDOUT:
            return (Fold(name="hold-out", test_fold="1"),)
        case Split.LOSO:
            return (*(Fold(name=f"without {site}", test_site=site) for site in sites), FINAL_FOLD)
        case Split.EXTERNAL:
            if (test_site := evaluation.external_site) not in sites:
                raise LgmfError(
                    f"evaluation.external_site is {test_site!r}. Name one of the sites: "
                    f"{format_items(list(sites))}."
                )
            return (Fold(name=f"without {test_site}", test_site=test_site),)
    return (*_build_cross_validation_folds(evaluation.folds, sites), FINAL_FOLD)


def _build_cross_validation_folds(fold_count: int, sites: SiteDescriptions) -> list[Fold]:
    """Use the values of the sites' `fold` column if there is one, else `fold_count` folds."""
    names = sorted({fold for site in sites.values() for fold in site.folds})
    if not names:
        numbers = range(1, fold_count + 1)
        return [Fold(name=f"fold {number}", test_fold=str(number)) for number in numbers]
    if missing_sites := [name for name, site in sites.items() if not site.folds]:
        raise LgmfError(
            f"The participants table has no `fold` column at {format_items(missing_sites)}. Add it "
            "there, or remove it everywhere."
        )
    if not 2 <= len(names) <= MAX_FOLDS:
        raise LgmfError(
            f"The `fold` column has {len(names)} different values. Use 2 to {MAX_FOLDS} folds."
        )
    return [Fold(name=f"fold {name}", test_fold=name, from_column=True) for name in names]


def _find_mode[Value: Hashable](values: Mapping[str, Value]) -> tuple[Value, str | None]:
    """Return the most common value, and the first site that has a different one."""
    [(mode, _)] = Counter(values.values()).most_common(1)
    return mode, next((site for site, value in values.items() if value != mode), None)
