"""Latent attention, and the blocks that only families with latent attention have."""
