from hypothesis import given
from hypothesis import strategies as st

from trireme.distributed.partition import share, share_heads


@given(st.integers(1, 60000), st.integers(1, 16))
def test_shares_cover_everything_once_and_evenly(total, ranks):
    shares = [share(total, rank, ranks) for rank in range(ranks)]
    assert [index for part in shares for index in part] == list(range(total))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@given(st.integers(1, 12), st.integers(1, 71), st.data())
def test_each_rank_has_some_heads_and_just_their_kv_heads(kv_heads, group, data):
    ranks = data.draw(st.integers(1, min(kv_heads * group, 24)))
    shares = [share_heads(kv_heads * group, kv_heads, rank, ranks) for rank in range(ranks)]
    assert [head for query, _ in shares for head in query] == list(range(kv_heads * group))
    for query, kv in shares:
        assert query
        # The kernels pair a rank's heads by this rule.
        assert [head // group for head in query] == [kv[i // (len(query) // len(kv))] for i in range(len(query))]
