"""The zigzag split of a sequence for context parallelism.

The sequence is cut into 2W equal pieces, and rank i of W holds pieces i and 2W - 1 - i. Under a
causal mask early pieces are cheap and late ones expensive, so this gives every rank the same work.
"""

import torch
from torch import Tensor

from retro.parallel.collectives import all_gather, shift
from retro.parallel.groups import Group


def pieces_of(rank: int, ranks: int) -> tuple[int, int]:
    """Return the numbers of the early and the late piece that `rank` holds."""
    return rank, 2 * ranks - 1 - rank


def zigzag_split(x: Tensor, group: Group) -> Tensor:
    """Return this rank's two pieces [b, n / W, ...] of `x` [b, n, ...].

    Megatron's counterpart is `get_batch_on_this_cp_rank`.
    """
    pieces = x.chunk(2 * group.size, 1)
    return torch.cat([pieces[number] for number in pieces_of(group.rank, group.size)], 1)


def zigzag_gather(x: Tensor, group: Group) -> Tensor:
    """Undo `zigzag_split`: gather all the pieces in order, on every rank."""
    pieces = all_gather(x, group, 1).chunk(2 * group.size, 1)
    return torch.cat([*pieces[::2], *pieces[::-2]], 1)


def from_previous_pieces(x: Tensor, group: Group) -> Tensor:
    """Pass a value from each piece to the next one in the sequence.

    `x` [b, 2, ...] holds a value for each of this rank's two pieces. The result holds those of the
    pieces just before them. What the sequence's first piece receives is meaningless.
    """
    early, late = x.unbind(1)
    # The last rank holds both middle pieces, so it passes a value to itself. It still joins the
    # shift, as every rank must take part in the backward pass.
    is_middle = torch.full((), group.rank == group.size - 1, device=x.device)
    return torch.stack(
        [shift(early, group, 1), torch.where(is_middle, early, shift(late, group, -1))], 1
    )
