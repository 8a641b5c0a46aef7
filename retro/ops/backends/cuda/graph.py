"""Capturing a function's kernels as a CUDA graph, to launch them all again with one call."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class GraphPool:
    """The memory and the stream that graphs share, if they never run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.memory, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)


class CudaGraph:
    """The captured kernels of `compute()`, which must not wait for the GPU.

    `compute` runs once before it is captured, which compiles its kernels and gives `result`. Any
    replay of the pool's graphs may overwrite that result.
    """

    def __init__(self, compute: Callable[[], Tensor], pool: GraphPool) -> None:
        self._graph, self._device = torch.cuda.CUDAGraph(), pool.device
        main_stream = torch.cuda.current_stream(pool.device)
        pool.stream.wait_stream(main_stream)
        with torch.cuda.stream(pool.stream):
            first_result = compute()
            with _capturing(self._graph, pool):
                self.result = compute()
            self.result.copy_(first_result)
        main_stream.wait_stream(pool.stream)

    def replay(self) -> Tensor:
        """Return the result for the inputs' present values."""
        with torch.cuda.device(self._device):
            self._graph.replay()
        return self.result


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: GraphPool) -> Iterator[None]:
    """Do as `torch.cuda.graph` does, which would also empty the allocator's cache each time."""
    was_collecting = gc.isenabled()
    gc.disable()  # as destroying another graph would spoil the capture
    try:
        # This makes tensors for PyTorch's generator, which the caller's own graphs write to too.
        with torch.inference_mode(False):
            # Other threads may be using the GPU, to embed a query or to rerank.
            graph.capture_begin(pool.memory, capture_error_mode="thread_local")
        try:
            yield
        finally:
            graph.capture_end()
    finally:
        if was_collecting:
            gc.enable()
