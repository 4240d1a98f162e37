"""Fit everything that scoring derives from the past cases, in a form that can be cached."""

from dataclasses import replace

from torch.nn.functional import normalize

from lgmf_client.prediction.ranges import compute_covariate_ranges
from lgmf_client.prediction.reference_cohort import ReferenceCohort
from lgmf_client.prediction.swapped_sides import fit_asymmetry_references
from lgmf_core.features.combat import MIN_BATCH_SCANS
from lgmf_core.features.hemispheres import AsymmetryReference
from lgmf_core.features.preprocessing import CPU, PreprocessedSubjects
from lgmf_core.features.subjects import Column, Mask, Subjects
from lgmf_core.scoring.attribution import Explainer, ExplainerState
from lgmf_core.scoring.global_model import HarmoniserState
from lgmf_core.scoring.personalisation import (
    PersonalisedState,
    fit_local_harmoniser,
    fit_personalised_model,
)
from lgmf_core.support.serialisation import Array, Record
from lgmf_core.trained import TrainedModel


class FittedState(Record):
    """The state that `Predictor` needs from one set of past cases.

    Attributes:
        reference_harmoniser: Gives the z-scores by which subjects are described and compared.
        normalised_features: Every case's unit-norm features, [case, feature], in float16.
        ranges: The expected (low, high) values of age, head motion and scan length.
        asymmetries: The left-right asymmetry of each atlas, and of anatomy, if there is any.
    """

    explainer: ExplainerState
    personalised_model: PersonalisedState
    reference_harmoniser: HarmoniserState
    normalised_features: Array
    ranges: dict[str, tuple[float, float]]
    asymmetries: dict[str, AsymmetryReference]


def fit_state(
    model: TrainedModel, cases: Subjects, cohort: ReferenceCohort, case_mask: Mask
) -> FittedState:
    """Fit the state on those of `cases` that `case_mask` selects."""
    explainer = Explainer(model, cases, *cohort.get_role_masks(case_mask))
    personalised_model = fit_personalised_model(explainer, cohort.site)
    harmoniser = explainer.harmoniser
    # A private model's means are noised, and it has no scales or anatomy, so z-scores are local.
    if model.study.private and case_mask.sum() >= MIN_BATCH_SCANS:
        training_cases = explainer.cases.subjects
        if len(training_cases) < max(MIN_BATCH_SCANS, case_mask.sum() / 2):
            harmoniser = fit_local_harmoniser(model, _reset_labels(cases.select_rows(case_mask)))
        elif personalised_model.ridge:
            harmoniser = personalised_model.ridge.harmoniser
        else:
            harmoniser = fit_local_harmoniser(model, training_cases)
    features = normalize(PreprocessedSubjects(cases, harmoniser, model.layout, CPU).linear_features)
    return FittedState(
        explainer=explainer.export_state(),
        personalised_model=personalised_model.export_state(),
        reference_harmoniser=HarmoniserState.from_harmoniser(harmoniser),
        normalised_features=features.half().numpy(),
        asymmetries=fit_asymmetry_references(model, cases.select_rows(case_mask)),
        ranges=compute_covariate_ranges(
            model, cohort.cases.select_rows(case_mask), cohort.trained_mask[case_mask]
        ),
    )


def _reset_labels(cases: Subjects) -> Subjects:
    """Give all cases one label, because a local harmoniser is fitted on labelled cases only."""
    return replace(cases, table=cases.table.assign(**{Column.LABEL: 0.0}))
