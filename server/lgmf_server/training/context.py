"""The context in which one fold's model is fitted."""

from collections.abc import Callable
from dataclasses import dataclass

from lgmf_core.features.global_statistics import GlobalStatistics
from lgmf_core.protocol.messages import AggregateQuery
from lgmf_core.protocol.plan import Plan, StageConfig
from lgmf_core.study import Study
from lgmf_core.support.serialisation import Record
from lgmf_server.aggregation.aggregator import Aggregator
from lgmf_server.training.budget import Release, build_release_allocator


@dataclass(frozen=True)
class FoldContext:
    """The aggregator, bound to one fold's stage configuration.

    Attributes:
        report_progress: Receives a stage's name, its current step and its expected step count.
    """

    aggregator: Aggregator
    stage_config: StageConfig
    report_progress: Callable[[str, int, int], None]

    @property
    def plan(self) -> Plan:
        return self.stage_config.plan

    @property
    def study(self) -> Study:
        return self.plan.study

    @property
    def global_statistics(self) -> GlobalStatistics:
        assert self.stage_config.global_statistics
        return self.stage_config.global_statistics

    def aggregate_query[Reply: Record](self, label: str, query: AggregateQuery[Reply]) -> Reply:
        """Aggregate a query that has no privacy budget. `label` is its key in the journal."""
        return self.aggregator.aggregate_query(label, self.stage_config, query)

    def aggregate_release[Reply: Record](
        self,
        label: str,
        query: AggregateQuery[Reply],
        release: Release,
        step: int = 1,
        step_count: int = 1,
        scale: float = 1.0,
    ) -> tuple[Reply, float]:
        """Aggregate a query in either privacy mode. Under DP it spends the budget of `release`.

        Args:
            label: The aggregate's key in the journal.
            query: A query with bounded sensitivity.
            release: The release that the query belongs to.
            step: The query's 1-based position within the release.
            step_count: The number of queries in the release.
            scale: A factor on the release's weight in the budget.

        Returns:
            The aggregate, and the standard deviation of the noise in each of its entries.
        """
        allocator = build_release_allocator(
            self.plan.privacy_mode, release, step_count - step + 1, step_count, scale
        )
        reply = self.aggregator.aggregate_query(label, self.stage_config, query, allocator)
        return reply, self.aggregator.get_noise_std(label, self.stage_config)
