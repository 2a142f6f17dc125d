"""What is noted of one HTTP request, for its line in the log and for its trace.

Attributes have the names of OpenTelemetry's conventions for HTTP and for generative AI.
"""

import logging
import re
import time
from collections.abc import Mapping, Sequence

from opentelemetry import trace
from opentelemetry.trace import SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from trireme.backend.request_log import MOST_ID_CHARACTERS, RequestRecord, milliseconds, prompt_excerpt
from trireme.config.callers import EngineTimes
from trireme.config.request import SamplingParams
from trireme.gateway.events import End, Usage
from trireme.gateway.settings import RequestLog

_BASE64 = re.compile(r"(?<=;base64,)[\w+/=%-]+")  # A data URL that stays text, as it does for a text model.
_TRACEPARENT = TraceContextTextMapPropagator()
logging.getLogger("opentelemetry.trace.span").disabled = True  # It would quote a client's malformed tracestate.


class GenerationSpan:
    """One request to the ensemble. Triton's spans and the engine's are its children."""

    def __init__(self, tracer: Tracer, parent: trace.Span) -> None:
        self.generated_tokens = 0
        self.first_token_at: float | None = None
        self.end: End | None = None
        self._tracer = tracer
        self._span = tracer.start_span("generate", trace.set_span_in_context(parent), SpanKind.CLIENT)

    def headers(self) -> dict[str, str]:
        """Those that make Triton join the trace. It would also record one that was not sampled."""
        headers: dict[str, str] = {}
        if self._span.get_span_context().trace_flags.sampled:
            _TRACEPARENT.inject(headers, trace.set_span_in_context(self._span))
        return headers

    def note_first_token(self) -> None:
        self.first_token_at = time.monotonic()

    def finish(self, end: End, times: EngineTimes | None) -> None:
        self.end = end
        if not self._span.is_recording():
            return
        self._span.set_attribute("gen_ai.response.finish_reasons", [end.finish_reason])
        self._span.set_attribute("gen_ai.usage.input_tokens", end.prompt_tokens)
        self._span.set_attribute("gen_ai.usage.cache_read.input_tokens", end.cached_tokens)
        self._span.set_attribute("gen_ai.usage.output_tokens", end.generated_tokens)
        if times:
            self._add_phase("queue", times.arrived, times.scheduled)
            self._add_phase("prefill", times.scheduled, times.first_token)
            self._add_phase("decode", times.first_token, times.last_token)
        self._span.end()

    def abandon(self, failure: str) -> None:
        """Does nothing if it has finished."""
        if self._span.is_recording():
            self._span.set_status(StatusCode.ERROR, failure)
            self._span.end()

    def _add_phase(self, name: str, began: float, ended: float) -> None:
        span = self._tracer.start_span(name, trace.set_span_in_context(self._span), start_time=int(began * 1e9))
        span.end(int(ended * 1e9))


class Observation:
    def __init__(
        self, request_id: str, method: str, path: str, headers: Mapping[str, str], tracer: Tracer, log: RequestLog
    ) -> None:
        self.request_id = request_id
        self._record = RequestRecord(request_id, path[:MOST_ID_CHARACTERS])
        self._log = log
        self._began = time.monotonic()
        self._tracer = tracer
        self._generations: list[GenerationSpan] = []
        self._span = tracer.start_span(method, _TRACEPARENT.extract(headers), SpanKind.SERVER)
        self._method = method

    def describe(self, model_id: str, prompts: Sequence[SamplingParams]) -> None:
        self._record.model = model_id
        self._record.adapter = prompts[0].adapter_id[:MOST_ID_CHARACTERS]
        self._record.prompt = _BASE64.sub("…", prompt_excerpt(prompts[0], self._log.prompt_length))

    def generation(self) -> GenerationSpan:
        self._generations.append(GenerationSpan(self._tracer, self._span))
        return self._generations[-1]

    def count(self, usage: Usage) -> None:
        self._record.prompt_tokens = usage.prompt_tokens
        self._record.cached_tokens = usage.cached_tokens

    def fail(self, failure: str) -> None:
        """The first cause is kept."""
        self._record.failure = self._record.failure or failure

    def close(self, status: int | None) -> None:
        """`status` is None if none was sent."""
        record = self._record
        record.status = status
        record.total_ms = milliseconds(time.monotonic() - self._began)
        self._sum_up_generations()
        if (context := self._span.get_span_context()).is_valid:
            record.trace_id = trace.format_trace_id(context.trace_id)
        if self._span.is_recording():
            self._end_span()
        if self._log.is_on:
            record.write()

    def _sum_up_generations(self) -> None:
        record, generations = self._record, self._generations
        for generation in generations:
            generation.abandon(record.failure)
        if first_tokens := [each.first_token_at for each in generations if each.first_token_at]:
            record.first_token_ms = milliseconds(min(first_tokens) - self._began)
            record.generated_tokens = sum(each.generated_tokens for each in generations)
        if ends := [each.end for each in generations if each.end]:
            record.queue_ms = milliseconds(max(end.durations.queue for end in ends))
            record.finish_reason = ",".join(sorted({end.finish_reason for end in ends}))

    def _end_span(self) -> None:
        record = self._record
        attributes = {
            "http.request.method": self._method,
            "url.path": record.route,
            "http.response.status_code": record.status,
            "error.type": record.failure,
            "gen_ai.request.id": record.request_id,
            "gen_ai.request.model": record.adapter or record.model,
        }
        self._span.set_attributes({name: value for name, value in attributes.items() if value})
        if record.model:  # Any other path may be one that a client made up, and names must be few.
            self._span.update_name(f"{self._method} {record.route}")
        if record.failure:
            self._span.set_status(StatusCode.ERROR, record.failure)
        self._span.end()
