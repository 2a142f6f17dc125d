"""Takes from a tensor's name what differs only by how the model was saved."""

import re

# What saving the LM class, or a training wrapper around it, puts before the base model's names.
_PREFIXES = (
    "module.",
    "base_model.",
    "pretrained_model.",
    "language_model.",
    "model.",
    "transformer.",
    "gpt_neox.",
    "backbone.",
)
# What wrappers around single layers put inside the names.
INFIXES = re.compile(r"(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def bare(name: str) -> str:
    name = INFIXES.sub("", name)
    while name.startswith(_PREFIXES):
        name = name.split(".", 1)[1]
    return name
