"""NeMo's decoder: a whole one, or the part before or after the encoder runs."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from retro.attention.context import AttentionContext
from retro.attention.local import LocalChunkLayout, LocalContext
from retro.attention.paged import PagedCache
from retro.compat.nemo.basics import LayerType
from retro.compat.nemo.options import require_unused
from retro.compat.nemo.stack import StackView
from retro.compat.nemo.steps import Call, PrefillContext, step_context
from retro.compat.nemo.view import require_shape
from retro.errors import require
from retro.model.encoder import neighbor_states
from retro.model.inputs import build_neighbors
from retro.model.norms import final_norm
from retro.model.transformer import TransformerLayer, TransformerStack
from retro.ops.attention import AttentionMetadata
from retro.ops.masks import document_mask, number_documents
from retro.pretrained.nemo import block_names, prefixed

Pair = tuple[Tensor, Tensor]  # the residual stream and the next sublayer's input, each [n, b, d]
EodPositions = tuple[Tensor, ...]  # the rows and the positions of end-of-text tokens

_FIRST_HALF, _SECOND_HALF = LayerType.decoder_pre_mlp, LayerType.retrieval_decoder_after_self_attn
_HALVES: dict[LayerType, Literal["first", "second"]] = {
    _FIRST_HALF: "first",
    _SECOND_HALF: "second",
}
_CROSSING = (LayerType.retrieval_decoder, _SECOND_HALF)


class MegatronRetrievalTransformerDecoderModule(StackView):
    """NeMo's decoder stack. Its first or last layer may be half of one, cut for the encoder."""

    _LAYER_TYPES = (LayerType.encoder, _FIRST_HALF, *_CROSSING)

    _input_tensor: Tensor | Pair | None = None
    _cache: PagedCache  # while decoding, with one block for each row
    _ends: Tensor  # and where documents have ended so far: [b, length]

    def _depth(self) -> dict[str, Any]:
        kinds = self.layer_type
        complete = kinds if self.post_process else kinds[:-1]
        require(
            _SECOND_HALF not in kinds[1:] and _FIRST_HALF not in complete,
            f"in layer_type, {_SECOND_HALF.name} must be first, and {_FIRST_HALF.name} last with "
            "post_process=False",
        )
        crossing = [layer for layer, kind in enumerate(kinds) if kind in _CROSSING]
        return {"num_layers": len(kinds), "cross_attention_layers": crossing}

    def _build(self, joins_gate: bool) -> tuple[nn.Module, dict[str, str]]:
        config, groups = self.config, self.groups
        layers = TransformerStack(config, map(config.layer, range(config.num_layers)), groups)
        norm = final_norm(config, config.hidden_size, self.post_process)
        names: dict[str, str] = {}
        for layer, kind in enumerate(self.layer_type):
            layer_names = block_names(
                config,
                "chunked" if kind in _CROSSING else None,
                joins_gate,
                _HALVES.get(kind),
            )
            names |= prefixed(f"model.layers.{layer}", f"layers.{layer}", layer_names)
        if not isinstance(norm, nn.Identity):
            names["model.final_layernorm"] = "norm"
        return nn.ModuleDict({"layers": layers, "norm": norm}), names

    def set_input_tensor(self, input_tensor: Tensor | Pair | None) -> None:
        """Give the input that replaces `dec_input` if `pre_process=False`. It is sequence first."""
        self._input_tensor = input_tensor

    def _calculate_dec_att_mask(
        self, dec_attn_mask: Tensor, eod_positions: EodPositions | None
    ) -> Tensor:
        """Return the mask [b, 1, n, n] that self-attention obeys, true where forbidden."""
        is_token = dec_attn_mask.bool()
        return ~document_mask(number_documents(_flags(is_token, eod_positions), is_token))[:, None]

    def forward(
        self,
        dec_input: Tensor | Pair,
        dec_attn_mask: Tensor,
        retrieved_attn_mask: Tensor | None = None,
        retrieved_emb: Tensor | None = None,
        layer_past: None = None,
        get_key_value: bool = False,
        eod_positions: EodPositions | None = None,
        set_inference_key_value_memory: bool = False,
        inference_max_sequence_len: int | None = None,
    ) -> Tensor | Pair:
        """Decode `dec_input` [b, n, d], whose real tokens are `dec_attn_mask` [b, n].

        `retrieved_emb` [b, k, r, l, d] are encoded neighbours, real at `retrieved_attn_mask`.
        Returns [n, b, d], or a pair if the last layer is a first half. A step takes one position,
        and the masks and neighbours of everything so far; `eod_positions` index that whole mask.
        """
        require_unused(layer_past=layer_past, get_key_value=get_key_value)
        x, y = self._inputs(dec_input)
        rows, tokens, width = x.shape
        call = Call.of(set_inference_key_value_memory, inference_max_sequence_len)
        length = self.progress.length_after(call, rows, tokens, inference_max_sequence_len)
        is_token = require_shape("dec_attn_mask", dec_attn_mask, rows, length).bool()
        ids = encoded = None
        if retrieved_emb is not None:
            chunks = length // self.chunk_size
            require_shape("retrieved_emb", retrieved_emb, rows, chunks, "r", "l", width)
            mask = require_shape(
                "retrieved_attn_mask", retrieved_attn_mask, *retrieved_emb.shape[:4]
            )
            if retrieved_emb.numel():
                ids = mask.bool().long()
                encoded = retrieved_emb[:, -1] if call is Call.STEP else retrieved_emb.flatten(0, 1)

        ends = _flags(is_token, eod_positions)
        if call is Call.PREFILL:
            self._cache = PagedCache(
                self.config,
                self.groups.tensor,
                like=x,
                blocks=rows,
                block_size=inference_max_sequence_len or length,
                batch_slots=0,
                neighbor_shapes={},
            )
        elif call is Call.STEP:
            ends[:, :-1] |= self._ends
        # The cache holds no graph, so a step's gradients would be wrong.
        with torch.set_grad_enabled(torch.is_grad_enabled() and call is not Call.STEP):
            output = self._decode(x, y, self._context(call, is_token, ends, ids), encoded)
        if call is not Call.ORDINARY:
            self._ends = ends
        self.progress.record(call, rows, length, inference_max_sequence_len)
        return output

    def _inputs(self, dec_input: Tensor | Pair) -> Pair:
        """Return the residual stream and the first sublayer's input, both batch first."""
        given = dec_input
        if not self.pre_process and self._input_tensor is not None:
            given = self._input_tensor
            if not isinstance(given, tuple):
                given = given.transpose(0, 1)
        require(
            isinstance(given, tuple) == (self.layer_type[0] is _SECOND_HALF),
            f"dec_input must be a pair if, and only if, the first layer is {_SECOND_HALF.name}",
        )
        if isinstance(given, tuple):
            x, y = (z.transpose(0, 1) for z in given)
        else:
            x = y = given
        return require_shape("dec_input", x, "b", "n", self.config.hidden_size), y

    def _context(
        self, call: Call, is_token: Tensor, ends: Tensor, ids: Tensor | None
    ) -> AttentionContext:
        """Build the call's context. Only masks are known, so the id 1 stands for any token."""
        config, tokens = self.config, is_token.long()
        documents = number_documents(ends, is_token)
        if call is Call.STEP:
            return step_context(config, self._cache, tokens, documents, ids)
        metadata = AttentionMetadata.of(documents, is_token.device)
        context: AttentionContext
        if call is Call.PREFILL:
            context = PrefillContext(config, metadata, self._cache)
        else:
            context = LocalContext(config, metadata, self.training)
        if ids is not None:
            layout = LocalChunkLayout(config.chunk_size, tokens, documents)
            context.neighbors = build_neighbors(config, layout, ids)
        return context

    def _decode(
        self, x: Tensor, y: Tensor, context: AttentionContext, encoded: Tensor | None
    ) -> Tensor | Pair:
        """Run the layers. Returns their output sequence first."""
        layers, norm = self.native.values()
        cross_states = None
        if context.neighbors is not None and encoded is not None:
            cross_states = neighbor_states(self.config, context.neighbors.new_ids, encoded)
        for kind, layer in zip(self.layer_type, layers, strict=True):
            if kind is not _SECOND_HALF:
                x, y = layers.run(TransformerLayer.run_self_attention, layer, x, context)
            if kind is _FIRST_HALF:
                return x.transpose(0, 1), y.transpose(0, 1)
            x = layers.run(
                TransformerLayer.run_after_self_attention, layer, x, y, context, cross_states
            )
        return norm(x).transpose(0, 1).contiguous()


def _flags(like: Tensor, positions: EodPositions | None) -> Tensor:
    """Return flags in the shape of `like` that are true at `positions`."""
    flags = torch.zeros_like(like)
    if positions is not None:
        flags[tuple(positions)] = True
    return flags
