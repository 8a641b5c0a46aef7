"""Which parts of a model each pipeline stage holds, and what passes between stages."""

import bisect
import itertools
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

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1

    @property
    def has_encoder(self) -> bool:
        return self.stage in self.reading[:1]

    @property
    def sends_encoded(self) -> bool:
        return self.stage in self.reading[:-1]

    @property
    def receives_encoded(self) -> bool:
        return self.stage in self.reading[1:]


def placements_of(config: RetroConfig, groups: Groups) -> list[Placement]:
    """Return this rank's stages. Of P pipeline ranks, rank r has stages r, r + P, and so on."""
    counts, pipeline = groups.stage_layers or (config.num_layers,), groups.pipeline
    assert len(counts) % pipeline.size == 0, "a pipeline's groups come with their `stage_layers`"
    starts = [0, *itertools.accumulate(counts)]
    reading = range(0)
    if config.reads_neighbors:
        stages = [bisect.bisect(starts, layer) - 1 for layer in config.cross_attention_layers]
        reading = range(min(stages), max(stages) + 1)
    return [
        Placement(stage, len(counts), range(starts[stage], starts[stage + 1]), reading)
        for stage in range(pipeline.rank, len(counts), pipeline.size)
    ]


def drop_other_stages(model: nn.Module, config: RetroConfig, groups: Groups) -> None:
    """Drop a `RetroModel`'s modules that only other ranks use, and mark those that ranks share."""
    pipeline, reading = groups.pipeline, placements_of(config, groups)[0].reading
    first, last = {0}, {pipeline.size - 1}
    encoding = {stage % pipeline.size for stage in reading[:1]}
    holders = {
        "embedding": first | encoding,
        "positions": first | encoding,
        "encoder": encoding,
        "norm": last,
        "head": last,
        "copy_head": last,
        "suffix_head": last,
    }
    if config.tied_head:
        holders["embedding"] |= last
    for name, ranks in holders.items():
        if pipeline.rank not in ranks:
            setattr(model, name, None)
        elif len(ranks) > 1:
            getattr(model, name).pipeline_ranks = tuple(sorted(ranks))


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
