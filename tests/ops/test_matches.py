import torch
from hypothesis import given
from hypothesis import strategies as st

from retro.ops import reference
from retro.ops.attention import AttentionParams
from retro.ops.backends import BACKENDS

CPU, PLAIN, PARAMS = BACKENDS["cpu"], BACKENDS["reference"], AttentionParams(scale=1.0)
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
    match = torch.randint(1, 9, (windows, slots, neighbors * length), dtype=torch.uint8)
    match *= torch.rand(match.shape) < share

    def with_gradients(y):
        return y, torch.autograd.grad(y.sin().sum(), [*scores, table])

    sparse, dense = (
        with_gradients(backend.table_match_attention(*scores, match, tokens, table, PARAMS))
        for backend in (CPU, PLAIN)
    )
    torch.testing.assert_close(sparse, dense)
    if scale == 1:  # the definition would overflow
        defined = reference.match_attention(*scores, match, table[tokens])
        torch.testing.assert_close(dense, with_gradients(defined))


def test_dropout_removes_whole_matches_and_scales_the_rest():
    scores = torch.zeros(1, 400, 1, 8), torch.zeros(1, 1, 1)
    match, table = torch.ones(1, 400, 1).long(), torch.ones(1, 1, 2)
    torch.manual_seed(0)
    tokens, params = torch.zeros(1, 1).long(), PARAMS._replace(dropout=0.5)
    for backend in (CPU, PLAIN):
        read = backend.table_match_attention(*scores, match, tokens, table, params)
        assert read[0, :, 0].unique(dim=0).tolist() == [[0, 0], [1, 1]]
