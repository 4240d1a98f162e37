"""The network route to the coordinator: direct, or through an HTTP proxy."""

import ipaddress
import re
import urllib.request
from dataclasses import dataclass
from typing import Self

import httpx

from lgmf_core.support.errors import LgmfError
from lgmf_core.transport.address import Address

# An IPv6 address has a port only if it is in brackets.
_ENTRY_PATTERN = re.compile(r"(?P<host>\[.*\]|[^:]*):(?P<port>[0-9]{1,5})")


@dataclass(frozen=True)
class ConnectionRoute:
    coordinator: Address
    proxy: httpx.Proxy | None = None

    @classmethod
    def from_environment(cls, coordinator: Address) -> Self:
        """Choose the route from HTTPS_PROXY and NO_PROXY, in upper or lower case."""
        settings = urllib.request.getproxies()
        proxy_url = settings.get("https")
        if not proxy_url or _bypasses_proxy(coordinator, settings.get("no")):
            return cls(coordinator)
        try:
            proxy = httpx.Proxy(proxy_url if "://" in proxy_url else f"http://{proxy_url}")
            if proxy.url.host and proxy.url.scheme in ("http", "https"):
                return cls(coordinator, proxy)
        except ValueError, httpx.InvalidURL:
            pass
        # The URL may contain a password, so the error omits it.
        raise LgmfError(
            "Connection failed at the proxy step: HTTPS_PROXY is not an HTTP proxy's address. "
            "Write it as http://HOST:PORT or http://USER:PASSWORD@HOST:PORT."
        )

    @property
    def proxy_address(self) -> str | None:
        return self.proxy.url.netloc.decode() if self.proxy else None


def _bypasses_proxy(address: Address, no_proxy: str | None) -> bool:
    if no_proxy is None:  # On macOS, the system's settings have their own exceptions.
        return bool(urllib.request.proxy_bypass(str(address)))
    entries = no_proxy.lower().replace(",", " ").split()
    return any(_matches_entry(address, entry) for entry in entries)


def _matches_entry(address: Address, entry: str) -> bool:
    """Match one NO_PROXY entry in any form that curl or Go reads. No name is resolved.

    urllib and httpx ignore CIDR ranges, and requests ignores `*.domain` and IPv6 ranges.
    """
    if match := _ENTRY_PATTERN.fullmatch(entry):
        if int(match["port"]) != address.port:
            return False
        entry = match["host"]
    if entry == "*":
        return True
    if address.ip:
        try:
            return address.ip in ipaddress.ip_network(re.sub(r"[\[\]]", "", entry), strict=False)
        except ValueError:
            return False
    if entry.startswith("*."):
        return address.host.endswith(entry[1:].removesuffix("."))
    return f".{address.host}".endswith(f".{entry.strip('.')}")
