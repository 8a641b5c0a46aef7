"""Which parts of a model each pipeline stage holds, and what passes between stages."""

from dataclasses import dataclass

from torch import nn

from retro.config import RetroConfig
from retro.model.cross_attention import cross_attention_class
from retro.parallel.groups import Groups

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Placement:
    """One pipeline stage's share of a model.

    The encoder lies with the first cross-attention layer, whose input it reads. Its output is
    passed from stage to stage as far as the last cross-attention layer.
    """

    stage: int
    stages: int
    layers: range
    reading: range  # the stages from the first cross-attention layer to the last

    @classmethod
    def of(cls, config: RetroConfig, groups: Groups) -> "Placement":
        """Return the placement of this rank's stage."""
        layout, stage = groups.layout, groups.pipeline.rank
        reading = range(0)
        if config.reads_neighbors:
            stages = [layout.stage_of(layer, config) for layer in config.cross_attention_layers]
            reading = range(min(stages), max(stages) + 1)
        return cls(stage, layout.pipeline, layout.layers_of(stage, config), reading)

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1

    @property
    def sends_encoded(self) -> bool:
        return self.stage in self.reading[:-1]

    @property
    def receives_encoded(self) -> bool:
        return self.stage in self.reading[1:]

    def drop_other_stages(self, model: nn.Module, tied_head: bool) -> None:
        """Drop the other stages' modules of a `RetroModel`, and mark those that stages share."""
        first, last, encoding = {0}, {self.stages - 1}, set(self.reading[:1])
        holders = {
            "embedding": first | encoding,
            "positions": first | encoding,
            "encoder": encoding,
            "norm": last,
            "head": last,
            "copy_head": last,
            "suffix_head": last,
        }
        if tied_head:
            holders["embedding"] |= last
        for name, stages in holders.items():
            if self.stage not in stages:
                setattr(model, name, None)
            elif len(stages) > 1:
                getattr(model, name).stages = tuple(sorted(stages))


def boundary_shapes(config: RetroConfig, groups: Groups, rows: int) -> tuple[Shape, Shape]:
    """Return the shapes in which a rank passes on its hidden states and encoded neighbours.

    They are for a micro-batch of `rows` training sequences.
    """
    length, split = config.sequence_length // groups.context.size, groups.sequence.size
    chunks, neighbor_length = rows * length // config.chunk_size, 2 * config.chunk_size // split
    return (
        (rows, length // split, config.hidden_size),
        (chunks, config.num_neighbors, neighbor_length, config.encoder_width),
    )


def may_use_table(config: RetroConfig, groups: Groups) -> bool:
    """Return whether the encoded vocabulary can stand for the encoded neighbours."""
    return (
        config.encodes_tokens_alone
        and cross_attention_class(config).reads_table
        and groups.pipeline.size == groups.sequence.size == 1
    )
