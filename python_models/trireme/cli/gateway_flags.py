"""The flags that `serve` and `gateway` share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from trireme.cli import logs
from trireme.cli.flags import Command, keyword, with_flags
from trireme.config.errors import LoadError
from trireme.gateway.settings import Settings
from trireme.repository.address import Address


@dataclass(frozen=True)
class Front:
    address: Address
    grace: int  # Seconds
    json_output: bool
    _settings: dict[str, Any] = field(repr=False)

    @property
    def guarded(self) -> bool:
        return bool(self._settings["api_key"])

    def settings(self, triton: str, name: str, metrics: str | None) -> Settings:
        return Settings(triton, name, metrics, **self._settings)


def _read(values: dict[str, Any]) -> Front:
    logs.set_up(json_output := values.pop("json_output"))
    if values["api_key"] is not None and (not values["api_key"] or values["api_key"] != values["api_key"].strip()):
        raise LoadError("--api-key is empty, or has white space at an end. Give a key, or drop the flag.")
    address, grace = Address(values.pop("hostname"), values.pop("port")), values.pop("graceful_termination_timeout")
    origins = [origin for given in values["cors_allow_origin"] or () for origin in given.split(",")]
    return Front(address, grace, json_output, values | {"cors_allow_origin": origins})


def _flag(name: str, kind: Any, default: Any, help: str, *names: str, **option: Any) -> Any:
    option = {"envvar": name.upper(), "rich_help_panel": "Gateway", **option}
    return keyword(name, kind, default, *names, help=help, **option)


_GRACE = "graceful_termination_timeout"
_FLAGS = [
    _flag("hostname", str, "127.0.0.1", "The address to listen on.", envvar="TRIREME_HOSTNAME"),
    _flag("port", int, 3000, "The port of TGI's and OpenAI's routes.", "--port", "-p", min=1, max=65535),
    _flag("api_key", str | None, None, "Every route but health then needs `Authorization: Bearer KEY`."),
    _flag("payload_limit", int, 2_000_000, "The most bytes in a body.", min=1),
    _flag("cors_allow_origin", list[str] | None, None, "A site whose pages may call it, or *; may be repeated."),
    _flag("max_best_of", int, 16, "The most for `best_of` and `n`.", min=1),
    _flag("max_client_batch_size", int, 64, "The most prompts in one completions request.", min=1),
    _flag(_GRACE, int, 90, "Seconds for live requests after SIGTERM.", "--graceful-termination-timeout", "-g", min=0),
    _flag("json_output", bool, False, "Log one JSON object a line."),
]
with_front_flags: Callable[[Command], Command] = with_flags("front", _FLAGS, _read)
