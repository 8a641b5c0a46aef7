"""Time a peer's training at the shape of `paper_172m`, in bf16, and print one JSON line."""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from run import RetroPytorch
from sketch import CHUNK, Sketch
from torch import Tensor, nn

VOCAB, WIDTH, HEADS, LAYERS, CROSS_LAYERS, NEIGHBORS = 32_000, 896, 16, 12, [5, 8, 11], 2
WARM_UP_STEPS = 2


def build(peer: str, length: int, compiles: bool) -> tuple[nn.Module, Callable[..., Tensor]]:
    """Return the model, and its loss as a function of ids, neighbours and targets."""
    if peer == "sketch":
        sketch = Sketch(VOCAB, WIDTH, HEADS, LAYERS, CROSS_LAYERS)
        return sketch, torch.compile(sketch, fullgraph=True, disable=not compiles)

    module, crossing = RetroPytorch().module, [layer + 1 for layer in CROSS_LAYERS]
    model = module.RETRO(
        num_tokens=VOCAB, max_seq_len=length, enc_dim=WIDTH, dec_dim=WIDTH, pad_id=-1
    )
    # RETRO ignores its `heads` argument and always uses 8, so both stacks are rebuilt.
    model.encoder = module.Encoder(WIDTH, depth=2, heads=WIDTH // 64, cross_attn_layers=[1])
    model.decoder = module.Decoder(WIDTH, depth=LAYERS, heads=HEADS, cross_attn_layers=crossing)

    def loss(ids: Tensor, neighbors: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(model(ids, neighbors).flatten(0, 1).float(), targets.flatten())

    return model, loss


def tokens_per_second(arguments: argparse.Namespace, rows: int) -> float:
    """Return the median of bare steps on random tokens, in micro-batches of so many `rows`."""
    device, length = torch.device(arguments.device), arguments.length
    with device:
        model, loss_of = build(arguments.peer, length, arguments.compile)
        ids = torch.randint(VOCAB, (rows, length))
        neighbors = torch.randint(VOCAB, (rows, length // CHUNK, NEIGHBORS, 2 * CHUNK))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    micro_batches, seconds = arguments.batch // rows, []
    for _ in range(WARM_UP_STEPS + arguments.steps):
        start = time.perf_counter()
        for _ in range(micro_batches):
            with torch.autocast(device.type, torch.bfloat16):
                loss = loss_of(ids, neighbors, ids.roll(-1, 1))
            (loss / micro_batches).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert loss.isfinite()  # which waits for the device
        seconds.append(time.perf_counter() - start)
    return micro_batches * rows * length / statistics.median(seconds[WARM_UP_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["sketch", "retro-pytorch"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--compile", action="store_true", help="the sketch, as one graph")
    for name, default in {"batch": 64, "rows": 8, "length": 2048, "steps": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    rows = arguments.rows
    while True:
        try:
            print(json.dumps({"speed": tokens_per_second(arguments, rows), "rows": rows}))
            return
        except torch.OutOfMemoryError:
            if rows == 1:
                raise
            rows //= 2


if __name__ == "__main__":
    main()
