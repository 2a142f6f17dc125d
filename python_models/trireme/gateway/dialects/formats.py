"""Structured output in a request: TGI's `grammar` and OpenAI's `response_format`. Each takes the other's forms too."""

from dataclasses import replace
from typing import Any, Literal

from trireme.config.request import SamplingParams
from trireme.gateway.errors import GatewayError
from trireme.gateway.http import Body, as_json


class Format(Body):
    type: Literal["text", "json", "json_object", "json_schema", "regex", "grammar"]
    value: str | dict[str, Any] | None = None  # Where TGI has the schema, pattern or grammar.
    json_schema: dict[str, Any] | None = None  # Where OpenAI has the schema.

    def constrain(self, params: SamplingParams) -> SamplingParams:
        """The same parameters, with this format as their grammar."""
        if self.type == "text":
            return params
        kind = "json" if self.type.startswith("json") else self.type
        return replace(params, guided_decoding_guide_type=kind, guided_decoding_guide=self._source())

    def _source(self) -> str:
        """Empty means any JSON object."""
        source = self._unwrapped_schema() if self.type == "json_schema" else self.value
        if isinstance(source, str) and (source or self.type.startswith("json")):
            return source
        if self.type in ("regex", "grammar"):
            raise GatewayError("validation", f"A {self.type} needs a string as its value, and not an empty one.")
        return "" if source is None else as_json(source)

    def _unwrapped_schema(self) -> Any:
        """With the type json_schema, both APIs wrap the schema as {"name": …, "schema": …}."""
        if self.value is None:
            schema = (self.json_schema or {}).get("schema")
        elif isinstance(self.value, dict):
            schema = self.value.get("schema", self.value)
        else:
            schema = self.value
        if schema is None:
            raise GatewayError("validation", 'The type json_schema needs "json_schema": {"schema": ...}.')
        return schema
