"""The multimodal models whose text model is served. transformers says which text model each has by default."""

from trireme.models.families.multimodal.wrapper import Wrapper

_LLAVA = ("vision_tower", "multi_modal_projector")

Wrapper(_LLAVA).register("gemma3", "mistral3")
Wrapper(("visual",)).register("qwen3_vl", "qwen3_vl_moe")
Wrapper(("visual",), flat=True).register("qwen2_vl", "qwen2_5_vl")
Wrapper(("vision_model", "multi_modal_projector")).register("llama4")
Wrapper(
    ("vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder"),
    adjusts_logits_of=("gemma4_text", "gemma4_unified_text"),
).register("gemma4", "gemma4_unified")
