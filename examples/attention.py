"""From a `datasets` object to a trained RETRO, its scores, and a plot of what one position read.

    pip install datasets matplotlib
    python examples/attention.py runs/attention

The data set is made of local files, so nothing is downloaded. For another, replace `make_dataset`
with `datasets.load_dataset(NAME, split="train")`. Run it again to resume.
"""

import argparse
import sysconfig
from pathlib import Path

import datasets
import torch
from matplotlib.figure import Figure

import retro


def make_dataset(documents: int) -> datasets.Dataset:
    """Return some modules of Python's standard library, with the columns `id` and `text`."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))[:documents]
    return datasets.Dataset.from_list([{"id": x.name, "text": x.read_text("utf-8")} for x in paths])


def plot_attention(model: retro.RetroModel, db: retro.Database, text: str, path: Path) -> None:
    """Draw the neighbours of the position that they helped most, shaded by its attention."""
    inputs = db.model_inputs(text, model.config)
    targets = inputs.input_ids.roll(-1, dims=1)
    with torch.no_grad():
        # Without `suffix_matches`, so that all the help comes from the neighbours.
        output = model(inputs.input_ids, inputs.neighbor_ids, targets, output_attentions=True)
        without = model(inputs.input_ids, None, targets)
    position = int((without.token_losses - output.token_losses)[0, :-1].argmax())
    weights = output.cross_attentions[-1][0, :, position].mean(dim=0)  # [neighbours, their tokens]
    passages = inputs.passages[(position + 1) // db.chunk_size - 1]

    figure = Figure(figsize=(16, 1.5 + 0.4 * len(weights)), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(weights, cmap="Oranges", alpha=0.6, aspect="auto")
    figure.colorbar(image, label="Attention, mean over heads")
    plain = {"parse_math": False}  # a $ in the text is not TeX
    for row, passage in enumerate(passages):
        for column, token in enumerate(passage.token_ids):
            label = db.tokenizer.decode([token]).strip()
            axes.text(column, row, label, ha="center", va="center", size=7, **plain)
    tokens = inputs.input_ids[0].tolist()
    before = db.tokenizer.decode(tokens[max(0, position - 12) : position + 1])
    after = db.tokenizer.decode([tokens[position + 1]])
    axes.set_title(f"What the model read after {before!r}, to predict {after!r}", **plain)
    axes.set_yticks(range(len(passages)), [passage.document for passage in passages], **plain)
    axes.set(xticks=[], xlabel="A neighbour's tokens", ylabel="Its document")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("--documents", type=int, default=200)
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()
    out, dataset = arguments.out, make_dataset(arguments.documents)

    db = retro.prepare(dataset, out=out / "db")
    overrides = {"trainer.max_steps": arguments.steps, "optimizer.warmup_steps": 50}
    run = retro.train(db, out=out / "run", preset="tiny", overrides=overrides)
    print(retro.evaluate(run, db))

    held_out = db.chunks("validation").documents[0]
    text = next(row["text"] for row in dataset if row["id"] == held_out)
    model = retro.RetroModel.from_pretrained(run.model_path)
    plot_attention(model, db, text[:2000], out / "attention.png")
    print(f"\nThe plot is {out / 'attention.png'}")


if __name__ == "__main__":
    main()
