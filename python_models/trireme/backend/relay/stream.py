"""A request that the engine is working on, and what is known of its course."""

import time
from dataclasses import dataclass, field

from trireme.backend.relay.dispatcher import Delivery
from trireme.backend.request_log import RequestRecord, milliseconds
from trireme.backend.wire import Tokenized
from trireme.config.callers import EngineTimes


@dataclass
class Stream:
    """Times are time.monotonic()'s."""

    delivery: Delivery
    start: Tokenized
    arrived_at: float = field(default_factory=time.monotonic)
    first_token_at: float = 0.0
    queue_seconds: float = 0.0
    cached_tokens: int = 0
    generated_tokens: int = 0

    @property
    def id(self) -> str:
        return self.delivery.id

    @property
    def adapter(self) -> str:
        return self.start.request.params.adapter_id

    def times(self) -> EngineTimes:
        """For a request whose last token has just come."""
        now = time.time()
        to_unix = now - time.monotonic()
        arrived, first_token = self.arrived_at + to_unix, self.first_token_at + to_unix
        return EngineTimes(arrived, min(arrived + self.queue_seconds, first_token), first_token, now)

    def describe(self, record: RequestRecord) -> None:
        """Adds its counts and times, as it ends."""
        began = self.arrived_at - self.start.validation_seconds
        record.generated_tokens = self.generated_tokens
        record.total_ms = milliseconds(time.monotonic() - began)
        if self.generated_tokens:
            record.cached_tokens = self.cached_tokens
            record.queue_ms = milliseconds(self.queue_seconds)
            record.first_token_ms = milliseconds(self.first_token_at - began)
