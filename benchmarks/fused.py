"""Time fused softmax and rotary embedding against their unfused forms in PyTorch.

Both sides run in one process, in alternation, and have their masks and tables ready.
"""

import argparse
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from results import Column, Samples, Table, add_round
from rounds import in_new_process
from torch import Tensor

from retro.ops.backends import backend_name, backend_on
from retro.ops.rotary import rotary_angles, rotation_by
from retro.process import keep_freed_memory

if TYPE_CHECKING:  # run alone, this needs neither the model nor its dependencies
    from bench import Bench

BATCH, HEADS, TOKENS, HEAD_SIZE = 4, 12, 1024, 64
SCALE = HEAD_SIZE**-0.5
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# A figure is the best of some batches of calls, as the first ones pay for the heap's growth.
BATCHES, LEAST_SECONDS = 3, 0.05


class Case(NamedTuple):
    name: str
    x: Tensor
    unfused: Callable[[Tensor], Tensor]
    fused: Callable[[Tensor], Tensor]


def unfused_softmax(scores: Tensor, forbidden: Tensor | None) -> Tensor:
    scaled = scores * SCALE
    if forbidden is not None:
        scaled.masked_fill_(forbidden, -math.inf)
    return scaled.softmax(-1)


def unfused_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def cases(dtype: torch.dtype, device: torch.device) -> Iterator[Case]:
    backend = backend_on(device.type)
    random = partial(torch.randn, dtype=dtype, device=device, requires_grad=True)
    positions = torch.arange(TOKENS, device=device)
    lengths = torch.linspace(TOKENS // 2, TOKENS, BATCH, device=device)
    padding, future = positions >= lengths.view(-1, 1, 1, 1), positions > positions[:, None]
    scores = random(BATCH, HEADS, TOKENS, TOKENS)
    for name, mask, options in (
        ("padding mask", padding, {"mask": ~padding}),
        ("causal", future, {"causal": True}),
        ("no mask", None, {}),
    ):
        unfused = partial(unfused_softmax, forbidden=mask)
        fused = partial(backend.softmax, scale=SCALE, **options)
        yield Case(f"softmax, {name}", scores, unfused, fused)

    angles = rotary_angles(positions, HEAD_SIZE, 10000).repeat(1, 2)[:, None]
    unfused = partial(unfused_rotary, cos=angles.cos().to(dtype), sin=angles.sin().to(dtype))
    fused = partial(backend.rotate, rotation=rotation_by(angles))
    yield Case("rotary", random(BATCH, TOKENS, HEADS, HEAD_SIZE), unfused, fused)


def milliseconds(work: Callable[[], object], device: torch.device) -> float:
    """Return the mean time of one call. A GPU only queues calls, so this waits for it."""

    def seconds(calls: int) -> float:
        torch.get_device_module(device).synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            work()
        torch.get_device_module(device).synchronize(device)
        return time.perf_counter() - start

    calls = math.ceil(LEAST_SECONDS / min(seconds(1) for _ in range(BATCHES)))
    return 1e3 * min(seconds(calls) for _ in range(BATCHES)) / calls


def passes(case: Case, grad: Tensor) -> dict[str, list[Callable[[], Tensor]]]:
    """Return the unfused and the fused form of each pass."""

    def backward(y: Tensor) -> Tensor:
        return torch.autograd.grad(y, case.x, grad, retain_graph=True)[0]

    forwards = [partial(form, case.x) for form in (case.unfused, case.fused)]
    return {"forward": forwards, "backward": [partial(backward, form()) for form in forwards]}


def check_agreement(expected: Tensor, actual: Tensor) -> None:
    expected, actual = (x.detach()[0, 0].float() for x in (expected, actual))
    assert (actual - expected).norm() < 0.02 * expected.norm(), "the two forms disagree"


def measure(device_name: str, rounds: int, tuned: bool) -> Samples:
    if tuned:
        keep_freed_memory()
    torch.manual_seed(0)
    device, samples = torch.device(device_name), {}
    for dtype_name, dtype in DTYPES.items():
        for case in cases(dtype, device):
            for name, forms in passes(case, torch.randn_like(case.x)).items():
                check_agreement(*(form() for form in forms))  # which warms them up, too
                for _ in range(rounds):
                    unfused, fused = (milliseconds(form, device) for form in forms)
                    figures = {"unfused": unfused, "fused": fused, "ratio": unfused / fused}
                    add_round(samples, f"{case.name}, {dtype_name}, {name}", figures)
    return samples


def table(samples: Samples, device: torch.device, tuned: bool) -> Table:
    columns = [
        Column("Unfused, ms", "unfused", ".2f" if device.type == "cpu" else ".3f"),
        Column("Fused, ms", "fused", ".2f" if device.type == "cpu" else ".3f"),
        Column("Ratio", "ratio", ".2f"),
    ]
    fused = f"the {backend_name(device.type)} back end"
    if device.type == "cuda":
        both = f"run on {torch.cuda.get_device_name(device)}, with PyTorch's caching allocator"
    else:
        both = f"have the {'tuned' if tuned else 'default'} allocator"
    title = f"Batch {BATCH}, {HEADS} heads of {HEAD_SIZE}, {TOKENS} tokens"
    return Table(title, columns, samples, [f"Fused is {fused}. Both sides {both}."])


def section(bench: "Bench") -> list[Table]:
    """Measure with the tuned allocator, which spares the unfused form its page faults."""
    samples = in_new_process(measure, "cpu", bench.rounds, True)
    return [table(samples, torch.device("cpu"), tuned=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--default-allocator", action="store_true", help="do not tune glibc's")
    arguments = parser.parse_args()
    tuned = not arguments.default_allocator
    samples = measure(arguments.device, arguments.rounds, tuned)
    print(table(samples, torch.device(arguments.device), tuned).markdown())


if __name__ == "__main__":
    main()
