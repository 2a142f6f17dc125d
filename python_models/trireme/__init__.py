"""Trireme: an LLM server inside NVIDIA Triton Inference Server."""

from typing import TYPE_CHECKING, Any

from trireme.config.errors import EngineError, LoadError, RequestError, TriremeError

if TYPE_CHECKING:
    from trireme.llm import LLM, Generation, SamplingParams

__all__ = ["LLM", "EngineError", "Generation", "LoadError", "RequestError", "SamplingParams", "TriremeError"]


def __getattr__(name: str) -> Any:
    # Every Triton model and engine rank imports this package, and most need none of the above.
    if name in ("LLM", "Generation", "SamplingParams"):
        from importlib import import_module

        return getattr(import_module("trireme.llm"), name)
    raise AttributeError(f"module 'trireme' has no attribute {name!r}")
