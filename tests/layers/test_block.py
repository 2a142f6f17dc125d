"""What a block costs its ranks. tests/models compares each style's arithmetic with transformers."""

import pytest

from tests.support import tiny
from tests.support.engine import LocalEngine
from trireme.kernels.reference.rows import AllReduce


@pytest.mark.parametrize(("parallel", "for_each_block"), [(True, 1), (False, 2)])
def test_parallel_branches_share_one_all_reduce(tmp_path, monkeypatch, parallel, for_each_block):
    tiny.model(tmp_path, "gpt_neox", use_parallel_residual=parallel, num_hidden_layers=3)
    calls, all_reduce = [], AllReduce.__call__
    monkeypatch.setattr(AllReduce, "__call__", lambda *arguments: calls.append(1) or all_reduce(*arguments))
    LocalEngine(tmp_path, kernels="reference", num_shard=2).generate([[5, 6]], max_tokens=1)
    assert len(calls) == 2 * (1 + 3 * for_each_block)  # On each rank, one more is for the embedding.
