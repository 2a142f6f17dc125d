"""Tiny random checkpoints, made by transformers, and transformers as the oracle."""

import json
import random
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
VOCABULARY = 331  # A prime, so that it never splits evenly.
EOS = 0
CORPUS = ["The quick brown fox jumps over the lazy dog, café. 你好世界，三列桨座战船 🚀🌊 こんにちは\n\nStop here!"] * 2
CORPUS += ["Rowers sat in three banks; each pulled one oar while the piper kept time for them."] * 2
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}assistant:"

GATED = {"intermediate_size": 99, "num_key_value_heads": 3, "max_position_embeddings": 256}
EXPERTS = GATED | {"head_dim": 20, "num_local_experts": 5, "num_experts_per_tok": 2}
# The last two layers read the caches of the two before them.
_GEMMA4_LAYERS = ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"]
_GEMMA4 = GATED | {"num_hidden_layers": 5, "layer_types": _GEMMA4_LAYERS, "num_kv_shared_layers": 2}
_GEMMA4 |= {"head_dim": 12, "global_head_dim": 24, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4 |= {"sliding_window": 9, "final_logit_softcapping": 4.0, "use_double_wide_mlp": True}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 37}
# Over three shards, a key head or a group is held twice, and a group's norm spans two of them.
DELTA_NET = GATED | {"head_dim": 24, "num_hidden_layers": 3, "full_attention_interval": 2}
DELTA_NET |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 13,
}
QWEN_EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 37,
    "shared_expert_intermediate_size": 51,
}
# A token sees two groups of four keys. The indexer has heads enough that no two groups both score zero.
QWEN4 = DELTA_NET | {"indexer_budget": 8, "indexer_compress_ratio": 4, "hc_count": 3, "hc_lowrank": 11}
QWEN4 |= {"indexer_n_heads": 14, "indexer_kv_heads": 1, "indexer_head_dim": 10}
QWEN4 |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}}
QWEN4_MOE = QWEN4 | QWEN_EXPERTS | {"ple_layer_ids": [1], "ngram_vocab_size_base": 50, "heads_per_ngram": 2}
QWEN4_MOE |= {"split_ngram_parts": 4}
MAMBA2 = GATED | {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 7, "mamba_chunk_size": 16}
SIZES = {
    **{family: {} for family in ("bloom", "falcon", "gpt2", "gpt_bigcode", "mamba")},
    "opt": {"ffn_dim": 99},
    "gpt_neox": {"intermediate_size": 99, "hidden_size": 96},
    "t5": {
        "num_attention_heads": 3,
        "d_kv": 10,
        "d_ff": 99,
        "num_hidden_layers": 3,
        "num_decoder_layers": 2,
        "decoder_start_token_id": 1,
    },
    "deepseek_v32": GATED
    | {"num_key_value_heads": 6, "q_lora_rank": 22, "kv_lora_rank": 19, "v_head_dim": 13}
    | {"qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "index_topk": 9, "index_n_heads": 24, "index_head_dim": 12},
    "qwen3": GATED | {"head_dim": 20},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | QWEN_EXPERTS,
    "qwen3_next": DELTA_NET | QWEN_EXPERTS,
    "qwen4_text": QWEN4,
    "qwen4_moe_text": QWEN4_MOE,
    "qwen4_exp_text": QWEN4_MOE,
    "lfm2": GATED | {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 7},
    "granitemoehybrid": MAMBA2
    | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]}
    | {"num_local_experts": 5, "shared_intermediate_size": 51},
    "nemotron_h": GATED
    | {"hybrid_override_pattern": "M-*EME-", "num_hidden_layers": 7, "head_dim": 20, "chunk_size": 16}
    | {"mamba_num_heads": 6, "mamba_head_dim": 11, "n_groups": 2, "ssm_state_size": 7}
    | {"n_routed_experts": 6, "moe_intermediate_size": 37, "moe_shared_expert_intermediate_size": 51},
    "gemma": GATED | {"head_dim": 20},
    "gemma2": GATED | {"head_dim": 20, "sliding_window": 9, "query_pre_attn_scalar": 30, "attn_logit_softcapping": 2.0},
    "gemma3_text": GATED | {"head_dim": 20, "sliding_window": 9, "sliding_window_pattern": 2},
    "gemma4_text": _GEMMA4 | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": VOCABULARY},
    "gemma4_unified_text": _GEMMA4,
    "gpt_oss": EXPERTS | {"sliding_window": 9},
    "llama4_text": EXPERTS
    | {"attention_chunk_size": 11, "no_rope_layer_interval": 2, "floor_scale": 8, "attn_scale": 0.4}
    | {"interleave_moe_layer_step": 2, "intermediate_size_mlp": 55},
    "mimo_v2_flash": EXPERTS | {"head_dim": 24, "v_head_dim": 10, "sliding_window": 9, "moe_intermediate_size": 37},
    # Over three shards, each KV head is held twice, and must count once in the keys' norm.
    "minimax_m2": EXPERTS | {"num_key_value_heads": 2, "rotary_dim": 8},
}

transformers.logging.disable_progress_bar()


