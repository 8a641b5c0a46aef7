"""`RetroModel`: a decoder that reads encoded neighbours through chunked cross-attention."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from retro.attention.context import Context, Neighbors
from retro.attention.local import LocalContext, LocalNeighbors
from retro.attention.ring import RingContext, RingNeighbors
from retro.checkpoint.model_folder import write_model_folder
from retro.config import IGNORED, RetroConfig
from retro.errors import RetroError
from retro.model.block import Source, Stack
from retro.model.copy_head import Candidates, CopyHead
from retro.model.cross_attention import decoder_cross_attention
from retro.model.encoder import Encoder
from retro.model.inputs import check_inputs
from retro.model.norm import final_norm
from retro.model.placement import Placement, may_use_table
from retro.model.positions import Positions
from retro.model.sources import ModelSource, open_model
from retro.model.weights import input_weight
from retro.ops import masks
from retro.parallel.collectives import join_shards, own_shard
from retro.parallel.groups import Groups
from retro.parallel.head import Head
from retro.parallel.layers import ShardedEmbedding
from retro.parallel.sequence import POSITIONS
from retro.parallel.sharding import stream_whole
from retro.parallel.transfers import wait_for_all
from retro.storage import StrPath
from retro.tokenizer import Tokenizer

NEEDS_WHOLE_MODEL = (
    "this model is split for training, by parallel.pipeline or parallel.sequence; call "
    "save_pretrained, and load that folder with from_pretrained"
)


class RetroOutput(NamedTuple):
    logits: Tensor | None  # [b, n, vocabulary]
    loss: Tensor | None  # the mean over the targets that count
    token_losses: Tensor | None  # [b, n], zero where a target does not count


class RetroModel(nn.Module):
    """Shards itself over `groups`: by default megatron-core's, if those have been set up."""

    def __init__(self, config: RetroConfig, groups: Groups | None = None) -> None:
        super().__init__()
        self.config = config
        self.groups = groups = groups or Groups.current()
        self.tokenizer: Tokenizer | None = None
        self._layout = groups.layout
        self.placement = placement = Placement.of(config, groups)
        draw_table = partial(input_weight, config, config.vocab_size, config.hidden_size)
        self.embedding = ShardedEmbedding(draw_table(), groups)
        self.positions = Positions(config)
        self.dropout = nn.Dropout(config.dropout)
        make_cross = partial(decoder_cross_attention, config, groups)
        self.layers = Stack(config, groups, make_cross, placement.layers)
        self.norm = final_norm(config, config.hidden_size)
        own_table = None if config.tied_head else draw_table()
        self.head = Head(self.embedding.vocabulary, config.output_bias, own_table)
        self.encoder = Encoder(config, groups) if config.retrieves else None
        self.copy_head = CopyHead(config) if config.retrieves and config.copy_head else None
        placement.keep_own_parts(self, config.tied_head)

    def forward(
        self,
        input_ids: Tensor,
        neighbor_ids: Tensor | None = None,
        targets: Tensor | None = None,
        document_ids: Tensor | None = None,
        *,
        return_logits: bool = True,
    ) -> RetroOutput:
        """Predict the token after each position of `input_ids` [b, n].

        `neighbor_ids` [b, n // m, r, 2m] are the passages for each complete chunk; without them
        retrieval is off. `targets` [b, n] are the true next tokens, and count unless they are -100
        or padding, or follow padding. `document_ids` [b, n] replace the boundaries that end-of-text
        tokens give. Training is faster and smaller with `return_logits=False`.
        """
        if self.groups.pipeline.size > 1:
            raise RetroError(NEEDS_WHOLE_MODEL)
        context, documents = self._read(input_ids, neighbor_ids, targets, document_ids)
        hidden = self.decode(context.own(input_ids.long()), context)
        return self._predict(hidden, context, documents, targets, return_logits)

    def token_losses_under(
        self,
        alternatives: Iterable[Tensor | None],
        input_ids: Tensor,
        targets: Tensor,
        document_ids: Tensor | None = None,
    ) -> Iterator[Tensor]:
        """`forward`'s token losses [b, n] for each of several `neighbor_ids`.

        The layers below the first cross-attention run once, which is most of a retrofitted model.
        """
        if self.groups.pipeline.size > 1:
            raise RetroError(NEEDS_WHOLE_MODEL)
        first = min(self.config.cross_attention_layers, default=0)
        context, documents = self._read(input_ids, None, targets, document_ids)
        embedded = self._embed(context.own(input_ids.long()), context.positions)
        shared, _ = self.layers.carry(embedded, context, None, slice(first))
        for neighbor_ids in alternatives:
            context, _ = self._read(input_ids, neighbor_ids, targets, document_ids)
            x, _ = self.layers.carry(shared, context, self._source(context), slice(first, None))
            losses = self._predict(self.norm(x), context, documents, targets, False).token_losses
            assert losses is not None
            yield losses

    def run_stage(
        self,
        *received: Tensor,
        input_ids: Tensor,
        targets: Tensor,
        neighbor_ids: Tensor | None = None,
        document_ids: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """This pipeline stage's part of `forward`, given what the stage before has sent.

        It sends on the hidden states and, while later layers read them, the encoded neighbours.
        The last stage returns the token losses.
        """
        context, documents = self._read(input_ids, neighbor_ids, targets, document_ids)
        x, *encoded = received or [self._embed(context.own(input_ids.long()), context.positions)]
        x, source = self.layers.carry(x, context, encoded[0] if encoded else self._source(context))
        if self.placement.is_last:
            losses = self._predict(self.norm(x), context, documents, targets, False).token_losses
            assert losses is not None
            return (losses,)
        if not self.placement.sends_encoded:
            return (x,)
        assert isinstance(source, Tensor), "a pipeline is always given neighbours"
        return x, source

    def _read(
        self,
        input_ids: Tensor,
        neighbor_ids: Tensor | None,
        targets: Tensor | None,
        document_ids: Tensor | None,
    ) -> tuple[Context, Tensor]:
        """The context for `forward`'s arguments, and their document numbers [b, n]."""
        config, ring = self.config, self.groups.context
        check_inputs(config, self._layout, input_ids, neighbor_ids, targets, document_ids)
        tokens = input_ids.long()
        documents = self.documents_of(tokens, document_ids)
        found = None
        if neighbor_ids is not None and config.retrieves and neighbor_ids.numel():
            found = tokens, documents, neighbor_ids.long()
        if ring.size > 1:
            own = RingNeighbors(config, ring, *found) if found else None
            return RingContext(config, ring, documents, own), documents
        neighbors = LocalNeighbors(config, *found) if found else None
        return LocalContext(config, documents, neighbors, self.training), documents

    def _predict(
        self,
        hidden: Tensor,
        context: Context,
        documents: Tensor,
        targets: Tensor | None,
        return_logits: bool,
    ) -> RetroOutput:
        hidden = join_shards(hidden, self.groups.sequence, POSITIONS)
        candidates = self.candidates(context.neighbors)
        logits = context.whole(self.logits(hidden, candidates)) if return_logits else None
        if targets is None:
            return RetroOutput(logits, None, None)
        counts = (
            (targets != IGNORED) & (targets != self.config.pad_id) & (documents != masks.PADDING)
        )
        own_targets = context.own(targets.long() * counts)
        losses = -context.whole(self._log_likelihood(hidden, own_targets, candidates)) * counts
        return RetroOutput(logits, losses.sum() / counts.sum().clamp(min=1), losses)

    def documents_of(self, input_ids: Tensor, given: Tensor | None = None) -> Tensor:
        """Each position's document number [b, n], or `masks.PADDING`."""
        config = self.config
        if given is not None:
            return (given.long() - given.min()).masked_fill(
                input_ids == config.pad_id, masks.PADDING
            )
        eos_id = config.eos_id if config.eos_separates_documents else None
        return masks.document_ids(input_ids, config.pad_id, eos_id)

    def decode(self, input_ids: Tensor, context: Context) -> Tensor:
        """The final states [b, n, hidden] of `input_ids` [b, n], in any context."""
        embedded = self._embed(input_ids, context.positions)
        return self.norm(self.layers(embedded, context, self._source(context)))

    def candidates(self, neighbors: Neighbors | None) -> Candidates | None:
        return Candidates.of(neighbors) if neighbors and self.copy_head else None

    def logits(self, hidden: Tensor, candidates: Candidates | None) -> Tensor:
        """[b, n, hidden] -> [b, n, vocabulary], copying included."""
        logits = self.head.logits(hidden, self._output_table)
        if candidates is None or self.copy_head is None:
            return logits
        return self.copy_head.logits(hidden, logits, candidates)

    def _embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        words = self.embedding(ids * (ids != self.config.pad_id))
        return self.dropout(self.positions(words, own_shard(positions, self.groups.sequence)))

    def _source(self, context: Context) -> Source:
        return partial(self._encode, context.neighbors) if context.neighbors else None

    def _encode(self, neighbors: Neighbors, states: Tensor) -> Tensor | None:
        assert self.encoder is not None, "only a model that retrieves is given neighbours"
        chunk_states = neighbors.chunk_states(join_shards(states, self.groups.sequence, POSITIONS))
        if not len(chunk_states):
            return None
        ids = neighbors.new_ids
        if ids.numel() > self.config.vocab_size and may_use_table(self.config, self.groups):
            ids = torch.arange(self.config.vocab_size, device=ids.device)
        embedded = self._embed(ids, torch.arange(ids.shape[-1], device=ids.device))
        return self.encoder(embedded, neighbors.new_real, chunk_states, neighbors.new_real_context)

    def _log_likelihood(
        self, hidden: Tensor, targets: Tensor, candidates: Candidates | None
    ) -> Tensor:
        log_probabilities = partial(self.head.log_probabilities, hidden, self._output_table)
        if candidates is None or self.copy_head is None:
            return log_probabilities(targets[..., None]).squeeze(-1)
        wanted = torch.cat([targets[..., None], candidates.tokens], dim=-1)
        return self.copy_head.log_likelihood(hidden, log_probabilities(wanted), targets, candidates)

    @property
    def _output_table(self) -> Tensor:
        return self.embedding.weight if self.head.weight is None else self.head.weight

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def save_pretrained(self, folder: StrPath) -> None:
        """Write the config, whole weights and any tokenizer. Every shard must call this."""
        if not self.groups.is_first_copy:
            return
        weights = stream_whole(self, self.groups, self.state_dict().items())
        try:
            if self.groups.tensor.rank == self.groups.pipeline.rank == 0:
                write_model_folder(Path(folder), self.config, weights, self.tokenizer)
        finally:
            deque(weights, maxlen=0)  # the other ranks send theirs here, whatever the first does
            for group in (self.groups.pipeline, self.groups.tensor):
                wait_for_all(group)

    @classmethod
    def from_pretrained(
        cls, folder: ModelSource, groups: Groups | None = None, *, dtype: torch.dtype | None = None
    ) -> "RetroModel":
        """Load a model folder, a run, or a Hugging Face name, folder or model object.

        The result is on the CPU and in evaluation mode. Without a `dtype`, our own folders and
        objects keep their precision, and Hugging Face's files are widened to fp32.
        """
        stored = open_model(folder)
        with torch.device("meta"):
            model = cls(stored.config, groups)
        stored.load_into(model, is_stage=model.groups.pipeline.size > 1, dtype=dtype)
        model.tokenizer = stored.tokenizer
        return model.eval()
