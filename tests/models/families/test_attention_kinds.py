"""Families whose attention has sinks, chunks, scaled queries or norms across heads, against transformers."""

import pytest

from tests.support import tiny
from tests.support.native import assert_agrees, assert_keeps_every_promise

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
GPT_OSS = {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 20, "sliding_window": 9, "swiglu_limit": 1.5}
GPT_OSS |= {"rope_parameters": YARN | {"truncate": False, "rope_theta": 500.0}}
NAMED = {
    "gpt_oss": GPT_OSS,
}


def in_old_spelling(checkpoint, drop=(), **values):
    """As transformers 4 wrote the rope, and so as most published configs have it."""
    rope = dict(checkpoint.model.config.rope_parameters)
    values |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": None if rope["rope_type"] == "default" else rope}
    return checkpoint.edit(drop=["rope_parameters", *drop], **values)


@pytest.mark.parametrize("family", NAMED)
def test_every_promise(tmp_path, monkeypatch, family):
    assert_keeps_every_promise(tiny.model(tmp_path, family, **NAMED[family]), monkeypatch)


def test_gpt_oss_as_published_with_experts_as_wide_as_the_model(tmp_path):
    checkpoint = tiny.model(tmp_path, "gpt_oss", **GPT_OSS, intermediate_size=72)
    assert_agrees(in_old_spelling(checkpoint, drop=["layer_types", "swiglu_alpha"]), shards=())
