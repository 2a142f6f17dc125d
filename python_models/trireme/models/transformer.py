"""A native model: an embedding, a list of blocks and a head, and perhaps an encoder before them. No torch here."""

from dataclasses import dataclass

from trireme.checkpoint.bundle import Inventory
from trireme.kvcache.specs import CacheSpec
from trireme.layers.attention import AttentionSpec
from trireme.layers.block import BlockSpec
from trireme.layers.embedding import Embedding, EmbeddingSpec, Head, HeadSpec
from trireme.layers.gemma4 import PerLayerEmbeddingSpec
from trireme.layers.norm import NormSpec
from trireme.layers.streams.gated import StreamsSpec
from trireme.layers.streams.ngrams import NGramInputsSpec
from trireme.loader.finder import Vocabulary
from trireme.loader.planner import Planner
from trireme.models.spec import ModelSpec
from trireme.scheduler.sequence import SequenceRules


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    embedding: EmbeddingSpec
    blocks: tuple[BlockSpec, ...]
    final_norm: NormSpec
    decoder_start: int  # The token that the decoder begins with.


@dataclass(frozen=True, kw_only=True)
class TransformerSpec(ModelSpec):
    """What a family makes of a config. Module names are given without the base model's prefix, such as "model."."""

    hidden_size: int
    embedding: EmbeddingSpec
    per_layer_embedding: PerLayerEmbeddingSpec | NGramInputsSpec | None = None  # Makes the batches' `layer_inputs`.
    streams: StreamsSpec | None = None  # If the blocks pass on several residual streams.
    blocks: tuple[BlockSpec, ...]
    head: HeadSpec
    encoder: EncoderSpec | None = None
    recompute_after: int = 0  # See SequenceRules.

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [self.blocks[owner].mixer.cache_spec for owner in dict.fromkeys(self.cache_owners)]

    @property
    def cache_owners(self) -> list[int]:
        """For each block, the number of the block whose cache it uses. That is its own, unless it shares KV."""
        mixers = [block.mixer for block in self.blocks]
        shared = [mixer.kv_layer if isinstance(mixer, AttentionSpec) else None for mixer in mixers]
        return [number if owner is None else owner for number, owner in enumerate(shared)]

    @property
    def max_shards(self) -> int:
        return min(block.mixer.shardable for block in self.blocks)[0]

    @property
    def shard_limit(self) -> str:
        return f"{min(block.mixer.shardable for block in self.blocks)[1]} to share out"

    @property
    def image_width(self) -> int:
        return self.hidden_size * (1 + self.vision.deepstack_layers) if self.vision else 0

    @property
    def sequence_rules(self) -> SequenceRules:
        return SequenceRules(
            decoder_start=self.encoder.decoder_start if self.encoder else None,
            recompute_after=self.recompute_after,
            keys_depend_on_length=any(block.mixer.rope and block.mixer.rope.depends_on_length for block in self.blocks),
        )


class Encoder:
    def __init__(self, spec: EncoderSpec, planner: Planner, vocabulary: Vocabulary, model: TransformerSpec) -> None:
        self.embedding = Embedding(spec.embedding, planner, vocabulary, model.vocab_size, model.hidden_size)
        self.blocks = [block.build(planner, model.hidden_size) for block in spec.blocks]
        self.final_norm = spec.final_norm.build(planner, model.hidden_size)


class Transformer:
    """One rank's modules. Building them finds and checks every tensor, and reads none."""

    def __init__(self, spec: TransformerSpec, inventory: Inventory, rank: int = 0, ranks: int = 1) -> None:
        self.planner = planner = Planner(inventory, rank, ranks)
        vocabulary = Vocabulary(
            embedding=spec.embedding.names,
            head=spec.head.names,
            size=spec.stored_vocab_size or spec.vocab_size,
            width=spec.embedding.width or spec.hidden_size,
            tied=spec.head.tied,
        )
        # Weights are loaded in this order. The vocabulary's tables make the largest passing copies, so they come
        # first, while there is little else in memory.
        per_layer = spec.per_layer_embedding
        self.per_layer_embedding = per_layer.build(planner, spec.hidden_size) if per_layer else None
        self.embedding = Embedding(spec.embedding, planner, vocabulary, spec.vocab_size, spec.hidden_size)
        self.head = Head(spec.head, planner, vocabulary, spec.vocab_size, spec.hidden_size)
        self.encoder = Encoder(spec.encoder, planner, vocabulary, spec) if spec.encoder else None
        self.blocks = [block.build(planner, spec.hidden_size) for block in spec.blocks]
        self.streams = spec.streams.build(planner, spec.hidden_size) if spec.streams else None
