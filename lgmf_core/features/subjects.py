"""A site's subjects as a table and feature tensors, and their extraction from the site's data."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from lgmf_core.cohort import t1
from lgmf_core.cohort.formats.numerals import replace_decimal_comma
from lgmf_core.cohort.site_data import SiteData
from lgmf_core.features import connectivity
from lgmf_core.features.layout import Layout
from lgmf_core.privacy_mode import PrivacyMode
from lgmf_core.study import Study
from lgmf_core.support.errors import LgmfError

log = logging.getLogger(__name__)

# Public (centre, scale) pairs, so that scaling a covariate reveals nothing about a cohort.
COVARIATE_SCALES = {
    "age": (35, 15),
    "sex": (0.5, 0.5),
    "education": (12, 4),
    "mean_fd": (0.15, 0.1),
}
LOG_RATIO_BASELINES = {"age": 25.0, "mean_fd": 0.15, "$points": 200.0}
MAX_LOG_RATIO = 3.0
DIAGNOSES = ("patient", "control")
SEX_NAMES = {1.0: ("m", "male"), 0.0: ("f", "female")}

type Mask = NDArray[np.bool_]


class Column(StrEnum):
    """The columns that LGMF adds to a participants table. No site's header can clash with them."""

    SITE = "$site"
    BATCH = "$batch"  # The site and the scanner.
    LABEL = "$label"  # 1, 0, or NaN for a subject who is not part of the task.
    EXCLUDED = "$excluded"  # Whether the subject is excluded for head motion.
    TIME_POINTS = "$points"  # The scan's length, or NaN if only its connectivity is known.
    SCAN_DIGEST = "$scan"  # Identifies a subject who is listed under another identifier.


@dataclass(frozen=True)
class Subjects:
    """Subjects and their unharmonised features. Tensor rows follow the order of `table`.

    Attributes:
        table: The participants table, with each `Column` added.
        blocks: Maps each block name to [subject, feature], with NaN for missing values.
        windows: Maps each atlas to [subject, window, point, region].
        fisher_z: Maps each atlas to [subject, edge] in half precision, for the effect tables.
        t1_slices: The brain-age encoder's input, NaN for a subject without a T1 image.
    """

    table: pd.DataFrame
    blocks: Mapping[str, Tensor]
    windows: Mapping[str, Tensor]
    fisher_z: Mapping[str, Tensor]
    t1_slices: Tensor | None = None

    @staticmethod
    def from_parts(parts: Sequence[Subjects]) -> Subjects:
        """Concatenate the subjects of several sites."""
        first = parts[0]
        if len(parts) == 1:
            return first
        slices = [part.t1_slices for part in parts if part.t1_slices is not None]
        blocks, windows, fisher_z = (
            {name: torch.cat([group[name] for group in groups]) for name in groups[0]}
            for groups in zip(*(part._tensor_groups for part in parts), strict=True)
        )
        table = pd.concat([part.table for part in parts])
        return Subjects(table, blocks, windows, fisher_z, torch.cat(slices) if slices else None)

    def __len__(self) -> int:
        return len(self.table)

    @property
    def labels(self) -> NDArray[np.float64]:
        return np.array(self.table[Column.LABEL].to_numpy(float))

    @property
    def labelled_mask(self) -> Mask:
        return ~np.isnan(self.labels)

    @property
    def t1_mask(self) -> Mask:
        if self.t1_slices is None:
            return np.zeros(len(self), dtype=bool)
        return self.t1_slices[:, 0, 0, 0].isfinite().numpy()

    def scale_covariates(self, names: Sequence[str]) -> Tensor:
        """Return (value − centre) / scale as [subject, name], with NaN for missing values."""
        values = np.empty((len(self), len(names)))
        for column, name in zip(values.T, names, strict=True):
            centre, scale = COVARIATE_SCALES[name]
            column[:] = (self.table[name].to_numpy(float) - centre) / scale
        return torch.from_numpy(values)

    def compute_log_ratio(self, column: str) -> Tensor:
        """Compute the clamped log(value / baseline) of a skewed column, NaN where it is missing."""
        ratios = torch.tensor(self.table[column].to_numpy(float)) / LOG_RATIO_BASELINES[column]
        return ratios.log().clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)

    def select_rows(self, row_mask: Mask) -> Subjects:
        """Return the subjects in `row_mask`, without copying their feature tensors."""
        if row_mask.all():
            return self
        rows = torch.tensor(np.flatnonzero(row_mask))
        blocks, windows, fisher_z = (LazyRowSelection(group, rows) for group in self._tensor_groups)
        t1_slices = None if self.t1_slices is None else self.t1_slices[rows]
        return Subjects(self.table[row_mask], blocks, windows, fisher_z, t1_slices)

    @property
    def _tensor_groups(self) -> tuple[Mapping[str, Tensor], ...]:
        return self.blocks, self.windows, self.fisher_z


