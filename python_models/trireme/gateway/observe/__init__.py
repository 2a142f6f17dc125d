"""Seeing what happened: request ids, the log, traces and metrics."""
