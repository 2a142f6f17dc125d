"""Reasoning and tool calls: each family's format as data, one streaming parser, and grammars for calls."""
