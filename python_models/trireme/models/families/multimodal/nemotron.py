"""NVIDIA's multimodal models around Nemotron-H. Each tower is listed as it is published, and as transformers has it."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.models.families.multimodal.wrapper import Wrapper
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec

_OMNI_VISION = ("vision_model", "mlp1", "vision_projector", "multi_modal_projector", "vision_final_layernorm")
_OMNI_AUDIO = ("sound_encoder", "sound_projection", "audio_tower", "embed_audio")
_SPEECH = ("perception", "audio_tower", "multi_modal_projector")
_TIMESTAMPS = ("ctc_timestamp", "word_timestamp_encoder", "word_timestamp_head")
_NEMO_NAMES = {
    r"^llm\.(model\.)?": "",
    r"^embed_tokens\b": "embeddings",
    r"^norm\.": "norm_f.",
    r"\._fp32_params\.": ".",
    r"\.experts\.gate_and_up_projs": ".experts.gate_up_proj",
    r"\.experts\.down_projs": ".experts.down_proj",
}


@family("nemotron_h_omni")
def nemotron_h_omni(config: Config) -> TransformerSpec:
    """Its text_config is published as llm_config."""
    named = config.overridden(text_config=config.get(("text_config", "llm_config"), dict))
    return Wrapper((*_OMNI_VISION, *_OMNI_AUDIO)).read(named)


@family("nemo_speechlm")
def nemo_speechlm(config: Config) -> TransformerSpec:
    """Nemotron 3.5 Transcribe, which is published under the names of the NeMo toolkit."""
    spec = Wrapper((*_SPEECH, *_TIMESTAMPS)).read(config)
    harmless = spec.harmless | {r".*\._extra_state": "what NeMo keeps for training"}
    return replace(spec, renames=_NEMO_NAMES | spec.renames, harmless=harmless)
