"""Run several models on the same folds: as local baselines, federated and pooled."""

import hashlib
import json
import tempfile
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pandas as pd

import lgmf_client
import lgmf_core
import lgmf_server
from lgmf_core.cohort.reading import SiteLoader
from lgmf_core.cohort.site_data import SiteData
from lgmf_core.privacy_mode import PrivacyMode
from lgmf_core.study import Study
from lgmf_core.support.disk_cache import compute_source_digest, read_cache_file, replace_cache_file
from lgmf_server.outcome import PACKAGES
from lgmf_server.progress import Progress
from lgmf_server.simulation.simulator import SiteLoaders, simulate

FORMAT_VERSION = 2
SCORE_COLUMNS = ["subject", "site", "fold", "patient", "probability", "probability_alone"]


class ComparisonCell(NamedTuple):
    """One row of the comparison at one seed. `training` is "alone", "federated" or "pooled"."""

    variant: str
    training: str
    study: Study


class ComparisonRunner:
    """Runs cells, and caches their scores under a digest of the settings, data and code."""

    def __init__(self, sites: Mapping[str, SiteData], cache_directory: Path) -> None:
        self._sites, self._cache_directory = sites, cache_directory
        self._digests = (
            _compute_data_digest(sites),
            compute_source_digest(lgmf_core, lgmf_client, lgmf_server),
        )

    def get_scores(
        self, cell: ComparisonCell, on_progress: Callable[[Progress], None]
    ) -> pd.DataFrame:
        """Return each test subject's `SCORE_COLUMNS` and scanner, running any uncached cell.

        An "alone" cell reuses the federated run, in which each site also fits its local baseline,
        without noise and on the same folds.
        """
        is_pooled = cell.training == "pooled"
        path = self._get_cache_path(cell.study, is_pooled)
        scores = read_cache_file(path, _decode_scores)
        if scores is None:
            scores = self._run_study(cell.study, is_pooled, on_progress)
            content = {"format": FORMAT_VERSION, "scores": scores.to_dict("list")}
            with replace_cache_file(path) as file:
                file.write(json.dumps(content).encode())
        scanners = {
            f"{name}/{participant_id}": str(scanner)
            for name, site in self._sites.items()
            for participant_id, scanner in site.participants["scanner"].dropna().items()
        }
        scores = scores.assign(scanner=[scanners.get(key, "") for key in scores["subject"]])
        if cell.training == "alone":
            return scores.assign(probability=scores["probability_alone"])
        return scores

    def _get_cache_path(self, study: Study, is_pooled: bool) -> Path:
        encoder_digest = compute_source_digest(PrivacyMode.from_study(study).encoder)
        package_versions = [version(package) for package in PACKAGES]
        key = [FORMAT_VERSION, *self._digests, encoder_digest, package_versions, is_pooled]
        stem = hashlib.sha256(f"{key}{study.model_dump_json()}".encode()).hexdigest()[:20]
        return self._cache_directory / f"{stem}.json"

    def _run_study(
        self, study: Study, is_pooled: bool, on_progress: Callable[[Progress], None]
    ) -> pd.DataFrame:
        with tempfile.TemporaryDirectory() as directory:
            simulate(
                study,
                build_loaders(self._sites),
                Path(directory),
                pooled=is_pooled,
                metrics_only=True,
                on_progress=on_progress,
            )
            rows = read_predictions(Path(directory), self._sites).dropna(subset="diagnosis")
        is_patient = rows["diagnosis"].str.lstrip("'") == study.task.positive_name.lstrip("'")
        subject_keys = rows["site"] + "/" + rows["participant_id"]
        rows = rows.assign(subject=subject_keys, fold=rows["model"], patient=is_patient)
        return rows[SCORE_COLUMNS]


def build_loaders(sites: Mapping[str, SiteData | SiteLoader]) -> SiteLoaders:
    """Wrap each in-memory site in a loader, and pass existing loaders through."""
    return {
        name: (lambda site=site: site) if isinstance(site, SiteData) else site
        for name, site in sites.items()
    }


def read_predictions(output_directory: Path, sites: Iterable[str]) -> pd.DataFrame:
    """Concatenate the simulated sites' predictions.csv files, adding a `site` column."""
    text_dtypes = dict.fromkeys(("participant_id", "diagnosis", "model"), str)
    tables = {
        site: pd.read_csv(
            output_directory / "sites" / site / "predictions.csv",
            dtype=text_dtypes,
            keep_default_na=False,
            na_values="",
        )
        for site in sites
    }
    tables = {site: table for site, table in tables.items() if len(table)} or tables
    return pd.concat(tables, names=["site", None]).reset_index("site").reset_index(drop=True)


def _decode_scores(file: IO[bytes]) -> pd.DataFrame:
    return pd.DataFrame(json.load(file)["scores"])[SCORE_COLUMNS]


def _compute_data_digest(sites: Mapping[str, SiteData]) -> str:
    digest = hashlib.sha256()
    for name, site in sites.items():
        t1_times = {subject: path.stat().st_mtime_ns for subject, path in site.t1_paths.items()}
        metadata = (name, list(site.series), list(site.anatomy), site.repetition_time, t1_times)
        layout = (site.regions, site.connectivity_only, site.public_subject_count, site.has_folds)
        digest.update(f"{metadata}{layout}{site.participants.to_csv()}".encode())
        for array in (site.anatomy, *(scan for scans in site.series.values() for scan in scans)):
            digest.update(np.asarray(array, dtype=np.float32).tobytes())
    return digest.hexdigest()
