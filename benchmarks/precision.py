"""Compare published models' perplexities, by default and in bf16, with transformers' in fp32.

The default is chosen as on a machine with bf16, whether or not this one has it. The exit status
is 1 if a default is more than 3% off.
"""

import argparse
import math
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from retro.model.loading import load_for_inference

MODELS = ["HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m", "openai-community/gpt2"]
TOLERANCE = 0.03


@torch.no_grad()
def perplexity(model: nn.Module, windows: Tensor) -> float:
    """Score `windows` [count, n] by the logits, which is what generation reads too."""
    losses = [
        F.cross_entropy(model(ids[None, :-1]).logits[0].float(), ids[1:]).item()
        for ids in windows.to(next(model.parameters()).device)
    ]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
    parser.add_argument("--length", type=int, default=1024, help="of a window, in tokens")
    parser.add_argument("--windows", type=int, default=2, help="at most this many")
    arguments = parser.parse_args()
    text, length, worst = arguments.text.read_text(), arguments.length, 0.0

    print("| Model | transformers in fp32 | Default | Asked for bf16 |\n|---|---|---|---|")
    for name in arguments.models:
        ids = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
        windows = ids.unfold(0, length, length)[: arguments.windows]
        expected = perplexity(
            AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), windows
        )
        with mock.patch("retro.ops.hardware.best_precision", return_value="bf16"):
            model = load_for_inference(name)
        default = perplexity(model, windows)
        narrowed = perplexity(load_for_inference(name, "bf16"), windows)
        worst = max(worst, abs(default / expected - 1))
        print(
            f"| {name} | {expected:.2f} "
            f"| {default:.2f} in {model.precision} ({default / expected - 1:+.1%}) "
            f"| {narrowed:.2f} ({narrowed / expected - 1:+.1%}) |",
            flush=True,
        )
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
