"""A model that picks any byte which a grammar allows, as llguidance compiles it for the engine."""

import json
import random
from functools import cache
from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from trireme.config.request import Request, SamplingParams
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


def request_for(schema):
    params = SamplingParams(guided_decoding_guide_type="json_schema", guided_decoding_guide=json.dumps(schema))
    return Request([], params, [], grammar=grammar_of(params))


def answers(schema, count=25):
    """Seeded random answers to a schema, as JSON text."""
    request = request_for(schema)
    return [_walk(compiler().compile(request, []), random.Random(seed)) for seed in range(count)]


def allowed(schema, values):
    """Those of the values that a model could write."""
    request = request_for(schema)
    return [value for value in values if _allows(request, json.dumps(value, ensure_ascii=False))]


def _allows(request, text):
    grammar = compiler().compile(request, [])
    for byte in text.encode():
        if grammar.complete or grammar.forbidden()[byte]:
            assert not grammar.cause, grammar.cause
            return False
        grammar.advance(byte)
    return grammar.complete or not grammar.forbidden()[EOS]


def _walk(grammar, chance):
    written = []
    while not grammar.complete:
        weights = WEIGHTS * ~grammar.forbidden()
        assert not grammar.cause, grammar.cause
        assert len(written) < 20_000, bytes(written)
        weights[CLOSERS] *= 2 + len(written) / 10
        [token] = chance.choices(range(EOS + 1), cum_weights=weights.cumsum())
        if token == EOS:
            break
        grammar.advance(token)
        written.append(token)
    assert not grammar.cause, grammar.cause
    return bytes(written).decode()
