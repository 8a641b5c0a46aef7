"""`RetroModel`: a decoder that reads encoded neighbours through chunked cross-attention.

`attention/context.py` explains the letters in shapes.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from retro.attention.context import AttentionContext, CrossStates, Neighbors
from retro.checkpoint.model_folder import write_model_folder
from retro.checkpoint.stored_model import Recipe
from retro.config import IGNORED, RetroConfig
from retro.errors import RetroError
from retro.model.compiler import Compiler
from retro.model.copy_head import Candidates, CopyHead
from retro.model.cross_attention import CrossAttention, check_cross_attention
from retro.model.encoder import Encoder, neighbor_states
from retro.model.inputs import Batch, check_inputs
from retro.model.layers import Positions
from retro.model.lora import with_lora
from retro.model.mixture import Mixture
from retro.model.norms import final_norm
from retro.model.opening import ModelSource, open_model
from retro.model.placement import Placement, drop_other_stages, may_use_table, placements_of
from retro.model.retrofit import freeze_base
from retro.model.suffix_head import Continuations, SuffixHead
from retro.model.transformer import TransformerStack
from retro.model.weights import embedding_weight
from retro.ops.hardware import precision_name
from retro.ops.loss import map_slices, sum_slices
from retro.ops.tensors import is_eager, matmul_dtype, wide_dtype
from retro.parallel.collectives import all_gather, all_reduce, barrier, local_shard
from retro.parallel.groups import Groups
from retro.parallel.head import Head
from retro.parallel.layers import SEQUENCE_DIM, ShardedEmbedding
from retro.parallel.sharding import gather_tensors
from retro.storage import StrPath
from retro.tokenizer import Tokenizer

NEEDS_WHOLE_MODEL = (
    "this model is split for training, by parallel.pipeline, .sequence or .shard_weights; call "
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
    """A RETRO, or a plain GPT if `config` has no cross-attention layers and no suffix head.

    Every pass has three steps:

    1. `embed` the tokens.
    2. `run_layers`: the decoder up to its first cross-attention, then the encoder on the
       neighbours, then the rest of the decoder. An `AttentionContext` does the attending.
    3. The head, which is one of `logits`, `token_losses` and `total_loss`. It takes a `mixture` of
       what the copy head and the suffix head propose.

    `forward` composes them for users and `forward_step` for training. `ModelRunner` does so for
    generation, with a context that holds its cache.

    The model shards itself over `groups`: by default megatron-core's, if those have been set up.
    """

    def __init__(self, config: RetroConfig, groups: Groups | None = None) -> None:
        super().__init__()
        check_cross_attention(config)
        self.config = config
        self.groups = groups = groups or Groups.current()
        self.placements = placements_of(config, groups)  # of this rank's pipeline stages
        self.tokenizer: Tokenizer | None = None
        self.recipe: Recipe = []  # for the model card
        self._parallel_config = groups.layout

        self.embedding = ShardedEmbedding(embedding_weight(config, config.vocab_size), groups)
        self.positions = Positions(config)
        self.dropout = nn.Dropout(config.dropout)
        specs = [config.layer(index) for stage in self.placements for index in stage.layers]
        self.layers = TransformerStack(config, specs, groups)
        self.norm = final_norm(config, config.hidden_size)
        head_table = None if config.tied_head else embedding_weight(config, config.vocab_size)
        self.head = Head(
            self.embedding.vocabulary,
            config.output_bias,
            head_table,
            config.logit_softcap,
            config.readout_scale,
        )
        self.encoder = Encoder(config, groups) if config.reads_neighbors else None
        self.copy_head = CopyHead(config) if config.reads_neighbors and config.copy_head else None
        self.suffix_head = SuffixHead(config) if config.suffix_head else None
        drop_other_stages(self, config, groups)

    # Whole passes

    def forward(
        self,
        input_ids: Tensor,
        neighbor_ids: Tensor | None = None,
        targets: Tensor | None = None,
        document_ids: Tensor | None = None,
        *,
        suffix_matches: Tensor | None = None,
        return_logits: bool = True,
        output_attentions: bool = False,
    ) -> RetroOutput:
        """Predict the token after each position of `input_ids` [b, n].

        `neighbor_ids` [b, n // m, r, 2m] are the passages for each complete chunk; without them
        cross-attention is off. `suffix_matches` [b, n, k, 7] are each position's look-ups; without
        them the suffix head is off. `Database.model_inputs` gives both.

        `targets` [b, n] are the true next tokens, and count unless they are -100 or padding, or
        follow padding. `document_ids` [b, n] replace the boundaries that end-of-text tokens give.
        Training is faster and smaller with `return_logits=False`. With `output_attentions=True`,
        the output also says what each position read.

        The inputs may stay on the CPU. A model on a GPU then copies them without waiting for it.
        """
        if self.groups.pipeline.size > 1 or output_attentions:
            self.require_whole_layers()
        batch = self.prepare_batch(input_ids, neighbor_ids, targets, document_ids, suffix_matches)
        context, mixture = batch.context, self.mixture(batch.context.neighbors, batch.continuations)
        cross_inputs: dict[int, Tensor] | None = {} if output_attentions else None
        hidden, encoded = self.run_layers(
            self.embed(batch.ids, context.positions), context, cross_inputs=cross_inputs
        )

        logits = loss = token_losses = None
        if return_logits:
            logits = context.gather(self.logits(hidden, mixture))
        if targets is not None:
            targets = batch.counted(targets)
            token_losses = self.token_losses(hidden, context.shard(targets), mixture)
            token_losses = context.gather(token_losses)
            loss = token_losses.sum() / (targets != IGNORED).sum().clamp(min=1)
        if cross_inputs is None:
            return RetroOutput(logits, loss, token_losses)

        shape = (*input_ids.shape, self.config.num_neighbors, 2 * self.config.chunk_size)
        if neighbor_ids is not None:
            shape = (*input_ids.shape, *neighbor_ids.shape[2:])
        cross_attentions = tuple(
            self._cross_attention_weights(layer, cross_input, context, encoded, shape)
            for layer, cross_input in cross_inputs.items()
        )
        copy_shares = self._copy_shares(hidden, context, mixture, shape)
        return RetroOutput(logits, loss, token_losses, cross_attentions, copy_shares)

    def forward_step(
        self,
        placement: Placement | None = None,
        /,
        *received: Tensor,
        input_ids: Tensor,
        targets: Tensor,
        neighbor_ids: Tensor | None = None,
        document_ids: Tensor | None = None,
        suffix_matches: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """Run the forward pass of training, or the share of the pipeline stage `placement`.

        Without a pipeline, and on its last stage, this returns the sum of the token losses. Any
        other stage returns what the next will have `received`: the hidden states and, if later
        layers read them, the encoded neighbours.
        """
        batch = self.prepare_batch(input_ids, neighbor_ids, targets, document_ids, suffix_matches)
        targets = batch.context.shard(batch.counted(targets))
        return self.run_stage(placement or self.placements[0], batch, targets, *received)

    def run_stage(
        self, placement: Placement, batch: Batch, targets: Tensor, *received: Tensor
    ) -> tuple[Tensor, ...]:
        """Do the part of `forward_step` that uses weights, which FSDP gathers around the call."""
        context, neighbors, encoded = batch.context, batch.context.neighbors, None
        x = received[0] if received else self.embed(batch.ids, context.positions)
        if placement.receives_encoded:
            assert neighbors is not None, "a pipeline is always given neighbours"
            encoded = neighbor_states(self.config, neighbors.new_ids, received[1])
        x, encoded = self.run_layers(x, context, encoded, placement=placement)
        if placement.is_last:
            loss_sum = self.total_loss(x, targets, self.mixture(neighbors, batch.continuations))
            return (all_reduce(loss_sum, self.groups.context),)
        if placement.sends_encoded:
            assert encoded is not None, "a pipeline is always given neighbours"
            return x, encoded.states
        return (x,)

    def token_losses_under(
        self,
        alternatives: Iterable[tuple[Tensor | None, Tensor | None]],
        input_ids: Tensor,
        targets: Tensor,
        document_ids: Tensor | None = None,
    ) -> Iterator[Tensor]:
        """Yield `forward`'s token losses [b, n] for each pair of `neighbor_ids`, `suffix_matches`.

        The layers below the first cross-attention run once, which is most of a retrofitted model.
        """
        self.require_whole_layers()
        batch = self.prepare_batch(input_ids, None, targets, document_ids)
        context = batch.context
        targets, x = context.shard(batch.counted(targets)), self.embed(batch.ids, context.positions)
        if self.encoder is None:
            hidden, _ = self.run_layers(x, context)
        else:
            x, cross_input = self.layers.run_to_encoder(x, context)
        for neighbor_ids, suffix_matches in alternatives:
            check_inputs(self.config, self._parallel_config, input_ids, neighbor_ids, None, None)
            batch.set_neighbors(neighbor_ids)
            batch.set_suffix_matches(suffix_matches)
            if self.encoder is not None:
                encoded = self.encode(context.neighbors, cross_input)
                hidden = self.layers.run_from_encoder(x, cross_input, context, encoded)
            mixture = self.mixture(context.neighbors, batch.continuations)
            yield context.gather(self.token_losses(hidden, targets, mixture))

    def require_whole_layers(self) -> None:
        """Refuse a model whose layers lie on several pipeline ranks, or are sharded by FSDP."""
        if self.groups.pipeline.size > 1 or self.groups.weights.size > 1:
            raise RetroError(NEEDS_WHOLE_MODEL)

    def prepare_batch(
        self,
        input_ids: Tensor,
        neighbor_ids: Tensor | None,
        targets: Tensor | None,
        document_ids: Tensor | None,
        suffix_matches: Tensor | None = None,
    ) -> Batch:
        """Check `forward`'s inputs, and put them on the model's device."""
        config, ring = self.config, self.groups.context
        check_inputs(config, self._parallel_config, input_ids, neighbor_ids, targets, document_ids)
        batch = Batch(config, ring, self.device, input_ids, document_ids, self.training)
        batch.set_neighbors(neighbor_ids)
        batch.set_suffix_matches(suffix_matches)
        return batch

    # Steps 1 and 2: the embedding and the layers

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Turn `ids` [..., n] at `positions` [..., n] or [n] into states [..., n, hidden]."""
        # The pad id may lie outside the vocabulary, so padding is looked up as token 0.
        embedded = self.embedding(ids * (ids != self.config.pad_id))
        if self.config.embedding_scale != 1:
            embedded = embedded * self.config.embedding_scale
        return self.dropout(self.positions(embedded, local_shard(positions, self.groups.sequence)))

    def run_layers(
        self,
        x: Tensor,
        context: AttentionContext,
        encoded: CrossStates | None = None,
        cross_inputs: dict[int, Tensor] | None = None,
        placement: Placement | None = None,
    ) -> tuple[Tensor, CrossStates | None]:
        """Run `x` [b, n, hidden] through the layers. Returns it, and the encoded neighbours.

        With a `placement`, only that pipeline stage's layers run. A stage after the encoder's must
        be given `encoded`. `cross_inputs`, if given, is filled with each cross-attention's input,
        by its layer.
        """
        numbers = placement.layers if placement else None
        if self.encoder is None or (placement and not placement.has_encoder):
            return self.layers(x, context, encoded, numbers), encoded
        x, cross_input = self.layers.run_to_encoder(x, context, numbers)
        encoded = self.encode(context.neighbors, cross_input)
        x = self.layers.run_from_encoder(x, cross_input, context, encoded, cross_inputs, numbers)
        return x, encoded

    def encode(self, neighbors: Neighbors | None, states: Tensor) -> CrossStates | None:
        """Encode the new neighbours, given the first cross-attention's input [b, n, hidden].

        Returns None if there are none, as in a part of a prompt that ends no chunk.
        """
        if neighbors is None or self.encoder is None:
            return None
        layout = neighbors.layout
        chunk_states = layout.update_chunk_states(
            all_gather(states, self.groups.sequence, SEQUENCE_DIM)
        )
        if not len(chunk_states):
            return None
        return self.encode_chunks(neighbors.new_ids, chunk_states, layout.chunk_is_token)

    def encode_chunks(
        self, neighbor_ids: Tensor, chunk_states: Tensor, chunk_is_token: Tensor
    ) -> CrossStates:
        """Encode the neighbours [c, r, l] of c chunks, given their states [c, m, hidden]."""
        assert self.encoder is not None, "only a model with cross-attention is given neighbours"
        config, ids = self.config, neighbor_ids
        is_token = ids != config.pad_id
        # Where a token's encoding depends on its id alone, the vocabulary may be less to encode.
        is_table = ids.numel() > config.vocab_size and may_use_table(config, self.groups)
        if is_table:
            ids = torch.arange(config.vocab_size, device=ids.device)
        x = self.embed(ids, torch.arange(ids.shape[-1], device=ids.device))
        x = self.encoder(x, is_token, chunk_states, chunk_is_token)
        # Cast here, or each cross-attention layer would keep a cast copy of its own.
        return neighbor_states(config, neighbor_ids, x.to(matmul_dtype(x)), is_table)

    # Step 3: the head

    def mixture(
        self, neighbors: Neighbors | None, continuations: Continuations | None
    ) -> Mixture | None:
        """Return what the copy head and the suffix head propose, or None if both are off."""
        mixture = Mixture([], [])
        if self.copy_head is not None and neighbors is not None:
            mixture.heads.append(self.copy_head)
            mixture.proposals.append(Candidates.of(neighbors))
        if self.suffix_head is not None and continuations is not None:
            mixture.heads.append(self.suffix_head)
            mixture.proposals.append(continuations)
        return mixture if mixture.heads else None

    def logits(self, hidden: Tensor, mixture: Mixture | None) -> Tensor:
        """Turn the last layer's `hidden` [b, n, hidden] into logits [b, n, vocabulary]."""
        hidden = self._final_states(hidden)
        logits = self.head.logits(hidden, self._output_table)
        return logits if mixture is None else mixture.logits(hidden, logits)

    def token_losses(self, hidden: Tensor, targets: Tensor, mixture: Mixture | None) -> Tensor:
        """Return the cross-entropy [b, n] of those logits, or 0 where `targets` are `IGNORED`.

        The logits are computed for some rows at a time, and never all exist.
        """
        rows, losses = self._loss_inputs(hidden, targets, mixture), partial(self._losses, mixture)
        kept = _rows_worth_selecting(hidden, targets)
        if kept is None:
            return map_slices(losses, rows, self.head.loss_rows(hidden)).view(targets.shape)
        found = map_slices(losses, [x[kept] for x in rows], self.head.loss_rows(hidden))
        return found.new_zeros(len(kept)).masked_scatter(kept, found).view(targets.shape)

    def total_loss(self, hidden: Tensor, targets: Tensor, mixture: Mixture | None) -> Tensor:
        """Return the sum of `token_losses`. Its gradient takes less work than theirs."""
        weights = [self._output_table]
        if self.head.bias is not None:
            weights.append(self.head.bias)
        if mixture is not None:
            weights += (x for head in mixture.heads for x in head.parameters())
        rows = self._loss_inputs(hidden, targets, mixture)
        kept = _rows_worth_selecting(hidden, targets)
        if kept is not None:
            rows = [x[kept] for x in rows]
        losses = partial(self._losses, mixture)
        return sum_slices(losses, rows, weights, self.head.loss_rows(hidden))

    def _final_states(self, hidden: Tensor) -> Tensor:
        """Apply the final norm, and gather any positions that sequence parallelism has split."""
        return all_gather(self.norm(hidden), self.groups.sequence, SEQUENCE_DIM)

    def _loss_inputs(
        self, hidden: Tensor, targets: Tensor, mixture: Mixture | None
    ) -> list[Tensor]:
        """Return the tensors that `_losses` takes, with one row for each position."""
        tensors = [self._final_states(hidden), targets]
        if mixture is not None:
            tensors += mixture.tensors
        return [x.flatten(0, 1) for x in tensors]

    def _losses(
        self, mixture: Mixture | None, hidden: Tensor, targets: Tensor, *proposals: Tensor
    ) -> Tensor:
        """Return the losses [t] of t rows of `_loss_inputs`."""
        is_counted = targets != IGNORED
        targets, table = targets.where(is_counted, 0), self._output_table
        if mixture is None:
            return -self.head.log_probabilities(hidden, table, targets[:, None])[:, 0] * is_counted
        mixture = mixture.with_tensors(proposals)
        wanted = torch.cat([targets[:, None], mixture.tokens], dim=-1)
        log_p = self.head.log_probabilities(hidden, table, wanted)
        return -mixture.log_likelihood(hidden, log_p, targets) * is_counted

    @property
    def _output_table(self) -> Tensor:
        return self.embedding.weight if self.head.weight is None else self.head.weight

    # What each position read. Fused kernels keep no weights, so they are computed after the pass.

    def _cross_attention_weights(
        self,
        layer: int,
        cross_input: Tensor,
        context: AttentionContext,
        encoded: CrossStates | None,
        shape: tuple[int, ...],
    ) -> Tensor:
        """Return a layer's weights [b, heads, n, r, l] for `cross_input`, whole on every rank."""
        neighbors, heads = context.neighbors, self.config.num_heads
        if neighbors is None or encoded is None:
            return cross_input.new_zeros(shape[0], heads, *shape[1:], dtype=wide_dtype(cross_input))
        weights = self.cross_attention_layers()[layer].attention_weights(
            cross_input, neighbors, encoded
        )
        weights = neighbors.layout.from_windows(weights * neighbors.reads[..., None, None])
        # Any heads past the model's own only even out the shards.
        weights = all_gather(weights, self.groups.tensor, 2)[:, :, :heads]
        return context.gather(weights).transpose(1, 2).unflatten(-1, shape[2:])

    def _copy_shares(
        self,
        hidden: Tensor,
        context: AttentionContext,
        mixture: Mixture | None,
        shape: tuple[int, ...],
    ) -> Tensor | None:
        """Return the copy head's shares in the `shape` [b, n, r, l], or None if there is none."""
        if self.copy_head is None:
            return None
        if mixture is None or context.neighbors is None:
            return hidden.new_zeros(shape, dtype=wide_dtype(hidden))
        hidden = self._final_states(hidden)
        log_p = self.head.log_probabilities(hidden, self._output_table, mixture.tokens)
        copies = shape[2] * shape[3]  # which are the first of the proposals
        return context.gather(mixture.shares(hidden, log_p)[..., :copies]).reshape(shape)

    # Inspecting, compiling, saving and loading

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def precision(self) -> str:
        """The precision of the weights, such as "fp32" or "bf16"."""
        return precision_name(next(self.parameters()).dtype)

    def cross_attention_layers(self) -> dict[int, CrossAttention]:
        """Return the decoder's cross-attention modules, by the number of their layer."""
        return {
            layer.spec.index: cast(CrossAttention, layer.cross_attention)
            for layer in self.layers
            if layer.cross_attention is not None
        }

    def compile_layers(self, compiler: Compiler | None) -> None:
        """Have `compiler` run each transformer layer in training, or with None stop doing so."""
        for module in self.modules():
            if isinstance(module, TransformerStack):
                module.compiler = compiler

    def save_pretrained(self, folder: StrPath) -> None:
        """Write the config, whole weights, any tokenizer and a card. Every shard must call this."""
        if not self.groups.is_first_copy:
            return
        weights = gather_tensors(self, self.groups, self.state_dict().items())
        try:
            if self.groups.gathers_model:
                write_model_folder(Path(folder), self.config, weights, self.tokenizer, self.recipe)
        finally:
            # Ranks send their shards by running through `weights`, even if the writer has failed.
            deque(weights, maxlen=0)
            for group in (self.groups.pipeline, self.groups.tensor, self.groups.weights):
                barrier(group)

    @classmethod
    def from_pretrained(
        cls,
        folder: ModelSource,
        groups: Groups | None = None,
        *,
        dtype: torch.dtype | None = None,
        lora_rank: int | None = None,
    ) -> "RetroModel":
        """Load a model folder, a run, a name on the Hub, or a Hugging Face folder or model object.

        A name may end with @ and a revision. The result is on the CPU and in evaluation mode. Each
        tensor is cast straight to any `dtype`. Without one, our own folders and objects keep their
        precision, and Hugging Face's files are widened to fp32.

        With a `lora_rank`, any stored updates are merged, and new ones of that rank are all of the
        base that learns.
        """
        stored = open_model(folder)
        if lora_rank is not None:
            stored = with_lora(stored, lora_rank, seed=0)
        with torch.device("meta"):
            model = cls(stored.config, groups)
        stored.load_into(model, dtype=dtype)
        model.tokenizer, model.recipe = stored.tokenizer, stored.recipe
        if lora_rank:
            freeze_base(model)
        return model.eval()


def _rows_worth_selecting(hidden: Tensor, targets: Tensor) -> Tensor | None:
    """Return which of the flattened `targets` count, or None if the head should run on all.

    Many are ignored in fine-tuning, as a prompt's, and in scoring, as a window's context.
    """
    if not (hidden.is_cpu and is_eager(hidden)):  # a GPU would have to wait to learn which
        return None
    is_counted = targets.flatten() != IGNORED
    return is_counted if 0 < is_counted.sum() < 0.75 * len(is_counted) else None
