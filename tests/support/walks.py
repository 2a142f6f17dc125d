"""A model that picks any byte which a grammar allows, as llguidance compiles it for the engine."""

import json
import random
from functools import cache
from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from trireme.config.request import SamplingParams
from trireme.sampling.grammar import GrammarCompiler
from trireme.text.grammar import grammar_of

EOS = 256
# Were all bytes equally likely, few strings would be ASCII and few answers would end.
WEIGHTS = np.array([1.0] * 128 + [0.05] * 128 + [10.0])
CLOSERS = [*b'"]},', EOS]


@cache
def compiler():
    """For a vocabulary in which token n is byte n."""
    visible = [byte for byte in range(256) if chr(byte) in pre_tokenizers.ByteLevel.alphabet()]
    hidden = [byte for byte in range(256) if byte not in visible]
    vocabulary = {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(hidden)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return GrammarCompiler(SimpleNamespace(size=EOS + 1, to_json=tokenizer.to_str), EOS + 1, {EOS})


def source_of(schema):
    return grammar_of(
        SamplingParams(guided_decoding_guide_type="json_schema", guided_decoding_guide=json.dumps(schema))
    )


def answers(schema, count=25):
    """Seeded random answers to a schema, as JSON text."""
    source = source_of(schema)
    return [_walk(compiler().compile(source, []), random.Random(seed)) for seed in range(count)]


def allowed(schema, values):
    """Those of the values that a model could write."""
    source = source_of(schema)
    return [value for value in values if _allows(source, json.dumps(value, ensure_ascii=False))]


def _allows(source, text):
    grammar = compiler().compile(source, [])
    for byte in text.encode():
        if grammar.complete or grammar.forbidden()[byte]:
            assert not grammar.error, grammar.error
            return False
        grammar.advance(byte)
    return grammar.complete or not grammar.forbidden()[EOS]


def _walk(grammar, chance):
    written = []
    while not grammar.complete:
        weights = WEIGHTS * ~grammar.forbidden()
        assert not grammar.error, grammar.error
        assert len(written) < 20_000, bytes(written)
        weights[CLOSERS] *= 2 + len(written) / 10
        [token] = chance.choices(range(EOS + 1), cum_weights=weights.cumsum())
        if token == EOS:
            break
        grammar.advance(token)
        written.append(token)
    assert not grammar.error, grammar.error
    return bytes(written).decode()
