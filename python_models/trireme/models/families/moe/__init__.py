"""Mixtures of experts with ordinary attention. mixtures.py reads their feed-forward layers."""
