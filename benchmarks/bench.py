"""What the sections share: the settings, and inputs that are made once, when first needed."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
import yaml

from retro import Database, RetroConfig, RetroModel, SamplingParams
from retro.config import DatabaseConfig
from retro.config.run import resolved
from retro.corpus.corpus import standard_library
from retro.ops.hardware import dtype_for
from retro.retrieval.build.prepare import prepare

FOLDER = Path(__file__).resolve().parent
CPU = torch.device("cpu")
DATABASE = DatabaseConfig(vocab_size=8192, chunk_size=64)
PLAIN_MODEL = "HuggingFaceTB/SmolLM2-135M"
BATCH, PROMPT, NEW_TOKENS = 8, 128, 128


@dataclass
class Bench:
    scratch: Path
    precision: str
    rounds: int
    peers: Path | None = None
    llama_cpp: Path | None = None
    given_db: Path | None = None
    quickstart: Path | None = None

    @property
    def dtype(self) -> str:
        return "fp32" if self.precision == "32" else self.precision

    @cached_property
    def db(self) -> Path:
        return self.given_db or prepare(standard_library(), self.scratch / "db", DATABASE).path

    @cached_property
    def plain_model(self) -> str:
        """Its folder, so that no entrant waits for the hub."""
        from huggingface_hub import snapshot_download

        return snapshot_download(PLAIN_MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])

    def peer_script(self, name: str) -> list[object]:
        """The command for a script of peers/, in the peers' environment."""
        assert self.peers
        return [self.peers / "bin/python", FOLDER / "peers" / name]


def untrained(preset: str, db: Database, precision: str, **settings: bool) -> RetroModel:
    shape = yaml.safe_load((FOLDER.parent / f"conf/model/{preset}.yaml").read_text())["model"]
    config = RetroConfig(**resolved(shape) | db.model_settings() | settings)
    torch.manual_seed(0)
    return RetroModel(config).eval().to(dtype_for(precision, CPU))


def greedy(count: int) -> SamplingParams:
    return SamplingParams(max_new_tokens=count, temperature=0, ignore_eos=True)
