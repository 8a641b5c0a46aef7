import torch
import torch.nn.functional as F

from retro.ops.backends.cpu import backend


def test_widened_fp16_matmuls_equal_pytorchs(monkeypatch):
    monkeypatch.setattr(backend, "_HAS_FP16", False)
    leaves = [torch.randn(shape).half().requires_grad_() for shape in [(4, 9, 16), (8, 16), (8,)]]
    results = [function(*leaves) for function in (backend.CpuBackend().linear, F.linear)]
    direction = torch.randn_like(results[0])
    torch.testing.assert_close(
        *((x, *torch.autograd.grad(x, leaves, direction)) for x in results), atol=1e-2, rtol=2e-3
    )
