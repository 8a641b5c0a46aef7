"""Context parallelism's cut: of 2W equal pieces, rank i of W holds pieces i and 2W - 1 - i.

Under a causal mask an early piece is cheap and a late one dear, so every rank has the same work.
"""

import torch
from torch import Tensor

from retro.parallel.collectives import all_gather, shift
from retro.parallel.groups import Group


def pieces_of(rank: int, ranks: int) -> tuple[int, int]:
    return rank, 2 * ranks - 1 - rank


def own_pieces(x: Tensor, group: Group) -> Tensor:
    """[b, n, ...] -> [b, n / W, ...]"""
    pieces = x.chunk(2 * group.size, 1)
    return torch.cat([pieces[number] for number in pieces_of(group.rank, group.size)], 1)


def join_pieces(x: Tensor, group: Group) -> Tensor:
    """The inverse of `own_pieces`, on every rank."""
    pieces = all_gather(x, group, 1).chunk(2 * group.size, 1)
    return torch.cat([*pieces[::2], *pieces[::-2]], 1)


def from_previous_pieces(x: Tensor, group: Group) -> Tensor:
    """Each piece offers an entry of `x` [b, 2, ...], and is given that of the piece before it.

    What the very first piece is given has no meaning.
    """
    early, late = x.unbind(1)
    # The middle pieces lie on one rank. It shifts all the same, as the backward pass needs all.
    is_middle = torch.full((), group.rank == group.size - 1, device=x.device)
    return torch.stack(
        [shift(early, group, 1), torch.where(is_middle, early, shift(late, group, -1))], 1
    )
