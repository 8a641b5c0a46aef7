"""NeMo's full model: embeddings, the decoder's first part, the encoder, the rest, and the head."""

from typing import Any

import torch
from torch import Tensor, nn

from retro.compat.nemo.basics import LayerType, init_method_normal, scaled_init_method_normal
from retro.compat.nemo.decoder import MegatronRetrievalTransformerDecoderModule as Decoder
from retro.compat.nemo.encoder import MegatronRetrievalTransformerEncoderModule as Encoder
from retro.compat.nemo.options import (
    LAYER,
    RECOMPUTING,
    honoured,
    require_defaults,
    require_unused,
    takes_config,
)
from retro.compat.nemo.steps import Call
from retro.compat.nemo.view import View, require_shape
from retro.config import IGNORED, RetroConfig
from retro.errors import require
from retro.model.inputs import check_ids, check_length
from retro.model.layers import Positions
from retro.model.weights import embedding_weight
from retro.parallel.groups import Groups
from retro.parallel.head import Head
from retro.parallel.layers import ShardedEmbedding
from retro.pretrained.nemo import NemoOptions, first_cross_attention_layer

_MODEL = (
    *("enc_num_layers", "dec_num_layers", "enc_cross_attention", "dec_cross_attention"),
    *("add_position_embedding", "megatron_lm_compatible", "bias_gelu_fusion", "init_method_std"),
)


class _Embedding(nn.Module):
    """Token and position embeddings, under NeMo's names."""

    def __init__(self, config: RetroConfig, groups: Groups) -> None:
        super().__init__()
        self.config = config
        table = embedding_weight(config, config.vocab_size)
        self.word_embeddings = ShardedEmbedding(table, groups)
        self.position_embeddings = Positions(config)
        self.embedding_dropout = nn.Dropout(config.dropout)

    def forward(self, input_ids: Tensor, position_ids: Tensor | None = None) -> Tensor:
        """Turn `input_ids` [..., n] into states [..., n, d]."""
        check_ids("input_ids or retrieved_ids", input_ids, self.config.vocab_size)
        if position_ids is None:
            check_length(self.config, "a sequence", input_ids.shape[-1])
        elif self.config.learned_positions:
            check_length(self.config, "by position_ids, a sequence", int(position_ids.max()) + 1)
        embedded = self.word_embeddings(input_ids)
        return self.embedding_dropout(self.position_embeddings(embedded, position_ids))