class LazyRowSelection(Mapping[str, Tensor]):
    """Selected `rows` of several large tensors. Each lookup gathers a new, uncached copy."""

    def __init__(self, tensors: Mapping[str, Tensor], rows: Tensor) -> None:
        self._tensors: Mapping[str, Tensor] = tensors
        self._rows: Tensor = rows
        if isinstance(tensors, LazyRowSelection):
            self._tensors, self._rows = tensors._tensors, tensors._rows[rows]

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name].index_select(0, self._rows)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def extract_features(site: SiteData, study: Study, layout: Layout, site_name: str) -> Subjects:
    """Compute the features of every subject of `site`, whose name in the plan is `site_name`."""
    blocks = {block.name: torch.full((len(site), block.size), torch.nan) for block in layout.blocks}
    windowing, repetition_times = PrivacyMode.from_study(study).windowing, site.repetition_times
    windows, fisher_z = {}, {}
    for name, atlas in layout.atlases.items():
        window_shape = (windowing.windows, windowing.points) if windowing else (0, 0)
        windows[name] = torch.zeros(len(site), *window_shape, atlas.region_count)
        edges = blocks[f"{name}/edges"]
        if "effects" in study.analyses:
            fisher_z[name] = torch.empty_like(edges, dtype=torch.half)
        has_series = name not in site.connectivity_only
        is_reweighted = has_series and study.data.connectivity == "steady_root"
        for row, scan in enumerate(map(torch.tensor, site.series[name])):
            series, correlation = None, scan
            if has_series:
                z_scores, std = connectivity.standardise_series(scan)
                series = connectivity.normalise_volumes(z_scores) if is_reweighted else z_scores
                correlation = connectivity.compute_correlation(series)
                if layout.has_regional_features:
                    amplitude, smoothness = (
                        blocks[f"{name}/amplitude"],
                        blocks[f"{name}/smoothness"],
                    )
                    amplitude[row] = connectivity.compute_amplitude(std)
                    smoothness[row] = connectivity.compute_smoothness(z_scores, std)
                if windowing:
                    windows[name][row] = connectivity.extract_windows(
                        z_scores, windowing, repetition_times[row]
                    )
            edges[row] = connectivity.compute_edges(correlation, study.data.connectivity, series)
            if fisher_z:
                if is_reweighted:  # The effect tables report the plain Pearson correlation.
                    correlation = connectivity.compute_correlation(z_scores)
                fisher_z[name][row] = connectivity.compute_fisher_z(correlation)
    if layout.anatomy:
        anatomy = site.select_anatomy(layout.anatomy)
        blocks["anatomy"] = torch.tensor(np.array(anatomy, dtype=np.float32, order="C"))
    t1_slices = _read_t1_slices(site) if study.has_brain_age else None
    return Subjects(_build_table(site, study, site_name), blocks, windows, fisher_z, t1_slices)


def build_value_mask(table: pd.DataFrame, column: str, value: str) -> Mask:
    """Return a mask of the rows whose `column` equals `value`, ignoring letter case."""
    expected = replace_decimal_comma(value.strip().casefold())
    if column.casefold() == "sex":
        codes = [code for code, names in SEX_NAMES.items() if expected in names]
        return np.array(table["sex"].isin(codes))
    columns = [name for name in table if name.casefold() == column.casefold()]
    if (
        column.casefold() == "diagnosis"
        and expected not in DIAGNOSES
        and "diagnosis_as_written" in table
    ):
        columns.append("diagnosis_as_written")
    row_mask = np.zeros(len(table), dtype=bool)
    for name in columns:
        text = table[name].astype("string").str.strip().str.casefold()
        text = text.map(replace_decimal_comma, na_action="ignore")
        row_mask |= np.array((text == expected).fillna(False), dtype=bool)
    return row_mask


def require_task_column(site: SiteData, study: Study) -> None:
    """Raise `LgmfError` if the site's participants table lacks the study's `task.column`."""
    if study.task.column.casefold() not in {name.casefold() for name in site.participants}:
        raise LgmfError(
            f"{site.name}: the participants table has no column {study.task.column!r}, which is "
            "the study's task. Add the column or correct task.column."
        )


def _read_t1_slices(site: SiteData) -> Tensor:
    slices = np.full((len(site), *t1.SLICES_SHAPE), np.nan, dtype=np.float16)
    for row, participant_id in enumerate(site.participants.index):
        if participant_id in site.t1_paths:
            slices[row] = t1.read_slices(site.t1_paths[participant_id])
    return torch.from_numpy(slices)


def _build_table(site: SiteData, study: Study, site_name: str) -> pd.DataFrame:
    table, task = site.participants, study.task
    labels = np.full(len(table), np.nan)
    for label, values in enumerate(task.class_labels):
        for value in values:
            labels[build_value_mask(table, task.column, value)] = label
    if study.data.max_mean_fd and table["mean_fd"].isna().all():
        log.warning("%s has no mean_fd, so data.max_mean_fd excludes no subject there.", site_name)
    excluded_mask = np.array(table["mean_fd"] > (study.data.max_mean_fd or np.inf))
    labels[excluded_mask] = np.nan
    batches = [f"{site_name}/{scanner}" for scanner in table["scanner"].astype("string").fillna("")]
    added_columns: dict[str, object] = {
        Column.SITE: site_name,
        Column.BATCH: batches,
        Column.LABEL: labels,
        Column.EXCLUDED: excluded_mask,
    }
    series = [scans for name, scans in site.series.items() if name not in site.connectivity_only]
    added_columns[Column.TIME_POINTS] = [len(scan) for scan in series[0]] if series else np.nan
    return table.assign(**added_columns)
