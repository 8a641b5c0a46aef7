"""A bare RETRO in plain PyTorch, to show what a GPU allows. It has no padding and no documents."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

HEAD_SIZE, CHUNK = 64, 64


def rotate(x: Tensor) -> Tensor:
    """Turn `x` [..., n, heads, size] to the positions from 0 to n."""
    rates = 1e4 ** -(torch.arange(0, HEAD_SIZE, 2, device=x.device) / HEAD_SIZE)
    angles = torch.arange(x.shape[-3], device=x.device)[:, None, None] * rates
    (first, second), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.query = nn.Linear(width, heads * HEAD_SIZE)
        self.key_value = nn.Linear(width, 2 * heads * HEAD_SIZE)
        self.output = nn.Linear(heads * HEAD_SIZE, width)

    def forward(self, x: Tensor, source: Tensor | None = None, is_causal: bool = False) -> Tensor:
        """Each of `x` [w, i, s, width] reads all of `source` [w, j, l, width], or itself."""
        x = self.norm(x)
        query = self.query(x).unflatten(-1, (-1, HEAD_SIZE))
        keys_and_values = self.key_value(x if source is None else source)
        key, value = keys_and_values.unflatten(-1, (2, -1, HEAD_SIZE)).unbind(-3)
        heads = [y.flatten(1, 2).transpose(1, 2) for y in (rotate(query), rotate(key), value)]
        # Every shape is fixed, so cuDNN plans only once.
        with sdpa_kernel(
            [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True
        ):
            attended = F.scaled_dot_product_attention(*heads, is_causal=is_causal)
        return self.output(attended.transpose(1, 2).flatten(2)).view(x.shape)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, crosses: bool) -> None:
        super().__init__()
        self.attention = Attention(width, heads)
        self.cross_attention = Attention(width, heads) if crosses else None
        self.feed_forward = nn.Sequential(
            nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )


class Sketch(nn.Module):
    def __init__(
        self, vocab: int, width: int, heads: int, layers: int, cross_layers: list[int]
    ) -> None:
        super().__init__()
        self.table = nn.Embedding(vocab, width)
        nn.init.normal_(self.table.weight, std=0.02)
        self.decoder = nn.ModuleList(Block(width, heads, n in cross_layers) for n in range(layers))
        self.encoder = nn.ModuleList(Block(width, width // HEAD_SIZE, n == 0) for n in range(2))
        self.norm, self.encoder_norm = nn.RMSNorm(width), nn.RMSNorm(width)

    def encode(self, neighbors: Tensor, chunks: Tensor) -> Tensor:
        """Encode `neighbors` [b, n / m, r, l], given the decoder's `chunks` [c, 1, m, width]."""
        x = self.table(neighbors).flatten(0, 1)
        for block in self.encoder:
            x = x + block.attention(x.flatten(0, 1)[:, None]).view(x.shape)
            if block.cross_attention:
                x = x + block.cross_attention(x, chunks)
            x = x + block.feed_forward(x)
        return self.encoder_norm(x)

    def forward(self, ids: Tensor, neighbors: Tensor, targets: Tensor) -> Tensor:
        """Return the mean loss of `targets` [b, n]."""
        x, encoded = self.table(ids)[:, None], None
        as_chunks = (-1, 1, CHUNK, x.shape[-1])
        for block in self.decoder:
            x = x + block.attention(x, is_causal=True)
            if block.cross_attention:
                if encoded is None:
                    encoded = self.encode(neighbors, x.view(as_chunks))
                windows = F.pad(x, (0, 0, 1 - CHUNK, CHUNK - 1)).view(as_chunks)
                read = block.cross_attention(windows, encoded).view(x.shape)
                x = x + F.pad(read, (0, 0, CHUNK - 1, 1 - CHUNK))
            x = x + block.feed_forward(x)
        logits = F.linear(self.norm(x), self.table.weight)
        return F.cross_entropy(logits.flatten(0, 2).float(), targets.flatten())
