"""Rewrites a JSON Schema into one that llguidance can enforce. docs/structured-output.md lists what is relaxed."""

from trireme.text.schemas.keywords import JsonSchema
from trireme.text.schemas.rewrite import enforceable

__all__ = ["JsonSchema", "enforceable"]
