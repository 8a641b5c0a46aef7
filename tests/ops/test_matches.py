import torch
from hypothesis import given
from hypothesis import strategies as st

from retro.ops.matches import match_attention, sparse_match_attention

SIZES = st.integers(1, 3)


@given(
    st.tuples(*[SIZES] * 6),
    st.sampled_from([0, 0.1, 1]),
    st.sampled_from([1, 1000]),
    st.integers(0, 99),
)
def test_visiting_only_matches_gives_what_masking_does(sizes, share, scale, seed):
    windows, slots, neighbors, length, kv_heads, group = sizes
    torch.manual_seed(seed)
    shapes = (windows, slots, kv_heads * group, 8), (windows, neighbors, kv_heads * group)
    scores = [(scale * torch.randn(x, dtype=torch.float64)).requires_grad_() for x in shapes]
    table = torch.randn(5, kv_heads, 3, dtype=torch.float64, requires_grad=True)
    tokens = torch.randint(5, (windows, neighbors * length))
    match = torch.randint(1, 9, (windows, slots, neighbors * length))
    match *= torch.rand(match.shape) < share

    def with_gradients(y):
        return y, torch.autograd.grad(y.sin().sum(), [*scores, table])

    torch.testing.assert_close(
        with_gradients(sparse_match_attention(*scores, match, tokens, table)),
        with_gradients(match_attention(*scores, match, table[tokens])),
    )


def test_dropout_removes_whole_matches_and_scales_the_rest():
    scores = torch.zeros(1, 400, 1, 8), torch.zeros(1, 1, 1)
    match, table = torch.ones(1, 400, 1).long(), torch.ones(1, 1, 2)
    torch.manual_seed(0)
    for read in (
        sparse_match_attention(*scores, match, torch.zeros(1, 1).long(), table, dropout=0.5),
        match_attention(*scores, match, table[None], dropout=0.5),
    ):
        assert read[0].unique(dim=0).tolist() == [[0, 0], [1, 1]]
