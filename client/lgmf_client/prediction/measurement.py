"""Extract the features of past cases, through a disk cache, and of new patients."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.torch

from lgmf_core.cohort import cache
from lgmf_core.cohort.site_data import SiteData
from lgmf_core.features import connectivity, subjects
from lgmf_core.features.subjects import Subjects, extract_features
from lgmf_core.privacy_mode import PrivacyMode
from lgmf_core.support.disk_cache import (
    compute_source_digest,
    read_cache_archive,
    write_cache_archive,
)
from lgmf_core.trained import TrainedModel


def get_cache_path(directory: Path | None, model: TrainedModel, suffix: str) -> Path | None:
    """Return a path in the reader's cache entry for `directory`, or None if it has no entry.

    The name includes the connectivity measure, because a predictor may use two for the same cases.
    """
    entry_path = cache.get_entry_path(directory) if directory and directory.is_dir() else None
    return entry_path and entry_path.with_suffix(f".{model.study.data.connectivity}.{suffix}")


def measure_cases(
    site: SiteData, directory: Path | None, model: TrainedModel, site_name: str
) -> Subjects:
    """Extract the cases' features. Those of the scans are cached if `site` has a `directory`."""
    cache_path = get_cache_path(directory, model, "measured")
    if cache_path is None:
        return extract_features(site, model.study, model.layout, site_name)
    signature = _compute_signature(site, model)
    if tensors := read_cache_archive(
        cache_path, signature, lambda archive: safetensors.torch.load(archive.read("tensors"))
    ):
        layout_without_scans = model.layout.model_copy(update={"atlases": {}})
        cases = extract_features(site, model.study, layout_without_scans, site_name)
        blocks = {block.name: tensors[block.name] for block in model.layout.blocks if block.atlas}
        windows = {atlas: tensors[f"{atlas}/windows"] for atlas in model.layout.atlases}
        return Subjects(cases.table, blocks | dict(cases.blocks), windows, {}, cases.t1_slices)
    cases = extract_features(site, model.study, model.layout, site_name)
    tensors = {block: values for block, values in cases.blocks.items() if block != "anatomy"}
    tensors |= {f"{atlas}/windows": values for atlas, values in cases.windows.items()}
    write_cache_archive(cache_path, signature, [("tensors", safetensors.torch.save(tensors))])
    return cases


def measure_patients(
    site: SiteData, model: TrainedModel, site_name: str, default_repetition_time: float | None
) -> Subjects:
    """Extract each patient's features, independently of the other patients.

    Args:
        site: The new patients.
        model: The model that determines which features are extracted.
        site_name: The site to which the patients are assigned.
        default_repetition_time: The past cases' value in seconds, for patients who have none.
    """
    times = [time or default_repetition_time or np.nan for time in site.repetition_times]
    participants = site.participants.assign(repetition_time=times)
    patients = replace(site, participants=participants, repetition_time=None)
    return extract_features(patients, model.study, model.layout, site_name)


def _compute_signature(site: SiteData, model: TrainedModel) -> str:
    """Digest the settings, source code and scans that the cached features depend on."""
    study, layout = model.study, model.layout
    settings = (
        study.data,
        study.model,
        layout.atlases,
        layout.has_regional_features,
        site.repetition_times,
    )
    digest = hashlib.sha256(repr(settings).encode())
    encoder = PrivacyMode.from_study(study).encoder
    digest.update(compute_source_digest(connectivity, subjects, encoder).encode())
    for atlas in layout.atlases:
        for scan in site.series[atlas]:
            digest.update(repr(scan.shape).encode() + scan.tobytes())
    return digest.hexdigest()
