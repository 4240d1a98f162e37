"""Track which sites are available for an aggregation, and why the others are not."""

import logging
import time
from collections.abc import Callable, Collection, Mapping

import numpy as np

from lgmf_core.privacy.secure_aggregation.masking import SIGNED_KEY_BYTES
from lgmf_core.protocol.accountant_state import AccountantState, select_corroborated_state
from lgmf_core.protocol.envelope import Refusal, Response
from lgmf_core.protocol.messages import KeyExchangeQuery, KeyExchangeReply
from lgmf_core.protocol.plan import Plan
from lgmf_core.support.errors import LgmfError
from lgmf_core.support.serialisation import Array
from lgmf_server.aggregation.channel import Channel, parse_replies
from lgmf_server.aggregation.journal import MAX_WITHHELD_SEEDS, Journal

log = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 0.5
# A refusal needs an administrator's action, and every retry adds a line to the site's audit log.
REFUSAL_BACKOFF_FACTOR = 6
MAX_BACKOFF_FACTOR = 600
IMMEDIATE_ATTEMPT_COUNT = 3
REFUSAL_MESSAGES = {
    "failed": "failed. Its own log says why.",
    "missing config": "could not read the study. Install the same LGMF version everywhere.",
    "not finite": "computed a value that is not finite. Run `lgmf-client check` there.",
    "overflow": "computed a value too large to mask. Run `lgmf-client check` there.",
}


class ClientManager:
    """Holds each site's ephemeral key for the current plan, and its latest refusal."""

    def __init__(
        self, channel: Channel, journal: Journal, on_wait: Callable[[list[str]], None]
    ) -> None:
        self._channel, self._journal, self._on_wait = channel, journal, on_wait
        self._plan_id = ""
        self._signed_keys: dict[str, Array] = {}
        self._reported_states: dict[str, AccountantState] = {}
        self._refusal_messages: dict[str, str] = {}

    def get_connected_sites(self, plan: Plan) -> set[str]:
        return self._channel.get_connected_sites() & set(plan.site_names)

    def get_eligible_sites(self, plan: Plan) -> set[str]:
        """Return the connected sites that have not been banned from aggregations."""
        return self.get_connected_sites(plan) - set(self._journal.get_banned_sites())

    def record_withheld_seeds(self, plan: Plan, sites: set[str]) -> None:
        """Count a charged attempt that `sites` left masked, and ban those that repeat this.

        Raises:
            LgmfError: The bans would leave no quorum. Nothing is recorded, so a restart retries.
        """
        counts = self._journal.get_withheld_seed_counts()
        new_bans = sorted(site for site in sites if counts[site] + 1 >= MAX_WITHHELD_SEEDS)
        if plan.site_count - len({*self._journal.get_banned_sites(), *new_bans}) < plan.quorum:
            raise LgmfError(
                f"{', '.join(new_bans)} again withheld the mask seed of an aggregation, which "
                "spends privacy budget without a result, and the other sites are fewer than the "
                f"quorum of {plan.quorum}. Resume once the fault is corrected there, or start a "
                "new study with other sites."
            )
        self._journal.add_withheld_seeds(sites)
        for site in new_bans:
            log.warning("%s", describe_ban(site))

    def wait_before_attempt(self, plan: Plan, attempt_index: int) -> None:
        """Back off exponentially, since a site limits the attempts of a private study."""
        if attempt_index >= IMMEDIATE_ATTEMPT_COUNT:
            factor = min(2 ** (attempt_index - IMMEDIATE_ATTEMPT_COUNT), MAX_BACKOFF_FACTOR)
            deadline = time.monotonic() + factor * POLL_INTERVAL_SECONDS
            while time.monotonic() < deadline:
                self.wait_for_sites(set(plan.site_names) - self._signed_keys.keys())

    def wait_for_quorum(self, plan: Plan, excluded_sites: set[str]) -> set[str]:
        """Block until a quorum of sites has exchanged keys, and return all sites that have.

        `excluded_sites` is cleared in place if the other sites do not form a quorum.
        """
        if plan.id != self._plan_id:
            self._plan_id, self._signed_keys, self._reported_states = plan.id, {}, {}
        while True:
            candidates = self.get_eligible_sites(plan) - excluded_sites
            if sites_without_keys := candidates - self._signed_keys.keys():
                self._exchange_keys(plan, sites_without_keys)
            if len(ready_sites := candidates & self._signed_keys.keys()) >= plan.quorum:
                return ready_sites
            self.wait_for_sites(set(plan.site_names) - ready_sites)
            excluded_sites.clear()

    def build_key_matrix(self, plan: Plan, sites: Collection[str]) -> Array:
        """Return `Request.signed_keys`: a row per site of `plan`, zero if not in `sites`."""
        zero_key = np.zeros(SIGNED_KEY_BYTES, np.uint8)
        return np.stack(
            [self._signed_keys[name] if name in sites else zero_key for name in plan.site_names]
        )

    def invalidate_keys(self, sites: Collection[str]) -> None:
        """Force a new key exchange, since a restarted site has a new key and maybe other totals."""
        for site in sites:
            self._signed_keys.pop(site, None)

    def record_refusals(self, responses: Mapping[str, Response]) -> None:
        """Keep each site's refusal until it replies, and log each distinct refusal once."""
        for site, response in responses.items():
            if not response.refusal:
                self._refusal_messages.pop(site, None)
            elif response.refusal.reason != "out of sync":
                if self._refusal_messages.get(site) != (text := format_refusal(response.refusal)):
                    log.warning("%s %s", site, text)
                self._refusal_messages[site] = text

    def wait_for_sites(self, sites: Collection[str]) -> None:
        """Report `sites` to `on_wait`, with their refusals, and sleep for one poll interval."""
        refusals = {site: text for site, text in self._refusal_messages.items() if site in sites}
        self._on_wait(
            [f"{site} ({refusals[site]})" if site in refusals else site for site in sorted(sites)]
        )
        time.sleep(POLL_INTERVAL_SECONDS * (REFUSAL_BACKOFF_FACTOR if refusals else 1))

    def _exchange_keys(self, plan: Plan, sites: set[str]) -> None:
        """Fetch the sites' keys. Each raises its accountant state to the journal's.

        The journal's is raised to what two sites report, so that one cannot invent spending.
        """
        query = KeyExchangeQuery(accountant_state=self._journal.get_state())
        responses = self._channel.broadcast_request(self._channel.build_request(query), sites)
        self.record_refusals(
            {site: response for site, response in responses.items() if response.refusal}
        )
        for site, reply in parse_replies(responses, KeyExchangeReply).items():
            if reply.signed_key.shape == (SIGNED_KEY_BYTES,) and reply.signed_key.dtype == np.uint8:
                self._signed_keys[site] = reply.signed_key
                self._journal.write_signed_key(site, reply.signed_key.tobytes())
            self._reported_states[site] = plan.clip_accountant_state(reply.accountant_state)
        state = select_corroborated_state(self._reported_states.values(), min(2, plan.site_count))
        if self._journal.merge_state(state):
            log.warning("The sites have spent more than the journal records. It is now counted.")


def describe_ban(site: str) -> str:
    return (
        f"{site} withheld its mask seed in {MAX_WITHHELD_SEEDS} aggregations, each of which spent "
        "privacy budget without a result. It was excluded from the rest of the study."
    )


def format_refusal(refusal: Refusal) -> str:
    """Return printable text that completes a sentence whose subject is the site's name."""
    detail = "".join(filter(str.isprintable, refusal.detail))
    return REFUSAL_MESSAGES.get(refusal.reason, f"refuses: {detail}")
