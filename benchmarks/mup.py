"""Check that `model.mup_base_width` carries activations and the best learning rate across widths.

Each architecture is trained at each width, with the narrowest as its base and without the key.
Finished runs are kept in OUT, so the same command resumes. The exit status is 1 if, with the key,
an activation varies by more than a factor of two or the best rate moves by more than one place.
"""

import argparse
import json
import math
import shutil
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import retro
from retro.api.configuration import override_words
from retro.api.train import training_composition
from retro.config import OptimizerConfig, RetroConfig, RunConfig
from retro.corpus.corpus import standard_library
from retro.datasets.packed import PackedDataset
from retro.model.weights import seeded_init
from retro.parallel.groups import Group
from retro.training.optimizer import make_optimizer

Overrides = dict[str, Any]
Sizes = dict[str, float]  # the root mean square of each activation, by its name

VOCAB_SIZE, CHUNK_SIZE, CHECK_STEPS = 1024, 16, 5
BATCH = {"data.sequence_length": 64, "data.global_batch_size": 4}
# The published architecture, made shallow. The preset states sizes that would not follow the width.
PAPER = {
    "model": "benchmark",
    "model.num_layers": 2,
    "model.cross_attention_layers": [1],
    "model.encoder_num_layers": 1,
    "model.num_neighbors": 1,
    "model.ffn_hidden_size": None,
    "model.rotary_size": None,
    "model.norm": "rmsnorm",
}
FIXED_FFN = {"model.ffn_hidden_size": 256, "model.mup_base_ffn_hidden_size": 256}
# The overrides of each architecture, at a width.
ARCHITECTURES: dict[str, Callable[[int], Overrides]] = {
    "tiny": lambda width: {},
    "paper": lambda width: PAPER | {"model.head_size": 32, "model.num_heads": width // 32},
    "paper, wider heads": lambda width: PAPER,
    "paper, encoder of 64": lambda width: PAPER | {"model.encoder_hidden_size": 64},
    "paper, feed-forward of 256": lambda width: PAPER | FIXED_FFN,
    "pairs": lambda width: {"model": "pairs"},
}
# The rates of each sweep, which lie around the best one at a width of 64.
RATES = {"tiny": [1e-3, 3e-3, 1e-2, 3e-2, 1e-1], "paper": [3e-4, 1e-3, 3e-3, 1e-2, 3e-2]}
# The modules whose outputs are measured. `run_attention` gives the heads, before their projection.
MEASURED = ("embedding", "run_attention", "attention", "cross_attention", "feed_forward")
MEASURED += ("encoder", "head")


def activation_sizes(
    config: RetroConfig, settings: OptimizerConfig, batches: list[dict[str, Tensor]], seed: int = 0
) -> Sizes:
    """Take a step at the full rate on each batch but the last, and measure activations on that."""
    with seeded_init(seed):
        model = retro.RetroModel(config)
    optimizer = make_optimizer(model, config, settings, Group(), fused=True)
    for batch in batches[:-1]:
        optimizer.zero_grad()
        model(**batch).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    sizes: Sizes = {}

    def note(name: str, _: nn.Module, inputs: Any, output: Tensor) -> None:
        sizes.setdefault(name, output.square().mean().sqrt().item())

    for name, module in model.named_modules():
        if name.rpartition(".")[2] in MEASURED:
            module.register_forward_hook(partial(note, name))
    model.norm.register_forward_pre_hook(lambda norm, x: note("last layer", norm, x, x[0]))
    with torch.no_grad():
        model(**batches[-1])
    return sizes


def spreads(by_width: Iterable[Sizes]) -> Sizes:
    """Return each activation's largest size over the widths, divided by its smallest."""
    rows = list(by_width)
    return {name: max(x[name] for x in rows) / min(x[name] for x in rows) for name in rows[0]}


def best_place(losses: list[float]) -> int:
    """Return the index of the lowest loss. A run that has diverged has NaN."""
    return int(np.nanargmin(losses))


def overrides_for(architecture: str, width: int, base: int | None) -> Overrides:
    """Return the settings of one model. Without a `base`, it has none of the `mup_` keys."""
    own = {
        key: x for key, x in ARCHITECTURES[architecture](width).items() if base or "mup_" not in key
    }
    return own | BATCH | {"model.hidden_size": width, "model.mup_base_width": base}


def check_coordinates(db: retro.Database, overrides: Overrides, rate: float, seeds: int) -> Sizes:
    """Return the mean of `activation_sizes` over some seeds, on the database's training text."""
    words = override_words(overrides | {"optimizer.lr": rate})
    composed = training_composition(db, "unused", None, words, None, None, None).compose()
    config = RunConfig.from_dict(composed.settings, db.model_settings())
    text = PackedDataset(db.tables.of_split("train"), config.data.sequence_length, config.model)
    runs = []
    for seed in range(seeds):
        shape = CHECK_STEPS + 1, config.data.global_batch_size
        numbers = np.random.default_rng(seed).choice(len(text), shape, replace=False)
        batches = [{k: torch.from_numpy(x) for k, x in text.read(y).items()} for y in numbers]
        runs.append(activation_sizes(config.model, config.optimizer, batches, seed))
    return {name: sum(x[name] for x in runs) / seeds for name in runs[0]}


def final_loss(
    db: retro.Database, overrides: Overrides, rate: float, steps: int, out: Path
) -> float:
    """Train with `retro.train`, and return the last validation loss."""
    schedule = {"optimizer.lr": rate, "optimizer.warmup_steps": steps // 10}
    schedule |= {"trainer.max_steps": steps, "trainer.val_check_interval": steps}
    schedule |= {"trainer.limit_val_batches": 24, "trainer.precision": 32}
    shutil.rmtree(out, ignore_errors=True)
    try:
        return retro.train(db, out, overrides=overrides | schedule).metrics[-1]["val_loss"]
    except retro.RetroError as error:
        if "lower optimizer.lr" not in str(error):
            raise
        return math.nan
    finally:
        shutil.rmtree(out, ignore_errors=True)


def remembered(path: Path, measure: Callable[..., Any], *settings: Any) -> Any:
    """Return `measure(*settings)`, from the file `path` if it has been measured before."""
    known, key = json.loads(path.read_text()) if path.exists() else {}, json.dumps(settings)
    if key not in known:
        known[key] = measure(*settings)
        path.write_text(json.dumps(known, indent=1))
    return known[key]


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_heading(*cells: object) -> None:
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def report_coordinates(db: retro.Database, arguments: argparse.Namespace) -> bool:
    """Print the activation that varies most with the width. Returns whether the key holds it."""
    widths, holds = arguments.widths, True
    measure = partial(remembered, arguments.out / "sizes.json", partial(check_coordinates, db))
    print_heading(f"After {CHECK_STEPS} steps", "With the key", "Without")
    for architecture in arguments.architectures or ARCHITECTURES:
        cells = []
        for base in (widths[0], None):
            settings = (overrides_for(architecture, width, base) for width in widths)
            found = spreads(measure(x, arguments.check_rate, arguments.seeds) for x in settings)
            worst = max(found, key=found.__getitem__)
            cells.append(f"{found[worst]:.2f} ({worst})")
            holds &= base is None or found[worst] <= 2
        print_row(architecture, *cells)
    return holds


def report_rates(db: retro.Database, arguments: argparse.Namespace) -> bool:
    """Print the loss at each rate and width. Returns whether the key holds the best rate."""
    widths, holds = arguments.widths, True
    train = partial(final_loss, db, out=arguments.out / "run")
    measure = partial(remembered, arguments.out / "losses.json", train)
    for architecture in arguments.architectures or RATES:
        rates = arguments.rates or RATES.get(architecture, RATES["paper"])
        print_heading(architecture, *(f"{rate:g}" for rate in rates))
        places = []
        # At the base width the key changes nothing, so that row serves both.
        for width, base in [*((x, widths[0]) for x in widths), *((x, None) for x in widths[1:])]:
            overrides = overrides_for(architecture, width, base)
            losses = [measure(overrides, rate, arguments.steps) for rate in rates]
            cells, best = [f"{loss:.3f}" for loss in losses], best_place(losses)
            cells[best] = f"**{cells[best]}**"
            print_row(f"{width}, {'with the key' if base else 'without'}", *cells)
            if base:
                places.append(best)
        holds &= max(places) - min(places) <= 1
    return holds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--corpus", type=Path, help="by default, Python's standard library")
    parser.add_argument("--only", choices=["coordinates", "rates"])
    parser.add_argument("--architectures", nargs="+", choices=ARCHITECTURES)
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 128, 512])
    parser.add_argument("--rates", type=float, nargs="+", help="by default, five for each sweep")
    parser.add_argument("--steps", type=int, default=200, help="of each run in the sweep")
    parser.add_argument("--check-rate", type=float, default=1e-2, help="for the coordinates")
    parser.add_argument("--seeds", type=int, default=3, help="for the coordinates")
    arguments = parser.parse_args()

    corpus = arguments.corpus or standard_library()
    db = retro.prepare(corpus, arguments.out / "db", chunk_size=CHUNK_SIZE, vocab_size=VOCAB_SIZE)
    reports = {"coordinates": report_coordinates, "rates": report_rates}
    results = [
        report(db, arguments) for x, report in reports.items() if arguments.only in (x, None)
    ]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
