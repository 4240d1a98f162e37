"""Run a study's real ServerApp and ClientApps in one process."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch
from joblib import cpu_count
from threadpoolctl import threadpool_limits

from lgmf_client.client_app import create_client_app
from lgmf_client.dataset import LocalDataset
from lgmf_core.cohort.site_data import SiteData
from lgmf_core.features.atlas_geometry import check_atlas_geometry
from lgmf_core.features.region_order import RegionOrderError
from lgmf_core.models.encoders.encoder import load_encoder
from lgmf_core.privacy.secure_aggregation.identity import Identity, PublicIdentity
from lgmf_core.study import Study
from lgmf_core.transport.fleet_api import SERVER_NODE_ID
from lgmf_server.analyses.classification import ClassificationResult
from lgmf_server.analyses.context import StepFailures
from lgmf_server.outcome import Outcome
from lgmf_server.progress import Progress
from lgmf_server.server_app import StudyCoordinator
from lgmf_server.simulation.duplicates import require_distinct_scans
from lgmf_server.simulation.grid import LocalGrid, create_node_context
from lgmf_server.simulation.simulated_site import PERMISSIVE_POLICY, SimulatedSite

type SiteLoaders = Mapping[str, Callable[[], SiteData]]

SEEDED_NOISE_NOTE = (
    "This simulation shows what privacy costs. Its noise follows the study's seed, so its model "
    "carries no guarantee."
)


def simulate(
    study: Study,
    loaders: SiteLoaders,
    output_directory: Path | None = None,
    *,
    pooled: bool = False,
    metrics_only: bool = False,
    on_progress: Callable[[Progress], None] = lambda progress: None,
) -> Outcome:
    """Run a study on simulated sites.

    Args:
        study: The settings. An unset ε means no differential privacy.
        loaders: For each site name, a function that loads the site's data.
        output_directory: If given, each site writes its predictions to `sites/<site>/` in it.
        pooled: Whether a single node holds every site's data.
        metrics_only: Whether to skip the refit on all subjects, the interpretation and the tables.
        on_progress: Called at each step of the study.
    """
    study = resolve_default_epsilon(study)
    loaders = {name: partial(_load_checked_site, load, study) for name, load in loaders.items()}
    sites = create_simulated_sites(study, loaders, output_directory, pooled=pooled)
    identities = get_public_identities(sites)
    outcomes: list[Outcome] = []
    coordinator = StudyCoordinator(
        study,
        identities,
        None,
        on_progress,
        outcomes.append,
        metrics_only=metrics_only,
        check_plan=partial(require_distinct_scans, [site.dataset for site in sites.values()]),
    )
    with open_local_grid(sites) as grid:
        coordinator.create_server_app()(grid, create_node_context(SERVER_NODE_ID))
    outcome = _add_scoring_errors(outcomes[0], sites.values())
    return replace(
        _mark_seeded_noise(outcome) if outcome.mu_squared else outcome, is_simulated=True
    )


def resolve_default_epsilon(study: Study) -> Study:
    """Turn an unset ε into `off`, since a simulation's data is already on one machine."""
    return study if study.privacy.epsilon else study.changed({"privacy.epsilon": "off"})


def create_simulated_sites(
    study: Study,
    loaders: SiteLoaders,
    output_directory: Path | None = None,
    *,
    pooled: bool = False,
    site_class: type[SimulatedSite] = SimulatedSite,
) -> dict[int, SimulatedSite]:
    """Create each node's request handler, keyed by node ID and assigned to the GPUs in turn."""
    loaders_by_node = (
        {"pooled": loaders} if pooled else {name: {name: loaders[name]} for name in loaders}
    )
    policy = PERMISSIVE_POLICY
    if encoder_name := study.model.encoder_name:
        load_encoder(encoder_name)  # Raises for an unknown name.
        policy = policy.model_copy(update={"encoders": (encoder_name,)})
    gpu_count = torch.cuda.device_count()
    if gpu_count:
        # torch initialises its CUDA solvers on first use, which is not thread-safe.
        torch.linalg.cholesky(torch.eye(1, device="cuda"))
    sites = {}
    for index, (name, node_loaders) in enumerate(loaders_by_node.items()):
        device = torch.device("cuda", index % gpu_count) if gpu_count else torch.device("cpu")
        sites[SERVER_NODE_ID + 1 + index] = site_class(
            name,
            LocalDataset(node_loaders, device),
            Identity.generate(),
            policy,
            state_directory=None,
            on_error=_raise_error,
            seed=study.seed,
            output_directory=output_directory,
        )
    return sites


def get_public_identities(sites: Mapping[int, SimulatedSite]) -> dict[int, PublicIdentity]:
    """Return each site's name and public keys, keyed by node ID."""
    return {
        node_id: site.identity.build_public_identity(site.name) for node_id, site in sites.items()
    }


@contextmanager
def open_local_grid(sites: Mapping[int, SimulatedSite]) -> Iterator[LocalGrid]:
    """Yield a Grid that runs one site per core.

    Each of several sites gets one BLAS thread, which also fixes the floating-point summation order.
    """
    core_count, thread_count = cpu_count(), torch.get_num_threads()
    threads_per_site = 1 if len(sites) > 1 else thread_count
    executor = ThreadPoolExecutor(
        core_count, initializer=torch.set_num_threads, initargs=(threads_per_site,)
    )
    try:
        with threadpool_limits(threads_per_site, "blas"):
            yield LocalGrid(
                {node_id: create_client_app(site) for node_id, site in sites.items()}, executor
            )
    finally:
        executor.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)


def _load_checked_site(load_site: Callable[[], SiteData], study: Study) -> SiteData:
    """Check the region order, as a real site does before it enrols."""
    site = load_site()
    check_atlas_geometry(site, study.regions)
    return site


def _add_scoring_errors(outcome: Outcome, sites: Iterable[SimulatedSite]) -> Outcome:
    """Record unscored sites. A region-order error invalidates a private model, so it is raised."""
    failures = StepFailures(outcome.failures)
    for name, error in (item for site in sites for item in site.scoring_errors.items()):
        if outcome.mu_squared and isinstance(error, RegionOrderError):
            raise error
        failures.record_failure(f"the predictions of {name}", error)
    return replace(outcome, failures=failures)


def _mark_seeded_noise(outcome: Outcome) -> Outcome:
    results = {
        name: replace(result, model=result.model.model_copy(update={"seeded_noise": True}))
        if isinstance(result, ClassificationResult)
        else result
        for name, result in outcome.results.items()
    }
    return replace(outcome, results=results, notes=[*outcome.notes, SEEDED_NOISE_NOTE])


def _raise_error(error: Exception) -> NoReturn:
    """Propagate a site's error unredacted, since the researcher owns every site."""
    raise error
