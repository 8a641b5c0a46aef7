"""`RetroModel`: a decoder that reads encoded neighbours through chunked cross-attention."""

import dataclasses
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from retro.attention.context import Context, Neighbors
from retro.attention.local import LocalContext, LocalNeighbors
from retro.checkpoint.model_folder import ModelFolder, write_model_folder
from retro.config import IGNORED, RetroConfig
from retro.model.block import Stack, final_norm
from retro.model.copy_head import Candidates, CopyHead
from retro.model.cross_attention import ChunkedCrossAttention
from retro.model.encoder import Encoder
from retro.model.inputs import check_inputs
from retro.model.positions import Positions
from retro.model.weights import input_weight
from retro.ops import masks
from retro.ops.hardware import best_device, dtype_for
from retro.parallel.groups import Groups
from retro.parallel.head import TiedHead
from retro.parallel.layers import ShardedEmbedding
from retro.parallel.sharding import gather_state
from retro.storage import StrPath
from retro.tokenizer import Tokenizer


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
        table = input_weight(config, config.vocab_size, config.hidden_size)
        self.embedding = ShardedEmbedding(table, groups.tensor)
        self.positions = Positions(config)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = Stack(config, groups, partial(ChunkedCrossAttention, config, groups))
        self.norm = final_norm(config, config.hidden_size)
        self.head = TiedHead(self.embedding.vocabulary, config.output_bias)
        self.encoder = Encoder(config, groups) if config.retrieves else None
        self.copy_head = CopyHead(config) if config.retrieves and config.copy_head else None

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
        config = self.config
        check_inputs(config, input_ids, neighbor_ids, targets, document_ids)
        input_ids = input_ids.long()
        documents = self.documents_of(input_ids, document_ids)
        neighbors = None
        if neighbor_ids is not None and config.retrieves and neighbor_ids.numel():
            neighbors = LocalNeighbors(config, input_ids, documents, neighbor_ids.long())
        hidden = self.decode(input_ids, LocalContext(config, documents, neighbors))
        candidates = self.candidates(neighbors)
        logits = self.logits(hidden, candidates) if return_logits else None
        if targets is None:
            return RetroOutput(logits, None, None)
        counts = (targets != IGNORED) & (targets != config.pad_id) & (documents != masks.PADDING)
        losses = -self._log_likelihood(hidden, targets.long() * counts, candidates) * counts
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
        encode = partial(self._encode, context.neighbors) if context.neighbors else None
        return self.norm(self.layers(self._embed(input_ids, context.positions), context, encode))

    def candidates(self, neighbors: Neighbors | None) -> Candidates | None:
        return Candidates.of(neighbors) if neighbors and self.copy_head else None

    def logits(self, hidden: Tensor, candidates: Candidates | None) -> Tensor:
        """[b, n, hidden] -> [b, n, vocabulary], copying included."""
        logits = self.head.logits(hidden, self.embedding.weight)
        if candidates is None or self.copy_head is None:
            return logits
        return self.copy_head.logits(hidden, logits, candidates)

    def _embed(self, ids: Tensor, positions: Tensor | None = None) -> Tensor:
        words = self.embedding(ids * (ids != self.config.pad_id))
        return self.dropout(self.positions(words, positions))

    def _encode(self, neighbors: Neighbors, states: Tensor) -> Tensor | None:
        assert self.encoder is not None, "only a model that retrieves is given neighbours"
        chunk_states = neighbors.chunk_states(states)
        if not len(chunk_states):
            return None
        embedded = self._embed(neighbors.new_ids)
        return self.encoder(embedded, neighbors.new_real, chunk_states, neighbors.new_real_context)

    def _log_likelihood(
        self, hidden: Tensor, targets: Tensor, candidates: Candidates | None
    ) -> Tensor:
        log_probabilities = partial(self.head.log_probabilities, hidden, self.embedding.weight)
        if candidates is None or self.copy_head is None:
            return log_probabilities(targets[..., None]).squeeze(-1)
        wanted = torch.cat([targets[..., None], candidates.tokens], dim=-1)
        return self.copy_head.log_likelihood(hidden, log_probabilities(wanted), targets, candidates)

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    def save_pretrained(self, folder: StrPath) -> None:
        """Write the config, whole weights and any tokenizer. Every tensor rank must call this."""
        if self.groups.data.rank:
            return
        weights = gather_state(self, self.state_dict().items())
        if self.groups.tensor.rank == 0:
            write_model_folder(Path(folder), self.config, weights, self.tokenizer)

    @classmethod
    def from_pretrained(cls, folder: StrPath, groups: Groups | None = None) -> "RetroModel":
        """Load a model folder or a run, on the CPU and in evaluation mode."""
        return cls._from_folder(ModelFolder.open(Path(folder)), groups)

    @classmethod
    def _from_folder(cls, stored: ModelFolder, groups: Groups | None) -> "RetroModel":
        with torch.device("meta"):
            model = cls(stored.config, groups)
        stored.load_into(model)
        model.tokenizer = stored.tokenizer
        return model.eval()


def load_for_training(stored: ModelFolder, config: RetroConfig) -> RetroModel:
    """Load whole and in fp32, under a `config` that has the stored one's shapes."""
    return RetroModel._from_folder(dataclasses.replace(stored, config=config), Groups()).float()


def load_for_inference(folder: StrPath, precision: str | None = None) -> RetroModel:
    """Load onto the best device, in `precision` or else the fastest one there."""
    device = best_device()
    dtype = dtype_for(precision, device)
    return RetroModel.from_pretrained(folder).to(device, dtype)
