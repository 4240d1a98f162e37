"""A likelihood-ratio membership test for any aggregate that has one additive term per subject.

The attacker holds every record and knows the membership of all subjects but one. Subtracting the
known terms from a release leaves a residual r: the noise, plus the target's term v if the target
is a member. Under Gaussian noise of standard deviation σ, the log likelihood ratio is
(r − v/2)·v / σ².
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from lgmf_client.dataset import LocalDataset
from lgmf_client.handlers.context import QueryContext, handle_query
from lgmf_client.handlers.training_set import TrainingSet
from lgmf_core.features.preprocessing import PreprocessedSubjects
from lgmf_core.protocol.envelope import ReplySchema
from lgmf_core.protocol.messages import AggregateQuery
from lgmf_core.protocol.plan import StageConfig
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.support.serialisation import Record
from lgmf_server.aggregation.aggregator import Aggregator, BudgetAllocator
from lgmf_server.aggregation.channel import Channel
from lgmf_server.aggregation.journal import Journal

MIN_NOISE_STD = 1e-4  # An aggregate without noise still has fixed-point rounding error.


class RecordedRelease(NamedTuple):
    """A released aggregate. `mu_squared` is its claimed privacy cost: infinite without noise."""

    stage_config: StageConfig
    query: AggregateQuery[Any]
    total: FloatArray
    noise_std: float
    mu_squared: float


class LikelihoodRatios(NamedTuple):
    """`log_ratios` has shape [2, target]: row 0 as a non-member, and row 1 as a member."""

    log_ratios: FloatArray
    mu_squared: float


class RecordingAggregator(Aggregator):
    """Records each bounded aggregate over training subjects, as the coordinator receives it."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel, Journal(None), lambda absent_sites: None)
        self.releases: list[RecordedRelease] = []

    def aggregate_query[Reply: Record](
        self,
        label: str,
        stage_config: StageConfig,
        query: AggregateQuery[Reply],
        allocator: BudgetAllocator | None = None,
    ) -> Reply:
        spent_before = self._sum_spent_budget()
        reply = super().aggregate_query(label, stage_config, query, allocator)
        if query.sensitivity and stage_config.fold:
            noise_std = self.get_noise_std(label, stage_config)
            implied_mu_squared = (query.sensitivity / noise_std) ** 2 if noise_std else math.inf
            mu_squared = self._sum_spent_budget() - spent_before or implied_mu_squared
            total = ReplySchema.flatten_reply(reply)[1]
            self.releases.append(RecordedRelease(stage_config, query, total, noise_std, mu_squared))
        return reply

    def _sum_spent_budget(self) -> float:
        return sum(entry.mu_squared for entry in self.journal.get_entries())


def compute_likelihood_ratios(
    releases: list[RecordedRelease], datasets: Iterable[LocalDataset], target_count: int
) -> dict[str, LikelihoodRatios]:
    """Test about `target_count` of one model's training subjects against each of its releases.

    Returns:
        For each message kind, the log ratios and the μ², both summed over that kind's releases.
    """
    site_contexts = [
        (dataset, QueryContext(releases[-1].stage_config, dataset, math.inf))
        for dataset in datasets
    ]
    members = [
        (dataset, row)
        for dataset, context in site_contexts
        for row in np.flatnonzero(context.get_state(TrainingSet).sample_mask)
    ]
    targets = members[:: max(len(members) // target_count, 1)]
    ratios_by_kind: dict[str, LikelihoodRatios] = {}
    for stage_config, stage_releases in _group_by_stage(releases):
        contexts = {
            dataset: QueryContext(stage_config, dataset, math.inf) for dataset, _ in site_contexts
        }
        target_contexts = [
            _SingleSubjectContext(contexts[dataset], int(row)) for dataset, row in targets
        ]
        for release in stage_releases:
            noise = release.total - sum(
                _compute_exact_reply(release, context) for context in contexts.values()
            )
            terms = (_compute_exact_reply(release, context) for context in target_contexts)
            projection, shift = np.array([(term @ noise, term @ term / 2) for term in terms]).T
            log_ratios = np.stack([projection - shift, projection + shift])
            log_ratios /= max(release.noise_std, MIN_NOISE_STD) ** 2
            kind = release.query.kind
            previous = ratios_by_kind.get(kind, LikelihoodRatios(0 * log_ratios, 0))
            ratios_by_kind[kind] = LikelihoodRatios(
                previous.log_ratios + log_ratios, previous.mu_squared + release.mu_squared
            )
    return ratios_by_kind


def _group_by_stage(
    releases: list[RecordedRelease],
) -> Iterator[tuple[StageConfig, list[RecordedRelease]]]:
    for config in {id(release.stage_config): release.stage_config for release in releases}.values():
        yield config, [release for release in releases if release.stage_config is config]


def _compute_exact_reply(release: RecordedRelease, context: QueryContext) -> FloatArray:
    return ReplySchema.flatten_reply(handle_query(release.query, context))[1]


class _SingleSubjectContext(QueryContext):
    """Restricts a site's training set to one row, but keeps the whole site's harmoniser."""

    def __init__(self, site_context: QueryContext, row: int) -> None:
        super().__init__(site_context.stage_config, site_context.dataset, math.inf)
        full_set, subset = site_context.get_state(TrainingSet), self.get_state(TrainingSet)
        row_mask = np.arange(len(full_set.subjects)) == row
        subset.subjects = subset.subjects.select_rows(row_mask)
        subset.inner_folds = subset.inner_folds[row_mask]
        subset.sample_mask = full_set.sample_mask[row_mask]
        if self.stage_config.global_statistics:
            harmoniser, device = full_set.preprocessed.harmoniser, self.dataset.device
            subset.preprocessed = PreprocessedSubjects(
                subset.subjects, harmoniser, self.plan.layout, device
            )
