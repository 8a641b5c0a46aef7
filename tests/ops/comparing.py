"""Comparing a kernel with a reference that runs in fp64."""

import torch

# Tolerances, relative to the largest value. Half precision is allowed two units in the last place.
DTYPES = {torch.float32: 3e-6, torch.bfloat16: 2**-6, torch.float16: 2**-9}


def strided(x):
    """Return the same values, with gaps along every dimension."""
    return x.new_full((*x.shape[:-1], 2 * x.shape[-1] + 1), torch.nan)[..., 1::2].copy_(x)


def assert_matches(fast, plain, *inputs, gradients=True, least_scale=0.01):
    """Compare values and gradients. `least_scale` sets a floor for results whose terms cancel."""
    dtype, direction, found = inputs[0].dtype, None, []
    for function, tensors in ((fast, inputs), (plain, [x.double() for x in inputs])):
        leaves = [x.detach().requires_grad_(gradients) for x in tensors]
        result = function(*leaves)
        if direction is None:
            direction = strided(torch.randn_like(result))
        grads = torch.autograd.grad(result, leaves, direction.to(result)) if gradients else []
        found.append([result, *grads])
    for ours, exact in zip(*found, strict=True):
        tolerance = DTYPES[dtype] * max(exact.abs().max().item(), least_scale)
        torch.testing.assert_close(ours.double(), exact, atol=tolerance, rtol=0)