@dataclass
class Checkpoint:
    folder: Path
    model: transformers.PreTrainedModel

    def resave(self, change=lambda tensors: tensors, *, drop=(), prefix=("", ""), form="model.safetensors", **saving):
        """Stores the model's whole state dict, tied copies included, in another way."""
        for old in (*self.folder.glob("*.safetensors*"), *self.folder.glob("*.bin*")):
            old.unlink()
        tensors = {name: tensor for name, tensor in self.model.state_dict().items() if name not in drop}
        tensors = change({prefix[1] + name.removeprefix(prefix[0]): tensor for name, tensor in tensors.items()})
        files = {form: tensors}
        if form.endswith(".index.json"):
            stem, suffix = form.split(".")[:2]
            files = {f"{stem}-{n}.{suffix}": dict(list(tensors.items())[n::2]) for n in (0, 1)}
            index = {name: file for file, part in files.items() for name in part}
            (self.folder / form).write_text(json.dumps({"metadata": {}, "weight_map": index}))
        for file, part in files.items():
            if file.endswith(".bin"):
                torch.save(part, self.folder / file, **saving)
            else:
                save_file({name: tensor.clone() for name, tensor in part.items()}, self.folder / file)
        return self

    def edit(self, file="config.json", drop=(), **values):
        path = self.folder / file
        config = json.loads(path.read_text()) | values
        path.write_text(json.dumps({key: value for key, value in config.items() if key not in drop}))
        return self


@cache
def byte_level_tokenizer():
    """Many of its tokens begin or end inside a character."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=["<eos>", "<x>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator(CORPUS, trainer)
    assert tokenizer.get_vocab_size() == VOCABULARY
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>", chat_template=TEMPLATE)


def sentencepiece_tokenizer():
    """Llama 2's kind: a space is part of the next token, and rare characters fall back to bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdehlortw.é"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("l", "l"), ("▁", "w"), ("▁", "▁")]
    vocabulary = {piece: id for id, piece in enumerate([*pieces, *map("".join, merges)])}
    return transformers.LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)


def save(folder, config, model_class=None, **saving):
    torch.manual_seed(0)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    auto = model_class or auto
    build = getattr(auto, "from_config", None) or auto._from_config
    # The faster attentions drop Gemma 2's cap, and the faster experts need round sizes.
    model = build(config, attn_implementation="eager", experts_implementation="eager").eval()
    with torch.no_grad():  # Norms and biases too, or a missing one would go unseen.
        for name, parameter in model.named_parameters():
            is_scale = parameter.dim() == 1 and name.endswith("weight")
            parameter.normal_(mean=float(is_scale), std=0.2)
        for name, buffer in model.named_buffers():  # Those that are saved start neutral, as a router's bias does.
            is_derived = name.endswith(("slope_rate", "_decay"))  # MiniMax's must agree with each other.
            if name in model.state_dict() and buffer.is_floating_point() and not is_derived:
                buffer.add_(torch.randn_like(buffer), alpha=0.2)
    model.save_pretrained(folder, **saving)
    byte_level_tokenizer().save_pretrained(folder)
    return Checkpoint(Path(folder), model)


def llama(folder, saving=None, **settings):
    sizes = {"hidden_size": 96, "intermediate_size": 139, "num_hidden_layers": 2, "max_position_embeddings": 512}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "vocab_size": VOCABULARY, "eos_token_id": EOS}
    return save(folder, transformers.LlamaConfig(**sizes | settings), **saving or {})


def gpt2(folder, **settings):
    sizes = {"n_embd": 50, "n_head": 5, "n_layer": 3, "n_positions": 128, "vocab_size": VOCABULARY}
    return save(folder, transformers.GPT2Config(**sizes | {"bos_token_id": EOS, "eos_token_id": EOS} | settings))


def settings_of(family):
    """Sizes that split evenly over nothing."""
    values = {"vocab_size": VOCABULARY, "eos_token_id": EOS, "bos_token_id": 1, "pad_token_id": 1}
    return values | {"hidden_size": 72, "num_hidden_layers": 2, "num_attention_heads": 6} | SIZES.get(family, GATED)


def model(folder, family, **settings):
    """Of any family."""
    return save(folder, transformers.AutoConfig.for_model(family, **settings_of(family) | settings))


def prompts(*lengths, seed=0):
    generator = random.Random(seed)
    return [[generator.randrange(2, VOCABULARY) for _ in range(length)] for length in lengths]


def greedy(model, prompt, count, **settings):
    """transformers' tokens, and their log-probabilities under the model's own distribution."""
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        pad_token_id=0,
        **settings,
    )
    tokens = output.sequences[0, -len(output.logits) :].tolist()
    steps = zip(output.logits, tokens, strict=True)
    return tokens, [logits[0].float().log_softmax(0)[token].item() for logits, token in steps]


@torch.no_grad()
def scores(model, ids):
    """The log-probability of each token but the first."""
    ids = torch.tensor(ids, device=model.device)
    return model(ids[None]).logits[0, :-1].float().log_softmax(-1).gather(1, ids[1:, None])[:, 0].cpu()
