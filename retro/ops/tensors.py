"""Small tensor helpers: dtypes, transfers, and whether a custom kernel may run on a tensor."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

KERNEL_DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16})


def wide_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype in which to sum `x`: fp32, or its own if that is wider."""
    return torch.promote_types(x.dtype, torch.float32)


def matmul_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype that autocast would use for a matmul on `x`."""
    device_type = x.device.type
    if (
        x.dtype in KERNEL_DTYPES
        and device_type != "meta"
        and torch.is_autocast_enabled(device_type)
    ):
        return torch.get_autocast_dtype(device_type)
    return x.dtype


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Return whether autograd would record an operation on these tensors."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """Copy `x` to `device`. A copy from the host to a GPU does not wait for the GPU's queue."""
    if x.is_cpu and device.type == "cuda" and not torch.compiler.is_compiling():
        return x.contiguous().pin_memory().to(device, non_blocking=True)
    return x.to(device)


def is_plain(x: Tensor | None) -> bool:
    """Return whether `x` is None or an ordinary tensor. A subclass may have no memory to read."""
    return x is None or type(x) in (Tensor, nn.Parameter)


def is_eager(x: Tensor) -> bool:
    """Return whether an operation on `x` simply runs, with nothing tracing or transforming it.

    Only then is a custom kernel safe: compilers, `torch.func` and forward-mode derivatives cannot
    see what it does. Nor can a dispatch mode, unless it sets `sees_kernels`.
    """
    if torch.compiler.is_compiling() or not is_plain(x):
        return False
    if torch._C._is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    if forward_ad._current_level >= 0:
        return False
    if not torch._C._len_torch_dispatch_stack():
        return True
    return all(getattr(mode, "sees_kernels", False) for mode in _get_current_dispatch_mode_stack())


def sum_duplicates(ids: Tensor, values: Tensor) -> Tensor:
    """Replace each of `values` [..., k] by the sum of those in its row with the same id."""
    if ids.shape[-1] == 1:
        return values
    ids = ids.contiguous()
    first = torch.searchsorted(ids.sort().values, ids)
    return torch.zeros_like(values).scatter_add(-1, first, values).gather(-1, first)
