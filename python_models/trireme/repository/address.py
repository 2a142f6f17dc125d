"""The addresses that the gateway and Triton listen on."""

import socket
from dataclasses import dataclass
from itertools import combinations

from trireme.config.errors import LoadError

_TRITON_PORTS = (8000, 8001, 8002)
_SPARE_PORT = 8003


@dataclass(frozen=True)
class Address:
    hostname: str
    port: int

    def __str__(self) -> str:
        return f"[{self.hostname}]:{self.port}" if ":" in self.hostname else f"{self.hostname}:{self.port}"

    @property
    def reachable(self) -> "Address":
        """The address that a client on this machine connects to: loopback in place of a wildcard."""
        return Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.hostname, self.hostname), self.port)

    def listen(self, flag: str, shared: bool = False) -> socket.socket:
        """`flag` is the one that set the port, for the error. Several `shared` sockets may have one port."""
        family = socket.AF_INET6 if ":" in self.hostname else socket.AF_INET
        try:
            return socket.create_server((self.hostname, self.port), family=family, backlog=2048, reuse_port=shared)
        except (OSError, TypeError) as error:
            fix = f"Choose another {flag} or --hostname"
            if isinstance(error, PermissionError):
                fix += ", or give the container the sysctl net.ipv4.ip_unprivileged_port_start=0"
            raise LoadError(f"Cannot listen on {self} ({error}). {fix}.") from None


@dataclass(frozen=True)
class TritonAddresses:
    http: Address
    grpc: Address
    metrics: Address

    def by_service(self) -> list[tuple[str, Address]]:
        """With each service's name as it is in flags such as --http-port."""
        return [("http", self.http), ("grpc", self.grpc), ("metrics", self.metrics)]


def give_way(triton: dict[str, int], gateway: int) -> dict[str, int]:
    """Moves whichever of Triton's default ports the gateway wants. TGI's users often pass --port 8000."""
    return {
        service: _SPARE_PORT if port == gateway and port in _TRITON_PORTS else port for service, port in triton.items()
    }


def require_free(gateway: Address, triton: TritonAddresses) -> None:
    """Refuses a port that is taken now, rather than when it is bound after the model has loaded."""
    flags = [("--port", gateway), *((f"--{service}-port", address) for service, address in triton.by_service())]
    for (flag, address), (other_flag, other) in combinations(flags, 2):
        if address.port == other.port:
            raise LoadError(f"{flag} and {other_flag} are both {address.port}. Choose another {other_flag}.")
    for flag, address in flags:
        address.listen(flag).close()
