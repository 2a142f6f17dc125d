"""Mixtures of experts with ordinary attention, against transformers."""

import pytest

from tests.support import tiny
from tests.support.native import assert_agrees, assert_keeps_every_promise

QWEN = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
GLM = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 37, "head_dim": 20}
NAMED = {
    "mixtral": {"num_local_experts": 5, "sliding_window": 9},
    "qwen3_moe": QWEN | {"norm_topk_prob": True, "head_dim": 20, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    "glm4_moe": GLM | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7, "use_qk_norm": True},
}
OTHERS = [
    ("qwen3_moe", QWEN | {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 9}),
    ("qwen2_moe", QWEN | {"shared_expert_intermediate_size": 45, "use_sliding_window": True, "sliding_window": 9}),
    ("glm4_moe", GLM | {"norm_topk_prob": False, "n_shared_experts": 2, "attention_bias": True}),
]


@pytest.mark.parametrize("family", NAMED)
def test_every_promise(tmp_path, monkeypatch, family):
    assert_keeps_every_promise(tiny.model(tmp_path, family, **NAMED[family]), monkeypatch)


@pytest.mark.parametrize(("family", "settings"), OTHERS)
def test_other_settings(tmp_path, family, settings):
    assert_agrees(tiny.model(tmp_path, family, **settings))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("size", [36, 72])
def test_stacked_experts_where_one_matrix_is_square(tmp_path, size, transposed):
    def change(tensors):
        return {name: t.mT.contiguous() if t.dim() == 3 and transposed else t for name, t in tensors.items()}

    assert_agrees(tiny.model(tmp_path, "mixtral", num_local_experts=3, intermediate_size=size).resave(change))
