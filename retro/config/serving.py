"""The sizes of an engine, and the settings of a server."""

from dataclasses import dataclass
from typing import ClassVar

from retro.config.settings import Settings


@dataclass(frozen=True, kw_only=True)
class EngineConfig(Settings):
    """The sizes of the batch, the paged cache and a step. None suits the model and its device."""

    cpu_batch_size: ClassVar[int] = 8
    # Seconds for which a step waits for a search, at least. While searches end within that, the
    # batches are the same from run to run, and so is their rounding.
    search_patience: ClassVar[float] = 0.1

    max_batch_size: int | None = None  # requests that run at once: vLLM's `max_num_seqs`
    block_size: int = 16
    cache_tokens: int | None = None
    # A step's token budget for prompts, which decoding requests have to wait for. It is much like
    # vLLM's `max_num_batched_tokens`.
    prefill_tokens: int | None = None
    speculate: bool | None = None  # None drafts while the batch is small enough for that to pay

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_at_least(1, "max_batch_size", "block_size", "prefill_tokens")
        self._check_at_least(self.block_size, "cache_tokens")


@dataclass(frozen=True, kw_only=True)
class ServerConfig(EngineConfig):
    """Where the server listens, and how much it takes on."""

    cpu_batch_size = 32
    search_patience = 0.0

    host: str = "127.0.0.1"
    port: int = 8000  # 0 takes a free one
    public: bool = False  # whether other machines may be served without a key
    max_queue: int = 256  # requests that may wait, beyond those that run
    max_body_bytes: int = 1 << 20

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("port", 0 <= self.port < 1 << 16, "from 0 to 65535")
        self._check_at_least(0, "max_queue")
        self._check_at_least(1, "max_body_bytes")
