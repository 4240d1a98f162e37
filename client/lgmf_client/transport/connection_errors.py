"""Diagnose a failed request: which connection step failed, and how to fix it."""

import socket
import ssl
import time
from collections.abc import Iterator

import httpx
from pydantic import ValidationError

from lgmf_client.transport.proxy import ConnectionRoute
from lgmf_core.support.errors import LgmfError
from lgmf_core.transport import routes
from lgmf_core.transport.routes import Rejection, RejectionReason

# OpenSSL's codes for a certificate that is not yet valid or has expired, and for a wrong host.
DATE_VERIFY_CODES = (9, 10)
HOST_VERIFY_CODES = (62, 64)

FIREWALL_STEP = "firewall"
CLOCK_ADVICE = "Synchronise both machines' clocks, for example with `timedatectl set-ntp true`."
NEW_INVITE_ADVICE = "Ask the coordinator for a new invite."
PERMANENT_REJECTIONS = {
    RejectionReason.REVOKED: (
        "revoked key",
        "the coordinator has revoked this site. To return, ask it for a new invite.",
    ),
    RejectionReason.UNKNOWN_KEY: (
        "key",
        f"the coordinator does not know this site's key. {NEW_INVITE_ADVICE}",
    ),
    RejectionReason.UNKNOWN_INVITE: (
        "invite",
        f"this invite was replaced or never issued. {NEW_INVITE_ADVICE}",
    ),
    RejectionReason.EXPIRED_INVITE: ("invite", f"this invite has expired. {NEW_INVITE_ADVICE}"),
    RejectionReason.USED_INVITE: (
        "invite",
        "this invite has already been used. Run `join` with the --home that used it. If that was "
        "not you, ask the coordinator to revoke this site and invite it again.",
    ),
    RejectionReason.OVERSIZED: (
        "upload",
        "a message was too large for the coordinator. Install the same version on both.",
    ),
}


class ConnectionFailedError(LgmfError):
    """A failed request to the coordinator.

    Attributes:
        step: The connection step that failed, such as "TCP" or "certificate".
        is_permanent: Whether a retry cannot succeed.
        reason: The coordinator's reason, if it rejected the request.
    """

    def __init__(
        self,
        step: str,
        advice: str,
        *,
        is_permanent: bool = False,
        reason: RejectionReason | None = None,
    ) -> None:
        super().__init__(f"Connection failed at the {step} step: {advice}")
        self.step = step
        self.is_permanent = is_permanent
        self.reason = reason


def diagnose_error(error: Exception, route: ConnectionRoute) -> ConnectionFailedError:
    """Infer the failed step from `error` alone, without sending any further request."""
    if isinstance(error, httpx.HTTPStatusError):
        return _diagnose_rejection(error.response)
    if isinstance(error, httpx.ProxyError):
        return ConnectionFailedError(
            "proxy",
            f"{route.proxy_address} would not connect to {route.coordinator} ({error}). Check the "
            "user and password in HTTPS_PROXY, and ask for that address and port to be allowed.",
        )
    causes = list(_iterate_causes(error))
    for cause in causes:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return _diagnose_certificate_error(cause, route)
    if not isinstance(error, httpx.TransportError | ssl.SSLError):
        return ConnectionFailedError(
            "version",
            f"LGMF {routes.VERSION} cannot parse the coordinator's response. "
            "Install the version that the coordinator runs.",
            is_permanent=True,
        )
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        return _diagnose_connect_error(causes, route)
    if isinstance(error, httpx.ReadTimeout | httpx.WriteTimeout):
        return ConnectionFailedError(
            FIREWALL_STEP,
            f"the connection to {route.coordinator} timed out without being closed. The usual "
            "cause is a firewall or NAT that drops idle connections, which stalls every round. "
            f"Have its idle timeout raised above {routes.LONG_POLL_SECONDS:.0f} s.",
        )
    return ConnectionFailedError(
        "TCP",
        f"the connection to {route.coordinator} was closed. If this persists, check that the "
        "coordinator is running and that no firewall closes long connections.",
    )


