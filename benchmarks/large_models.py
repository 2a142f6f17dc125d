"""Saves a random model in bfloat16 that is too large for a processor's caches, with the default model's tokenizer."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers

from trireme.config.options import DEFAULT_MODEL

MODELS: dict[str, dict[str, Any]] = {
    # 1.1 billion parameters.
    "llama": {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 20, "num_key_value_heads": 4},
    # 2.0 billion, of which a token reads 0.37. Each token takes 8 of 64 experts.
    "qwen3_moe": {
        "hidden_size": 1024,
        "num_hidden_layers": 18,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "norm_topk_prob": True,
    },
    # Qwen3.5-0.8B's text model. The delta rule is in 18 of its layers, and attention in 6.
    "qwen3_5_text": {
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "max_position_embeddings": 262144,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
}


def save_large_model(model_type: str, folder: Path) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    vocabulary = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(model_type, **vocabulary | MODELS[model_type])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16")
    torch.manual_seed(0)
    model.to_empty(device="cpu").tie_weights()
    for parameter in model.parameters():
        parameter.data.uniform_(-0.02, 0.02).add_(float(parameter.dim() == 1))
    # With small embeddings all tokens would soon look alike, and go to the same few experts.
    model.get_input_embeddings().weight.data.mul_(100)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    _fill_vocabulary(folder / "tokenizer.json", config.vocab_size)
    return model


def _fill_vocabulary(file: Path, size: int) -> None:
    """Adds made-up words, so that every token that the model can choose has a text to stream."""
    tokenizer = json.loads(file.read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"Ġword{id}": id for id in range(len(vocabulary), size)}
    file.write_text(json.dumps(tokenizer))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_type", choices=MODELS)
    parser.add_argument("folder", type=Path)
    save_large_model(**vars(parser.parse_args()))
