"""Network addresses, written HOST:PORT."""

import ipaddress
import re
from dataclasses import dataclass
from typing import Self

from lgmf_core.support.errors import LgmfError

_ADDRESS_PATTERN = re.compile(
    r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<host>[a-z0-9._-]+)):(?P<port>[0-9]{1,5})"
)
_HOST_NAME_PATTERN = re.compile(r"([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        if match := _ADDRESS_PATTERN.fullmatch(text.lower()):
            address = cls(match["ipv6"] or match["host"], int(match["port"]))
            if (
                address.ip or _HOST_NAME_PATTERN.fullmatch(address.host)
            ) and 0 < address.port < 65536:
                return address
        raise LgmfError(
            f"{text!r} is not an address. Write HOST:PORT with a port from 1 to 65535, "
            "such as lgmf.example.org:8443 or [::1]:8443."
        )

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        """The host as an IP address, or None if it is a host name."""
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
