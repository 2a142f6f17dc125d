"""What a family tells the one decoder, and the weights that follow from it."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from trireme.checkpoint.quantized.settings import INT4, INT8
from trireme.distributed.partition import share_heads
from trireme.layers.rope_config import Rope
from trireme.loader.plan import NormPlan
from trireme.loader.planner import Outputs, Planner, scaled
from trireme.models.spec import Spec


@dataclass(frozen=True, kw_only=True)
class Names:
    """Module names without the base model's prefix; None where there is no such module."""

    embedding: str
    head: tuple[str, ...] = ("lm_head",)
    embedding_norm: str | None = None
    positions: str | None = None
    projections: tuple[str, str] | None = None  # From and to a narrower embedding.
    final_norm: str | None
    layer: str  # With {} for its number. The names below follow it.
    attention_norm: str
    qkv: tuple[str, ...]  # Three modules, or one that is fused.
    qk_norms: tuple[str, str] | None = None
    attention_output: str
    mlp_norm: str | None  # None: the MLP reads what attention reads.
    mlp_input: tuple[str, ...]  # The gate and up projections, or one module.
    mlp_output: str
    output_norms: tuple[str, str] | None = None  # On the outputs of attention and of the MLP.


@dataclass(frozen=True)
class LayerSpec:
    scale: float
    window: int = 0
    rope: int = 0  # An index into the spec's ropes.


@dataclass(frozen=True)
class Layer:
    """These hold plans at first, and then what the kernels made of them."""

    attention_norm: Any
    qkv: Any
    qk_norms: Any
    attention_output: Any
    mlp_norm: Any
    mlp_input: Any  # With the activation, and the gate if there is one.
    mlp_output: Any
    output_norms: Any


@dataclass(frozen=True)
class DecoderWeights:
    embedding: Any
    head: Any
    embedding_norm: Any
    positions: Any
    projections: Any
    layers: list[Layer]
    final_norm: Any


@dataclass(frozen=True, kw_only=True)
class DecoderSpec(Spec):
    names: Names
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerSpec, ...]
    tied: bool
    activation: str
    gated: bool = False
    # pre: x + f(norm(x)). parallel: attention and the MLP both read the same x. post: norm(x + f(x)).
    # normed: norm(x) + f(norm(x)).
    residual: Literal["pre", "parallel", "post", "normed"] = "pre"
    norm_eps: float
    layer_norm: bool = False  # With a mean and a bias; else RMSNorm.
    norm_offset: float = 0.0
    learnt_norms: bool = True
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    grouped_qkv: bool = False  # Fused as (its Qs, K, V) for each KV head, instead of all Qs, all Ks, all Vs.
    transposed: bool = False
    ropes: tuple[Rope, ...] = ()
    alibi: Literal["bloom", "falcon"] | None = None
    position_offset: int = 0  # Unused rows at the start of the position table.
    embedding_size: int | None = None  # If it is not the hidden size.
    embedding_scale: float = 1.0
    attention_softcap: float = 0.0
    logit_softcap: float = 0.0

    def __post_init__(self) -> None:
        by_length = any(rope.kind in ("dynamic", "longrope") for rope in self.ropes)
        object.__setattr__(self, "state", replace(self.state, by_length=by_length))

    def own_heads(self, rank: int, ranks: int) -> tuple[range, range]:
        return share_heads(self.heads, self.kv_heads, rank, ranks)

    def cache_bytes(self, rank: int, ranks: int, itemsize: int) -> int:
        return len(self.layers) * 2 * len(self.own_heads(rank, ranks)[1]) * self.head_dim * itemsize

    def plan(self, planner: Planner) -> DecoderWeights:
        names, hidden, width = self.names, self.hidden_size, self.embedding_size or self.hidden_size
        size, exact = self.stored_vocab_size or self.vocab_size, planner.sparing(INT8, INT4)
        embedding, head = planner.vocabulary([names.embedding], names.head, size, width, self.tied)
        return DecoderWeights(
            embedding=embedding,
            head=head,
            embedding_norm=self._norm(planner, "", names.embedding_norm),
            positions=names.positions
            and planner.positions(names.positions, self.context + self.position_offset, hidden),
            projections=names.projections
            and (
                exact.whole(names.projections[0], hidden, width),
                exact.whole(names.projections[1], width, hidden),
            ),
            layers=[self._layer(replace(planner, transposed=self.transposed), n) for n in range(len(self.layers))],
            final_norm=self._norm(planner, "", names.final_norm),
        )

    def _layer(self, planner: Planner, number: int) -> Layer:
        names, hidden, dim = self.names, self.hidden_size, self.head_dim
        prefix = names.layer.format(number)
        query, kv = self.own_heads(planner.rank, planner.ranks)
        columns = planner.share(self.mlp_size)
        mlp_input = _locate(prefix, names.mlp_input, [(self.mlp_size, columns)] * (1 + self.gated))
        return Layer(
            attention_norm=self._norm(planner, prefix, names.attention_norm),
            qkv=planner.outputs(self._qkv(prefix, query, kv), hidden, self.qkv_bias),
            qk_norms=names.qk_norms and tuple(planner.tensor(f"{prefix}{name}.weight", dim) for name in names.qk_norms),
            attention_output=planner.inputs(
                prefix + names.attention_output, self.heads * dim, scaled(query, dim), hidden, self.output_bias
            ),
            mlp_norm=self._norm(planner, prefix, names.mlp_norm),
            mlp_input=planner.outputs(mlp_input, hidden, self.mlp_bias, activation=self.activation, gated=self.gated),
            mlp_output=planner.divided(
                planner.inputs(prefix + names.mlp_output, self.mlp_size, columns, hidden, self.mlp_bias),
                [f"{prefix}mlp.{name}.scales" for name in ("act", "gelu_impl")],
            ),
            output_norms=tuple(self._norm(planner, prefix, name) for name in names.output_norms or (None, None)),
        )

    def _qkv(self, prefix: str, query: range, kv: range) -> list[Outputs]:
        dim, group = self.head_dim, self.heads // self.kv_heads
        if not self.grouped_qkv:
            parts = [(self.heads * dim, scaled(query, dim)), *[(self.kv_heads * dim, scaled(kv, dim))] * 2]
            return _locate(prefix, self.names.qkv, parts)
        places = [head + 2 * (head // group) for head in query]
        places += [head * (group + 2) + group + offset for offset in (0, 1) for head in kv]
        module, total = prefix + self.names.qkv[0], (self.heads + 2 * self.kv_heads) * dim
        return [Outputs(module, total, range(place * dim, (place + 1) * dim)) for place in places]

    def _norm(self, planner: Planner, prefix: str, name: str | None) -> NormPlan | None:
        if name is None:
            return None
        if not self.learnt_norms:
            return NormPlan(self.hidden_size, None, None, self.norm_eps, self.layer_norm)
        return planner.norm(prefix + name, self.hidden_size, self.norm_eps, self.layer_norm, self.norm_offset)


def _locate(prefix: str, modules: tuple[str, ...], parts: list[tuple[int, range]]) -> list[Outputs]:
    """Finds each (size, wanted outputs) in a module of its own, or end to end in a fused one."""
    if len(modules) == len(parts):
        return [Outputs(prefix + module, *part) for module, part in zip(modules, parts, strict=True)]
    located, total, offset = [], sum(size for size, _ in parts), 0
    for size, wanted in parts:
        located.append(Outputs(prefix + modules[0], total, range(offset + wanted.start, offset + wanted.stop)))
        offset += size
    return located
