"""Chunked cross-attention on its own, with an explicit mask and tables of angles."""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from retro.attention.context import CrossStates
from retro.compat.nemo.basics import InitMethod
from retro.compat.nemo.options import ATTENTION, honoured, require_unused, takes_config
from retro.compat.nemo.steps import Call, Progress
from retro.compat.nemo.view import View, require_shape
from retro.model.cross_attention import ChunkedCrossAttention
from retro.ops.backends import backend_for
from retro.ops.chunks import from_windows, to_windows
from retro.ops.rotary import rotation_by
from retro.pretrained.nemo import NemoOptions, cross_attention_names


class ParallelChunkedCrossAttention(View):
    """NeMo's chunked cross-attention layer, on `ChunkedCrossAttention`'s weights."""

    @takes_config
    def __init__(
        self,
        init_method: InitMethod,
        output_layer_init_method: InitMethod,
        layer_number: int,
        num_attention_heads: int,
        hidden_size: int,
        **options: Any,
    ) -> None:
        super().__init__()
        config = NemoOptions(
            hidden_size=hidden_size,
            num_attention_heads=num_attention_heads,
            bias_gelu_fusion=False,
            bias_dropout_add_fusion=False,
            **honoured(options, ATTENTION),
        ).native(rotary_size=0)  # the caller brings the angles
        with torch.device("meta"):
            native = ChunkedCrossAttention(config, config.layer(layer_number), self.groups)
        self.show(native, cross_attention_names("cross_attention", ""))
        self.initialize(init_method, output_layer_init_method)
        self.chunk_size = config.chunk_size
        self.progress = Progress()

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None,
        encoder_output: Tensor | None = None,
        set_inference_key_value_memory: bool = False,
        inference_max_sequence_len: int | None = None,
        rotary_pos_emb: tuple[Tensor, Tensor] | None = None,
        checkpoint_core_attention: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Read `encoder_output` [k, r, l, b, d] from `hidden_states` [n, b, d].

        `attention_mask` [b * k, 1, m, r * l] is true where forbidden. `rotary_pos_emb` holds the
        angles of the queries, in 2m - 1 rows of which the last m are used, and of the l keys.
        Returns [n, b, d] without the output bias, and that bias [d].
        """
        require_unused(checkpoint_core_attention=checkpoint_core_attention)
        x = require_shape("hidden_states", hidden_states, "n", "b", "d").transpose(0, 1)
        call = Call.of(set_inference_key_value_memory, inference_max_sequence_len)
        length = self.progress.length_after(call, len(x), x.shape[1], inference_max_sequence_len)
        if encoder_output is None or length < self.chunk_size:
            read = torch.zeros_like(x)
        else:
            read = self._read(x, length, call, attention_mask, encoder_output, rotary_pos_emb)
        self.progress.record(call, len(x), length, inference_max_sequence_len)
        return read.transpose(0, 1).contiguous(), self.native.output.bias

    def _read(
        self,
        x: Tensor,
        length: int,
        call: Call,
        forbidden: Tensor | None,
        encoded: Tensor,
        angles: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        """Return what `x` [b, n, d] reads, without the output bias. The sequences have `length`."""
        native, rows, size = self.native, len(x), self.chunk_size
        chunks, offset = divmod(length, size)
        require_shape("encoder_output", encoded, chunks, "r", "l", rows, x.shape[2])
        count, tokens = encoded.shape[1:3]
        shape = (rows * chunks, 1, size, count * tokens)
        if forbidden is None:
            forbidden = x.new_zeros(shape, dtype=torch.bool)
        allowed = ~require_shape("attention_mask", forbidden, *shape).bool()
        if not angles:  # with no channels, nothing turns
            angles = x.new_zeros(2 * size - 1, 1, 1, 0), x.new_zeros(tokens, 1, 1, 0)
        query_angles, key_angles = angles
        require_shape("the queries' rotary_pos_emb", query_angles, 2 * size - 1, 1, 1, "width")
        require_shape("the keys' rotary_pos_emb", key_angles, tokens, 1, 1, "width")

        if call is Call.STEP:  # which is one position of the last window
            windows, first, offsets = x, chunks - 1, slice(offset, offset + 1)
        else:
            windows, first, offsets = to_windows(x, size), 0, slice(None)
        encoded = rearrange(encoded[first:], "k r l b d -> (b k) r l d")
        is_token = torch.ones_like(encoded[..., 0], dtype=torch.bool)
        query = native.query(windows)
        backend = backend_for(query)
        query = query.unflatten(-1, (-1, native.head_size))
        query = backend.rotate(query, rotation_by(query_angles[size - 1 :, 0][offsets]))
        key, value = native.project(CrossStates(encoded, is_token, rotation_by(key_angles[:, 0])))
        mask = allowed.unflatten(0, (rows, chunks))[:, first:, 0, offsets].flatten(0, 1)
        attended = native.run_attention(backend.masked_attention, query, key, value, mask, None)
        read = native.output.without_bias(attended.flatten(2))
        if call is Call.STEP:
            return read
        return from_windows(read, length)
