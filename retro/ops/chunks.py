"""Chunks, the windows that read their neighbours, and matches between text and neighbours.

Window u is the last token of chunk u and the first m - 1 tokens of the next, so no position reads
the neighbours of a chunk before that chunk is complete. `attention/context.py` explains the letters
in shapes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from retro.ops.masks import PADDING

MAX_MATCH = 8  # the longest match that is counted
_NO_TOKEN = -(2**31)  # equals no neighbour token, nor padding


def pad_positions(x: Tensor, before: int, after: int, fill: int = 0) -> Tensor:
    """Pad `x` [b, n, ...] along n."""
    return F.pad(x, (0, 0) * (x.ndim - 2) + (before, after), value=fill)


def to_chunks(x: Tensor, chunk_size: int) -> Tensor:
    """Cut `x` [b, n, ...] into chunks [b * (n // m), m, ...], less any unfinished last one."""
    return x[:, : x.shape[1] // chunk_size * chunk_size].reshape(-1, chunk_size, *x.shape[2:])


def to_windows(x: Tensor, chunk_size: int, fill: int = 0) -> Tensor:
    """Cut `x` [b, n, ...] into windows [b * (n // m), m, ...], with `fill` past the end.

    This is the paper's causal shift: the first window starts at position m - 1.
    """
    return to_chunks(pad_positions(x[:, chunk_size - 1 :], 0, chunk_size - 1, fill), chunk_size)


def from_windows(windows: Tensor, length: int) -> Tensor:
    """Undo `to_windows`. Returns [b, length, ...], with zeros at the first m - 1 positions."""
    chunk_size = windows.shape[1]
    shifted = windows.reshape(-1, length // chunk_size * chunk_size, *windows.shape[2:])
    return pad_positions(shifted[:, : length - chunk_size + 1], chunk_size - 1, 0)


def chunk_owners(documents: Tensor, chunk_size: int) -> Tensor:
    """Return the document [b, n // m] that may read each complete chunk's neighbours.

    It is the one that holds all the chunk's tokens or, for a chunk of nothing but padding, the one
    that follows. A chunk that spans two documents gets `PADDING`, so that no document reads
    neighbours that were found through another's text.
    """
    padded = pad_positions(documents, 0, chunk_size, PADDING)  # so that every chunk has a next one
    chunks = to_chunks(padded, chunk_size).unflatten(0, (len(documents), -1))
    is_token = chunks != PADDING
    # The document of each chunk's first token. Inductor miscompiles argmax on flags.
    first = chunks.masked_fill(is_token.cumsum(-1) != 1, PADDING).amax(-1, keepdim=True)
    has_one_document = ((chunks == first) | ~is_token).all(-1)
    current, following = first[:, :-1, 0], first[:, 1:, 0]
    owners = torch.where(current == PADDING, following, current)
    return owners.masked_fill(~has_one_document[:, :-1], PADDING)


def recent_tokens(tokens: Tensor, documents: Tensor) -> Tensor:
    """Return each position's latest tokens within its document, last first: [b, n, MAX_MATCH]."""

    def recent(x: Tensor) -> Tensor:
        return pad_positions(x, MAX_MATCH - 1, 0, PADDING).unfold(1, MAX_MATCH, 1).flip(-1)

    usable = (recent(documents) == documents[..., None]) & (documents != PADDING)[..., None]
    return recent(tokens).masked_fill(~usable, _NO_TOKEN)


def match_lengths(recent: Tensor, neighbors: Tensor, is_token: Tensor) -> Tensor:
    """Count how many tokens just before each neighbour token equal the text up to each query.

    `recent` is [w, s, MAX_MATCH]; `neighbors` and `is_token` are [w, r, l]. Returns [w, s, r * l]
    in uint8, with 0 at padding.
    """
    length = neighbors.shape[-1]
    padded = F.pad(neighbors.int().masked_fill(~is_token, -1), (MAX_MATCH, 0), value=-1)
    recent = recent.int()
    matching = is_token.flatten(1)[:, None]
    lengths = torch.zeros((), dtype=torch.uint8, device=recent.device)
    for back in range(MAX_MATCH):
        start = MAX_MATCH - 1 - back
        before = padded[..., start : start + length].flatten(1)
        matching = matching & (recent[:, :, back, None] == before[:, None, :])
        lengths = lengths + matching.to(torch.uint8)
    return lengths


def shared_pairs(chunks: Tensor, neighbors: Tensor, is_token: Tensor) -> Tensor:
    """Count a chunk's pairs of adjacent tokens that occur anywhere in each of its neighbours.

    `chunks` is [w, m]; `neighbors` and `is_token` are [w, r, l]. Returns [w, r].
    """
    same = (chunks.int()[:, None, :, None] == neighbors.int()[:, :, None]) & is_token[:, :, None]
    return (same[..., :-1, :-1] & same[..., 1:, 1:]).any(-1).sum(-1)
