"""Send a request to the sites over a Flower Grid, and collect the authenticated responses."""

import logging
import secrets
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from flwr.app import Message
from flwr.serverapp import Grid

from lgmf_core.privacy.secure_aggregation.identity import PublicIdentity
from lgmf_core.protocol import envelope
from lgmf_core.protocol.envelope import Request, Response
from lgmf_core.protocol.messages import Query
from lgmf_core.protocol.plan import StageConfig
from lgmf_core.support.serialisation import Array, Record

log = logging.getLogger(__name__)


class SerialisedRequest(NamedTuple):
    content: bytes
    digest: bytes


class Channel:
    """Addresses sites by name, and attaches the StageConfig only for sites that lack it."""

    def __init__(
        self, grid: Grid, identities_by_node: Mapping[int, PublicIdentity], timeout_seconds: float
    ) -> None:
        self._grid, self._timeout_seconds = grid, timeout_seconds
        self._identities = identities_by_node
        self._node_ids = {site.name: node_id for node_id, site in identities_by_node.items()}
        self._stage_config: StageConfig | None = None
        self._configured_sites: set[str] = set()
        self.bytes_received = 0

    def set_stage_config(self, stage_config: StageConfig) -> None:
        """Use `stage_config` for the following requests."""
        if stage_config is not self._stage_config:
            self._stage_config, self._configured_sites = stage_config, set()
            self._config_bytes = stage_config.to_bytes()
            self._config_digest = envelope.compute_digest(self._config_bytes).hex()

    def extend_timeout(self, elapsed_seconds: float) -> None:
        """Double the timeout if `elapsed_seconds` reached it."""
        if elapsed_seconds >= self._timeout_seconds:
            self._timeout_seconds *= 2
            log.warning(
                "Too few sites answered in time. The timeout is now %g s.", self._timeout_seconds
            )

    def get_connected_sites(self) -> set[str]:
        node_ids = self._grid.get_node_ids()
        return {self._identities[node].name for node in node_ids if node in self._identities}

    def build_request(
        self,
        query: Query[Any],
        sequence_number: int = 0,
        mu_squared: float | None = None,
        signed_keys: Array | None = None,
    ) -> SerialisedRequest:
        """Serialise `query` in a Request with a new nonce."""
        content = Request(
            stage_config_digest=self._config_digest,
            sequence=sequence_number,
            nonce=secrets.token_hex(16),
            mu_squared=mu_squared,
            kind=query.kind,
            body=envelope.serialise_record(query),
            signed_keys=signed_keys,
        ).to_bytes()
        return SerialisedRequest(content, envelope.compute_digest(content))

    def broadcast_request(
        self, request: SerialisedRequest, sites: Collection[str]
    ) -> dict[str, Response]:
        """Return the responses that arrive within the timeout, by site name.

        A site that lost the StageConfig in a restart is sent it, with the request, a second time.
        """
        responses = self._send_request(request, sites)
        restarted_sites = {
            site
            for site, response in responses.items()
            if response.refusal and response.refusal.reason == "missing config"
        }
        if restarted_sites:
            responses = {site: responses[site] for site in responses if site not in restarted_sites}
            self._configured_sites -= restarted_sites
            responses |= self._send_request(request, restarted_sites)
        # A site that refused may not have kept the StageConfig.
        self._configured_sites -= responses.keys()
        self._configured_sites |= {site for site in responses if not responses[site].refusal}
        return responses

    def _send_request(
        self, request: SerialisedRequest, sites: Collection[str]
    ) -> dict[str, Response]:
        if not sites:
            return {}
        without_config = envelope.build_content(request=request.content)
        with_config = envelope.build_content(
            request=request.content, stage_config=self._config_bytes
        )
        outgoing_messages = [
            Message(
                without_config if site in self._configured_sites else with_config,
                self._node_ids[site],
                envelope.MESSAGE_TYPE,
            )
            for site in sites
        ]
        responses = {}
        for reply in self._grid.send_and_receive(outgoing_messages, timeout=self._timeout_seconds):
            sender = self._identities.get(node_id := reply.metadata.src_node_id)
            if sender is None or sender.name not in sites or sender.name in responses:
                log.warning("Rejected a reply from node %d: none was expected.", node_id)
            elif reply.has_error():
                log.warning("%s could not be reached.", sender.name)
            else:
                body = envelope.get_message_part(reply, "response")
                self.bytes_received += len(body)
                try:
                    responses[sender.name] = envelope.verify_response(body, request.digest, sender)
                except ValueError:
                    log.warning(
                        "Rejected a reply from %s: malformed, replayed or forged.", sender.name
                    )
        return responses


def parse_replies[Reply: Record](
    responses: Mapping[str, Response], reply_type: type[Reply]
) -> dict[str, Reply]:
    """Parse the plaintext replies, skipping refusals and malformed replies."""
    replies = {}
    for site, response in responses.items():
        try:
            if response.reply is not None:
                replies[site] = reply_type.from_bytes(response.reply.tobytes())
        except ValueError:
            log.warning("Rejected a malformed reply from %s.", site)
    return replies
