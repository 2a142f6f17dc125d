"""Presents a GGUF file's tensors as transformers saves them, so that a family need not know of GGUF."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trireme.checkpoint.gguf.architectures import Architecture
from trireme.checkpoint.gguf.header import Entry
from trireme.checkpoint.headers import Stored
from trireme.config.errors import LoadError

_OUTER_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "attn_k_b": "self_attn.k_b_proj",
    "attn_v_b": "self_attn.v_b_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
    "ffn_up_shexp": "mlp.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_experts.down_proj",
}
# These have one matrix for each expert, stacked. {} is for its number.
_EXPERT_MODULES = {f"ffn_{name}_exps": f"experts.{{}}.{name}_proj" for name in ("gate", "up", "gate_up", "down")}
_HEAD_COUNTS = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}  # The modules that are rotated.


@dataclass(frozen=True, kw_only=True)
class GgufTensor(Stored):
    """A tensor in a GGUF file, or one expert's part of one. `Reader.view` undoes what the converter did to it."""

    offset: int
    interleaved_heads: int = 0  # If not 0: its rows are so many heads, each with its two halves interleaved.
    plus_one: bool = False  # It is stored with 1 added.


@dataclass(frozen=True, kw_only=True)
class JoinedExpansion(Stored):
    """Latent attention's kv_b_proj, which the converter cut in two. `Reader.view` joins the two, in floats."""

    keys: GgufTensor  # [heads, latent, a key's size]
    values: GgufTensor  # [heads, a value's size, latent]


def tensors_of(file: Path, entry: Entry, architecture: Architecture, config: Mapping[str, Any]) -> Iterator[GgufTensor]:
    """What one tensor of the file stands for. One that is unknown keeps its name, and is refused as unused."""
    tensor = GgufTensor(file, entry.name, entry.shape, entry.dtype, offset=entry.offset)
    layer, module, suffix = _parts(entry.name)
    if layer is not None and 0 <= layer - config["num_hidden_layers"] < config["num_nextn_predict_layers"]:
        return  # It drafts further tokens, and transformers does not load it either.
    if not (name := _name(layer, module, suffix, architecture)):
        yield tensor
        return

    if module == "ffn_gate_inp_shexp" and len(entry.shape) == 1:
        tensor = replace(tensor, shape=(1, *entry.shape))
    if "{}" in name:
        experts = entry.shape[0]
        for expert in range(experts):
            offset = entry.offset + expert * (entry.nbytes // experts)
            yield replace(tensor, name=name.format(expert), shape=entry.shape[1:], offset=offset)
        return
    heads = config[_HEAD_COUNTS[module]] if architecture.interleaves_rope and module in _HEAD_COUNTS else 0
    if heads and entry.shape[0] % (2 * heads):
        raise LoadError(f"{entry.name} in {file} does not divide into {heads} heads. Convert the model again.")
    plus_one = architecture.adds_one_to_norms and module.endswith("norm")
    yield replace(tensor, name=name, interleaved_heads=heads, plus_one=plus_one)


def with_joined_expansions(tensors: Sequence[GgufTensor]) -> list[Stored]:
    """The same, with a kv_b_proj in place of each k_b_proj and v_b_proj. Some files have all three."""
    by_name = {tensor.name: tensor for tensor in tensors}
    joined: dict[str, Stored] = dict(by_name)
    for name, keys in by_name.items():
        if ".k_b_proj." not in name or not (values := by_name.get(name.replace(".k_b_proj.", ".v_b_proj."))):
            continue
        if len(keys.shape) != 3 or len(values.shape) != 3 or keys.shape[:2] != values.shape[::2]:
            raise LoadError(f"{name} and {values.name} in {keys.file} do not fit each other. Convert the model again.")
        heads, latent_size, key_size = keys.shape
        shape = (heads * (key_size + values.shape[1]), latent_size)
        whole = JoinedExpansion(keys.file, name.replace(".k_b_", ".kv_b_"), shape, "F32", keys=keys, values=values)
        del joined[keys.name], joined[values.name]
        joined[whole.name] = whole
    return list(joined.values())


def _name(layer: int | None, module: str, suffix: str, architecture: Architecture) -> str | None:
    """transformers' name, if it has one."""
    if layer is None:
        return f"{_OUTER_MODULES[module]}.{suffix}" if module in _OUTER_MODULES else None
    if parameter := architecture.parameters.get(f"{module}.{suffix}"):
        return f"model.layers.{layer}.{parameter}"
    if module in _EXPERT_MODULES:
        return f"model.layers.{layer}.{architecture.mixture}{_EXPERT_MODULES[module]}.{suffix}"
    if one := re.fullmatch(r"ffn_(gate|up|down)\.(\d+)", module):  # Mixtral's first files have no stacks.
        return f"model.layers.{layer}.{architecture.mixture}experts.{one[2]}.{one[1]}_proj.{suffix}"
    own = architecture.modules.get(module) or _LAYER_MODULES.get(module)
    return f"model.layers.{layer}.{own}.{suffix}" if own else None


def _parts(name: str) -> tuple[int | None, str, str]:
    """The layer, the module and the suffix: 3, attn_q and weight for blk.3.attn_q.weight."""
    match = re.fullmatch(r"(?:blk\.(\d+)\.)?(.*?)(?:\.(weight|bias|scale))?", name, re.DOTALL)
    assert match
    return int(match[1]) if match[1] else None, match[2], match[3] or ""
