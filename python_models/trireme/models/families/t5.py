"""T5 and flan-T5: their config, and the weights that follow from it."""

from dataclasses import dataclass
from typing import Any

from trireme.checkpoint.config import Config
from trireme.checkpoint.quantized.settings import FP4, NF4
from trireme.distributed.partition import share
from trireme.loader.planner import Outputs, Planner, scaled
from trireme.models.spec import ACTIVATIONS, Spec, State

_CONTEXT = 2048  # Relative positions set no limit of their own.
_FEED_FORWARDS = {name: (function, False) for name, function in ACTIVATIONS.items()}
_FEED_FORWARDS |= {
    f"gated-{name}": (function, True) for name, function in (ACTIVATIONS | {"gelu": "gelu_tanh"}).items()
}


@dataclass(frozen=True)
class Sublayer:
    """x + output(f(input(norm(x)))). These hold plans at first, and then what the kernels made of them."""

    norm: Any
    input: Any
    output: Any


@dataclass(frozen=True)
class Block:
    attention: Sublayer
    mlp: Sublayer
    cross_attention: Sublayer | None = None
    cross_kv: Any = None


@dataclass(frozen=True)
class Half:
    """The encoder or the decoder."""

    embedding: Any
    bias: Any  # [buckets, heads]
    blocks: list[Block]
    final_norm: Any


@dataclass(frozen=True)
class T5Weights:
    head: Any
    encoder: Half
    decoder: Half


@dataclass(frozen=True, kw_only=True)
class T5Spec(Spec):
    hidden_size: int
    mlp_size: int
    heads: int
    head_dim: int
    encoder_layers: int
    decoder_layers: int
    buckets: int
    max_distance: int
    activation: str
    gated: bool
    norm_eps: float
    tied: bool
    output_scale: float

    def cache_bytes(self, rank: int, ranks: int, itemsize: int) -> int:
        return self.decoder_layers * 2 * len(share(self.heads, rank, ranks)) * self.head_dim * itemsize

    def plan(self, planner: Planner) -> T5Weights:
        embeddings = ("shared", "encoder.embed_tokens", "decoder.embed_tokens")
        size = self.stored_vocab_size or self.vocab_size
        *tables, head = planner.vocabulary(embeddings, ["lm_head"], size, self.hidden_size, self.tied, readers=2)
        return T5Weights(
            head,
            self._half(planner, "encoder", tables[0], self.encoder_layers),
            self._half(planner, "decoder", tables[1], self.decoder_layers),
        )

    def _half(self, planner: Planner, name: str, embedding: Any, layers: int) -> Half:
        bias = f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        return Half(
            embedding,
            planner.tensor(bias, self.buckets, self.heads),
            [self._block(planner, f"{name}.block.{number}.layer", name == "decoder") for number in range(layers)],
            planner.norm(f"{name}.final_layer_norm", self.hidden_size, self.norm_eps),
        )

    def _block(self, planner: Planner, prefix: str, crosses: bool) -> Block:
        hidden, inner = self.hidden_size, self.heads * self.head_dim
        rows, columns = scaled(planner.share(self.heads), self.head_dim), planner.share(self.mlp_size)

        def projections(module: str, letters: str) -> Any:
            return planner.outputs([Outputs(f"{prefix}.{module}.{letter}", inner, rows) for letter in letters], hidden)

        def sublayer(number: int, first: Any, output: str, total: int, own: range) -> Sublayer:
            norm = planner.norm(f"{prefix}.{number}.layer_norm", hidden, self.norm_eps)
            chosen = planner.sparing(NF4, FP4) if output.endswith(".wo") else planner
            # T5 was trained in bfloat16, and its residual stream outgrows float16.
            return Sublayer(norm, first, chosen.inputs(f"{prefix}.{number}.{output}", total, own, hidden, large=True))

        last, modules = 1 + crosses, ("wi_0", "wi_1") if self.gated else ("wi",)
        parts = [Outputs(f"{prefix}.{last}.DenseReluDense.{module}", self.mlp_size, columns) for module in modules]
        mlp_input = planner.outputs(parts, hidden, activation=self.activation, gated=self.gated)
        attention = sublayer(0, projections("0.SelfAttention", "qkv"), "SelfAttention.o", inner, rows)
        mlp = sublayer(last, mlp_input, "DenseReluDense.wo", self.mlp_size, columns)
        if not crosses:
            return Block(attention, mlp)
        cross = sublayer(1, projections("1.EncDecAttention", "q"), "EncDecAttention.o", inner, rows)
        return Block(attention, mlp, cross, projections("1.EncDecAttention", "kv"))


def t5(config: Config) -> T5Spec:
    hidden, heads, layers = config.size("d_model", 512), config.size("num_heads", 8), config.size("num_layers", 6)
    activation, gated = config.choice("feed_forward_proj", _FEED_FORWARDS, "relu")
    vocab_size = config.size("vocab_size", 32128)
    start = config.get(("decoder_start_token_id", "pad_token_id"), int, 0)
    if not 0 <= start < vocab_size:
        raise config.error(f"the decoder's start token {start} is not in the vocabulary. Fix that value.")
    # transformers 5 writes true here for every T5, and keeps the old meaning in scale_decoder_outputs.
    tied = config.get("tie_word_embeddings", bool, True)
    return T5Spec(
        family="t5",
        vocab_size=vocab_size,
        context=_CONTEXT,
        max_shards=heads,
        state=State(decoder_start=start),
        harmless={r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight": "never used by T5"},
        hidden_size=hidden,
        mlp_size=config.size("d_ff", 2048),
        heads=heads,
        head_dim=config.size("d_kv", 64),
        encoder_layers=layers,
        decoder_layers=config.size("num_decoder_layers", layers),
        buckets=config.size("relative_attention_num_buckets", 32),
        max_distance=config.size("relative_attention_max_distance", 128),
        activation=config.choice("dense_act_fn", ACTIVATIONS, "") if "dense_act_fn" in config.values else activation,
        gated=config.get("is_gated_act", bool, gated),
        norm_eps=config.get("layer_norm_epsilon", float, 1e-6),
        tied=tied,
        output_scale=hidden**-0.5 if config.get("scale_decoder_outputs", bool, tied) else 1.0,
    )
