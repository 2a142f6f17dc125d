"""Qwen4: Qwen3.5's layers, with sparse attention and several residual streams. Its mixtures also embed n-grams."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from math import ceil, isqrt

from trireme.checkpoint.config import Config
from trireme.kernels.operations import Activation
from trireme.layers.attention import AttentionSpec
from trireme.layers.block import BlockSpec
from trireme.layers.group_indexer import GroupIndexerSpec
from trireme.layers.interfaces import FeedForwardSpec, MixerSpec
from trireme.layers.streams.gated import GatedStreamsBlockSpec, StreamsSpec
from trireme.layers.streams.ngrams import NGramInputsSpec, NGramMixerSpec
from trireme.models.families import parts
from trireme.models.families.hybrid import hybrid_parts, qwen
from trireme.models.families.moe import mixtures
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec

_OUTPUT_GATES: dict[str, Activation] = {"silu": "silu", "sigmoid": "sigmoid"}


@family("qwen4_text")
def qwen4_text(config: Config) -> TransformerSpec:
    return _decoder(config, parts.gated_mlp(config))


@family("qwen4_exp_text")
@family("qwen4_moe_text")
def qwen4_moe_text(config: Config) -> TransformerSpec:
    """A layer among ple_layer_ids is two blocks: its n-grams, and then the rest."""
    spec = _decoder(config, qwen.mixture(config, renormalize=config.get("norm_topk_prob", bool)))
    if not (ngrams := _ngram_mixers(config)):
        return spec
    blocks = []
    for number, block in enumerate(spec.blocks, start=1):
        if number in ngrams:
            blocks.append(BlockSpec(prefix=block.prefix, mixer=ngrams[number], mixer_norm=None))
        blocks.append(block)
    return replace(spec, blocks=tuple(blocks), per_layer_embedding=_ngram_inputs(config))


def _decoder(config: Config, mlp: FeedForwardSpec) -> TransformerSpec:
    norm = qwen.offset_norm(config)
    streams = StreamsSpec(count=config.size("hc_count"), gate_rank=config.size("hc_lowrank"), norm=norm)
    gate = config.choice("output_gate_type", _OUTPUT_GATES, config.get("hidden_act", str))
    attention = _sparse_attention(config)
    kinds: dict[str, MixerSpec] = {
        "linear_attention": replace(qwen.delta_net(config), gate_activation=gate),
        "indexed_attention": attention,
        "full_attention": attention,  # Its older name.
    }
    mixers = hybrid_parts.by_layer_type(config, kinds, qwen.default_layer_types(config))
    blocks = [GatedStreamsBlockSpec(mixer=mixer, mixer_norm=None, mlp=mlp, streams=streams) for mixer in mixers]
    spec = parts.decoder(config, blocks, norm)
    return replace(spec, streams=streams, head=replace(spec.head, norm=None), harmless=mixtures.MTP_MODULES)


def _sparse_attention(config: Config) -> AttentionSpec:
    attention = qwen.gated_attention(config)
    assert attention.rope
    head_dim = config.size("indexer_head_dim")
    budget = config.size("indexer_budget")
    group_size = config.size("indexer_compress_ratio")
    if config.size("indexer_kv_heads") != 1:
        raise config.error("an indexer's heads must share one key. Set indexer_kv_heads to 1.", "indexer_kv_heads")
    if budget % group_size:
        problem = f"a budget of {budget} tokens is no whole number of groups of {group_size}. Fix indexer_budget."
        raise config.error(problem, "indexer_budget")
    if attention.rope.dim > head_dim:
        problem = f"a rotary embedding cannot turn {attention.rope.dim} of the indexer's {head_dim} dimensions."
        raise config.error(f"{problem} Fix the sizes.", "indexer_head_dim")
    indexer = GroupIndexerSpec(
        heads=config.size("indexer_n_heads"),
        head_dim=head_dim,
        rope_dim=attention.rope.dim,
        group_size=group_size,
        top_k=budget // group_size,
        norm=qwen.offset_norm(config),
    )
    return replace(attention, indexer=indexer)


def _ngram_mixers(config: Config) -> dict[int, NGramMixerSpec]:
    """By their layers' numbers, which begin at 1."""
    numbers = sorted(set(config.get("ple_layer_ids", list[int], [])))
    if not numbers:
        return {}
    if numbers[0] < 1 or numbers[-1] > parts.layer_count(config):
        raise config.error(f"ple_layer_ids must be from 1 to {parts.layer_count(config)}. Fix them.", "ple_layer_ids")
    inputs = _ngram_inputs(config)
    heads = (inputs.length - 1) * config.size("heads_per_ngram")
    width = config.size("ple_embed_dim", config.size("hidden_size"))
    if not heads or width % heads:
        problem = f"{heads} heads of n-grams cannot share {width} features evenly."
        raise config.error(f"{problem} Fix ngram_size, heads_per_ngram or ple_embed_dim.", "ple_embed_dim")

    # Each head of each layer has the next prime as its number of rows.
    head_rows = _primes_from(config.size("ngram_vocab_size_base"))
    unit = config.size("make_ngram_vocab_size_divisible_by")
    return {
        number: NGramMixerSpec(
            inputs=inputs,
            heads=heads,
            head_dim=width // heads,
            rows=ceil(sum(islice(head_rows, heads)) / unit) * unit,
            streams=config.size("hc_count"),
            hidden_size=config.size("hidden_size"),
            conv_taps=config.size("ple_conv_kernel_size"),
            norm=qwen.offset_norm(config),
        )
        for number in numbers
    }


def _ngram_inputs(config: Config) -> NGramInputsSpec:
    ends = config.get("eos_token_id", int | list[int], [])
    if ends == []:
        problem = "n-grams end at the text model's eos_token_id, and it has none. Add the one that it was trained with."
        raise config.error(problem, "eos_token_id")
    return NGramInputsSpec(config.size("ngram_size"), separator=ends[0] if isinstance(ends, list) else ends)


def _primes_from(least: int) -> Iterator[int]:
    return (number for number in count(max(least, 2)) if all(number % each for each in range(2, isqrt(number) + 1)))
