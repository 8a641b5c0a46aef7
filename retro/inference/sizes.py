"""Choosing the sizes of the batch, the cache and a step, where the caller has left them open."""

from dataclasses import dataclass

import torch
from torch import Tensor

from retro.attention.paged import PagedCache
from retro.config.serving import EngineConfig
from retro.errors import RetroError, require
from retro.model.retro import RetroModel
from retro.parallel.collectives import all_gather_object

_CPU_CACHE_TOKENS = 65536  # which take memory only once they are used
_GPU_BATCH_SIZE = 64
_MIN_GPU_CACHE_TOKENS = 256
_GPU_CACHE_SHARE = 0.7  # of the free memory; activations, graphs and any reranker need the rest
# Tokens times weights in a step's prefill, and the fewest and most tokens. That is a few tenths of
# a second on two cores, and a few hundredths on a large GPU.
_CPU_PREFILL, _GPU_PREFILL = (2**35, 64, 1024), (2**43, 1024, 8192)


@dataclass(frozen=True)
class EngineSizes:
    """The sizes of `EngineConfig`, with none left open, and what they were chosen for."""

    max_batch_size: int
    block_size: int
    num_blocks: int
    prefill_tokens: int
    num_weights: int  # on all ranks
    is_on_gpu: bool

    @property
    def cache_tokens(self) -> int:
        return self.num_blocks * self.block_size


def choose_sizes(model: RetroModel, config: EngineConfig) -> EngineSizes:
    """Fill in what `config` leaves open, to suit `model` on its device. Every rank calls this."""
    is_on_gpu = model.device.type == "cuda"
    batch_size = config.max_batch_size or (_GPU_BATCH_SIZE if is_on_gpu else config.cpu_batch_size)
    cache_tokens = config.cache_tokens or _CPU_CACHE_TOKENS
    if is_on_gpu and config.cache_tokens is None:
        most_needed = max(_CPU_CACHE_TOKENS, batch_size * model.config.trained_length)
        fitting = _tokens_that_fit(model, batch_size)
        cache_tokens = min(most_needed, *all_gather_object(fitting, model.groups.tensor))
        require(
            cache_tokens >= _MIN_GPU_CACHE_TOKENS,
            "the model leaves too little of the GPU's memory for a cache; free some, or give a "
            "smaller `max_batch_size`, or `cache_tokens`",
        )
    weights = model.groups.tensor.size * sum(weight.numel() for weight in model.parameters())
    return EngineSizes(
        max_batch_size=batch_size,
        block_size=config.block_size,
        num_blocks=max(1, cache_tokens // config.block_size),
        prefill_tokens=config.prefill_tokens or default_prefill_tokens(weights, is_on_gpu),
        num_weights=weights,
        is_on_gpu=is_on_gpu,
    )


def default_prefill_tokens(num_weights: int, is_on_gpu: bool) -> int:
    """Return as many prompt tokens as keep a step short."""
    products, fewest, most = _GPU_PREFILL if is_on_gpu else _CPU_PREFILL
    return min(most, max(fewest, 16 * round(products / num_weights / 16)))


def allocate_cache(model: RetroModel, sizes: EngineSizes) -> PagedCache:
    """Allocate the cache, with a spare block and batch slot that a step's padding writes to."""
    shape = sizes.num_blocks + 1, sizes.block_size, sizes.max_batch_size + 1
    try:
        return _cache_like(model.embedding.weight, model, *shape)
    except RuntimeError as error:
        raise RetroError(
            f"a cache of {sizes.cache_tokens:,} tokens and {sizes.max_batch_size:,} requests does "
            "not fit in memory; ask for fewer"
        ) from error


def _tokens_that_fit(model: RetroModel, batch_size: int) -> int:
    device, like = model.device, torch.empty_like(model.embedding.weight, device="meta")
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + unused
    for_slots = _cache_like(like, model, 0, 1, batch_size).nbytes
    return int(_GPU_CACHE_SHARE * free - for_slots) // _cache_like(like, model, 1, 1, 0).nbytes


def _cache_like(
    like: Tensor, model: RetroModel, blocks: int, block_size: int, batch_slots: int
) -> PagedCache:
    shapes = {index: x.cache_shape for index, x in model.cross_attention_layers().items()}
    return PagedCache(
        model.config,
        model.groups.tensor,
        like=like,
        blocks=blocks,
        block_size=block_size,
        batch_slots=batch_slots,
        neighbor_shapes=shapes,
    )
