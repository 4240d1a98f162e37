"""Detect swapped hemispheres: in a patient against past cases, and in those against the model."""

from collections.abc import Mapping

import torch

from lgmf_core.features.hemispheres import AsymmetryReference, is_reversed, iter_asymmetries
from lgmf_core.features.site_findings import FindingKind, SiteFinding
from lgmf_core.features.subjects import Mask, Subjects
from lgmf_core.trained import TrainedModel


def fit_asymmetry_references(model: TrainedModel, cases: Subjects) -> dict[str, AsymmetryReference]:
    """Return a reference for each atlas, and for anatomy, in which `cases` share an asymmetry."""
    return {
        source: reference
        for source, rows in iter_asymmetries(cases.blocks, model.layout, model.study.regions)
        if (reference := AsymmetryReference.from_asymmetries(rows))
    }


def flag_swapped_sides(
    model: TrainedModel, patients: Subjects, references: Mapping[str, AsymmetryReference]
) -> dict[str, Mask]:
    """Map each source's warning to the mask of patients whose asymmetry reverses the cases'."""
    warning = "Left and right seem to be swapped in {}: check the orientation and the columns."
    return {
        warning.format(source): references[source].detect_swapped_hemispheres(rows)
        for source, rows in iter_asymmetries(patients.blocks, model.layout, model.study.regions)
        if source in references
    }


def check_case_sides(site: str, cases: Subjects, model: TrainedModel) -> None:
    """Raise `SiteCheckError` if the mean asymmetry of `cases` is the reverse of the study's."""
    statistics, label_tables = model.global_statistics, model.study.regions
    layout = statistics.restrict_layout(model.layout)
    means = {
        block: torch.tensor(parameters.mean)[None]
        for block, parameters in statistics.combat_parameters.items()
    }
    references = dict(iter_asymmetries(means, layout, label_tables))
    for source, rows in iter_asymmetries(cases.blocks, layout, label_tables):
        if is_reversed(rows.mean(0), references[source][0]):
            index = [*layout.atlases, "anatomy"].index(source)
            finding = SiteFinding(site=site, kind=FindingKind.HEMISPHERES, score=1, index=index)
            raise finding.build_error(layout.model_copy(update={"sites": ()}))
