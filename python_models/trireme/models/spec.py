"""What a family tells the one decoder. Nothing here imports torch."""

from dataclasses import dataclass

from trireme.layers.rope_config import Rope


@dataclass(frozen=True)
class Names:
    """Module names without the base model's prefix. Those of a layer follow `layer`."""

    embedding: str
    layer: str  # With {} for its number.
    attention_norm: str
    qkv: tuple[str, ...]  # Three modules, or one with Q, K and V end to end.
    attention_output: str
    mlp_norm: str
    mlp_input: tuple[str, ...]  # The gate and up projections, or just the latter.
    mlp_output: str
    final_norm: str
    head: str = "lm_head"
    positions: str | None = None
    transposed: bool = False  # Layers store [inputs, outputs], as GPT-2's Conv1D does.


@dataclass(frozen=True)
class Spec:
    family: str
    names: Names
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    activation: str
    norm_eps: float
    layer_norm: bool  # With a mean and a bias; else RMSNorm.
    attention_bias: bool
    mlp_bias: bool
    tied: bool
    attention_scales: tuple[float, ...]  # One for each layer.
    rope: Rope | None = None
