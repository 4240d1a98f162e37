"""A site for simulations, whose data is already on the researcher's machine."""

from dataclasses import dataclass, field
from pathlib import Path

from lgmf_client.enforcement.policy import Policy
from lgmf_client.enforcement.request_handler import SiteRequestHandler, capture_scoring_error
from lgmf_client.handlers.context import QueryContext
from lgmf_client.handlers.held_out import HeldOutEvaluator
from lgmf_client.site_results import save_local_results
from lgmf_core.privacy.secure_aggregation.identity import derive_key
from lgmf_core.protocol.envelope import Request

# Pooled and single-site comparisons have no partners, and a researcher may try any ε.
PERMISSIVE_POLICY = Policy(
    largest_epsilon=1e9,
    lifetime_epsilon=1e9,
    most_aggregations=10**9,
    fewest_partners=0,
    colluding_sites=0,
    smallest_group=1,
    share_site_results=True,
    allow_non_private=True,
    allow_unmasked=True,
)


@dataclass
class SimulatedSite(SiteRequestHandler):
    """The only request handler whose noise is seeded, and therefore reproducible.

    Attributes:
        output_directory: If set, predictions are written to its sites/<site>/.
        scoring_errors: By site, the error that a real site would report to its administrator.
    """

    seed: int = 0
    output_directory: Path | None = None
    scoring_errors: dict[str, Exception] = field(default_factory=dict)

    def generate_noise_key(self, request: Request) -> bytes:
        return derive_key(str(self.seed).encode(), f"noise/{request.sequence}/{self.name}".encode())

    def save_results(self, context: QueryContext, report: str) -> None:
        for site_name in self.dataset.site_names if context.stage_config.models else ():
            if error := capture_scoring_error(self._score_site, context, site_name):
                self.scoring_errors[site_name] = error

    def _score_site(self, context: QueryContext, site_name: str) -> None:
        if self.output_directory:
            save_local_results(context, site_name, self.output_directory / "sites" / site_name)
        else:
            context.get_state(HeldOutEvaluator).check_region_order(site_name)