class MegatronRetrievalTokenLevelEncoderDecoderModule(View):
    """NeMo's whole RETRO.

    With `parallel_output=True`, a tensor rank returns only its share of the logits.
    """

    pre_process = post_process = add_encoder = add_decoder = True

    @takes_config
    def __init__(
        self,
        vocab_size: int,
        hidden_size: int,
        max_position_embeddings: int | None,
        num_attention_heads: int,
        ffn_hidden_size: int,
        *,
        tokenizer: Any = None,
        parallel_output: bool = False,
        pre_process: bool = True,
        post_process: bool = True,
        **options: Any,
    ) -> None:
        super().__init__()
        ends = {"pre_process": pre_process, "post_process": post_process}
        require_defaults(ends, pre_process=True, post_process=True)
        require(hasattr(tokenizer, "eos_id"), "tokenizer is missing; give an object with an eos_id")
        options = honoured(options, [*LAYER, *RECOMPUTING, *_MODEL])
        sizes: dict[str, Any] = {
            "hidden_size": hidden_size,
            "ffn_hidden_size": ffn_hidden_size,
            "num_attention_heads": num_attention_heads,
        }
        nemo = NemoOptions(
            max_position_embeddings=max_position_embeddings,
            **sizes,
            **{name: value for name, value in options.items() if name not in RECOMPUTING},
        )
        self.config = config = nemo.native(vocab_size=vocab_size)
        self.tokenizer, self.eod_id = tokenizer, tokenizer.eos_id
        self.parallel_output = parallel_output
        shared: dict[str, Any] = {
            "init_method": init_method_normal(config.init_std),
            "output_layer_init_method": scaled_init_method_normal(
                config.init_std, config.num_layers
            ),
            "bias_activation_fusion": nemo.bias_gelu_fusion,
            "turn_off_rop": nemo.megatron_lm_compatible,
            **sizes,
            **{name: value for name, value in options.items() if name not in _MODEL},
        }

        def stack(kind: Any, layers: list[LayerType], **others: bool) -> Any:
            return kind(num_layers=len(layers), layer_type=layers, **others, **shared)

        before, after = _decoder_layers(config)
        self.encoder_embedding = _Embedding(config, self.groups)
        self.encoder = stack(
            Encoder, _encoder_layers(config), post_process=config.encoder_final_norm
        )
        self.pre_decoder = stack(Decoder, before, post_process=False)
        self.post_decoder = stack(Decoder, after, pre_process=False)
        self.tokens_head = Head(self.encoder_embedding.word_embeddings.vocabulary, bias=True)

    def word_embeddings_weight(self) -> Tensor:
        return self.encoder_embedding.word_embeddings.weight

    def forward(
        self,
        input_ids: Tensor | None,
        input_attn_mask: Tensor,
        retrieved_ids: Tensor | None,
        retrieved_attn_mask: Tensor | None,
        token_type_ids: None = None,
        labels: Tensor | None = None,
        input_emb: Tensor | None = None,
        set_inference_key_value_memory: bool = False,
        inference_max_sequence_len: int | None = None,
        neighbors: int | None = None,
        position_ids: Tensor | None = None,
    ) -> Tensor:
        """Return the logits [b, n, V] of `input_ids` [b, n], or with `labels` the losses [b, n].

        `retrieved_ids` are [b, k, r, l], and both masks are false at padding. `input_emb` [b, n, d]
        replaces the embedded input. A step takes one token, and the masks and neighbours of
        everything so far.
        """
        require_unused(token_type_ids=token_type_ids)
        call = Call.of(set_inference_key_value_memory, inference_max_sequence_len)
        if input_emb is None:
            rows, tokens = require_shape("input_ids", input_ids, "b", "n").shape
        else:
            rows, tokens, _ = require_shape("input_emb", input_emb, "b", "n", "d").shape
        length = self.pre_decoder.progress.length_after(
            call, rows, tokens, inference_max_sequence_len
        )
        is_token = require_shape("input_attn_mask", input_attn_mask, rows, length).bool()
        start = length - tokens
        if input_emb is None:
            assert input_ids is not None
            positions = self._positions(position_ids, is_token, start)
            input_emb = self.encoder_embedding(input_ids * is_token[:, start:], positions)
        retrieved = None
        if retrieved_ids is not None:
            require_shape(
                "retrieved_ids", retrieved_ids, rows, length // self.config.chunk_size, "r", "l"
            )
            mask = require_shape("retrieved_attn_mask", retrieved_attn_mask, *retrieved_ids.shape)
            count = mask.shape[2]
            require(
                neighbors in (None, count), f"neighbors is {neighbors}; give retrieved_ids' {count}"
            )
            retrieved = self.encoder_embedding(retrieved_ids * mask.bool())

        ends = self._ends(input_ids, start)
        decoding = {
            "set_inference_key_value_memory": set_inference_key_value_memory,
            "inference_max_sequence_len": inference_max_sequence_len,
        }
        pair = self.pre_decoder(input_emb, is_token, eod_positions=ends, **decoding)
        encoded = self.encoder(
            retrieved,
            retrieved_attn_mask,
            is_token,
            pair[1].transpose(0, 1),
            neighbors=None,
            **decoding,
        )
        if retrieved is None:
            encoded = None
        self.post_decoder.set_input_tensor(None)  # one that a caller left would replace the pair
        hidden = self.post_decoder(
            pair, is_token, retrieved_attn_mask, encoded, eod_positions=ends, **decoding
        )
        return self._output(hidden.transpose(0, 1), labels, is_token[:, start:])

    def _positions(self, given: Tensor | None, is_token: Tensor, start: int) -> Tensor:
        """Return the positions from `start` on. A step may be `given` those of all its tokens."""
        rows, length = is_token.shape
        if given is None or not self.config.learned_positions:
            return torch.arange(start, length, device=is_token.device)
        if given.shape[-1] == length:
            given = given[..., start:]
        given = torch.atleast_2d(given)
        require_shape("position_ids", given, 1 if len(given) == 1 else rows, length - start)
        require(given.min() >= 0, "position_ids has negative entries; count from 0")
        return given

    def _ends(self, input_ids: Tensor | None, start: int) -> tuple[Tensor, Tensor] | None:
        """Return the rows and positions of the end-of-text tokens, if those separate documents."""
        if input_ids is None or self.eod_id is None or not self.config.eos_separates_documents:
            return None
        rows, positions = torch.where(input_ids == self.eod_id)
        return rows, positions + start

    def _output(self, hidden: Tensor, labels: Tensor | None, is_token: Tensor) -> Tensor:
        head, table = self.tokens_head, self.word_embeddings_weight()
        if labels is None:
            if self.parallel_output:
                return head(hidden, table)
            return head.logits(hidden, table)
        is_counted = is_token & (require_shape("labels", labels, *is_token.shape) != IGNORED)
        targets = labels.long() * is_counted
        check_ids("labels", targets, self.config.vocab_size)
        return -head.log_probabilities(hidden, table, targets[..., None]).squeeze(-1) * is_counted


def _encoder_layers(config: RetroConfig) -> list[LayerType]:
    crossing = config.encoder_cross_attention_layers or ()
    return [
        LayerType.retrieval_encoder if layer in crossing else LayerType.encoder
        for layer in range(config.encoder_num_layers)
    ]


def _decoder_layers(config: RetroConfig) -> tuple[list[LayerType], list[LayerType]]:
    """Return the layers before the encoder runs, and after. Each side has half of one layer."""
    cut = first_cross_attention_layer(config)
    layers = [
        LayerType.retrieval_decoder if layer in config.cross_attention_layers else LayerType.encoder
        for layer in range(config.num_layers)
    ]
    return (
        [*layers[:cut], LayerType.decoder_pre_mlp],
        [LayerType.retrieval_decoder_after_self_attn, *layers[cut + 1 :]],
    )
