"""Grammars, in llguidance's Lark, that hold tool calls to their schemas in a model's own format."""
