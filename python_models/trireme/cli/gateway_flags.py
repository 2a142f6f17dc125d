"""The gateway's flags, which `trireme serve` and `trireme gateway` share."""

import inspect
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from ipaddress import IPv6Address
from typing import Annotated, Any

import typer
from urllib3.exceptions import LocationParseError
from urllib3.util import Url, parse_url

from trireme.cli import logs
from trireme.cli.flags import JsonOutput, with_flags
from trireme.config.errors import LoadError
from trireme.gateway.settings import Otlp, RequestLog, Settings
from trireme.repository.address import Address

_option = partial(typer.Option, rich_help_panel="Gateway")
_OTLP_HTTP_PORT = 4318
_HOST_NAME = re.compile(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*\.?")

AllowedMediaDomains = Annotated[
    list[str] | None,
    _option(envvar="ALLOWED_MEDIA_DOMAINS", help="A host from which images' URLs are fetched; may be repeated."),
]


@dataclass(frozen=True)
class GatewayFlags:
    """Each field is a flag."""

    # Not HOSTNAME, which every container sets.
    hostname: Annotated[str, _option(envvar="TRIREME_HOSTNAME", help="The address to listen on.")] = "127.0.0.1"
    port: Annotated[
        int, _option("--port", "-p", envvar="PORT", min=1, max=65535, help="The port of TGI's and OpenAI's routes.")
    ] = 3000
    api_key: Annotated[
        str | None, _option(envvar="API_KEY", help="Every route but health then needs `Authorization: Bearer KEY`.")
    ] = field(default=None, repr=False)
    payload_limit: Annotated[
        int | None,
        _option(envvar="PAYLOAD_LIMIT", min=1, help="The most bytes in a body. Default: 2000000 besides its images."),
    ] = None
    allowed_media_domains: AllowedMediaDomains = None
    cors_allow_origin: Annotated[
        list[str] | None,
        _option(envvar="CORS_ALLOW_ORIGIN", help="A site whose pages may call it, or *; may be repeated."),
    ] = None
    max_best_of: Annotated[int, _option(envvar="MAX_BEST_OF", min=1, help="The most for `best_of` and `n`.")] = 16
    max_client_batch_size: Annotated[
        int, _option(envvar="MAX_CLIENT_BATCH_SIZE", min=1, help="The most prompts in one completions request.")
    ] = 64
    api_server_count: Annotated[
        int, _option(envvar="API_SERVER_COUNT", min=1, help="Processes that serve the gateway's routes.")
    ] = 1
    graceful_termination_timeout: Annotated[
        int,
        _option(
            "--graceful-termination-timeout",
            "-g",
            envvar="GRACEFUL_TERMINATION_TIMEOUT",
            min=0,
            help="Seconds for live requests after SIGTERM.",
        ),
    ] = 90
    json_output: JsonOutput = False
    otlp_endpoint: Annotated[
        str | None, _option(envvar="OTLP_ENDPOINT", help="Where to send traces, such as http://collector:4317.")
    ] = None
    otlp_service_name: Annotated[str, _option(envvar="OTLP_SERVICE_NAME", help="The service's name in them.")] = (
        "trireme"
    )

    @property
    def address(self) -> Address:
        return Address(self.hostname, self.port)

    def otlp(self) -> Otlp | None:
        """As in TGI, an address alone means gRPC. A path or the usual port of OTLP over HTTP means that instead."""
        if not self.otlp_endpoint:
            return None
        try:
            url = parse_url(self.otlp_endpoint if "://" in self.otlp_endpoint else f"http://{self.otlp_endpoint}")
        except LocationParseError:
            url = Url()
        if url.scheme not in ("http", "https") or not url.host:
            raise LoadError("--otlp-endpoint is not an address. Give one such as http://collector:4317.")
        path = (url.path or "").rstrip("/")
        protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        is_grpc = protocol == "grpc" if protocol else not path and url.port != _OTLP_HTTP_PORT
        path = "" if is_grpc else path or "/v1/traces"
        return Otlp(url._replace(path=path).url, is_grpc, self.otlp_service_name)

    def settings(self, triton: str, names: list[str], metrics: str | None, request_log: RequestLog) -> Settings:
        """For a gateway in front of these ensembles, given HOST:PORT of Triton's gRPC service and its metrics."""
        return Settings(
            triton,
            names,
            metrics,
            api_key=self.api_key,
            payload_limit=self.payload_limit,
            allowed_media_domains=_media_hosts(self.allowed_media_domains or []),
            cors_allow_origin=[origin for given in self.cors_allow_origin or () for origin in given.split(",")],
            max_best_of=self.max_best_of,
            max_client_batch_size=self.max_client_batch_size,
            request_log=request_log,
            otlp=self.otlp(),
        )


def _media_hosts(values: list[str]) -> list[str]:
    return [_media_host(name) for value in values for name in value.replace(",", " ").split()]


def _media_host(name: str) -> str:
    """As a parsed URL has it."""
    with suppress(ValueError):
        return str(IPv6Address(name.strip("[]")))
    if not _HOST_NAME.fullmatch(name.lower()):
        raise LoadError(
            f"--allowed-media-domains cannot be {name!r}. Give a host's name in ASCII, such as upload.wikimedia.org, "
            "with no scheme, port, path or wildcard."
        )
    return name.lower()


def _build(**values: Any) -> GatewayFlags:
    flags = GatewayFlags(**values)
    logs.set_up(flags.json_output)  # First, so that every error has the requested form.
    if flags.api_key is not None and (not flags.api_key or flags.api_key != flags.api_key.strip()):
        raise LoadError("--api-key is empty, or has white space at an end. Give a key, or drop the flag.")
    return flags


with_gateway_flags = with_flags("flags", inspect.signature(GatewayFlags).parameters.values(), _build)
