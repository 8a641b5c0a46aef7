"""Drawing a token from each row of logits, as `ops/sampling.py` describes. Nothing is sorted."""

import triton
import triton.language as tl
from torch import Tensor

from retro.ops.backends.cuda.kernels.tiles import arange_from, launch

_MAX_BLOCK_N = 8192  # one program has a whole row, so it takes large tiles with many warps
_LOGITS_PER_WARP = 512


def sample(logits: Tensor, options: Tensor, keys: Tensor) -> Tensor:
    """Compute `Kernels.sample`."""
    tokens, width = keys.new_empty(len(logits)), logits.shape[1]
    block_n = min(_MAX_BLOCK_N, triton.next_power_of_2(width))
    arguments = logits, logits.stride(0), width, options, keys, tokens
    num_warps = max(1, block_n // _LOGITS_PER_WARP)
    launch(_sample, len(logits), *arguments, block_n=block_n, num_warps=num_warps)
    return tokens


@triton.jit
def _sample(
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    settings: tl.tensor,
    keys: tl.tensor,
    tokens: tl.tensor,
    block_n: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    temperature = tl.load(settings + 3 * row)
    top_k, top_p = tl.load(settings + (3 * row + 1)), tl.load(settings + (3 * row + 2))

    maxima, starts = tl.full((block_n,), float("-inf"), tl.float32), tl.zeros((block_n,), tl.int32)
    for start in range(0, width, block_n):
        x = _load(logits, start, width, block_n)
        x = tl.where(x == x, x, float("inf"))
        maxima, starts = _keep_larger(maxima, starts, x, start)
    largest, winner = _first_largest(maxima, starts, block_n)

    if tl.abs(largest) == float("inf"):
        winner = -1
    elif temperature > 0:
        least = tl.full((), float("-inf"), tl.float32)
        if top_k > 0:
            least = _kth_largest(logits, width, top_k, largest, block_n)
        distribution = logits, width, least, largest, temperature
        key, bound = tl.load(keys + row), tl.full((), float("-inf"), tl.float32)
        winner, total = _race(distribution, bound, key, block_n)
        # A winner outside top_p rules out all that are no likelier. The others run the race again.
        is_unchecked = top_p < 1
        while is_unchecked:
            bound = tl.load(logits + winner.to(tl.int64)).to(tl.float32)
            is_unchecked = bound < largest
            if is_unchecked:
                next_winner, mass_above = _race(distribution, bound, key, block_n)
                is_unchecked = mass_above >= top_p * total
                winner = tl.where(is_unchecked, next_winner, winner)
    tl.store(tokens + row, winner)


@triton.jit
def _load(
    logits: tl.tensor, start: tl.tensor, width: tl.tensor, block_n: tl.constexpr
) -> tl.tensor:
    ids = arange_from(start, block_n)
    return tl.load(logits + ids, ids < width, other=float("-inf")).to(tl.float32)


@triton.jit
def _keep_larger(
    maxima: tl.tensor, starts: tl.tensor, x: tl.tensor, start: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return each lane's maximum so far, and the start of the tile that had it."""
    return tl.maximum(maxima, x), tl.where(x > maxima, start, starts)


@triton.jit
def _first_largest(
    maxima: tl.tensor, starts: tl.tensor, block_n: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the largest of the lanes' maxima, and the first id that has it."""
    largest = tl.max(maxima)
    return largest, tl.min(tl.where(maxima == largest, starts + tl.arange(0, block_n), 2**31 - 1))


@triton.jit
def _kth_largest(
    logits: tl.tensor, width: tl.tensor, k: tl.tensor, largest: tl.tensor, block_n: tl.constexpr
) -> tl.tensor:
    """Return the k-th largest logit, by bisection between values that occur."""
    low, high = tl.full((), -3e38, tl.float32), largest
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where(middle > low, middle, high)
        reached = tl.zeros((block_n,), tl.float32)
        least_above, most_below = reached + largest, reached - float("inf")
        for start in range(0, width, block_n):
            x = _load(logits, start, width, block_n)
            reached += (x >= middle).to(tl.float32)
            least_above = tl.where(x >= middle, tl.minimum(least_above, x), least_above)
            most_below = tl.where(x < middle, tl.maximum(most_below, x), most_below)
        if tl.sum(reached) >= k:
            low = tl.min(least_above)
        else:
            high = tl.max(most_below)
    return low


@triton.jit
def _race(
    distribution: tl.tuple, bound: tl.tensor, key: tl.tensor, block_n: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the winner among the tokens whose logits are above `bound`, and their total weight."""
    logits, width, least, largest, temperature = distribution
    low, high = key.to(tl.uint32), (key >> 32).to(tl.uint32)
    mass, starts = tl.zeros((block_n,), tl.float32), tl.zeros((block_n,), tl.int32)
    speeds = tl.zeros((block_n,), tl.float32)
    for start in range(0, width, block_n):
        x = _load(logits, start, width, block_n)
        weight = tl.where((x >= least) & (x > bound), tl.exp((x - largest) / temperature), 0.0)
        bits = _mix(_mix((start + tl.arange(0, block_n)).to(tl.uint32) ^ low) ^ high)
        u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
        # Triton has no log1p, and the winners of a large vocabulary have a tiny u.
        time = tl.where(u < 1 / 32, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(1 - u))
        speeds, starts = _keep_larger(speeds, starts, weight / time, start)
        mass += weight
    return _first_largest(speeds, starts, block_n)[1], tl.sum(mass)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16
