"""The coordinator's two sources of data: aggregates over sites, and plaintext replies."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Collection

from lgmf_core.privacy.accounting import Partition, is_within_budget
from lgmf_core.privacy.secure_aggregation import fixed_point, masking
from lgmf_core.privacy.secure_aggregation.identity import KEY_BYTES
from lgmf_core.protocol.envelope import Response
from lgmf_core.protocol.messages import AggregateQuery, MaskSeedQuery, MaskSeedReply, Query
from lgmf_core.protocol.noise_calibration import compute_required_noise_std
from lgmf_core.protocol.plan import Plan, StageConfig
from lgmf_core.support.errors import LgmfError
from lgmf_core.support.serialisation import Record
from lgmf_server.aggregation.channel import Channel, SerialisedRequest, parse_replies
from lgmf_server.aggregation.client_manager import ClientManager, format_refusal
from lgmf_server.aggregation.journal import Journal
from lgmf_server.aggregation.validation import check_total_norm, filter_valid_contributions

log = logging.getLogger(__name__)

MIN_MU_SQUARED = 1e-9
RESTART_GRACE_SECONDS = 30.0  # How long a charged aggregation waits for a site to restart.

# Maps the remaining μ² of a partition to the μ² of the next attempt.
type BudgetAllocator = Callable[[float], float]


class BudgetExhaustedError(LgmfError):
    """Repeated attempts have spent the budget that was available to a release."""


class DivergedError(LgmfError):
    """Too many sites computed values that are not finite or cannot be encoded."""


class Aggregator:
    """Sends queries to the sites, retries after dropouts, and journals every aggregate.

    Args:
        channel: The connection to the sites.
        journal: The checkpoint, which also holds the coordinator's privacy accounts.
        on_wait: Called repeatedly with the unavailable sites while waiting for them.
    """

    def __init__(
        self, channel: Channel, journal: Journal, on_wait: Callable[[list[str]], None]
    ) -> None:
        self._channel, self.journal = channel, journal
        self._client_manager = ClientManager(channel, journal, on_wait)

    def aggregate_query[Reply: Record](
        self,
        label: str,
        stage_config: StageConfig,
        query: AggregateQuery[Reply],
        allocator: BudgetAllocator | None = None,
    ) -> Reply:
        """Return the sum of the replies of a quorum of sites, waiting for one without a timeout.

        Args:
            label: The aggregate's unique name within its fold. After a restart, the result is
                replayed from the journal under this name.
            stage_config: The plan, fold and models that `query` assumes.
            query: The query for every site.
            allocator: Required in a private study. Its μ² is charged for every attempt that
                reaches the unmasking step.

        Raises:
            BudgetExhaustedError: The remaining budget does not allow another attempt.
            DivergedError: The sites' values are not finite, or overflow.
            LgmfError: The query failed twice at too many sites, too many sites withheld their
                mask seeds, or the total is impossible.
        """
        label, plan = _qualify_label(label, stage_config), stage_config.plan
        if stored_reply := self.journal.read_reply(label):
            return query.get_reply_type().from_bytes(stored_reply)
        self._channel.set_stage_config(stage_config)
        excluded_sites, retried_sites, failed_sites = set[str](), set[str](), set[str]()
        permanent_failures: dict[str, Response] = {}
        for attempt_index in itertools.count():
            if plan.study.private:
                self._client_manager.wait_before_attempt(plan, attempt_index)
            sites = self._client_manager.wait_for_quorum(plan, excluded_sites=excluded_sites)
            start_time, start_bytes = time.perf_counter(), self._channel.bytes_received
            mu_squared = self._allocate_budget(stage_config, query.partition, allocator)
            entries = (
                stage_config.build_ledger_entries(query.partition, mu_squared) if mu_squared else []
            )
            if not plan.is_masked:
                self.journal.add_entries(label, entries)
            keys = self._client_manager.build_key_matrix(plan, sites)
            sequence = self.journal.begin_attempt(label)
            request = self._channel.build_request(query, sequence, mu_squared, keys)
            responses = self._channel.broadcast_request(request, sites)
            # A site stops after an error in its files, so a second failure is due to the query.
            failures = _filter_refusals(responses, "failed")
            permanent_failures |= {site: failures[site] for site in failed_sites & failures.keys()}
            permanent_failures |= _filter_refusals(responses, "not finite", "overflow")
            failed_sites |= failures.keys()
            _raise_if_unrecoverable(plan, permanent_failures)
            self._client_manager.record_refusals(responses)
            required_std = compute_required_noise_std(plan.study, query, mu_squared)
            allowed_stds = required_std * plan.compute_noise_fraction(len(sites)), required_std
            contributions = filter_valid_contributions(responses, query.encoding, allowed_stds)
            if len(responses) < plan.quorum:
                self._channel.extend_timeout(time.perf_counter() - start_time)
            missing_sites, seeds = sites - contributions.keys(), dict[str, bytes]()
            if plan.is_masked and not missing_sites:
                self.journal.add_entries(label, entries)
                seeds = self._request_mask_seeds(plan, request, sites, is_charged=bool(entries))
                missing_sites = sites - seeds.keys()
                if entries and missing_sites:
                    self._client_manager.record_withheld_seeds(plan, missing_sites)
            if not missing_sites:
                break
            log.info("%s did not finish %s. Retrying.", ", ".join(sorted(missing_sites)), label)
            self._client_manager.invalidate_keys(missing_sites)
            restarted_sites = _filter_refusals(responses, "out of sync").keys() - retried_sites
            excluded_sites |= missing_sites - restarted_sites
            retried_sites |= missing_sites

        first, *others = contributions.values()
        total = first.words.copy()
        for contribution in others:
            total += contribution.words
        masking.remove_self_masks(total, seeds.values())
        values = fixed_point.decode_words(total, query.encoding)
        reply = first.reply_schema.unflatten_reply(query.get_reply_type(), values)
        noise_std = math.hypot(*(contribution.noise_std for contribution in contributions.values()))
        check_total_norm(label, plan, query, values, noise_std)
        bytes_per_site = (self._channel.bytes_received - start_bytes) / len(sites)
        self.journal.write_reply(
            label, reply.to_bytes(), time.perf_counter() - start_time, bytes_per_site, noise_std
        )
        return reply

    def get_noise_std(self, label: str, stage_config: StageConfig) -> float:
        """Return the σ of the total noise that the sites added to a finished aggregate."""
        return self.journal.get_noise_std(_qualify_label(label, stage_config))

    def query_connected_sites[Reply: Record](
        self, stage_config: StageConfig, query: Query[Reply]
    ) -> dict[str, Reply]:
        """Return the plaintext replies that arrive within the timeout, by site name."""
        sites = self._client_manager.get_connected_sites(stage_config.plan)
        return self._query_sites(stage_config, query, sites)

    def query_all_sites[Reply: Record](
        self, stage_config: StageConfig, query: Query[Reply]
    ) -> dict[str, Reply]:
        """Return every site's plaintext reply, retrying after disconnections and refusals."""
        replies: dict[str, Reply] = {}
        all_sites = set(stage_config.plan.site_names)
        while True:
            connected_sites = self._client_manager.get_connected_sites(stage_config.plan)
            replies |= self._query_sites(stage_config, query, connected_sites - replies.keys())
            if replies.keys() == all_sites:
                return replies
            self._client_manager.wait_for_sites(all_sites - replies.keys())

    def _query_sites[Reply: Record](
        self, stage_config: StageConfig, query: Query[Reply], sites: Collection[str]
    ) -> dict[str, Reply]:
        self._channel.set_stage_config(stage_config)
        responses = self._channel.broadcast_request(self._channel.build_request(query), sites)
        self._client_manager.record_refusals(responses)
        return parse_replies(responses, query.get_reply_type())

    def _allocate_budget(
        self, stage_config: StageConfig, partition: Partition, allocator: BudgetAllocator | None
    ) -> float | None:
        if allocator is None or not stage_config.plan.budget:
            return None
        budget, entries = stage_config.plan.budget, self.journal.get_entries()
        spent_mu_squared = max(
            sum(entry.mu_squared for entry in entries if entry[:2] == account[:2])
            for account in stage_config.build_ledger_entries(partition, 0)
        )
        mu_squared = allocator(budget - spent_mu_squared)
        total_mu_squared = spent_mu_squared + mu_squared
        if mu_squared < MIN_MU_SQUARED or not is_within_budget(total_mu_squared, budget):
            raise BudgetExhaustedError(
                "Repeated rounds have used up the privacy budget. Start a new study."
            )
        return mu_squared

    def _request_mask_seeds(
        self, plan: Plan, request: SerialisedRequest, sites: set[str], *, is_charged: bool
    ) -> dict[str, bytes]:
        """Collect the self-mask seeds of `request`. A site's seed survives its restart."""
        query = MaskSeedQuery(request_digest=request.digest.hex())
        seed_request = self._channel.build_request(query)
        grace_seconds = is_charged * min(RESTART_GRACE_SECONDS, plan.study.deadline_seconds)
        deadline = time.monotonic() + grace_seconds
        seeds: dict[str, bytes] = {}
        while True:
            connected_sites = self._client_manager.get_eligible_sites(plan)
            recipients = (sites & connected_sites) - seeds.keys()
            responses = self._channel.broadcast_request(seed_request, recipients)
            for site, seed in parse_replies(responses, MaskSeedReply).items():
                if seed.value.nbytes == KEY_BYTES:
                    seeds[site] = seed.value.tobytes()
            missing_sites = sites - seeds.keys()
            has_quorum = len(connected_sites - missing_sites) >= plan.quorum
            can_retry = has_quorum and time.monotonic() >= deadline
            if not missing_sites or missing_sites & responses.keys() or can_retry:
                return seeds
            self._client_manager.wait_for_sites(missing_sites)


def _qualify_label(label: str, stage_config: StageConfig) -> str:
    return f"{stage_config.fold.name if stage_config.fold else 'results'}/{label}"


def _filter_refusals(responses: dict[str, Response], *reasons: str) -> dict[str, Response]:
    return {
        site: response
        for site, response in responses.items()
        if response.refusal and response.refusal.reason in reasons
    }


def _raise_if_unrecoverable(plan: Plan, permanent_failures: dict[str, Response]) -> None:
    """Unlike a disconnection or a policy refusal, these failures recur on every retry."""
    overflows = _filter_refusals(permanent_failures, "overflow")
    if overflows or plan.site_count - len(permanent_failures) < plan.quorum:
        site, response = min((overflows or permanent_failures).items())
        assert response.refusal
        error_type = LgmfError if response.refusal.reason == "failed" else DivergedError
        raise error_type(f"{site} {format_refusal(response.refusal)}")
