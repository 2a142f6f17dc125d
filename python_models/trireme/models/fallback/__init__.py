"""Runs a family that Trireme lacks with transformers' own model, on Trireme's scheduler and cache."""
