"""A plain model on one batch, by `Engine`, transformers' `generate` and llama.cpp.

There are 8 prompts of 128 random tokens, and 128 new ones each. The prefill gives the first of
those, so decoding alone is the other 127 steps.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from bench import BATCH, CPU, NEW_TOKENS, PROMPT, Bench, greedy
from llama_cpp_bench import HOW_TO_INSTALL, LlamaCpp
from results import Column, Figures, Table, ratio
from rounds import Entrants, alternate, in_new_process, timed_calls

from retro import Engine
from retro.inference.core import EngineCore
from retro.ops.hardware import dtype_for

Generate = Callable[[list[list[int]], int], object]  # from prompts and a number of new tokens


def speeds(prefill_seconds: float, decoding_seconds: float) -> Figures:
    return {
        "decoding": BATCH * (NEW_TOKENS - 1) / decoding_seconds,
        "with_prefill": BATCH * NEW_TOKENS / (prefill_seconds + decoding_seconds),
    }


def time_steps(generate: Generate, owner: object, step: str) -> Figures:
    """Decoding begins with the second call of the method `step`."""
    torch.manual_seed(0)
    warm_up, prompts = torch.randint(100, 30000, (2, BATCH, PROMPT)).tolist()
    generate(warm_up, 3)
    with timed_calls(owner, step) as steps:
        start = time.perf_counter()
        generate(prompts, NEW_TOKENS)
        end = time.perf_counter()
    assert len(steps) == NEW_TOKENS, "the prefill must be one step, and so must each later token"
    decoding, _ = steps[1]
    return speeds(decoding - start, end - decoding)


def time_ours(folder: str, precision: str) -> Figures:
    engine = Engine(
        folder,
        max_batch_size=BATCH,
        precision=precision,
        prefill_tokens=BATCH * PROMPT,
        speculate=False,
    )
    return time_steps(
        lambda prompts, new: engine.generate(prompts, greedy(new)), EngineCore, "step"
    )


def their_model(folder: str, precision: str) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype_for(precision, CPU))


def their_generate(model: Any, prompts: list[list[int]], new: int) -> None:
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    output = model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=new, **options)
    assert output.shape[1] == longest + new


def time_transformers(folder: str, precision: str) -> Figures:
    model = their_model(folder, precision)
    return time_steps(partial(their_generate, model), model, "forward")


def section(bench: Bench) -> list[Table]:
    entrants: Entrants = {
        "retro": partial(in_new_process, time_ours, bench.plain_model, bench.precision),
        "transformers": partial(
            in_new_process, time_transformers, bench.plain_model, bench.precision
        ),
    }
    baselines, once, notes = {"transformers": ["transformers"]}, [], [HOW_TO_INSTALL]
    if bench.llama_cpp:
        llama = LlamaCpp(bench)
        weights = {f"llama.cpp, {dtype} weights": dtype for dtype in llama.dtypes}
        for name, dtype in weights.items():
            entrants[name] = lambda dtype=dtype: speeds(*llama.seconds(dtype, NEW_TOKENS - 1))
        baselines["the faster llama.cpp"] = list(weights)
        once, notes = list(weights)[1:], [llama.description()]

    def columns(heading: str, metric: str) -> list[Column]:
        ratios = (ratio(f"To {name}", metric, *rows) for name, rows in baselines.items())
        return [Column(heading, metric), *ratios]

    both = columns("Decoding, tokens/s", "decoding") + columns("With prefill", "with_prefill")
    samples = alternate(entrants, bench.rounds, once)
    return [Table(f"SmolLM2-135M decoding, batch {BATCH}, {bench.dtype}", both, samples, notes)]
