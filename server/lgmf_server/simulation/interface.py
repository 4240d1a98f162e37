"""Simulate and compare from Python, on sites in memory or on disk, with results as DataFrames."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from lgmf_core.cohort.reading import SiteLoader, find_sites
from lgmf_core.cohort.site_data import SiteData
from lgmf_core.study import Study
from lgmf_core.support.errors import LgmfError
from lgmf_server.outcome import Outcome
from lgmf_server.report.files import write_results
from lgmf_server.simulation.comparison import build_loaders, read_predictions
from lgmf_server.simulation.comparison_table import build_comparison_rows, run_comparison
from lgmf_server.simulation.permutations import add_permutation_test
from lgmf_server.simulation.simulator import SiteLoaders, simulate
from lgmf_server.simulation.staging import stage_results

type SiteSource = Sequence[SiteData] | Mapping[str, SiteData | SiteLoader] | Path | str


@dataclass(frozen=True)
class SimulationResult:
    """The result of `run_study`.

    Attributes:
        outcome: The model, the tables and the metrics.
        predictions: Every site's `predictions.csv`, with a `site` column. It is empty if the study
            trained no model.
    """

    outcome: Outcome
    predictions: pd.DataFrame

    @property
    def metrics(self) -> pd.Series:
        """The scalar entries of `metrics.json`."""
        items = self.outcome.metrics().items()
        return pd.Series(
            {key: value for key, value in items if not isinstance(value, dict | list | tuple)}
        )


def run_study(study: Study, sites: SiteSource, out: Path | str | None = None) -> SimulationResult:
    """Simulate a study, as `lgmf-server simulate` does.

    Args:
        study: The settings. An unset ε means no differential privacy.
        sites: A list of sites, a mapping from names to sites or loaders, or a cohort's directory.
        out: The results directory. If None, no file is kept and no report is rendered.
    """
    loaders = _resolve_loaders(sites)
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        stage_results(Path(out or temporary_directory)) as staging_directory,
    ):
        outcome = add_permutation_test(simulate(study, loaders, staging_directory), loaders)
        if out:
            write_results(outcome, staging_directory)
        predictions = (
            read_predictions(staging_directory, loaders)
            if outcome.classification
            else pd.DataFrame()
        )
    return SimulationResult(outcome, predictions)


def compare(
    study: Study,
    sites: SiteSource,
    *,
    models: Sequence[str] = (),
    trainings: Sequence[str] = (),
    ablations: Sequence[str] = (),
    seeds: int = 1,
    out: Path | str | None = None,
) -> pd.DataFrame:
    """Compare models on the study's split, as `lgmf-server compare` does.

    Args:
        study: The base settings.
        sites: As for `run_study`.
        models: Values of `model.name`. The first is the reference; the default is the study's.
        trainings: The first model's training modes, from `federated`, `pooled` and `alone`.
        ablations: Named variants of the first model, or `all`.
        seeds: The number of consecutive seeds to average over.
        out: A directory that caches finished runs, so that a repeated call resumes.

    Returns:
        The table that `run_comparison` describes.
    """
    rows = build_comparison_rows(study, models, trainings, ablations)
    loaded_sites = {name: load() for name, load in _resolve_loaders(sites).items()}
    with tempfile.TemporaryDirectory() as temporary_directory:
        return run_comparison(
            rows, loaded_sites, seeds, Path(out or temporary_directory), lambda progress: None
        )


def _resolve_loaders(sites: SiteSource) -> SiteLoaders:
    if isinstance(sites, Path | str):
        return find_sites(Path(sites))
    sites_by_name = sites if isinstance(sites, Mapping) else {site.name: site for site in sites}
    if not sites_by_name or len(sites_by_name) < len(sites):
        raise LgmfError(
            f"`sites` has {len(sites)} sites with {len(sites_by_name)} distinct names. "
            "Give at least one site, each with a name of its own."
        )
    if invalid_names := [
        name for name in sites_by_name if Path(name).name != name or name in ("", "..")
    ]:
        raise LgmfError(
            f"A site's name becomes a directory name, so it cannot be {invalid_names[0]!r}. "
            "Rename the site."
        )
    return build_loaders(sites_by_name)
