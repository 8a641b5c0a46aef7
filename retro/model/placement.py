"""Which parts of a model each pipeline stage holds, and what passes between stages."""

from dataclasses import dataclass

from torch import nn

from retro.config import RetroConfig
from retro.model.cross_attention import cross_attention_class
from retro.parallel.groups import Groups

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Placement:
    """The encoder lies with the first cross-attention layer, whose input conditions it."""

    stage: int
    stages: int
    layers: range
    reading: range  # the stages from the first cross-attention layer to the last

    @classmethod
    def of(cls, config: RetroConfig, groups: Groups) -> "Placement":
        layout, stage = groups.layout, groups.pipeline.rank
        crossing = [layout.stage_of(layer, config) for layer in config.cross_attention_layers]
        reading = range(min(crossing), max(crossing) + 1) if crossing else range(0)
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

    def drop_other_stages(self, model: nn.Module, is_tied: bool) -> None:
        """Drop the other stages' parts of a `RetroModel`, and mark those that stages share."""
        last, encoding = {self.stages - 1}, set(self.reading[:1])
        holders = {
            "embedding": {0} | encoding | (last if is_tied else set()),
            "positions": {0} | encoding,
            "encoder": encoding,
            **dict.fromkeys(("norm", "head", "copy_head"), last),
        }
        for name, stages in holders.items():
            if self.stage not in stages:
                setattr(model, name, None)
            elif len(stages) > 1:
                getattr(model, name).stages = tuple(sorted(stages))


def boundary_shapes(config: RetroConfig, groups: Groups, rows: int) -> tuple[Shape, Shape]:
    """Of one rank's hidden states and encoded neighbours, for `rows` training sequences."""
    length, split = config.sequence_length // groups.context.size, groups.sequence.size
    chunks, neighbor_length = rows * length // config.chunk_size, 2 * config.chunk_size // split
    return (
        (rows, length // split, config.hidden_size),
        (chunks, config.num_neighbors, neighbor_length, config.encoder_width),
    )


def may_use_table(config: RetroConfig, groups: Groups) -> bool:
    """Whether a table of the vocabulary can stand for the encoded neighbours."""
    return (
        config.encodes_tokens_alone
        and cross_attention_class(config).reads_table
        and groups.pipeline.size == groups.sequence.size == 1
    )
