"""A family is a function from a config.json to a TransformerSpec. Every module in this folder is found by itself."""

import pkgutil
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from trireme.checkpoint.bundle import Bundle
from trireme.checkpoint.config import Config
from trireme.checkpoint.files import require
from trireme.models.fallback import spec as fallback
from trireme.models.families.mamba import original_mamba
from trireme.models.families.registry import FAMILIES, NotNative, with_defaults
from trireme.models.spec import ModelSpec

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    import_module(_module.name)


def read_spec(bundle: Bundle, trust_remote_code: bool = False) -> ModelSpec:
    """The spec of a checkpoint: its family's if that is native, and else the fallback's."""
    spec = spec_in(bundle.base.folder, trust_remote_code)
    size = bundle.vocab_size(spec.vocab_size)
    return spec if size == spec.vocab_size else replace(spec, vocab_size=size, stored_vocab_size=spec.vocab_size)


def spec_in(folder: Path, trust_remote_code: bool = False) -> ModelSpec:
    """That of the config.json in this folder, without any adapter."""
    config = Config.read(require(folder / "config.json"))
    if "ssm_cfg" in config.values and "model_type" not in config.values:
        return original_mamba(config)
    if family := FAMILIES.get(config.get("model_type", str)):
        try:
            return family.read(with_defaults(config, family.model_type))
        except NotNative as setting:
            return fallback.ask_transformers(config, trust_remote_code, str(setting))
    return fallback.ask_transformers(config, trust_remote_code)
