"""Reads a config with transformers, and refuses what the fallback cannot serve. It runs in a child process."""

import copy
from pathlib import Path
from typing import Any

from trireme.checkpoint.ask_transformers import answer
from trireme.checkpoint.config import read_json
from trireme.checkpoint.files import clean_view
from trireme.config.errors import LoadError
from trireme.models.fallback.spec import USE_ANOTHER

_DEFAULT_CONTEXT = 2048
_TRIAL_TOKENS = 4
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention"}


def describe(folder: Path, family: str, trust_remote_code: str) -> dict[str, object]:
    """The contents of the file that `spec.read_description` reads."""
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    has_code = "auto_map" in read_json(folder / "config.json")
    if family not in CONFIG_MAPPING and not (has_code and trust_remote_code == "True"):
        fix = "Check model_type, or upgrade transformers."
        if has_code:
            fix = "The checkpoint brings its own code: if you trust it, pass --trust-remote-code."
        raise LoadError(f"transformers does not know this model_type. {fix}")
    with clean_view(folder) as view:
        config = AutoConfig.from_pretrained(view, trust_remote_code=trust_remote_code == "True")
    custom = trust_remote_code == "True" and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if config.is_encoder_decoder or not (custom or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING):
        raise LoadError(f"it is not a decoder-only language model. {USE_ANOTHER}")
    text = config.get_text_config(decoder=True)
    if others := set(getattr(text, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        raise LoadError(
            f"it has layers of type {', '.join(sorted(others))}, and the fallback caches only attention. {USE_ANOTHER}"
        )
    if not custom:
        _try_without_weights(config, _context(text))
    return {"vocab_size": text.vocab_size, "context": _context(text), "layers": _cached_layers(text)}


def _try_without_weights(config: Any, context: int) -> None:
    """Runs the model on tensors that have only shapes, and refuses it if its attention cannot be ours."""
    import torch
    from transformers import AutoModelForCausalLM

    from trireme.models.fallback import attention

    auto: Any = AutoModelForCausalLM
    try:
        with torch.device("meta"):
            model = auto.from_config(copy.deepcopy(config), attn_implementation="eager", trust_remote_code=False).eval()
        model.set_attn_implementation(attention.IMPLEMENTATION)
        ids = torch.zeros(1, _TRIAL_TOKENS, dtype=torch.int64, device="meta")
        mask = torch.ones_like(ids)  # Without one, transformers reads the positions' values.
        with torch.inference_mode():
            attention.trace(lambda: model(input_ids=ids, attention_mask=mask, use_cache=False), context)
    except LoadError as error:
        raise LoadError(f"{error}. {USE_ANOTHER}") from None
    except Exception:  # It needs its weights' values to go on, so only loading it will tell.
        return


def _context(config: Any) -> int:
    context = int(getattr(config, "max_position_embeddings", None) or _DEFAULT_CONTEXT)
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in (ropes, *ropes.values()):
        # Past this length transformers' rope follows the longest sequence in the batch, not each one's own.
        if isinstance(rope, dict) and (rope.get("rope_type") == "longrope" or "long_mscale" in rope):
            context = min(context, rope.get("original_max_position_embeddings", context))
    return context


def _cached_layers(config: Any) -> list[list[int]]:
    """Each layer's KV heads, head size and sliding window, as far as the usual keys tell."""
    try:
        heads = int(getattr(config, "num_key_value_heads", None) or config.num_attention_heads)
        dim = int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
        window = int(getattr(config, "sliding_window", None) or 0)
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
        return [[heads, dim, window if kind == "sliding_attention" else 0] for kind in kinds]
    except Exception:  # Some configs have no such sizes, or one for each layer.
        return []


if __name__ == "__main__":
    answer(describe)
