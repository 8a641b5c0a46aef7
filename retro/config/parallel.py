"""How a model is split over devices."""

from dataclasses import dataclass

from retro.config.model import RetroConfig
from retro.config.settings import Settings
from retro.errors import require


@dataclass(frozen=True, kw_only=True)
class ParallelConfig(Settings):
    """Devices left over are data-parallel."""

    prefix = "parallel."

    tensor: int = 1
    pipeline: int = 1
    context: int = 1
    sequence: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_at_least(1, "tensor", "pipeline", "context")
        self._check(
            "sequence",
            self.tensor > 1 or not self.sequence,
            "false unless parallel.tensor is above 1, as it splits over the same devices",
        )

    @property
    def size(self) -> int:
        """How many devices work on one micro-batch."""
        return self.tensor * self.pipeline * self.context

    def data_ranks(self, devices: int) -> int:
        used = [name for name in ("tensor", "pipeline", "context") if getattr(self, name) > 1]
        require(
            devices % self.size == 0,
            f"{' times '.join(map(self._option, used))} is {self.size}; it must be a divisor of "
            f"trainer.devices times trainer.num_nodes ({devices})",
        )
        return devices // self.size

    def check_heads(self, model: RetroConfig) -> None:
        """More tensor ranks would work, and some would hold nothing but padding."""
        expected = f"at most model.num_heads ({model.num_heads})"
        self._check("tensor", self.tensor <= model.num_heads, expected)

    def check_model(self, model: RetroConfig) -> None:
        expected = f"at most model.num_layers ({model.num_layers})"
        self._check("pipeline", self.pipeline <= model.num_layers, expected)
        self.check_length(model, "data.sequence_length", model.sequence_length)
        if model.retrieves:
            self.check_neighbor_length(2 * model.chunk_size)

    def check_length(self, model: RetroConfig, name: str, length: int) -> None:
        """Sequences are cut into two pieces for each context rank, and then over tensor ranks."""
        if self.context > 1:
            chunks = " times the chunk size" if model.retrieves else ""
            unit = 2 * self.context * (model.chunk_size if model.retrieves else 1)
            require(
                length % unit == 0,
                f"{name} is {length}; it must be a multiple of {unit}, which is twice "
                f"parallel.context{chunks}",
            )
        unit = self.tensor * self.context
        require(
            not self.sequence or length % unit == 0,
            f"{name} is {length}; with parallel.sequence it must be a multiple of {unit}, which is "
            "parallel.tensor times parallel.context",
        )

    def check_neighbor_length(self, length: int) -> None:
        self._check(
            "tensor",
            not self.sequence or length % self.tensor == 0,
            f"a divisor of a neighbour's {length} tokens, or else set parallel.sequence=false",
        )

    def check_precision(self, is_fp16: bool) -> None:
        require(
            not is_fp16 or self.tensor == self.pipeline == 1,
            "trainer.precision 16-mixed would let ranks skip different steps; use bf16-mixed or "
            "32 with parallel.tensor and parallel.pipeline",
        )

    def layers_of(self, stage: int, model: RetroConfig) -> range:
        """An even share of the decoder. Spare layers go to early stages, which have no head."""
        share, spare = divmod(model.num_layers, self.pipeline)
        start = stage * share + min(stage, spare)
        return range(start, start + share + (stage < spare))

    def stage_of(self, layer: int, model: RetroConfig) -> int:
        return next(s for s in range(self.pipeline) if layer in self.layers_of(s, model))
