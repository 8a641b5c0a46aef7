"""NeMo's neighbour encoder."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from retro.compat.nemo.basics import LayerType
from retro.compat.nemo.options import require_unused
from retro.compat.nemo.stack import StackView
from retro.compat.nemo.steps import Call
from retro.compat.nemo.view import require_shape
from retro.errors import require
from retro.model.encoder import Encoder
from retro.ops.chunks import to_chunks
from retro.pretrained.nemo import encoder_names


class MegatronRetrievalTransformerEncoderModule(StackView):
    """NeMo's encoder stack, on `Encoder`'s weights."""

    _LAYER_TYPES = (LayerType.encoder, LayerType.retrieval_encoder)

    encoder_output: Tensor  # while decoding, the decoder's states for the open chunk: [b, m, d]
    _encoded: Tensor | None  # and the neighbours of the chunks before it

    def _depth(self) -> dict[str, Any]:
        require(
            self.pre_process, "pre_process=False is not supported on the encoder; pass enc_input"
        )
        crossing = [n for n, kind in enumerate(self.layer_type) if kind is not LayerType.encoder]
        return {
            "encoder_num_layers": len(self.layer_type),
            "encoder_cross_attention_layers": crossing,
            "encoder_final_norm": self.post_process,
        }

    def _build(self, joins_gate: bool) -> tuple[nn.Module, dict[str, str]]:
        return Encoder(self.config, self.groups), encoder_names(self.config, joins_gate)

    def forward(
        self,
        enc_input: Tensor | None,
        enc_attn_mask: Tensor | None,
        context_attn_mask: Tensor | None = None,
        encoder_output: Tensor | None = None,
        layer_past: None = None,
        get_key_value: bool = False,
        set_inference_key_value_memory: bool = False,
        inference_max_sequence_len: int | None = None,
        neighbors: int | None = 2,
    ) -> Tensor | None:
        """Encode `enc_input` [b, k, r, l, d], whose real tokens are `enc_attn_mask` [b, k, r, l].

        `encoder_output` [b, n, d] are the decoder's states, real at `context_attn_mask` [b, n].
        Returns [b, k, r, l, d], or None without neighbours. A step takes one position's states,
        and the masks and neighbours of everything so far.
        """
        require_unused(layer_past=layer_past, get_key_value=get_key_value)
        states = require_shape("encoder_output", encoder_output, "b", "n", self.config.hidden_size)
        rows, tokens, width = states.shape
        size = self.chunk_size
        call = Call.of(set_inference_key_value_memory, inference_max_sequence_len)
        length = self.progress.length_after(call, rows, tokens, inference_max_sequence_len)
        is_token = require_shape("context_attn_mask", context_attn_mask, rows, length).bool()
        if enc_input is not None:
            require_shape("enc_input", enc_input, rows, length // size, "r", "l", width)
            require_shape("enc_attn_mask", enc_attn_mask, *enc_input.shape[:4])
            count = enc_input.shape[2]
            require(
                neighbors in (None, count), f"neighbors is {neighbors}; give enc_input's {count}"
            )

        if call is Call.STEP:
            encoded = self._step(enc_input, enc_attn_mask, states, is_token)
        else:
            encoded = self._encode(enc_input, enc_attn_mask, states, is_token)
        if call is Call.PREFILL:
            open_chunk = states.detach()[:, length - length % size :]
            self.encoder_output = F.pad(open_chunk, (0, 0, 0, size - length % size))
            self._encoded = None if encoded is None else encoded.detach()
        self.progress.record(call, rows, length, inference_max_sequence_len)
        return encoded

    def _encode(
        self, x: Tensor | None, mask: Tensor | None, states: Tensor, is_token: Tensor
    ) -> Tensor | None:
        if x is None or mask is None or not x.numel():
            return x
        chunks = (to_chunks(tensor, self.chunk_size) for tensor in (states, is_token))
        return self.native(x.flatten(0, 1), mask.flatten(0, 1).bool(), *chunks).view(x.shape)

    @torch.no_grad()
    def _step(
        self, x: Tensor | None, mask: Tensor | None, states: Tensor, is_token: Tensor
    ) -> Tensor | None:
        """Add one position's `states` to the open chunk. Encode its neighbours if it is full."""
        size, length = self.chunk_size, is_token.shape[1]
        self.encoder_output[:, (length - 1) % size] = states[:, 0]
        if length % size:
            require(
                x is None or not x.numel() or self._encoded is not None,
                "the latest chunk was completed without neighbours; give them in that step too",
            )
        elif x is None or mask is None:
            self._encoded = None
        else:
            new = self._encode(x[:, -1:], mask[:, -1:], self.encoder_output, is_token[:, -size:])
            assert new is not None
            # Zeros stand for chunks that were completed without neighbours; nothing reads them now.
            earlier = torch.zeros_like(x[:, :-1]) if self._encoded is None else self._encoded
            self._encoded = torch.cat([earlier, new], dim=1)
        return self._encoded
