"""The HTTPS server on the coordinator's only port."""

import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from lgmf_core.support.errors import LgmfError
from lgmf_core.transport.address import Address


def get_default_bind_address(public_address: Address) -> Address:
    """Return a wildcard address, or a loopback address if `public_address` is one."""
    if public_address.host == "localhost":
        return Address("127.0.0.1", public_address.port)
    if public_address.ip and public_address.ip.is_loopback:
        return public_address
    return Address("::" if socket.has_dualstack_ipv6() else "0.0.0.0", public_address.port)


@contextmanager
def serve_https(app: ASGIApp, bind_address: Address, tls_context: ssl.SSLContext) -> Iterator[None]:
    """Serve `app` over TLS from a background thread."""
    config = uvicorn.Config(
        app,
        ssl_context_factory=lambda config, default: tls_context,
        http="h11",  # The other parser puts no limit on a request's headers.
        ws="none",
        lifespan="off",
        proxy_headers=False,
        server_header=False,
        access_log=False,
        log_config=None,
        log_level="critical",
        timeout_keep_alive=60,
        timeout_graceful_shutdown=1,
    )
    server = _AbortingServer(config)
    with _open_listener(bind_address) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), name="https", daemon=True)
        thread.start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()


class _AbortingServer(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Abort all connections, because long polls would outlast a graceful shutdown."""
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)


def _open_listener(bind_address: Address) -> socket.socket:
    try:
        listener = socket.create_server(
            (bind_address.host, bind_address.port),
            family=socket.AF_INET6 if ":" in bind_address.host else socket.AF_INET,
            dualstack_ipv6=bind_address.host == "::" and socket.has_dualstack_ipv6(),
        )
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise LgmfError(
            f"Cannot listen on {bind_address}: {cause}. Free that port, or choose another address "
            "on this machine with --bind HOST:PORT."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
