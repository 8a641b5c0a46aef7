"""How a model is split over devices."""

from dataclasses import dataclass

from retro.config.model import RetroConfig
from retro.config.settings import Settings
from retro.errors import require


@dataclass(frozen=True, kw_only=True)
class ParallelConfig(Settings):
    """The keys `parallel.*`. The devices that they leave over are data-parallel."""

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
        """The number of devices that work on one micro-batch."""
        return self.tensor * self.pipeline * self.context

    def data_ranks(self, devices: int) -> int:
        """Return how many copies of this layout fit on `devices`, which must leave none over."""
        used = [name for name in ("tensor", "pipeline", "context") if getattr(self, name) > 1]
        require(
            devices % self.size == 0,
            f"{' times '.join(map(self._option, used))} is {self.size}; it must be a divisor of "
            f"trainer.devices times trainer.num_nodes ({devices})",
        )
        return devices // self.size

    def check_heads(self, model: RetroConfig) -> None:
        """Refuse more tensor ranks than heads, as some would hold nothing but padding."""
        expected = f"at most model.num_heads ({model.num_heads})"
        self._check("tensor", self.tensor <= model.num_heads, expected)

    def check_model(self, model: RetroConfig) -> None:
        """Refuse a model whose layers, sequences or neighbours cannot be split this way."""
        expected = f"at most model.num_layers ({model.num_layers})"
        self._check("pipeline", self.pipeline <= model.num_layers, expected)
        self.check_length(model, "data.sequence_length", model.sequence_length)
        if model.reads_neighbors:
            self.check_neighbor_length(2 * model.chunk_size)

    def check_length(self, model: RetroConfig, name: str, length: int) -> None:
        """Refuse a `length` that cannot be cut for context and sequence parallelism.

        Each context rank takes two pieces of whole chunks, which its tensor ranks may split again.
        """
        if self.context > 1:
            unit, reason = 2 * self.context, "twice parallel.context"
            if model.reads_neighbors:
                unit, reason = unit * model.chunk_size, f"{reason} times the chunk size"
            require(
                length % unit == 0,
                f"{name} is {length}; it must be a multiple of {unit}, which is {reason}",
            )
        unit = self.tensor * self.context
        require(
            not self.sequence or length % unit == 0,
            f"{name} is {length}; with parallel.sequence it must be a multiple of {unit}, which is "
            "parallel.tensor times parallel.context",
        )

    def check_neighbor_length(self, length: int) -> None:
        """Refuse neighbours of a `length` that sequence parallelism cannot split."""
        self._check(
            "tensor",
            not self.sequence or length % self.tensor == 0,
            f"a divisor of a neighbour's {length} tokens, or else set parallel.sequence=false",
        )

    def check_precision(self, is_fp16: bool) -> None:
        """Refuse fp16 where ranks hold different weights, as each has its own loss scaler."""
        require(
            not is_fp16 or self.tensor == self.pipeline == 1,
            "trainer.precision 16-mixed would let ranks skip different steps; use bf16-mixed or "
            "32 with parallel.tensor and parallel.pipeline",
        )

    def layers_of(self, stage: int, model: RetroConfig) -> range:
        """Return a stage's share of the decoder. Spare layers go to early stages, with no head."""
        share, spare = divmod(model.num_layers, self.pipeline)
        start = stage * share + min(stage, spare)
        if stage < spare:
            share += 1
        return range(start, start + share)

    def stage_of(self, layer: int, model: RetroConfig) -> int:
        """Return the pipeline stage that holds `layer`."""
        return next(s for s in range(self.pipeline) if layer in self.layers_of(s, model))
