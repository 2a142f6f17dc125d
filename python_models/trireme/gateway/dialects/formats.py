"""TGI's `grammar` and OpenAI's `response_format`, as the ensemble's guide."""

from typing import Any, Literal

from trireme.gateway.errors import Refusal
from trireme.gateway.http import Body, as_json


class Format(Body):
    type: Literal["text", "json", "json_object", "json_schema", "regex", "grammar"]
    value: str | dict[str, Any] | None = None  # TGI's
    json_schema: dict[str, Any] | None = None  # OpenAI's

    def fields(self) -> dict[str, Any]:
        guide: Any = self.value
        if self.type == "text":
            return {}
        if self.type == "json_schema":  # Both APIs wrap it, with a name.
            guide = (self.json_schema or {}).get("schema") if guide is None else guide
            guide = guide.get("schema", guide) if isinstance(self.value, dict) else guide
        if self.type in ("regex", "grammar") and not isinstance(guide, str):
            raise Refusal("validation", f"A {self.type} needs a string as its value.")
        if self.type == "json_schema" and guide is None:
            raise Refusal("validation", 'The type json_schema needs "json_schema": {"schema": ...}.')
        return {
            "guided_decoding_guide_type": "json" if self.type.startswith("json") else self.type,
            "guided_decoding_guide": guide if guide is None or isinstance(guide, str) else as_json(guide),
        }
