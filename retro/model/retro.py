"""`RetroModel`: a decoder that reads encoded neighbours through chunked cross-attention."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from retro.attention.context import Context, CrossStates, Neighbors
from retro.checkpoint.model_folder import write_model_folder
from retro.config import IGNORED, RetroConfig
from retro.errors import RetroError
from retro.model.compiler import Compiler
from retro.model.copy_head import Candidates, CopyHead
from retro.model.encoder import Encoder
from retro.model.inputs import Batch, check_inputs
from retro.model.layers import Positions, final_norm
from retro.model.placement import Placement, may_use_table
from retro.model.sources import ModelSource, open_model
from retro.model.transformer import TransformerStack
from retro.model.weights import input_weight
from retro.ops.hardware import precision_name
from retro.ops.loss import map_chunks, sum_chunks
from retro.ops.tensors import matmul_dtype, wide_dtype
from retro.parallel.collectives import all_gather, all_reduce, barrier, local_shard
from retro.parallel.groups import Groups
from retro.parallel.head import Head
from retro.parallel.layers import POSITIONS, ShardedEmbedding
from retro.parallel.sharding import gather_tensors
from retro.storage import StrPath
from retro.tokenizer import Tokenizer

NEEDS_WHOLE_MODEL = (
    "this model is split for training, by parallel.pipeline or parallel.sequence; call "
    "save_pretrained, and load that folder with from_pretrained"
)


class RetroOutput(NamedTuple):
    """The results of a forward pass. Those that were not asked for are None.

    `cross_attentions` and `copy_shares` say what each position read. Their last two dimensions are
    those of `neighbor_ids[:, (p + 1) // m - 1]`, the neighbours that position p reads. They hold
    zeros at padding, and where a position reads nothing.
    """

    logits: Tensor | None  # [b, n, vocabulary]
    loss: Tensor | None  # the mean over the targets that count
    token_losses: Tensor | None  # [b, n], zero where a target does not count
    # For each cross-attention layer from the lowest, its weights [b, heads, n, r, 2m] before any
    # dropout. Those of match attention sum to less than 1.
    cross_attentions: tuple[Tensor, ...] | None = None
    # [b, n, r, 2m]: the probability that a copy head gives to each neighbour token by copying it
    copy_shares: Tensor | None = None


class RetroModel(nn.Module):
    """Shards itself over `groups`: by default megatron-core's, if those have been set up.

    A pass has three steps, which `forward`, training and the engine each compose: `embed`, then
    `run_layers`, then the head, which is `logits`, `token_losses` or `total_loss`.
    """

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
        specs = [config.layer(index) for index in range(config.num_layers)]
        self.layers = TransformerStack(config, specs, groups, placement.layers)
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
        output_attentions: bool = False,
    ) -> RetroOutput:
        """Predict the token after each position of `input_ids` [b, n].

        `neighbor_ids` [b, n // m, r, 2m] are the passages for each complete chunk; without them
        retrieval is off. `targets` [b, n] are the true next tokens, and count unless they are -100
        or padding, or follow padding. `document_ids` [b, n] replace the boundaries that end-of-text
        tokens give. Training is faster and smaller with `return_logits=False`. With
        `output_attentions=True`, the output also says what each position read.

        The inputs may stay on the CPU. A model on a GPU then copies them without waiting for it.
        """
        self._require_whole()
        batch = self._batch(input_ids, neighbor_ids, targets, document_ids)
        context, candidates = batch.context, self.candidates(batch.context.neighbors)
        cross_inputs: dict[int, Tensor] | None = {} if output_attentions else None
        x = self.embed(batch.ids, context.positions)
        hidden, encoded = self.run_layers(x, context, cross_inputs=cross_inputs)

        logits = loss = token_losses = None
        if return_logits:
            logits = context.gather(self.logits(hidden, candidates))
        if targets is not None:
            targets = batch.counted(targets)
            token_losses = self.token_losses(hidden, context.shard(targets), candidates)
            token_losses = context.gather(token_losses)
            loss = token_losses.sum() / (targets != IGNORED).sum().clamp(min=1)
        if cross_inputs is None:
            return RetroOutput(logits, loss, token_losses)

        shape = (*input_ids.shape, self.config.num_neighbors, 2 * self.config.chunk_size)
        if neighbor_ids is not None:
            shape = (*input_ids.shape, *neighbor_ids.shape[2:])
        cross_attentions = tuple(
            self._cross_attention_weights(layer, y, context, encoded, shape)
            for layer, y in cross_inputs.items()
        )
        copy_shares = self._copy_shares(hidden, context, candidates, shape)
        return RetroOutput(logits, loss, token_losses, cross_attentions, copy_shares)

    def _cross_attention_weights(
        self,
        layer: int,
        y: Tensor,
        context: Context,
        encoded: CrossStates | None,
        shape: tuple[int, ...],
    ) -> Tensor:
        """Return a layer's weights [b, heads, n, r, l] for its input `y`, whole on every rank."""
        neighbors, heads = context.neighbors, self.config.num_heads
        if neighbors is None or encoded is None:
            return y.new_zeros(shape[0], heads, *shape[1:], dtype=wide_dtype(y))
        attention = self.layers[layer].cross_attention
        weights = attention.attention_weights(y, neighbors, encoded)
        weights = neighbors.from_windows(weights * neighbors.reads[..., None, None])
        weights = all_gather(weights, self.groups.tensor, 2)[:, :, :heads]
        return context.gather(weights).transpose(1, 2).unflatten(-1, shape[2:])

    def _copy_shares(
        self,
        hidden: Tensor,
        context: Context,
        candidates: Candidates | None,
        shape: tuple[int, ...],
    ) -> Tensor | None:
        """Return the copy head's shares in the `shape` [b, n, r, l], or None if there is none."""
        if self.copy_head is None:
            return None
        if candidates is None:
            return hidden.new_zeros(shape, dtype=wide_dtype(hidden))
        hidden = self._final_states(hidden)
        log_p = self.head.log_probabilities(hidden, self._output_table, candidates.tokens)
        return context.gather(self.copy_head.shares(hidden, log_p, candidates)).reshape(shape)

    def token_losses_under(
        self,
        alternatives: Iterable[Tensor | None],
        input_ids: Tensor,
        targets: Tensor,
        document_ids: Tensor | None = None,
    ) -> Iterator[Tensor]:
        """Yield `forward`'s token losses [b, n] for each of several `neighbor_ids`.

        The layers below the first cross-attention run once, which is most of a retrofitted model.
        """
        self._require_whole()
        if self.encoder is None:
            losses = self(input_ids, None, targets, document_ids, return_logits=False).token_losses
            yield from (losses for _ in alternatives)
            return
        batch = self._batch(input_ids, None, targets, document_ids)
        context, own_targets = batch.context, batch.context.shard(batch.counted(targets))
        x, y = self.layers.run_to_encoder(self.embed(batch.ids, context.positions), context)
        for neighbor_ids in alternatives:
            check_inputs(self.config, self._layout, input_ids, neighbor_ids, None, None)
            batch.set_neighbors(neighbor_ids)
            hidden = self.layers.run_from_encoder(x, y, context, self.encode(context.neighbors, y))
            candidates = self.candidates(context.neighbors)
            yield context.gather(self.token_losses(hidden, own_targets, candidates))

    def run_stage(
        self,
        *received: Tensor,
        input_ids: Tensor,
        targets: Tensor,
        neighbor_ids: Tensor | None = None,
        document_ids: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """Run this pipeline stage's part of a training pass, on what the stage before has sent.

        It sends on the hidden states and, while later layers read them, the encoded neighbours.
        The last stage, or a model that has only one, returns the sum of the token losses.
        """
        batch = self._batch(input_ids, neighbor_ids, targets, document_ids)
        context, neighbors, encoded = batch.context, batch.context.neighbors, None
        x = received[0] if received else self.embed(batch.ids, context.positions)
        if self.placement.receives_encoded:
            assert neighbors is not None, "a pipeline is always given neighbours"
            encoded = neighbors.cross_states(received[1])
        x, encoded = self.run_layers(x, context, encoded)
        if self.placement.is_last:
            own_targets = context.shard(batch.counted(targets))
            total = self.total_loss(x, own_targets, self.candidates(neighbors))
            return (all_reduce(total, self.groups.context),)
        if self.placement.sends_encoded:
            assert encoded is not None, "a pipeline is always given neighbours"
            return x, encoded.states
        return (x,)

    def _require_whole(self) -> None:
        if self.groups.pipeline.size > 1:
            raise RetroError(NEEDS_WHOLE_MODEL)

    def _batch(
        self,
        input_ids: Tensor,
        neighbor_ids: Tensor | None,
        targets: Tensor | None,
        document_ids: Tensor | None,
    ) -> Batch:
        config, ring = self.config, self.groups.context
        check_inputs(config, self._layout, input_ids, neighbor_ids, targets, document_ids)
        batch = Batch(config, ring, self.device, input_ids, document_ids, self.training)
        batch.set_neighbors(neighbor_ids)
        return batch

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Turn `ids` [..., n] at `positions` [..., n] or [n] into states [..., n, hidden]."""
        embedded = self.embedding(ids * (ids != self.config.pad_id))
        return self.dropout(self.positions(embedded, local_shard(positions, self.groups.sequence)))

    def run_layers(
        self,
        x: Tensor,
        context: Context,
        encoded: CrossStates | None = None,
        cross_inputs: dict[int, Tensor] | None = None,
    ) -> tuple[Tensor, CrossStates | None]:
        """Run `x` [b, n, hidden] through this stage's layers. Also returns what they have read.

        A stage after the one with the encoder is given the `encoded` neighbours.
        """
        if self.encoder is None:
            return self.layers(x, context, encoded), encoded
        x, y = self.layers.run_to_encoder(x, context)
        encoded = self.encode(context.neighbors, y)
        return self.layers.run_from_encoder(x, y, context, encoded, cross_inputs), encoded

    def encode(self, neighbors: Neighbors | None, states: Tensor) -> CrossStates | None:
        """Encode any new `neighbors`, given the first cross-attention's input [b, n, hidden]."""
        if neighbors is None or self.encoder is None:
            return None
        chunk_states = neighbors.chunk_states(all_gather(states, self.groups.sequence, POSITIONS))
        if not len(chunk_states):
            return None
        ids = neighbors.new_ids
        is_table = ids.numel() > self.config.vocab_size and may_use_table(self.config, self.groups)
        if is_table:
            ids = torch.arange(self.config.vocab_size, device=ids.device)
        x = self.embed(ids, torch.arange(ids.shape[-1], device=ids.device))
        x = self.encoder(x, neighbors.new_is_token, chunk_states, neighbors.chunk_is_token)
        # Cast here, or each cross-attention layer would keep a cast copy of its own.
        return neighbors.cross_states(x.to(matmul_dtype(x)), is_table)

    def candidates(self, neighbors: Neighbors | None) -> Candidates | None:
        """Return the tokens that a copy head could copy, if there is one."""
        return Candidates.of(neighbors) if neighbors and self.copy_head else None

    def logits(self, hidden: Tensor, candidates: Candidates | None) -> Tensor:
        """Turn the last layer's `hidden` [b, n, hidden] into logits [b, n, vocabulary]."""
        hidden = self._final_states(hidden)
        logits = self.head.logits(hidden, self._output_table)
        if candidates is None or self.copy_head is None:
            return logits
        return self.copy_head.logits(hidden, logits, candidates)

    def token_losses(
        self, hidden: Tensor, targets: Tensor, candidates: Candidates | None
    ) -> Tensor:
        """Return the cross-entropy [b, n] of those logits, or 0 where `targets` are `IGNORED`."""
        rows = self._loss_inputs(hidden, targets, candidates)
        return map_chunks(self._losses, rows, self.head.loss_rows(hidden)).view(targets.shape)

    def total_loss(self, hidden: Tensor, targets: Tensor, candidates: Candidates | None) -> Tensor:
        """Return the sum of `token_losses`, whose gradient takes less work than theirs."""
        weights = [self._output_table]
        if self.head.bias is not None:
            weights.append(self.head.bias)
        if candidates is not None and self.copy_head is not None:
            weights += self.copy_head.parameters()
        rows = self._loss_inputs(hidden, targets, candidates)
        return sum_chunks(self._losses, rows, weights, self.head.loss_rows(hidden))

    def _final_states(self, hidden: Tensor) -> Tensor:
        return all_gather(self.norm(hidden), self.groups.sequence, POSITIONS)

    def _loss_inputs(
        self, hidden: Tensor, targets: Tensor, candidates: Candidates | None
    ) -> list[Tensor]:
        return [x.flatten(0, 1) for x in (self._final_states(hidden), targets, *(candidates or ()))]

    def _losses(self, hidden: Tensor, targets: Tensor, *copyable: Tensor) -> Tensor:
        """Return the losses [t] of some rows of `_loss_inputs`."""
        counts = targets != IGNORED
        targets, table = targets * counts, self._output_table
        if not copyable or self.copy_head is None:
            return -self.head.log_probabilities(hidden, table, targets[:, None])[:, 0] * counts
        candidates = Candidates(*copyable)
        wanted = torch.cat([targets[:, None], candidates.tokens], dim=-1)
        log_p = self.head.log_probabilities(hidden, table, wanted)
        return -self.copy_head.log_likelihood(hidden, log_p, targets, candidates) * counts

    @property
    def _output_table(self) -> Tensor:
        return self.embedding.weight if self.head.weight is None else self.head.weight

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def precision(self) -> str:
        """The precision of the weights, such as "fp32" or "bf16"."""
        return precision_name(next(self.parameters()).dtype)

    def compile_blocks(self, compiler: Compiler | None) -> None:
        """Have a `compiler` run each block in training, or with None stop doing so."""
        for module in self.modules():
            if isinstance(module, TransformerStack):
                module.compiler = compiler

    def save_pretrained(self, folder: StrPath) -> None:
        """Write the config, whole weights and any tokenizer. Every shard must call this."""
        if not self.groups.is_first_copy:
            return
        weights = gather_tensors(self, self.groups, self.state_dict().items())
        try:
            if self.groups.tensor.rank == self.groups.pipeline.rank == 0:
                write_model_folder(Path(folder), self.config, weights, self.tokenizer)
        finally:
            deque(weights, maxlen=0)  # the other ranks send theirs here, whatever the first does
            for group in (self.groups.pipeline, self.groups.tensor):
                barrier(group)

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
