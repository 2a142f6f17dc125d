"""The GGUF architectures that are served, and the config.json that a file's metadata stands for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from trireme.checkpoint.gguf import settings
from trireme.checkpoint.gguf.header import Metadata
from trireme.checkpoint.gguf.rope import rope_parameters
from trireme.checkpoint.gguf.settings import Contents, Settings


@dataclass(frozen=True)
class Architecture:
    """How llama.cpp's converter stores a family of transformers'."""

    settings: Callable[[Contents, Settings], Settings]  # Given the common settings, its own. model_type is one.
    modules: Mapping[str, str] = field(default_factory=dict)  # A layer's modules, where their names are not Llama's.
    parameters: Mapping[str, str] = field(default_factory=dict)  # Likewise, those that are no module's weight or bias.
    mixture: str = "mlp."  # What the names of its routed experts begin with.
    interleaves_rope: bool = False  # The rows of Q and K are reordered, so that each rotated pair is adjacent.
    adds_one_to_norms: bool = False
    partial_rope: bool = False  # Its family can rotate a part of each head.
    sizes_by_layer: bool = False  # Its layers may differ in their KV heads and their MLP's size.


_PROJECTIONS = ("gate", "up", "down")
_QWEN_SHARED_EXPERT = {f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in _PROJECTIONS}
_LLAMA4_MODULES = {
    "ffn_gate_inp": "feed_forward.router",
    **{f"ffn_{name}": f"feed_forward.{name}_proj" for name in _PROJECTIONS},
    **{f"ffn_{name}_shexp": f"feed_forward.shared_expert.{name}_proj" for name in _PROJECTIONS},
}
_SANDWICH_NORMS = {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA4_MODULES = _SANDWICH_NORMS | {
    "ffn_gate_inp": "router.proj",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_GEMMA4_PARAMETERS = {
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
_CHOICE_BIAS = {"exp_probs_b.bias": "mlp.gate.e_score_correction_bias"}
# By the value of general.architecture.
ARCHITECTURES = {
    "llama": Architecture(settings.llama, interleaves_rope=True),
    "mistral3": Architecture(settings.mistral3, interleaves_rope=True),
    "smollm3": Architecture(settings.smollm3, interleaves_rope=True),
    "qwen2": Architecture(settings.qwen2),
    "qwen2vl": Architecture(settings.qwen2),
    "qwen2moe": Architecture(settings.qwen2_moe, _QWEN_SHARED_EXPERT),
    "qwen3vl": Architecture(settings.qwen3),
    "qwen3vlmoe": Architecture(settings.qwen3_moe),
    "qwen3": Architecture(settings.qwen3),
    "qwen3moe": Architecture(settings.qwen3_moe),
    "phi3": Architecture(
        settings.phi3, {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}, partial_rope=True
    ),
    "gemma": Architecture(settings.gemma, adds_one_to_norms=True),
    "gemma2": Architecture(settings.gemma2, _SANDWICH_NORMS, adds_one_to_norms=True),
    "gemma3": Architecture(settings.gemma3, _SANDWICH_NORMS, adds_one_to_norms=True),
    "gemma4": Architecture(
        settings.gemma4, _GEMMA4_MODULES, _GEMMA4_PARAMETERS, mixture="", partial_rope=True, sizes_by_layer=True
    ),
    "llama4": Architecture(settings.llama4, _LLAMA4_MODULES, mixture="feed_forward."),
    "gpt-oss": Architecture(settings.gpt_oss, {"ffn_gate_inp": "mlp.router"}, {"attn_sinks.weight": "self_attn.sinks"}),
    "glm4moe": Architecture(settings.glm4_moe, parameters=_CHOICE_BIAS, partial_rope=True),
    "deepseek2": Architecture(settings.deepseek, parameters=_CHOICE_BIAS, partial_rope=True),
    "minimax-m2": Architecture(
        settings.minimax_m2, parameters={"exp_probs_b.bias": "mlp.e_score_correction_bias"}, partial_rope=True
    ),
}


def architecture_of(metadata: Metadata) -> Architecture:
    """Refuses a file that is not a language model of a known architecture."""
    if metadata.get("general.type", str, "model") == "adapter":
        raise metadata.error("it is a LoRA adapter in llama.cpp's format. Use the adapter as PEFT saved it.")
    name = metadata.get("general.architecture", str)
    if name not in ARCHITECTURES:
        raise metadata.error(
            f"the GGUF architecture {name} is not supported. These are: {', '.join(ARCHITECTURES)}. "
            "Use the model's safetensors checkpoint, with --quantize int8 or int4 if memory is short."
        )
    return ARCHITECTURES[name]


def config_of(contents: Contents, architecture: Architecture) -> Settings:
    """The model's config.json, without its token ids."""
    if not (embedding := contents.tensors.get("token_embd.weight")):
        raise contents.metadata.error("it has no tensor token_embd.weight. Give a whole model's GGUF file.")
    if not contents.get("attention.causal", bool, True):
        raise contents.metadata.error("its attention is not causal, so it generates no text. Use another model.")
    hidden_size = contents.size("embedding_length")
    heads = contents.size("attention.head_count")
    head_dim = contents.size("attention.key_length", hidden_size // heads)
    rope = rope_parameters(contents.metadata, contents.rope_factors, head_dim)
    if "partial_rotary_factor" in rope and not architecture.partial_rope:
        raise contents.metadata.error(
            f"{contents.key('rope.dimension_count')} is not a head's size, {head_dim}. Convert the model again."
        )
    layer_size = contents.first_size if architecture.sizes_by_layer else contents.size
    draft_layers = contents.get("nextn_predict_layers", int, 0)
    layers = contents.size("block_count") - draft_layers
    if not any(name.startswith(f"blk.{layers - 1}.") for name in contents.tensors):
        raise contents.metadata.error(f"it lacks the last of its {layers} layers. Download or convert the file again.")
    common = {
        "vocab_size": embedding.shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": layer_size("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": draft_layers,
        "num_attention_heads": heads,
        "num_key_value_heads": layer_size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": contents.size("context_length"),
        "rms_norm_eps": contents.get("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": rope,
        "tie_word_embeddings": "output.weight" not in contents.tensors,
    }
    return common | architecture.settings(contents, common)
