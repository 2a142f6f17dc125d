"""The multimodal models whose text model is served. transformers says which text model each has by default.

A tower is listed under its name in transformers' model, and under the one that it is published with, if that differs.
Those with a `vision` take images too.
"""

from trireme.models.families.multimodal import vision
from trireme.models.families.multimodal.wrapper import Wrapper

_LLAVA = vision.LLAVA_MODULES
_LLAVA_NEXT = (*_LLAVA, "image_newline", "vision_resampler")
_GEMMA4 = ("vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder")
_GEMMA4_TEXT = ("gemma4_text", "gemma4_unified_text")
_DEEPSEEK_VL = ("vision_model", "aligner")
_HIGH_RESOLUTION = ("high_res_vision_model", "high_res_vision_neck", "high_res_vision_proj", "high_res_vision_alpha")
_IMAGE_GENERATION = ("vqmodel", "generation_embeddings", "generation_aligner", "generation_head")
_AUDIO = ("audio_tower", "multi_modal_projector")

Wrapper(_LLAVA, vision=vision.gemma3).register("gemma3")
Wrapper(_LLAVA, vision=vision.mistral3).register("mistral3")
Wrapper(_LLAVA, vision=vision.llava).register("llava")
Wrapper(_LLAVA).register("vipllava", "internvl", "got_ocr2", "cohere2_vision", "aria", "lfm3_vl")
Wrapper(_LLAVA, adjusts_logits_of=("cohere", "cohere2")).register("aya_vision")
Wrapper(_LLAVA_NEXT, adjusts_logits_of=("granite",)).register("llava_next")
Wrapper(_LLAVA_NEXT).register("llava_next_video", "llava_onevision")
Wrapper(("image_tower", "video_tower", "multi_modal_projector")).register("video_llava")
Wrapper(_GEMMA4, adjusts_logits_of=_GEMMA4_TEXT, vision=vision.gemma4).register("gemma4")
Wrapper(_GEMMA4, adjusts_logits_of=_GEMMA4_TEXT).register("gemma4_unified")
Wrapper(("vision_model", "multi_modal_projector")).register("llama4")
Wrapper(("visual",), flat=True, vision=vision.qwen2_vl).register("qwen2_vl", "qwen2_5_vl")
Wrapper(("visual",), vision=vision.qwen3_vl).register("qwen3_vl", "qwen3_vl_moe")
Wrapper(("visual",), vision=vision.qwen3_5).register("qwen3_5", "qwen3_5_moe")
Wrapper(("visual",)).register("llava_onevision1_5", "qwen4", "qwen4_moe", "qwen4_exp")
Wrapper(("visual",)).register("glm4v", "glm4v_moe", "glm46v", "glm_ocr")
Wrapper(("vision_tower", "merger")).register("minicpmv4_6", "minicpmv4_7", "minicpm_ocr")
Wrapper(("vision_model", "connector")).register("idefics2")
Wrapper(("vision_model", "connector"), vision=vision.idefics3).register("idefics3", "smolvlm")
Wrapper(_DEEPSEEK_VL).register("deepseek_vl")
Wrapper((*_DEEPSEEK_VL, *_HIGH_RESOLUTION)).register("deepseek_vl_hybrid")
Wrapper((*_DEEPSEEK_VL, *_IMAGE_GENERATION)).register("janus")
Wrapper(("vision_model", "projector")).register("video_llama_3")
Wrapper(("vision_model", "projector", "vision_projector"), adjusts_logits_of=("hyperclovax",)).register(
    "hyperclovax_vision_v2"
)
Wrapper(("vision_tower", "visual_embeddings_table")).register("ovis2")
Wrapper(("vision_encoder", "vision_projection")).register("lighton_ocr")
Wrapper(("vision_embed_tokens",), flat=True).register("fuyu")
Wrapper(("visual", "mtp")).register("exaone4_5")  # mtp drafts further tokens.
Wrapper(("visual",), adjusts_logits_of=("cohere_compass_text",)).register("cohere_compass")

Wrapper(_AUDIO).register("qwen2_audio", "moss_transcribe_diarize")
Wrapper(_AUDIO, fills_text_config=True).register("voxtral")
Wrapper(("encoder", "projector"), adjusts_logits_of=("granite",)).register("granite_speech")
