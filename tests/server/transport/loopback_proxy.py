"""An HTTP proxy on loopback that tunnels to one address, and can close its tunnels."""

import select
import socket
import socketserver
import threading
from contextlib import suppress

from lgmf_core.transport.address import Address


class LoopbackProxy(socketserver.ThreadingTCPServer):
    """Tunnels every client to `target`, whatever it requests, unless `error_status` is set."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, target: Address) -> None:
        super().__init__(("127.0.0.1", 0), _TunnelHandler)
        self.target = target
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.error_status: str | None = None
        self.requests: list[str] = []
        self.tunnels: set[socket.socket] = set()

    def __enter__(self) -> LoopbackProxy:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.close_tunnels()
        self.server_close()

    def close_tunnels(self) -> None:
        for tunnel in list(self.tunnels):
            with suppress(OSError):
                tunnel.shutdown(socket.SHUT_RDWR)


class _TunnelHandler(socketserver.StreamRequestHandler):
    server: LoopbackProxy
    disable_nagle_algorithm = True

    def handle(self) -> None:
        proxy = self.server
        request_head = b"".join(iter(lambda: self.rfile.readline().strip(b"\r\n") + b"\n", b"\n"))
        proxy.requests.append(request_head.decode())
        if proxy.error_status:
            self.wfile.write(f"HTTP/1.1 {proxy.error_status}\r\nContent-Length: 0\r\n\r\n".encode())
            return
        proxy.tunnels.add(self.connection)
        target = (proxy.target.host, proxy.target.port)
        with suppress(OSError), socket.create_connection(target) as upstream:
            upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            _forward_traffic(self.connection, upstream)
        proxy.tunnels.discard(self.connection)


def _forward_traffic(downstream: socket.socket, upstream: socket.socket) -> None:
    while readable := select.select([downstream, upstream], [], [], 120)[0]:
        for source in readable:
            if not (data := source.recv(2**16)):
                return
            (upstream if source is downstream else downstream).sendall(data)
