"""The gateway's settings, which come from its flags."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    triton: str  # HOST:PORT of Triton's gRPC service.
    name: str  # The name of the ensemble model.
    metrics: str | None  # HOST:PORT of Triton's metrics, which /metrics then includes.
    api_key: str | None = field(repr=False)
    payload_limit: int  # The most bytes in a request's body.
    cors_allow_origin: list[str]
    max_best_of: int  # The most samples for one prompt.
    max_client_batch_size: int  # The most prompts in one request.
    shares_metrics: bool = False  # The gateway has several processes, and any reports for all.
