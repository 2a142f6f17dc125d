"""Where a server listens."""

import socket
from dataclasses import dataclass
from itertools import combinations

from trireme.config.errors import LoadError


@dataclass(frozen=True)
class Address:
    hostname: str
    port: int

    def __str__(self) -> str:
        return f"[{self.hostname}]:{self.port}" if ":" in self.hostname else f"{self.hostname}:{self.port}"

    @property
    def reachable(self) -> "Address":
        """By a client on this machine."""
        return Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.hostname, self.hostname), self.port)

    def listen(self, flag: str) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.hostname else socket.AF_INET
        try:
            return socket.create_server((self.hostname, self.port), family=family, backlog=2048)
        except (OSError, TypeError) as error:
            fix = f"Choose another {flag} or --hostname"
            if isinstance(error, PermissionError):
                fix += ", or give the container the sysctl net.ipv4.ip_unprivileged_port_start=0"
            raise LoadError(f"Cannot listen on {self} ({error}). {fix}.") from None


def give_way(triton: dict[str, int], gateway: int) -> dict[str, int]:
    """TGI's users often have --port 8000, which is one of Triton's usual three. That one then moves to 8003."""
    return {kind: 8003 if port == gateway and port in (8000, 8001, 8002) else port for kind, port in triton.items()}


def require_free(addresses: dict[str, Address]) -> None:
    """By flag. They are bound only after the model has loaded, which may take minutes."""
    for (flag, address), (other, its) in combinations(addresses.items(), 2):
        if address.port == its.port:
            raise LoadError(f"{flag} and {other} are both {address.port}. Choose another {other}.")
    for flag, address in addresses.items():
        address.listen(flag).close()
