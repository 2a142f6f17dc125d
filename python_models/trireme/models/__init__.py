"""Families as data, the models that are assembled from them, and the fallback on transformers."""
