"""Measure decoding on one GPU in bf16, with random weights and drafting off.

Each request has a prompt of about 128 tokens. Decoding takes the time of a call for 129 new tokens,
less that of a call for one. A figure is the median of a few rounds, after one to warm up.
"""

import argparse
import dataclasses
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from bench import NEW_TOKENS, PROMPT, greedy, untrained
from gpu import DATABASE
from results import Column, Samples, Table, add_round, ratio
from rounds import seconds_of
from torch.nn.attention import SDPBackend, sdpa_kernel

from retro import Database, Engine, RetroModel
from retro.corpus.corpus import standard_library
from retro.errors import RetroError, require
from retro.retrieval.build.prepare import prepare

BATCHES = 1, 32, 256
ROUNDS = 3
SHAPES = {  # vocabulary, width, feed-forward width, layers, heads, key-value heads
    "SmolLM2-135M": (49152, 576, 1536, 30, 9, 3),
    "Llama-3.2-1B": (128256, 2048, 8192, 16, 32, 8),
}
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Generate = Callable[[int], object]  # writes so many tokens for each prompt of a batch


def decoding_speed(generate: Generate, batch: int) -> float:
    """Return the tokens a second, without the prefill."""

    def seconds(new_tokens: int) -> float:
        return seconds_of(lambda: (generate(new_tokens), torch.cuda.synchronize()))

    generate(NEW_TOKENS + 1)
    times = [seconds(NEW_TOKENS + 1) - seconds(1) for _ in range(ROUNDS)]
    return batch * NEW_TOKENS / statistics.median(times)


def our_speed(
    model: RetroModel, db: Database | None, prompts: list[list[int]], **options: Any
) -> float:
    batch = len(prompts)
    sizes = {"cache_tokens": batch * 4 * PROMPT, "prefill_tokens": batch * 2 * PROMPT}
    engine = Engine(model, db, batch, speculate=False, **sizes)

    def generate(new_tokens: int) -> None:
        engine.generate(prompts, dataclasses.replace(greedy(new_tokens), **options))

    return decoding_speed(generate, batch)


def their_generate(model: Any, ids: torch.Tensor, new_tokens: int) -> torch.Tensor:
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    with sdpa_kernel(WITHOUT_CUDNN):  # which would make a plan for every length
        return model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, **options
        )


@torch.inference_mode()
def their_graph_speed(model: Any, ids: torch.Tensor) -> float:
    """Replay a step with a static cache that just holds the text, and never wait for its tokens."""
    length = PROMPT + NEW_TOKENS
    cache = transformers.StaticCache(model.config, max_cache_len=length)
    tokens, position = ids[:, :1].clone(), ids.new_zeros(1, 1)
    columns = torch.arange(length, device=ids.device)

    def prefill() -> None:
        cache.reset()
        tokens.copy_(model(ids, past_key_values=cache, logits_to_keep=1).logits.argmax(-1))
        position.fill_(PROMPT)

    def step() -> None:
        mask = (columns <= position)[None, None]
        output = model(tokens, mask, position, past_key_values=cache)
        tokens.copy_(output.logits.argmax(-1))
        position.add_(1)

    prefill()
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def generate(new_tokens: int) -> None:
        prefill()
        for _ in range(new_tokens - 1):
            graph.replay()

    speed = decoding_speed(generate, len(ids))
    generate(NEW_TOKENS + 1)
    assert cache.get_seq_length() == length, "each replay must add a token to the cache"
    return speed


def plain_table(name: str) -> Table:
    vocab_size, width, ffn_width, layers, heads, kv_heads = SHAPES[name]
    config = transformers.LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=width,
        intermediate_size=ffn_width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        tie_word_embeddings=True,
    )
    with torch.device("cuda"):
        theirs = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    ours = RetroModel.from_pretrained(theirs).cuda()
    samples: Samples = {}
    for batch in BATCHES:
        ids = torch.randint(100, vocab_size, (batch, PROMPT), device="cuda")
        with sdpa_kernel(WITHOUT_CUDNN):
            graph_speed = their_graph_speed(theirs, ids)
        speeds = {
            "retro": our_speed(ours, None, ids.tolist()),
            "retro, top_p=0.9": our_speed(ours, None, ids.tolist(), temperature=1, top_p=0.9),
            "generate": decoding_speed(partial(their_generate, theirs, ids), batch),
            "CUDA graph": max(graph_speed, their_graph_speed(theirs, ids)),
        }
        for row, speed in speeds.items():
            add_round(samples, row, {str(batch): speed})
    return Table(name, columns_against("generate", "CUDA graph"), samples)


class RealQueries(Database):
    """Searches for held-out text, as a random model's rare tokens would be cheap to search for."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        text, self.rng = self.tables.of_split("validation").text, np.random.default_rng(0)
        documents = self.rng.choice(np.flatnonzero(text.lengths > 4 * PROMPT), 2048)
        starts = self.rng.integers(text.lengths[documents] - 2 * PROMPT)
        self.texts = text.read(np.stack([documents, starts], axis=1), 2 * PROMPT)

    def search_chunks(self, chunks: Any, *arguments: Any) -> Any:
        real = self.texts[self.rng.integers(len(self.texts), size=len(chunks)), : self.chunk_size]
        return super().search_chunks(real, *arguments)


def retro_table(path: Path) -> Table:
    """Time `paper_172m`. Its prompts differ in length, so its requests end their chunks in turn."""
    db, samples = RealQueries(path), {}
    retro, plain = (
        untrained("paper_172m", db, "bf16", eos_separates_documents=False, **changes).cuda()
        for changes in ({}, {"cross_attention_layers": []})
    )
    for batch in BATCHES:
        lengths = PROMPT - 32 + db.rng.integers(db.chunk_size, size=batch)
        prompts = [text[:n].tolist() for text, n in zip(db.texts, lengths, strict=False)]
        for row, model in (("searching live", retro), ("plain decoder", plain)):
            add_round(samples, row, {str(batch): our_speed(model, db, prompts, temperature=1)})
    return Table("paper_172m", columns_against("plain decoder"), samples)


def columns_against(*baselines: str) -> list[Column]:
    columns = []
    for batch in map(str, BATCHES):
        columns.append(Column(f"Batch {batch}, tokens/s", batch))
        columns += (ratio(f"To {name}", batch, name) for name in baselines)
    return columns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db", type=Path, metavar="DIR", help="as for gpu.py")
    arguments = parser.parse_args()
    require(torch.cuda.is_available(), "PyTorch finds no GPU that it can use")
    with tempfile.TemporaryDirectory() as scratch:
        db = arguments.db or prepare(standard_library(), Path(scratch, "db"), DATABASE).path
        print(retro_table(db).markdown(), end="\n\n", flush=True)
    for name in SHAPES:
        print(plain_table(name).markdown(), end="\n\n", flush=True)
    print(f"PyTorch {torch.__version__}; transformers {transformers.__version__}.")


if __name__ == "__main__":
    try:
        main()
    except RetroError as error:
        sys.exit(f"gpu_decode.py: error: {error}")
