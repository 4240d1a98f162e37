"""Load a hospital's past cases and fit on them, caching the result until any input changes."""

import logging
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import lgmf_client
import lgmf_core
from lgmf_client.prediction.compatibility import check_site_compatibility
from lgmf_client.prediction.fitted_state import FittedState, fit_state
from lgmf_client.prediction.measurement import get_cache_path, measure_cases
from lgmf_client.prediction.reference_cohort import ReferenceCohort, add_scan_digests
from lgmf_client.prediction.similarity import ConnectivityPatterns
from lgmf_client.prediction.swapped_sides import check_case_sides
from lgmf_core.cohort import cache
from lgmf_core.cohort.discovery import find_site_files
from lgmf_core.cohort.loader import require_valid_site
from lgmf_core.cohort.problems import Severity
from lgmf_core.cohort.reading import inspect_site, read_site
from lgmf_core.cohort.site_data import SiteData
from lgmf_core.cohort.site_file import SiteFile
from lgmf_core.features.region_order import check_region_order
from lgmf_core.features.subjects import Column, Mask, Subjects
from lgmf_core.privacy_mode import PrivacyMode
from lgmf_core.support.disk_cache import (
    compute_source_digest,
    read_cache_archive,
    write_cache_archive,
)
from lgmf_core.support.serialisation import Record
from lgmf_core.trained import TrainedModel, compute_model_digest

logger = logging.getLogger(__name__)

type PathLike = Path | str

CACHED_COLUMNS = ("fold", "age", "mean_fd", *Column)
# Cases may have been added or changed since the study, so the region order check attributes at
# most this fraction of the study's mean to them.
MAX_TRAINING_FRACTION = 0.5


class CaseSummary(Record):
    """All that scoring needs from the cases, unless a patient is one of the cases fitted on."""

    site: str
    repetition_time: float | None
    denoising: str | None
    synthetic: bool
    connectivity_only: list[str]
    confirmed_checks: list[str]
    has_anatomy: bool
    t1_count: int
    reader_notes: list[str]
    identifiers: list[str]
    columns: dict[str, list[Any]]
    patterns: dict[str, ConnectivityPatterns]
    fitted_state: FittedState