def _diagnose_connect_error(
    causes: list[BaseException], route: ConnectionRoute
) -> ConnectionFailedError:
    handshake_errors = [cause for cause in causes if type(cause) is ssl.SSLError]
    if handshake_errors:
        return ConnectionFailedError(
            "TLS",
            f"{route.coordinator} did not respond with TLS 1.3 ({handshake_errors[0].reason}). "
            "Check that the address is the coordinator's, and no load balancer terminates TLS.",
        )
    if route.proxy:
        return ConnectionFailedError(
            "proxy",
            f"no connection through {route.proxy_address}. Correct HTTPS_PROXY, or add "
            f"{route.coordinator.host} to NO_PROXY to connect directly.",
        )
    if any(isinstance(cause, socket.gaierror) for cause in causes):
        return ConnectionFailedError(
            "name lookup",
            f"{route.coordinator.host} does not resolve. Check this machine's DNS, or set "
            "HTTPS_PROXY if external hosts are reached through a proxy.",
        )
    is_refused = any(isinstance(cause, ConnectionRefusedError) for cause in causes)
    return ConnectionFailedError(
        "TCP",
        f"{route.coordinator} {'refused the connection' if is_refused else 'timed out'}. Check "
        f"that `lgmf-server run` is running and that firewalls allow port "
        f"{route.coordinator.port}, or set HTTPS_PROXY.",
    )


def _diagnose_certificate_error(
    error: ssl.SSLCertVerificationError, route: ConnectionRoute
) -> ConnectionFailedError:
    if error.verify_code in DATE_VERIFY_CODES:
        return ConnectionFailedError(
            "clock",
            f"by this machine's clock, the {error.verify_message}. {CLOCK_ADVICE} If they are "
            "right, ask the coordinator to restart, which renews its certificate.",
        )
    if error.verify_code in HOST_VERIFY_CODES:
        advice = (
            f"the coordinator's certificate is not for {route.coordinator.host}. "
            f"{NEW_INVITE_ADVICE}"
        )
    else:
        inspector = f"the proxy {route.proxy_address}" if route.proxy else "a firewall here"
        advice = (
            f"the certificate at {route.coordinator} is not signed by this invite's CA. Either a "
            "load balancer in front of the coordinator terminates TLS, and must pass TCP through "
            f"instead; or {inspector} inspects TLS, and must exempt that address; or the invite "
            "is for another federation."
        )
    return ConnectionFailedError("certificate", advice, is_permanent=True)


def _diagnose_rejection(response: httpx.Response) -> ConnectionFailedError:
    try:
        rejection = Rejection.model_validate_json(response.content)
    except ValidationError:
        return ConnectionFailedError(
            "request",
            f"the coordinator returned HTTP {response.status_code}. If this persists, ask it to "
            "check coordinator.log.",
        )
    reason = rejection.reason
    if rejection.version != routes.VERSION:
        advice = (
            f"the coordinator runs LGMF {rejection.version} and this site runs {routes.VERSION}. "
            "Install the same version on both."
        )
        return ConnectionFailedError("version", advice, is_permanent=True, reason=reason)
    if reason == RejectionReason.CLOCK:
        skew_seconds = time.time() - rejection.time
        advice = (
            f"this machine's clock is {abs(skew_seconds):.0f} s "
            f"{'ahead of' if skew_seconds > 0 else 'behind'} the coordinator's. {CLOCK_ADVICE}"
        )
        return ConnectionFailedError("clock", advice, reason=reason)
    step, advice = PERMANENT_REJECTIONS.get(
        reason, ("request", f"the coordinator rejected it ({reason}). Ask it to check its log.")
    )
    return ConnectionFailedError(step, advice, is_permanent=True, reason=reason)


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
