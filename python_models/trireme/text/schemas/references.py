"""Finds what each `$ref` in a schema points to. Nothing outside the schema is ever fetched."""

from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from trireme.text.schemas.keywords import REFERENCES, JsonSchema, children

_ROOT_URI = "file:///schema/"


class References:
    def __init__(self, root: JsonSchema) -> None:
        self.schemas: list[JsonSchema] = []  # All that the root holds or points to.
        self._named: dict[str, Any] = {_ROOT_URI: root}
        self._bases: dict[int, str] = {}
        self._index(root, _ROOT_URI)
        for schema in self.schemas:  # A pointer may lead where no keyword does, as to OpenAPI's components.
            if isinstance(target := self.target(schema), dict):
                self._index(target, self._bases[id(schema)])

    def target(self, schema: JsonSchema) -> JsonSchema | bool | None:
        """None if `schema` has no reference, or it leads nowhere in the root."""
        reference = reference_in(schema)
        if not isinstance(reference, str):
            return None
        uri, fragment = _resolve(self._bases.get(id(schema), _ROOT_URI), reference)
        if fragment and not fragment.startswith("/"):
            return self._named.get(f"{uri}#{fragment}")
        found = self._named.get(uri)
        for step in unquote(fragment).split("/")[1:]:
            if isinstance(found, list) and step.isdecimal() and int(step) < len(found):
                found = found[int(step)]
            else:
                found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
        return found if isinstance(found, dict | bool) else None

    def _index(self, schema: JsonSchema, base: str) -> None:
        if id(schema) in self._bases:
            return
        is_draft_4 = "draft-04" in str(self._named[_ROOT_URI].get("$schema"))
        anchors = [schema.get("$anchor"), schema.get("$dynamicAnchor")]
        if isinstance(name := schema.get("$id", schema.get("id") if is_draft_4 else None), str):
            base, anchor = _resolve(base, name)
            self._named.setdefault(base, schema)
            anchors.append(anchor)
        self._named |= {f"{base}#{anchor}": schema for anchor in anchors if anchor}
        self._bases[id(schema)] = base
        self.schemas.append(schema)
        for child in children(schema):
            self._index(child, base)


def reference_in(schema: JsonSchema) -> Any:
    return next((schema[keyword] for keyword in REFERENCES if keyword in schema), None)


def _resolve(base: str, reference: str) -> tuple[str, str]:
    if reference.startswith("#"):  # urljoin() would lose a base such as a URN.
        return base, reference[1:]
    try:
        return urldefrag(urljoin(base, reference))
    except ValueError:
        return reference, ""
