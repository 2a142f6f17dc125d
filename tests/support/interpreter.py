"""Spares the Triton language's interpreter the work that it repeats, or whose result it throws away."""

from dataclasses import replace
from functools import cache

import numpy as np
import triton
from triton.language import core
from triton.runtime import interpreter

KNOWN_VERSION = "3.6.0"  # Another version's private names may differ, so it keeps its own speed.


def speed_up():
    # Outside its debug mode, the interpreter tests each integer sum for overflow and then throws the answer away.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
    if triton.__version__ == KNOWN_VERSION:
        _patch_the_language_once_a_launch()
        _remember_numpy_types()
        _name_tuple_types_on_demand()


def _patch_the_language_once_a_launch():
    """It searches the whole language for builtins at each call of a device function, and finds them all patched."""
    patch_language = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    scopes = {}

    def patch_once(function):
        module = function.__globals__["__name__"]
        if module not in scopes:
            scopes[module] = patch_language(function)
        return scopes[module]

    def launch_afresh(self, *arguments, **keywords):
        scopes.clear()
        try:
            return launch(self, *arguments, **keywords)
        finally:
            scopes.clear()  # The launch has undone its patches.

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh


def _remember_numpy_types():
    """It builds its table of them at each look-up."""
    look_up = cache(interpreter._get_np_dtype)

    def numpy_type(dtype):
        return np.dtype(np.uint64) if dtype.scalar.is_ptr() else look_up(dtype.scalar)

    interpreter._get_np_dtype = numpy_type


def _name_tuple_types_on_demand():
    """Each tensor's shape is a tuple, and it formats the name of each one's type."""

    def initialize(self, types, fields=None):
        self.types = types
        self.fields = fields or [""] * len(types)

    def name(self):
        return "[" + ",".join(f"{field}:{type}" for field, type in zip(self.fields, self.types, strict=False)) + "]"

    core.tuple_type.__init__ = initialize
    core.tuple_type.name = property(name)
