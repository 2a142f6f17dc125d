"""A tiny Llama with hand-set weights, which says given scripts under any chat template.

    scripted.save(folder, {"": ["Fair", " winds."], "@tide": ["[TOOL_CALLS]", "tide", "[ARGS]", "{}"]},
                  template, special=["[TOOL_CALLS]", "[ARGS]"], eos="</s>")

The prompt's last cue, such as @tide, chooses the script. Without a cue it is the script "". A script is a list of
pieces, each a str or bytes, and each is said as one token. EOS follows the last. This holds at temperature 1 too.

The model continues its script from wherever the text so far leaves off, and else starts it. So a prompt that ends with
`</think>` skips the script's reasoning, and a prefilled answer is finished. Where a grammar forbids a piece's token,
the piece is spelled byte by byte. Prompts take one token for each byte, mark and cue.

It has one layer. One attention head fetches the last cue, and each other head one of the last tokens. Each neuron of
the MLP fires on one cue and one run of last tokens, and votes for the token that comes next.
"""

import json
import math
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

HEADS = 32  # Also how many of the last tokens the model sees. Longer repeats in a script are cut short.
HEAD_SIZE = 16
ROPE_BASE = 1e5
LEAST_BYTES = 4  # A shorter run of plain bytes may be the template's own, and is no place in a script.
CODE = 4  # A number is coded as two digits, each a point on a circle.
SHARP = 200.0  # The scale of scores and logits, which leaves no room for chance.


def save(folder, scripts, template, *, special=(), added=(), eos="<|im_end|>", bos=None, ends=(), context=8192):
    """`special` and `added` are the marks. `ends` are more special tokens that end an answer. Returns the folder."""
    assert all(cue == "" or cue.startswith("@") for cue in scripts), "A cue begins with @"
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    special = list(dict.fromkeys(filter(None, [eos, bos, *ends, *special])))
    vocabulary = _Vocabulary(scripts, special, added)
    weights = _weights({cue: [*pieces, eos] for cue, pieces in ({"": []} | scripts).items()}, vocabulary)
    neurons, hidden_size = weights["model.layers.0.mlp.gate_proj.weight"].shape
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float32",
        "vocab_size": vocabulary.size,
        "hidden_size": hidden_size,
        "intermediate_size": neurons,
        "num_hidden_layers": 1,
        "num_attention_heads": HEADS,
        "num_key_value_heads": 1,
        "head_dim": HEAD_SIZE,
        "attention_bias": True,
        "rope_theta": ROPE_BASE,
        "rms_norm_eps": 1e12,  # With weights of 1e6, the norms change nothing.
        "max_position_embeddings": context,
        "tie_word_embeddings": False,
        "bos_token_id": vocabulary.id(bos) if bos else None,
        "eos_token_id": [vocabulary.id(end) for end in (eos, *ends)],
    }
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": eos, "bos_token": bos}
    save_file(weights, folder / "model.safetensors")
    vocabulary.tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config | {"chat_template": template}))
    return folder


def _bytes(piece):
    return piece.encode() if isinstance(piece, str) else piece


class _Vocabulary:
    """Byte-level BPE. A byte's id is its value. Merges make the cues, and nothing makes the pieces."""

    def __init__(self, scripts, special, added):
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        others = [byte for byte in range(256) if byte not in printable]
        self._letters = {byte: chr(byte) for byte in printable} | {byte: chr(256 + n) for n, byte in enumerate(others)}
        self.marks = {*special, *added}
        cues = [self._spell(cue) for cue in scripts]
        merges = list(dict.fromkeys((cue[:n], cue[n]) for cue in cues for n in range(1, len(cue))))
        pieces = [self._spell(piece) for script in scripts.values() for piece in script if piece not in self.marks]
        tokens = dict.fromkeys([*map(self._letters.get, range(256)), *map("".join, merges), *pieces])
        self.tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges))
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        self.tokenizer.add_special_tokens(special)
        self.tokenizer.add_tokens([AddedToken(mark, normalized=False) for mark in added])
        self.size = self.tokenizer.get_vocab_size()

    def _spell(self, piece):
        return "".join(self._letters[byte] for byte in _bytes(piece))

    def id(self, piece):
        return self.tokenizer.token_to_id(piece if piece in self.marks else self._spell(piece))


def _rules(pieces, vocabulary):
    """Yields a run of last tokens (the latest first), the tokens that may follow it, and those that it overrules."""
    arrivals = defaultdict(set)  # For each place in the script: the tokens that lead there, and from where.
    follows = {}
    place = 0
    for piece in pieces:
        whole = vocabulary.id(piece)
        spelled = [whole] if piece in vocabulary.marks else list(_bytes(piece))
        arrivals[place + len(spelled)].add((whole, place))
        for offset, token in enumerate(spelled):
            arrivals[place + offset + 1].add((token, place + offset))
            follows[place + offset] = frozenset([token] if offset else [whole, token])
        place += len(spelled)

    def extend(run, spans, overruled, sure=0):
        """`spans` are where this run can begin and end. Its tokens beyond the first `sure` may be the prompt's."""
        options = {follows[end] for _, end in spans}
        is_telling = len(run) - sure >= LEAST_BYTES or any(token > 255 for token in run[sure:])
        if (is_telling and len(options) == 1) or len(run) == HEADS:
            yield run, follows[max(end for _, end in spans)], overruled
            return
        earlier = defaultdict(set)
        for start, end in spans:
            if start == 0:  # The run is all of the script so far, unless a longer one says otherwise.
                yield run, follows[end], overruled
                overruled, sure = follows[end], len(run)
            for token, before in arrivals[start]:
                earlier[token].add((before, end))
        for token, longer in earlier.items():
            yield from extend((*run, token), longer, overruled, sure)

    return extend((), {(place, place) for place in follows}, frozenset())


