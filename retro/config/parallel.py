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
    shard_weights: bool = False  # over the data and context ranks
    interleave: int = 1  # the stages on each pipeline rank
    stage_layers: tuple[int, ...] | None = None  # how many each stage has. None: by their cost

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_at_least(1, "tensor", "pipeline", "context", "interleave")
        self._check(
            "sequence",
            self.tensor > 1 or not self.sequence,
            "false unless parallel.tensor is above 1, as it splits over the same devices",
        )
        has_stages = self.pipeline > 1
        self._check("interleave", has_stages or self.interleave == 1, "1 without parallel.pipeline")
        if (counts := self.stage_layers) is not None:
            self._check("stage_layers", has_stages, "null without parallel.pipeline")
            self._check(
                "stage_layers",
                len(counts) == self.stages and min(counts) >= 1,
                f"{self.stages} numbers of at least 1, which are the layers of each stage",
            )

    @property
    def stages(self) -> int:
        """The number of pipeline stages, on all ranks together."""
        return self.pipeline * self.interleave

    @property
    def uses_ddp(self) -> bool:
        """Whether DDP is what averages the gradients of any replicas."""
        return self.pipeline == 1 and not self.shard_weights

    @property
    def splits_weights(self) -> bool:
        """Whether ranks hold different weights."""
        return self.tensor > 1 or self.pipeline > 1 or self.shard_weights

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
        most = model.num_layers // self.pipeline
        expected = f"at most {most}, as each stage needs one of the {model.num_layers} layers"
        self._check("interleave", self.interleave <= most, expected)
        self._check(
            "stage_layers",
            self.stage_layers is None or sum(self.stage_layers) == model.num_layers,
            f"numbers that add up to model.num_layers ({model.num_layers})",
        )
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
            not (is_fp16 and self.splits_weights),
            "trainer.precision 16-mixed would let ranks skip different steps; use bf16-mixed or "
            "32 with parallel.tensor, parallel.pipeline and parallel.shard_weights",
        )

    def check_micro_batches(self, count: int) -> None:
        """Refuse a `count` of micro-batches that interleaved stages cannot take in equal rounds."""
        require(
            self.interleave == 1 or count % self.pipeline == 0,
            f"a rank has {count} micro-batches in a step, and parallel.interleave needs a multiple "
            f"of parallel.pipeline ({self.pipeline}); change data.global_batch_size or "
            "data.micro_batch_size",
        )
