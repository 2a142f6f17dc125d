"""Tiny multimodal checkpoints, with real towers, made by transformers."""

import re

import transformers
from safetensors.torch import load_file, save_file

from tests.support import tiny

# Whichever of these a tower's config has are set to the value.
_TOWER_SIZES = {
    1: "num_hidden_layers depth encoder_layers num_layers num_attention_heads num_heads num_key_value_heads "
    "encoder_attention_heads attention_heads",
    16: "hidden_size embed_dim d_model intermediate_size encoder_ffn_dim head_dim global_head_dim "
    "mlp_dim output_channels vision_output_dim projector_input_dim projector_output_dim output_proj_dims "
    "position_embedding_size num_position_embeddings mm_embed_dim mm_posemb_size hidden_dim vocab_size "
    "audio_hidden_size",
    72: "out_hidden_size",  # The text model's.
    0: "blank_token_id",
    32: "image_size",
    4: "patch_size",
}
_SIZE_OF = {key: size for size, keys in _TOWER_SIZES.items() for key in keys.split()}
_TEXT_MODULES = r"(?:model\.)?(?:language_model\.(?:model\.)?|text_model\.)|model\.(?=layers|embed_tokens|norm)"
# The prefixes of the text model, of its head, and of the towers.
LAYOUTS = {
    "language_model.model": ("language_model.model.", "language_model.", ""),
    "model.language_model": ("model.language_model.", "", "model."),
}


def wrapper(folder, model_type, text_type=None, own=None, **settings):
    """`settings` are the text model's, and `own` the wrapper's."""
    default = transformers.AutoConfig.for_model(model_type)
    text_type = text_type or default.text_config.model_type
    text = {"model_type": text_type, **tiny.settings_of(text_type), **settings}
    values = {key: _shrunk(value) for key, value in default.to_dict().items() if key in default.sub_configs}
    config = type(default)(**values | {"text_config": text} | (own or {}))
    return tiny.save(folder, config, transformers.AutoModelForMultimodalLM)


def in_layout(checkpoint, layout):
    """Renames what save_pretrained wrote."""
    text, head, towers = LAYOUTS[layout]

    def renamed(name):
        if name.endswith("lm_head.weight"):
            return head + "lm_head.weight"
        prefix = re.match(_TEXT_MODULES, name)
        return text + name[prefix.end() :] if prefix else towers + name.removeprefix("model.")

    return rewritten(checkpoint, lambda tensors: {renamed(name): tensor for name, tensor in tensors.items()})


def rewritten(checkpoint, change):
    """Changes the tensors as they are on disk, where `resave` starts from those in memory."""
    file = checkpoint.folder / "model.safetensors"
    tensors = change({name: tensor.clone() for name, tensor in load_file(file).items()})
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file)
    return checkpoint


def _shrunk(values):
    if not isinstance(values, dict):
        return values
    return {
        key: _SIZE_OF[key] if key in _SIZE_OF and type(value) is int else _shrunk(value)
        for key, value in values.items()
    }
