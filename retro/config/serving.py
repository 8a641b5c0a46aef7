"""The sizes of an engine, and the settings of a server."""

from dataclasses import dataclass

from retro.config.settings import Settings


@dataclass(frozen=True, kw_only=True)
class EngineConfig(Settings):
    """The sizes of the batch, the paged cache and a step."""

    max_batch_size: int = 8  # requests that run at once: vLLM's `max_num_seqs`
    block_size: int = 16
    cache_tokens: int = 65536
    # A step's token budget for prompts, which decoding requests have to wait for. It is much like
    # vLLM's `max_num_batched_tokens`. None chooses it by the model's size and device.
    prefill_tokens: int | None = 1024

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_at_least(1, "max_batch_size", "block_size", "prefill_tokens")
        self._check_at_least(self.block_size, "cache_tokens")

    @property
    def num_blocks(self) -> int:
        """The number of blocks in the cache."""
        return self.cache_tokens // self.block_size


@dataclass(frozen=True, kw_only=True)
class ServerConfig(EngineConfig):
    """Where the server listens, and how much it takes on."""

    host: str = "127.0.0.1"
    port: int = 8000  # 0 takes a free one
    public: bool = False  # whether other machines may be served without a key
    max_batch_size: int = 32
    prefill_tokens: int | None = None
    max_queue: int = 256  # requests that may wait, beyond those that run
    max_body_bytes: int = 1 << 20

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("port", 0 <= self.port < 1 << 16, "from 0 to 65535")
        self._check_at_least(0, "max_queue")
        self._check_at_least(1, "max_body_bytes")
