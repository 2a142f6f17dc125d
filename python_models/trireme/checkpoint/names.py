"""Normalizes tensor names, which differ by the class and the wrappers that a model was saved through."""

import re
from collections.abc import Collection, Mapping

# What saving the LM class, or a training wrapper around it, puts before the base model's names.
_PREFIXES = (
    "module.",
    "base_model.",
    "pretrained_model.",
    "language_model.",
    "text_model.",
    "model.",
    "transformer.",
    "gpt_neox.",
    "gpt_neox_japanese.",
    "biogpt.",
    "backbone.",
)
# What torch.compile, activation checkpointing and FSDP put inside the names.
INFIXES = re.compile(r"(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def bare(name: str) -> str:
    """The name without prefixes and wrappers: module.model.layers.0.mlp becomes layers.0.mlp."""
    name = INFIXES.sub("", name)
    while name.startswith(_PREFIXES):
        name = name.split(".", 1)[1]
    return name


def renamed(name: str, renames: Mapping[str, str]) -> str:
    """The bare name, with each of a family's patterns replaced in turn."""
    name = bare(name)
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def in_towers(name: str, towers: Collection[str]) -> bool:
    """Whether a tensor is one of these top-level modules, or lies within one."""
    return bool(towers) and bare(name).partition(".")[0] in towers
