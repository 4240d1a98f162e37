"""Score new patients offline, from a model file and the hospital's past cases."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from scipy.special import expit, logit
from torch import Tensor

from lgmf_client.prediction.case_loader import CaseLoader, PathLike, load_compatible_site
from lgmf_client.prediction.compatibility import load_checked_model
from lgmf_client.prediction.fitted_state import FittedState
from lgmf_client.prediction.measurement import measure_patients
from lgmf_client.prediction.ranges import flag_out_of_range
from lgmf_client.prediction.recalibration import Recalibration, get_recalibration_path
from lgmf_client.prediction.results import Connection, Prediction, Predictions, SimilarCase
from lgmf_client.prediction.score_warnings import flag_missing_data, flag_outliers, generate_notes
from lgmf_client.prediction.similarity import compute_similarities
from lgmf_client.prediction.swapped_sides import flag_swapped_sides
from lgmf_core.cohort.site_data import SiteData
from lgmf_core.cohort.site_file import read_withdrawn_ids
from lgmf_core.features.connectivity import get_edge_indices
from lgmf_core.features.preprocessing import CPU, PreprocessedSubjects
from lgmf_core.features.region_order import check_region_order
from lgmf_core.features.subjects import Column, Mask, Subjects
from lgmf_core.regions.atlas import read_label_table
from lgmf_core.regions.naming import get_atlas_citations, resolve_regions
from lgmf_core.scoring.attribution import LOCAL_EFFECT_NAME, Explainer
from lgmf_core.scoring.personalisation import PersonalisedModel
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.support.errors import LgmfError
from lgmf_core.trained import TrainedModel

TOP_COUNT = 5  # The number of connections, and of similar cases, reported per patient.


class Predictor:
    """A global model, personalised with one hospital's past cases.

    Args:
        model: A trained model, or the path of its file.
        cases: The past cases, or their directory.
        site: The hospital's name in the study, if it took part and `cases` has another name.
        labels: The path of a label table for each atlas, in addition to those in the model.
        prevalence: The fraction of patients among the subjects to be scored, in (0, 1). It defaults
            to the study's.
        recalibration: A recalibration, or the path of its file. If `model` is a path, it defaults
            to any file that `lgmf-client evaluate` wrote in the model's directory.

    Raises:
        LgmfError: If an argument is invalid, or the cases are incompatible with the model.
    """

    def __init__(
        self,
        model: TrainedModel | PathLike,
        cases: SiteData | PathLike,
        *,
        site: str | None = None,
        labels: Mapping[str, PathLike] | None = None,
        prevalence: float | None = None,
        recalibration: Recalibration | PathLike | None = None,
    ) -> None:
        if prevalence is not None and not 0 < prevalence < 1:
            raise LgmfError(
                f"prevalence is {prevalence:g}. Give a number strictly between 0 and 1, such as "
                "0.2 for 20%."
            )
        self.model = load_checked_model(model, site)
        self.prevalence = prevalence or self.model.threshold
        tables = {atlas: read_label_table(Path(path)) for atlas, path in (labels or {}).items()}
        self._regions = resolve_regions(
            self.model.layout.atlases, self.model.study.regions | tables
        )
        self._cases, self._withdrawn_ids = cases, _list_withdrawn_cases(cases)
        self._loader = CaseLoader(self.model, cases, site)
        self.site = self._loader.summary.site
        if recalibration is None and not isinstance(model, TrainedModel):
            default_path = get_recalibration_path(Path(model), self.site)
            recalibration = default_path if default_path.exists() else None
        source: object = "The recalibration"
        if isinstance(recalibration, Path | str):
            source, recalibration = recalibration, Recalibration.read(Path(recalibration))
        if recalibration:
            recalibration.check_model(self.model, source)
        self.recalibration = recalibration

    def predict(self, patients: SiteData | PathLike) -> Predictions:
        """Score each subject in `patients`, independently of the others.

        A patient who is also a past case is excluded from the cases for their own score. So is any
        case who has been withdrawn since this predictor was created.

        Raises:
            LgmfError: If the patients are incompatible with the model, or a patient's scanner has
                too few past scans for harmonisation.
        """
        if (withdrawn_ids := _list_withdrawn_cases(self._cases)) != self._withdrawn_ids:
            self._loader = CaseLoader(self.model, self._cases, self.site)
            self._withdrawn_ids = withdrawn_ids
        site_data, loader = load_compatible_site(patients, self.model), self._loader
        # The cases calibrate the patients' scores, so both need the same connectivity measure.
        mixed_atlases = set(site_data.connectivity_only) ^ set(loader.summary.connectivity_only)
        if mixed_atlases & set(self._regions):
            loader = loader.unweighted_loader
        summary, cohort = loader.summary, loader.reference_cohort
        subjects = measure_patients(site_data, loader.model, self.site, summary.repetition_time)
        if "connectivity" not in (*site_data.confirmed_checks, *summary.confirmed_checks):
            check_region_order(site_data.name, subjects, self.model.global_statistics, 0)
        other_case_mask = cohort.build_other_case_mask(subjects)
        batches = subjects.table[Column.BATCH].items()
        for (participant_id, batch), case_mask in zip(batches, other_case_mask, strict=True):
            cohort.check_scan_count(participant_id, batch, case_mask)
        missing_region_masks = {
            atlas: np.stack([~scan.any(0) for scan in site_data.series[atlas]])
            for atlas in self._regions
        }

        predictions: list[Prediction] = []
        for group_mask, case_mask in cohort.group_patients(other_case_mask):
            predictions += self._predict_group(
                loader.get_fitted_state(case_mask),
                subjects.select_rows(group_mask),
                other_case_mask[group_mask],
                {atlas: mask[group_mask] for atlas, mask in missing_region_masks.items()},
            )
        return Predictions(
            patients=sorted(predictions, key=lambda patient: patient.participant_id),
            model=self.model,
            site=self.site,
            prevalence=self.prevalence,
            recalibration=self.recalibration,
            case_count=int(cohort.usable_mask.sum()),
            diagnosed_case_count=int(cohort.cases.labelled_mask.sum()),
            notes=list(generate_notes(self.model, self._loader, site_data, self.recalibration)),
            synthetic=self.model.synthetic or summary.synthetic or site_data.synthetic,
            credit=get_atlas_citations(self._regions),
        )

    def _predict_group(
        self,
        state: FittedState,
        subjects: Subjects,
        other_case_mask: Mask,
        missing_region_masks: dict[str, Mask],
    ) -> Iterator[Prediction]:
        model = self.model
        explainer = Explainer.from_state(model, state.explainer)
        attribution = explainer.explain_subjects(explainer.preprocess_subjects(subjects))
        personalised_model = PersonalisedModel.from_state(model, state.personalised_model)
        scores = personalised_model(subjects, attribution.scores.logit)
        attribution.modality_effects[LOCAL_EFFECT_NAME] = scores.logit - scores.global_logit
        slope, intercept = 1.0, logit(self.prevalence) - logit(model.threshold)
        if self.recalibration:
            slope, intercept = self.recalibration.slope, intercept + self.recalibration.intercept
        probabilities = expit(slope * scores.logit + intercept)

        harmoniser = state.reference_harmoniser.to_harmoniser()
        standardised = PreprocessedSubjects(subjects, harmoniser, model.layout, CPU)
        similarities = compute_similarities(standardised, state.normalised_features)
        outlier_masks = flag_outliers(standardised, self._loader.summary.patterns, other_case_mask)
        outlier_masks |= flag_out_of_range(subjects, state.ranges)
        outlier_masks |= flag_swapped_sides(model, subjects, state.asymmetries)
        warning_masks = outlier_masks | flag_missing_data(model, subjects, missing_region_masks)
        for row, participant_id in enumerate(subjects.table.index):
            connections = [
                connection
                for atlas, missing_mask in missing_region_masks.items()
                for connection in self._find_top_connections(
                    atlas,
                    slope * attribution.feature_effects[f"{atlas}/edges"][row],
                    standardised.harmonised_blocks[f"{atlas}/edges"][row],
                    missing_mask[row],
                )
            ]
            connections.sort(key=lambda connection: -abs(connection.effect))
            yield Prediction(
                participant_id=participant_id,
                probability=float(probabilities[row]),
                effects={
                    modality: slope * float(effects[row])
                    for modality, effects in attribution.modality_effects.items()
                },
                connections=connections[:TOP_COUNT],
                similar_cases=self._find_similar_cases(similarities[row], other_case_mask[row]),
                unusual=any(mask[row] for mask in outlier_masks.values()),
                warnings=[warning for warning, mask in warning_masks.items() if mask[row]],
            )

    def _find_top_connections(
        self, atlas: str, effects: Tensor, z_scores: Tensor, missing_mask: Mask
    ) -> Iterator[Connection]:
        """Rank edges by absolute effect. Those of a missing region are unmeasured and rank last."""
        regions = self._regions[atlas]
        endpoints = get_edge_indices(len(regions))
        magnitudes = effects.abs().masked_fill(torch.tensor(missing_mask)[endpoints].any(0), -1)
        for edge in torch.topk(magnitudes, min(TOP_COUNT, len(magnitudes))).indices.tolist():
            first, second = (regions[index].name for index in endpoints[:, edge].tolist())
            yield Connection(atlas, (first, second), float(z_scores[edge]), float(effects[edge]))

    def _find_similar_cases(self, similarities: FloatArray, case_mask: Mask) -> list[SimilarCase]:
        """Rank the diagnosed cases by similarity, or all cases if none is diagnosed."""
        task, cases = self.model.study.task, self._loader.reference_cohort.cases
        labels, case_ids = cases.labels, cases.table.index
        diagnosed_mask = case_mask & ~np.isnan(labels)
        rows = np.flatnonzero(diagnosed_mask if diagnosed_mask.any() else case_mask)
        diagnoses = {1.0: task.positive_name, 0.0: task.negative_name}
        return [
            SimilarCase(case_ids[row], diagnoses.get(labels[row]), float(similarities[row]))
            for row in rows[np.argsort(-similarities[rows])[:TOP_COUNT]]
        ]


def _list_withdrawn_cases(cases: SiteData | PathLike) -> list[str]:
    return [] if isinstance(cases, SiteData) else read_withdrawn_ids(Path(cases))
