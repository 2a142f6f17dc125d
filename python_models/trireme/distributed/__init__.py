"""Tensor parallelism: how work is split among ranks, and the collectives between them."""
