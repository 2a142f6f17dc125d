"""Encoding images between the engine's steps."""
