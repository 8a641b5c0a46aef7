"""A loss taken in chunks, against the same loss taken whole."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from retro.ops.loss import map_slices, sum_slices


def setting(tokens):
    torch.manual_seed(0)
    hidden, table = (torch.randn(shape, requires_grad=True) for shape in [(tokens, 5), (7, 5)])

    def score(hidden, targets):
        return F.cross_entropy(hidden @ table.T, targets, reduction="none")

    return score, [hidden, torch.randint(7, (tokens,))], table


@given(st.integers(1, 20), st.integers(1, 24), st.booleans())
def test_chunks_give_the_whole_losses_and_gradients(tokens, rows, is_frozen):
    score, inputs, table = setting(tokens)
    leaves = [inputs[0]] if is_frozen else [inputs[0], table]
    table.requires_grad_(not is_frozen)

    def with_gradients(y):
        return y, torch.autograd.grad((0.3 * y).sin().sum(), leaves)

    torch.testing.assert_close(
        (
            with_gradients(map_slices(score, inputs, rows)),
            with_gradients(sum_slices(score, inputs, [table], rows)),
        ),
        (with_gradients(score(*inputs)), with_gradients(score(*inputs).sum())),
        atol=1e-4,
        rtol=1e-4,
    )


def test_a_sum_multiplies_no_more_than_a_plain_loss():
    score, inputs, table = setting(20)
    with FlopCounterMode(display=False) as counter:
        counter.mode.sees_kernels = True
        sum_slices(score, inputs, [table], 3).backward()
    assert counter.get_total_flops() == 3 * 2 * 20 * table.numel()


@pytest.mark.parametrize("is_sum", [True, False])
def test_no_logits_are_kept_for_the_backward_pass(is_sum):
    score, inputs, table = setting(20)
    widths = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: x, lambda x: widths.append(x.shape[-1:]) or x
    ):
        total = (
            sum_slices(score, inputs, [table], 3) if is_sum else map_slices(score, inputs, 3).sum()
        )
        widths.clear()
    total.backward()
    assert (5,) in widths
    assert (7,) not in widths
