"""What every native family must do, for a tiny checkpoint whose `.model` is the oracle."""

from unittest.mock import patch

from tests.support import tiny
from tests.support.engine import FIELDS, PROMPTS, LocalEngine, assert_agree, expected_of
from tests.support.same_bits import draft_from
from trireme.models.native import NativeModel


def assert_agrees(checkpoint, shards=(2,), **flags):
    """It gives transformers' tokens and log-probabilities, on one shard and on several. Returns the oracle's."""
    expected = expected_of(checkpoint.model)
    for count in (1, *shards):
        engine = LocalEngine(checkpoint.folder, num_shard=count, max_batch_prefill_tokens=24, **flags)
        assert isinstance(engine.rank.runner._model, NativeModel)
        assert_agree(engine.generate(PROMPTS, **FIELDS), expected)
    return expected


def assert_keeps_every_promise(checkpoint, monkeypatch, **flags):
    """For a family that brings a new kind of layer: also on three shards and the reference, and with the same bits."""
    expected = assert_agrees(checkpoint, shards=(2, 3), **flags)
    reference = LocalEngine(checkpoint.folder, kernels="reference", max_batch_prefill_tokens=24, **flags)
    assert_agree(reference.generate(PROMPTS, **FIELDS), expected)
    assert_same_bits(checkpoint.folder, monkeypatch, **flags)


def assert_same_bits(folder, monkeypatch, **flags):
    """Alone, batched, from the prefix cache, chunked, preempted and speculated, in bfloat16."""
    [prefix] = tiny.prompts(70, seed=1)
    prompts = [prefix, prefix[:30], [*prefix[:66], 5, 6]]
    flags = {"dtype": "bfloat16"} | flags
    plain = LocalEngine(folder, prefix_cache_tokens=0, **flags)
    alone = [plain.generate([prompt], **FIELDS)[0] for prompt in prompts]
    sharing = LocalEngine(folder, speculate=3, **flags)
    assert sharing.generate(prompts, **FIELDS) == alone
    draft_from(monkeypatch, prompts, alone)
    again = sharing.generate(prompts, **FIELDS)
    assert again == alone and again[0].cached_tokens == 64
    tight = LocalEngine(folder, max_batch_prefill_tokens=7, max_batch_total_tokens=128, **flags)
    scheduler = tight.engine.scheduler
    with patch.object(scheduler, "_preempt_youngest", wraps=scheduler._preempt_youngest) as preempt:
        assert tight.generate(prompts, **FIELDS) == alone
    # The second prompt outgrows its block while the first holds the rest. Windows and states do not grow.
    assert preempt.called or not tight.rank.model.cache_layout.longest_sequence(tight.rank.blocks, 32)
