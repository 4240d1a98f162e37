"""Warnings about individual patients, and notes that apply to all of them."""

from collections.abc import Iterator

import numpy as np

from lgmf_client.prediction.case_loader import CaseLoader
from lgmf_client.prediction.recalibration import Recalibration
from lgmf_client.prediction.similarity import (
    ConnectivityPatterns,
    flag_outlier_anatomy,
    flag_outlier_scans,
)
from lgmf_core.cohort.problems import format_count, format_items
from lgmf_core.cohort.site_data import SiteData
from lgmf_core.features.combat import MIN_BATCH_SCANS
from lgmf_core.features.preprocessing import PreprocessedSubjects
from lgmf_core.features.subjects import Column, Mask, Subjects
from lgmf_core.trained import TrainedModel


def flag_outliers(
    patients: PreprocessedSubjects, patterns: dict[str, ConnectivityPatterns], other_case_mask: Mask
) -> dict[str, Mask]:
    """Map each outlier warning to a mask of patients. `other_case_mask` is [patient, case]."""
    scan_mask = flag_outlier_scans(patients.subjects, patterns, other_case_mask)
    return {
        "The scan is unlike any past case: check its quality and atlas.": scan_mask,
        "The anatomy is unlike any past case: check its units.": flag_outlier_anatomy(patients),
        "Head motion is above the study's limit.": np.array(
            patients.subjects.table[Column.EXCLUDED], dtype=bool
        ),
    }


def flag_missing_data(
    model: TrainedModel, patients: Subjects, missing_region_masks: dict[str, Mask]
) -> dict[str, Mask]:
    """Map each missing-data warning to a mask of patients. A region mask is [patient, region]."""
    masks = {
        f"Some regions of {atlas} have no signal.": np.asarray(region_mask.any(1))
        for atlas, region_mask in missing_region_masks.items()
    }
    if model.layout.has_regional_features:
        no_series_mask = np.array(patients.table[Column.TIME_POINTS].isna())
        masks["Scored from connectivity alone, where the study had time series."] = no_series_mask
    if "anatomy" in patients.blocks:
        no_anatomy_mask = patients.blocks["anatomy"].isnan().all(1).numpy()
        masks["Scored without anatomy."] = no_anatomy_mask & ~patients.t1_mask
    if model.study.has_brain_age:
        masks["Scored without a T1 image."] = ~patients.t1_mask
    return masks


def generate_notes(
    model: TrainedModel, loader: CaseLoader, patients: SiteData, recalibration: Recalibration | None
) -> Iterator[str]:
    """Yield the notes on calibration, missing data and privacy that apply to all `patients`."""
    cases = loader.summary
    if recalibration:
        local_cases = format_count(recalibration.case_count, "local case")
        yield f"The probabilities are recalibrated on {local_cases}."
    elif not loader.reference_cohort.is_study_site:
        yield (
            f"{cases.site} is not a site of the study, so the probabilities were calibrated at "
            "other hospitals. `lgmf-client evaluate` tests and recalibrates them here."
        )
    participants = patients.participants
    if ids_without_motion := participants.index[participants["mean_fd"].isna()].tolist():
        yield (
            f"Head motion is unknown for {format_items(ids_without_motion)}. It can mimic illness, "
            "and is neither checked nor corrected there. Give a mean_fd column."
        )
    if loader.reference_cohort.cases.table["mean_fd"].isna().all():
        yield "Head motion is unknown for the past cases."
    if len(cases.identifiers) < MIN_BATCH_SCANS:
        yield f"With fewer than {MIN_BATCH_SCANS} past cases, no scan can be flagged as unusual."
    if model.layout.anatomy and len(patients.anatomy.columns) and not cases.has_anatomy:
        yield "The past cases have no anatomy, so the patients' anatomy is not harmonised."
    if model.study.has_brain_age and patients.t1_paths and cases.t1_count < MIN_BATCH_SCANS:
        yield "Too few past cases have T1 images, so the patients' images are not harmonised."
    if patients.denoising and cases.denoising and patients.denoising != cases.denoising:
        yield (
            f"The patients' denoising is {patients.denoising}, but the cases' is {cases.denoising}."
        )
    if model.seeded_noise:
        yield "The model comes from a simulation with seeded noise, so it carries no guarantee."
