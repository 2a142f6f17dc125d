"""Samplers, grammars and draft proposers: how logits become tokens."""
