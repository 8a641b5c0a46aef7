"""llama.cpp's own batched benchmark on the plain model, at the settings that suit it here."""

import re
import shutil
from pathlib import Path

import torch
from bench import BATCH, NEW_TOKENS, PROMPT, Bench
from rounds import json_from, run

PROGRAM = "llama-batched-bench"
HOW_TO_INSTALL = (
    f"llama.cpp is left out, as {PROGRAM} is not on the PATH. Install it with "
    "`micromamba create -p DIR -c conda-forge llama.cpp`, and give `--llama-cpp DIR`."
)
ATTENTION = [
    f"-fa {flash} -ctk {cache} -ctv {cache}" for flash in ("on", "off") for cache in ("f16", "f32")
]
TRIAL_STEPS = 12


def find_program(folder: Path | None) -> Path | None:
    """In `folder` or its bin, or without one on the PATH."""
    paths = [folder, folder / "bin"] if folder else [None]
    return next((Path(x) for path in paths if (x := shutil.which(PROGRAM, path=path))), None)


class LlamaCpp:
    """A build without bf16 instructions is faster with fp32 weights, so it gets those too."""

    def __init__(self, bench: Bench) -> None:
        assert bench.llama_cpp
        self.program = bench.llama_cpp
        self.models = {x: bench.scratch / f"{x}.gguf" for x in (bench.dtype, "fp32")}
        for dtype, path in self.models.items():
            run([*bench.peer_script("to_gguf.py"), bench.plain_model, path, f"--dtype={dtype}"])
        trials = {x: self._seconds("fp32", x, TRIAL_STEPS)[1] for x in ATTENTION}
        self.attention = min(trials, key=trials.__getitem__)
        # The faster first.
        self.dtypes = sorted(self.models, key=lambda dtype: self.seconds(dtype, 4)[1])

    def seconds(self, dtype: str, steps: int) -> tuple[float, float]:
        """Of the prefill, and of `steps` of decoding, for which it samples nothing."""
        return self._seconds(dtype, self.attention, steps)

    def _seconds(self, dtype: str, attention: str, steps: int) -> tuple[float, float]:
        sizes = "-npl", BATCH, "-npp", PROMPT, "-ntg", steps, "--output-format", "jsonl"
        result = json_from([self.program, *self._options(dtype), *sizes, *attention.split()])
        return result["t_pp"], result["t_tg"]

    def _options(self, dtype: str) -> list[object]:
        threads, context = torch.get_num_threads(), BATCH * (PROMPT + NEW_TOKENS)
        return ["-m", self.models[dtype], "-t", threads, "-c", context, "-dev", "none"]  # no GPU

    def description(self) -> str:
        return (
            f"llama.cpp has `{self.attention}`, the fastest of {len(ATTENTION)} such settings in a "
            "short trial. Weights that were slower in a trial run in the first round only. "
            f"Its build reports {self._features() or 'nothing of its instructions'}."
        )

    def _features(self) -> str:
        """The instructions that a build may use change its speed several-fold."""
        reporter = self.program.with_name("llama-completion")  # the benchmark does not say
        if not reporter.exists():
            return ""
        log = run([reporter, *self._options("fp32"), "-p", "a", "-n", 1, "-no-cnv"]).stderr
        features = "".join(re.findall(r"system_info.* CPU :(.*)", log))
        return ", ".join(re.findall(r"(\w+) = 1\b", features))
