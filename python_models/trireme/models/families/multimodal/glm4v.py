"""The text models of GLM-4V and GLM-OCR. Their rope has three axes, and text has the same position on all of them."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.models.families.dense.glm import glm4
from trireme.models.families.moe import mixtures
from trireme.models.families.moe.glm import glm4_moe
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("glm4v_text")
def glm4v_text(config: Config) -> TransformerSpec:
    return glm4(config.overridden(attention_bias=True))


@family("glm_ocr_text")
def glm_ocr_text(config: Config) -> TransformerSpec:
    return replace(glm4(config.overridden(attention_bias=False)), harmless=mixtures.unused_layers(config))


@family("glm4v_moe_text")
def glm4v_moe_text(config: Config) -> TransformerSpec:
    return glm4_moe(config.overridden(use_qk_norm=False))