def _weights(scripts, vocabulary):
    size = vocabulary.size
    base = math.isqrt(size) + 1
    digits = torch.stack([torch.arange(size) // base, torch.arange(size) % base], 1)
    angles = digits * (2 * math.pi / base)
    codes = torch.cat([angles.cos(), angles.sin()], 1)  # Its product with itself is 2.
    margin = 1 - math.cos(2 * math.pi / base)  # That with any other code is less by this much.

    # The residual stream: the last tokens' codes, the last cue's code, and then these.
    last_cue = HEADS * CODE
    own_cue = last_cue + CODE
    is_cue = own_cue + CODE
    one = is_cue + 1
    votes = one + 1  # For each digit of a byte, and of a longer token.
    hidden = -(-(votes + 4 * base) // HEADS) * HEADS

    cues = {cue: vocabulary.id(cue) if cue else 0 for cue in scripts}
    embedding = torch.zeros(size, hidden)
    embedding[:, :CODE] = codes
    embedding[:, own_cue:is_cue] = codes[0]
    embedding[:, one] = 1
    for token in filter(None, cues.values()):
        embedding[token, own_cue:is_cue] = codes[token]
        embedding[token, is_cue] = 1

    # A longer token outvotes its own first byte, and that outvotes tokens with only one of the digits right.
    head = torch.zeros(size, hidden)
    is_long = (torch.arange(size) > 255)[:, None]
    head.scatter_(1, votes + digits + torch.tensor([0, base]) + is_long * 2 * base, 1.0)
    strength = SHARP * (0.375 + 0.125 * is_long)

    gates, outputs = [], []
    for cue, pieces in scripts.items():
        for run, follows, overruled in _rules(pieces, vocabulary):
            gate = torch.zeros(hidden)
            gate[: len(run) * CODE] = codes[list(run)].flatten()
            gate[last_cue:own_cue] = codes[cues[cue]]
            gate[one] = margin / 2 - 2 * (len(run) + 1)
            gates.append(gate * SHARP / (margin / 2))
            outputs.append(head[list(follows)].sum(0) - head[list(overruled)].sum(0))
    up = torch.zeros(len(gates), hidden)
    up[:, one] = 1 / SHARP

    layer = {
        **_attention(hidden, last_cue, own_cue, is_cue),
        "mlp.gate_proj.weight": torch.stack(gates),
        "mlp.up_proj.weight": up,
        "mlp.down_proj.weight": torch.stack(outputs, 1),
        "input_layernorm.weight": torch.full([hidden], 1e6),
        "post_attention_layernorm.weight": torch.full([hidden], 1e6),
    }
    return {
        "model.embed_tokens.weight": embedding,
        "model.norm.weight": torch.full([hidden], 1e6),
        "lm_head.weight": head * strength,
        **{f"model.layers.0.{name}": tensor for name, tensor in layer.items()},
    }


def _attention(hidden, last_cue, own_cue, is_cue):
    """Head 0 copies the last cue's code, and head n the code of the token n places back. RoPE tells the distances."""
    pairs = HEAD_SIZE // 2
    slowest = pairs - 1
    key, key_bias = torch.zeros(HEAD_SIZE, hidden), torch.zeros(HEAD_SIZE)
    key[slowest, is_cue] = 1
    key_bias[:slowest] = 1

    angles = -torch.arange(HEADS)[:, None] * ROPE_BASE ** (-torch.arange(pairs) / pairs)
    query_bias = 4 * SHARP * torch.cat([angles.cos(), angles.sin()], 1)
    query_bias[0] = 0
    query_bias[:, [slowest, pairs + slowest]] = 0
    query_bias[0, [slowest, pairs + slowest]] = 1e6  # A cue's score falls with its distance, for 18,000 tokens.

    value = torch.zeros(HEAD_SIZE, hidden)
    value[:CODE, :CODE] = torch.eye(CODE)
    value[CODE : 2 * CODE, own_cue:is_cue] = torch.eye(CODE)
    output = torch.zeros(hidden, HEADS, HEAD_SIZE)
    output[last_cue:own_cue, 0, CODE : 2 * CODE] = torch.eye(CODE)
    for back in range(1, HEADS):
        output[back * CODE : (back + 1) * CODE, back, :CODE] = torch.eye(CODE)

    projections = {
        "q": (torch.zeros(HEADS * HEAD_SIZE, hidden), query_bias.flatten()),
        "k": (key, key_bias),
        "v": (value, torch.zeros(HEAD_SIZE)),
        "o": (output.flatten(1), torch.zeros(hidden)),
    }
    return {
        f"self_attn.{name}_proj.{kind}": tensor
        for name, tensors in projections.items()
        for kind, tensor in zip(("weight", "bias"), tensors, strict=True)
    }
