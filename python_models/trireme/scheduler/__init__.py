"""Chooses the tokens that the next forward pass computes. No torch here."""
