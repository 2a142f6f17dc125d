"""Kimi K2.5, which wraps DeepSeek-V3's architecture."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.models.families.multimodal.wrapper import Wrapper
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("kimi_k25")
def kimi_k25(config: Config) -> TransformerSpec:
    spec = Wrapper(("vision_tower", "mm_projector")).read(config)
    # save_pretrained calls the text model's layers "blocks", as it does the vision tower's.
    return replace(spec, renames={r"^blocks\.": "layers."} | spec.renames, transformers_config=None)