class CaseLoader:
    """Loads past cases lazily, so that a cached `summary` avoids reading any scan.

    Args:
        model: The model that determines which features are extracted.
        source: The cases, or their directory.
        site: The hospital's name in the study, if it differs from the name of `source`.
    """

    def __init__(self, model: TrainedModel, source: SiteData | PathLike, site: str | None) -> None:
        self.model, self._source, self._site = model, source, site
        self._directory = None if isinstance(source, SiteData) else Path(os.path.abspath(source))  # noqa: PTH100
        self._reader_notes: list[str] = []

    @cached_property
    def summary(self) -> CaseSummary:
        """The cases' metadata and fitted state, from the disk cache if it is current."""
        cache_path = get_cache_path(self._directory, self.model, "fitted")
        if self._directory is None or cache_path is None:
            return self._build_summary()
        signature = self._compute_signature(self._directory)
        if summary := read_cache_archive(
            cache_path, signature, lambda archive: CaseSummary.from_bytes(archive.read("summary"))
        ):
            for note in summary.reader_notes:
                logger.warning(note)
            return summary
        summary = self._build_summary()
        write_cache_archive(cache_path, signature, [("summary", summary.to_bytes())])
        return summary

    @cached_property
    def reference_cohort(self) -> ReferenceCohort:
        """The cases' roles. It holds their table only, without features."""
        summary = self.summary
        table = pd.DataFrame(summary.columns, pd.Index(summary.identifiers, name="participant_id"))
        return ReferenceCohort(self.model, Subjects(table, {}, {}, {}), summary.site)

    @cached_property
    def site_data(self) -> SiteData:
        """The cases as read, checked for compatibility with the model."""
        source = self._source
        if not isinstance(source, SiteData):
            result = inspect_site(Path(source))
            notes = result.problems.filter_by_severity(Severity.EXCLUSION, Severity.NOTE)
            self._reader_notes = list(map(str, notes.group_by_fix()))
            remedy = f"run lgmf-client check {source}"
            source = require_valid_site(result.site, result.problems, remedy)
        return load_compatible_site(source, self.model)

    @cached_property
    def subjects(self) -> Subjects:
        """The cases' features, checked for the study's region order and sides."""
        model, site_name = self.model, self._site or self.site_data.name
        cases = measure_cases(self.site_data, self._directory, model, site_name)
        training_count = min(
            int(ReferenceCohort(model, cases, site_name).trained_mask.sum()),
            MAX_TRAINING_FRACTION * model.global_statistics.subject_count,
        )
        name, confirmed_checks = self.site_data.name, self.site_data.confirmed_checks
        if "connectivity" not in confirmed_checks:
            check_region_order(name, cases, model.global_statistics, training_count)
        if "hemispheres" not in confirmed_checks:
            check_case_sides(name, cases, model)
        return cases

    @cached_property
    def unweighted_loader(self) -> CaseLoader:
        """A loader without volume weighting, which cannot be applied to a connectivity matrix."""
        if self.model.study.data.connectivity != "steady_root":
            return self
        data_settings = self.model.study.data.model_copy(update={"connectivity": "root"})
        study = self.model.study.model_copy(update={"data": data_settings})
        return CaseLoader(self.model.model_copy(update={"study": study}), self._source, self._site)

    def get_fitted_state(self, case_mask: Mask) -> FittedState:
        """Return the state fitted on `case_mask`. Only that of all usable cases is cached."""
        if (case_mask == self.reference_cohort.usable_mask).all():
            return self.summary.fitted_state
        return fit_state(self.model, self.subjects, self.reference_cohort, case_mask)

    def _build_summary(self) -> CaseSummary:
        site_data, cases = self.site_data, self.subjects
        cohort = ReferenceCohort(self.model, cases, self._site or site_data.name)
        table = cases.table[list(CACHED_COLUMNS)].astype(object)
        return CaseSummary(
            site=cohort.site,
            repetition_time=site_data.repetition_time,
            denoising=site_data.denoising,
            synthetic=site_data.synthetic,
            connectivity_only=list(site_data.connectivity_only),
            confirmed_checks=list(site_data.confirmed_checks),
            has_anatomy=not site_data.anatomy.empty,
            t1_count=len(site_data.t1_paths),
            reader_notes=self._reader_notes,
            identifiers=table.index.tolist(),
            columns={
                name: table[name].where(table[name].notna(), None).tolist()
                for name in CACHED_COLUMNS
            },
            patterns={
                atlas: ConnectivityPatterns.from_cases(cases, atlas)
                for atlas in self.model.layout.atlases
            },
            fitted_state=fit_state(self.model, cases, cohort, cohort.usable_mask),
        )

    def _compute_signature(self, directory: Path) -> str:
        settings, model = SiteFile.from_directory(directory), self.model
        encoder = PrivacyMode.from_study(model.study).encoder
        dependencies = [
            settings.model_dump_json(exclude_unset=True),
            self._site,
            compute_source_digest(lgmf_core, lgmf_client, encoder),
            compute_model_digest(model),
            model.split_arrays()[0],
            torch.__version__,
        ]
        files = find_site_files(directory, settings).list_files()
        return cache.compute_signature(files, repr(dependencies))


def load_compatible_site(source: SiteData | PathLike, model: TrainedModel) -> SiteData:
    """Read a site if `source` is a path, and add its scan digests.

    Raises:
        LgmfError: If the site lacks an input of `model`.
    """
    site = source if isinstance(source, SiteData) else read_site(Path(source))
    check_site_compatibility(site, model.layout)
    return add_scan_digests(site, next(iter(model.layout.atlases)))
