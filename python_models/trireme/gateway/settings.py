"""The gateway's settings, which come from its flags."""

from dataclasses import dataclass, field

DEFAULT_PAYLOAD_LIMIT = 2_000_000


@dataclass(frozen=True)
class RequestLog:
    is_on: bool
    prompt_length: int  # Characters of a prompt to show.


@dataclass(frozen=True)
class Otlp:
    """Where traces go."""

    url: str
    is_grpc: bool  # Or it is OTLP over HTTP.
    service_name: str


@dataclass(frozen=True)
class Settings:
    triton: str  # HOST:PORT of Triton's gRPC service.
    names: list[str]  # The ensembles to serve, the default first. Empty means all that Triton has.
    metrics: str | None  # HOST:PORT of Triton's metrics, which /metrics then includes.
    api_key: str | None = field(repr=False)
    payload_limit: int | None  # The most bytes in a request's body. None is the default, with more room for images.
    allowed_media_domains: list[str]  # The hosts that images are fetched from, in lower case and in ASCII.
    cors_allow_origin: list[str]
    max_best_of: int  # The most samples for one prompt.
    max_client_batch_size: int  # The most prompts in one request.
    request_log: RequestLog
    otlp: Otlp | None
    shares_metrics: bool = False  # The gateway has several processes, and any reports for all.
