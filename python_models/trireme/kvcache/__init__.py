"""Keeps track of the cache's blocks. It holds no tensors and imports no torch."""
