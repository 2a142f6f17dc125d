"""Mamba, in transformers' format and its authors': the configs, and the weights that follow from them."""

import math
from dataclasses import dataclass, replace
from typing import Any

from trireme.checkpoint.config import Config
from trireme.checkpoint.quantized.settings import INT4, INT8
from trireme.distributed.partition import share
from trireme.loader.planner import Outputs, Planner
from trireme.models.spec import Spec, State

_CONTEXT = 8192  # A recurrence sets no limit of its own.
# The authors' names for the settings in ssm_cfg, and transformers'.
_SSM_KEYS = {
    "d_state": "state_size",
    "d_conv": "conv_kernel",
    "expand": "expand",
    "dt_rank": "time_step_rank",
    "bias": "use_bias",
    "conv_bias": "use_conv_bias",
}
_TRAINING_KEYS = {"layer", "dt_min", "dt_max", "dt_init", "dt_scale", "dt_init_floor", "use_fast_path"}


@dataclass(frozen=True)
class Layer:
    """These hold plans at first, and then what the kernels made of them."""

    norm: Any
    input: Any
    gate: Any
    filter: Any
    filter_bias: Any
    selection: Any  # Gives the step's low-rank form, then B and C.
    step: Any
    a_log: Any
    d: Any
    output: Any


@dataclass(frozen=True)
class MambaWeights:
    embedding: Any
    head: Any
    layers: list[Layer]
    final_norm: Any


@dataclass(frozen=True, kw_only=True)
class MambaSpec(Spec):
    hidden_size: int
    channels: int
    layers: int
    states: int
    taps: int
    step_rank: int
    bias: bool
    filter_bias: bool
    norm_eps: float
    tied: bool

    def cache_bytes(self, rank: int, ranks: int, itemsize: int) -> int:
        return self.layers * len(share(self.channels, rank, ranks)) * (self.taps - 1 + self.states) * 4

    def plan(self, planner: Planner) -> MambaWeights:
        size = self.stored_vocab_size or self.vocab_size
        embedding, head = planner.vocabulary(
            ["embeddings", "embedding"], ["lm_head"], size, self.hidden_size, self.tied
        )
        return MambaWeights(
            embedding,
            head,
            [self._layer(planner, f"layers.{number}") for number in range(self.layers)],
            planner.norm("norm_f", self.hidden_size, self.norm_eps),
        )

    def _layer(self, planner: Planner, prefix: str) -> Layer:
        hidden, channels, mixer = self.hidden_size, self.channels, f"{prefix}.mixer"
        own = planner.share(channels)
        gates = range(channels + own.start, channels + own.stop)
        step = Outputs(f"{mixer}.dt_proj", channels, own)
        exact = planner.sparing(INT8, INT4)  # For the two small matrices that steer the recurrence.
        return Layer(
            norm=planner.norm(f"{prefix}.norm", hidden, self.norm_eps),
            input=planner.outputs([Outputs(f"{mixer}.in_proj", 2 * channels, own)], hidden, self.bias),
            gate=planner.outputs(
                [Outputs(f"{mixer}.in_proj", 2 * channels, gates)], hidden, self.bias, activation="silu"
            ),
            filter=planner.tensor(f"{mixer}.conv1d.weight", channels, 1, self.taps, rows=own),
            filter_bias=planner.tensor(f"{mixer}.conv1d.bias", channels, rows=own) if self.filter_bias else None,
            selection=exact.inputs(f"{mixer}.x_proj", channels, own, self.step_rank + 2 * self.states),
            step=exact.outputs([step], self.step_rank, biased=True, spare_inputs=2 * self.states),
            a_log=planner.tensor(f"{mixer}.A_log", channels, self.states, rows=own),
            d=planner.tensor(f"{mixer}.D", channels, rows=own),
            output=planner.inputs(f"{mixer}.out_proj", channels, own, hidden, self.bias, large=True),
        )


def mamba(config: Config) -> MambaSpec:
    hidden = config.size("hidden_size", 768)
    channels = config.size("intermediate_size", int(config.positive("expand", 2) * hidden))
    config.choice("hidden_act", {"silu": None, "swish": None}, "silu")
    automatic = config.values.get("time_step_rank", "auto") == "auto"
    return MambaSpec(
        family="mamba",
        vocab_size=config.size("vocab_size", 50280),
        context=_CONTEXT,
        max_shards=channels,
        shard_limit="channels to share out",
        state=State(recurrent=True),
        hidden_size=hidden,
        channels=channels,
        layers=config.size("num_hidden_layers", 32),
        states=config.size("state_size", 16),
        taps=config.size("conv_kernel", 4),
        step_rank=math.ceil(hidden / 16) if automatic else config.size("time_step_rank"),
        bias=config.get("use_bias", bool, False),
        filter_bias=config.get("use_conv_bias", bool, True),
        norm_eps=config.get("layer_norm_epsilon", float, 1e-5),
        tied=config.get("tie_word_embeddings", bool, True),
    )


def original_mamba(config: Config) -> MambaSpec:
    ssm = config.get("ssm_cfg", dict, {})
    Config(ssm, config.path).choice("layer", {"Mamba1": None}, "Mamba1")
    Config(ssm, config.path).refuse(*(ssm.keys() - _SSM_KEYS.keys() - _TRAINING_KEYS))
    config.refuse("d_intermediate")
    if config.get("attn_layer_idx", list, []) or not config.get("rms_norm", bool, True):
        raise config.error("a Mamba with attn_layer_idx or without rms_norm is not supported. Use a plain Mamba.")
    vocab_size, multiple = config.size("vocab_size"), config.size("pad_vocab_size_multiple", 8)
    values = {
        "hidden_size": config.size("d_model"),
        "num_hidden_layers": config.size("n_layer"),
        "vocab_size": vocab_size + -vocab_size % multiple,
        "tie_word_embeddings": config.get("tie_embeddings", bool, True),
        **{ours: ssm[theirs] for theirs, ours in _SSM_KEYS.items() if theirs in ssm},
    }
    return replace(mamba(Config(values, config.path)), eos_token_ids=(0,), tokenizer="EleutherAI/gpt-neox-20b")
