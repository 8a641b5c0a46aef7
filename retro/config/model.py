"""The architecture of a model."""

import dataclasses
from typing import Literal

from retro.config.mup import BASE_SIZES, Growth, attention_scale, decoder_growth, encoder_growth
from retro.config.settings import Settings
from retro.errors import require

IGNORED = -100  # a target that does not count towards the loss
CONTINUATIONS = 16  # the different tokens that a look-up gives a suffix head
_ORIGINAL_DTYPES = ("bfloat16", "float16", "float32")
Activation = Literal["gelu", "gelu_tanh", "squared_relu", "geglu", "geglu_tanh", "reglu", "swiglu"]
# The only values that these options may have under match attention.
_UNDER_MATCH_ATTENTION = {
    "match_bias": False,
    "shifted_keys": False,
    "align_continuation": True,
    "cross_attention_bias_everywhere": False,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """What can differ between the layers of a model. `RetroConfig` holds what they all share."""

    index: int  # in its stack, which is the decoder or the encoder
    stack_depth: int
    hidden_size: int
    ffn_size: int
    num_heads: int
    kv_heads: int
    head_size: int
    rotary_size: int  # 0 if its self-attention has no rotary positions
    has_local_rotary: bool  # whether those have `local_rotary_base`
    window: int | None  # the sliding window of self-attention
    attention_scale: float
    attention_softcap: float | None
    key_offset: bool
    parallel_residual: bool
    cross_attention: str | None  # the name of its kind, or "encoder" in the encoder
    cross_attention_gate: bool
    lora_rank: int
    growth: Growth  # of its sizes, under `mup_base_width`

    @property
    def queries_per_key(self) -> int:
        return self.num_heads // self.kv_heads


@dataclasses.dataclass(frozen=True, kw_only=True)
class RetroConfig(Settings):
    """A model's architecture. The defaults are the published one.

    `docs/configuration.md` describes each field.
    """

    prefix = "model."

    # Text
    vocab_size: int = 8192
    pad_id: int = 0
    eos_id: int = 1
    bos_id: int | None = None
    stop_ids: tuple[int, ...] = ()
    eos_separates_documents: bool = True
    sequence_length: int = 2048  # in training, and so also in evaluation
    context_length: int | None = None  # the length that an imported model was made for

    # Decoder
    hidden_size: int = 256
    num_layers: int = 6
    num_heads: int = 4
    num_kv_heads: int | None = None
    head_size: int | None = None
    ffn_hidden_size: int | None = None
    norm: Literal["layernorm", "rmsnorm", "zero_centered_rmsnorm"] = "layernorm"
    norm_epsilon: float = 1e-5
    norm_placement: Literal["pre", "post", "normformer", "sandwich", "output"] = "pre"
    query_key_norm: Literal["none", "head", "projection"] = "none"
    ffn_norm_groups: int = 1
    parallel_residual: bool = False
    activation: Activation = "gelu"
    bias: bool = True
    query_key_value_bias: bool | None = None
    attention_output_bias: bool | None = None
    tied_head: bool = True
    output_bias: bool = False
    embedding_scale: float = 1.0
    attention_scale: float | None = None  # of queries, if not 1 / sqrt(head size)
    attention_softcap: float | None = None
    logit_softcap: float | None = None

    # Positions
    rotary_size: int | None = None
    rotary_base: float = 10000.0
    rotary_scaling: Literal["linear", "llama3", "yarn", "longrope"] = "linear"
    rotary_factor: float = 1.0
    rotary_slow_period: float | None = None
    rotary_fast_period: float | None = None
    rotary_amplitude: float = 1.0
    rotary_short_length: int | None = None  # under LongRoPE, a longer text has the long factors
    rotary_short_factors: tuple[float, ...] = ()
    rotary_long_factors: tuple[float, ...] = ()
    local_rotary_base: float | None = None  # of the layers with a window, which are then unscaled
    layers_without_rotary: tuple[int, ...] = ()
    learned_positions: int = 0
    positions_restart: bool = False
    attention_window: int | None = None
    layers_without_window: tuple[int, ...] = ()
    key_offset: bool = False  # the second half of each key is that of the token before

    # Retrieval. Without cross-attention layers and a suffix head, the model is a plain GPT.
    suffix_head: bool = False
    joint_gradient: bool = False  # whether the rest of the model learns to suit that head
    cross_attention_layers: tuple[int, ...] = (2, 5)
    cross_attention: str | None = None  # a name in model/cross_attention.py
    cross_attention_gate: bool = False
    chunk_size: int = 64
    num_neighbors: int = 2
    encoder_num_layers: int = 2
    encoder_cross_attention_layers: tuple[int, ...] | None = None
    encoder_hidden_size: int | None = None
    encoder_num_heads: int | None = None
    encoder_ffn_hidden_size: int | None = None
    encoder_final_norm: bool = True

    # Aids to copying
    match_attention: bool = False  # the same as cross_attention="match"
    match_bias: bool = False
    shifted_keys: bool = False
    copy_init: bool = False
    copy_head: bool = False
    neighbor_ranks: int = 0

    # Where NeMo departs from the paper
    align_continuation: bool = True
    cross_attention_bias_everywhere: bool = False

    # Training
    dropout: float = 0.0
    attention_dropout: float = 0.0
    init_std: float = 0.02
    activation_checkpointing: bool = False
    lora_rank: int = 0

    # The narrower model whose learning rate is to suit this one, as config/mup.py explains
    mup_base_width: int | None = None
    mup_base_num_heads: int | None = None
    mup_base_head_size: int | None = None
    mup_base_ffn_hidden_size: int | None = None
    mup_base_encoder_hidden_size: int | None = None

    # The checkpoint that the weights were imported from
    original_dtype: str | None = None  # no default precision is coarser
    original_family: str | None = None  # its `model_type`, which an export prefers
    original_name: str | None = None  # on the Hub, for the model card

    @property
    def retrieves(self) -> bool:
        """Whether the model reads a database in either way. If not, it is a plain GPT."""
        return self.reads_neighbors or self.suffix_head

    @property
    def reads_neighbors(self) -> bool:
        """Whether the model has cross-attention."""
        return bool(self.cross_attention_layers)

    @property
    def is_imported(self) -> bool:
        """Whether the model was pretrained elsewhere."""
        return self.context_length is not None or self.original_dtype is not None

    @property
    def cross_attention_kind(self) -> str:
        """The name of the decoder's cross-attention, whichever of the two keys has chosen it."""
        if self.cross_attention is not None:
            return self.cross_attention
        return "match" if self.match_attention else "chunked"

    @property
    def encodes_tokens_alone(self) -> bool:
        """Whether a neighbour's token has the same encoding wherever it stands."""
        varied = self.encoder_num_layers, self.learned_positions, self.neighbor_ranks, self.dropout
        return not any(varied)

    @property
    def is_gated(self) -> bool:
        """Whether the feed-forward has a gate."""
        return "glu" in self.activation

    @property
    def takes_retrofit(self) -> bool:
        """Whether cross-attention can be added in a way that at first changes no output."""
        return self.norm_placement not in ("post", "normformer")

    @property
    def max_length(self) -> int | None:
        """The longest input that the model accepts, or None if there is no limit."""
        return self.learned_positions or None

    @property
    def trained_length(self) -> int:
        """The longest text that the model has been trained on, here or before it was imported."""
        return max(self.sequence_length, self.context_length or 0)

    # The sizes that are in force, where a field may be None

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def head_width(self) -> int:
        return self.head_size or self.hidden_size // self.num_heads

    @property
    def rotary_width(self) -> int:
        if self.rotary_size is not None:
            return self.rotary_size
        return self.head_width // 4 * 2 if self.key_offset else self.head_width

    @property
    def ffn_width(self) -> int:
        return self.ffn_hidden_size or 4 * self.hidden_size

    @property
    def encoder_width(self) -> int:
        return self.encoder_hidden_size or self.hidden_size

    @property
    def growth(self) -> Growth:
        """The decoder's sizes, each divided by the base model's."""
        return decoder_growth(self)

    @property
    def readout_scale(self) -> float:
        """The factor on the logits, and on any other score that is a sum over the width."""
        return 1 / self.growth.hidden

    @property
    def _encoder_has_own_heads(self) -> bool:
        return self.encoder_width != self.hidden_size or self.encoder_num_heads is not None

    def layer(self, index: int) -> LayerSpec:
        """Describe one of the decoder's layers."""
        crosses = index in self.cross_attention_layers
        window = None if index in self.layers_without_window else self.attention_window
        growth = self.growth
        return LayerSpec(
            index=index,
            stack_depth=self.num_layers,
            hidden_size=self.hidden_size,
            ffn_size=self.ffn_width,
            num_heads=self.num_heads,
            kv_heads=self.kv_heads,
            head_size=self.head_width,
            rotary_size=0 if index in self.layers_without_rotary else self.rotary_width,
            has_local_rotary=bool(window and self.local_rotary_base),
            window=window,
            attention_scale=attention_scale(self.head_width, growth, self.attention_scale),
            attention_softcap=self.attention_softcap,
            key_offset=self.key_offset,
            parallel_residual=self.parallel_residual,
            cross_attention=self.cross_attention_kind if crosses else None,
            cross_attention_gate=crosses and self.cross_attention_gate,
            lora_rank=self.lora_rank,
            growth=growth,
        )

    def encoder_layer(self, index: int) -> LayerSpec:
        """Describe one of the encoder's layers."""
        heads = self.encoder_num_heads or self.num_heads
        kv_heads = self.kv_heads if heads == self.num_heads else heads
        head_size = self.head_width
        if self._encoder_has_own_heads:
            head_size = self.encoder_width // heads
        rotary_size = head_size
        if self.rotary_size is not None:
            rotary_size = min(self.rotary_size, head_size)
        scaled_ffn = max(1, self.ffn_width * self.encoder_width // self.hidden_size)
        cross_layers = self.encoder_cross_attention_layers
        if cross_layers is None:
            cross_layers = (0,)
        growth = encoder_growth(self, heads, head_size)
        return LayerSpec(
            index=index,
            stack_depth=self.encoder_num_layers,
            hidden_size=self.encoder_width,
            ffn_size=self.encoder_ffn_hidden_size or scaled_ffn,
            num_heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            rotary_size=rotary_size,
            has_local_rotary=False,
            window=None,
            attention_scale=attention_scale(head_size, growth),
            attention_softcap=None,
            key_offset=False,
            parallel_residual=False,
            cross_attention="encoder" if index in cross_layers else None,
            cross_attention_gate=False,
            lora_rank=0,
            growth=growth,
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        may_be_zero = ("encoder_num_layers", "rotary_size", "learned_positions")
        sizes = (name for name in vars(self) if name.endswith(("size", "heads", "groups")))
        self._check_at_least(1, *(name for name in sizes if name not in may_be_zero))
        self._check_at_least(1, "num_layers", "num_neighbors", "sequence_length", "rotary_base")
        self._check_at_least(1, "attention_window", "context_length", "local_rotary_base")
        self._check_at_least(1, "mup_base_width")
        for name in BASE_SIZES:
            is_used = self.mup_base_width or getattr(self, name) is None
            self._check(name, is_used, "left out without model.mup_base_width")
        self._check_at_least(0, *may_be_zero, "bos_id", "neighbor_ranks", "lora_rank")
        self._check("bos_id", (self.bos_id or 0) < self.vocab_size, "below model.vocab_size")
        self._check_fraction("dropout", "attention_dropout")
        self._check_positive("norm_epsilon", "init_std", "rotary_factor", "rotary_amplitude")
        self._check_positive("embedding_scale", "attention_scale")
        self._check_positive("attention_softcap", "logit_softcap")
        narrowest = f"at most model.hidden_size ({self.hidden_size})"
        self._check("lora_rank", self.lora_rank <= self.hidden_size, narrowest)
        self._check("pad_id", self.pad_id != self.eos_id, "different from model.eos_id")
        is_known = self.original_dtype in (None, *_ORIGINAL_DTYPES)
        self._check("original_dtype", is_known, f"one of {', '.join(_ORIGINAL_DTYPES)}, or null")
        self._check_heads()
        self._check_ffn_norm()
        is_sound = self.norm_placement == "pre" or not self.parallel_residual
        self._check("parallel_residual", is_sound, "false unless model.norm_placement is pre")
        is_sound = self.takes_retrofit or not self.cross_attention_gate
        self._check("cross_attention_gate", is_sound, f"false under {self.norm_placement} norms")
        self._check_match_attention()
        self._check_rotary_scaling()
        self._check_long_rope()
        self._check_lengths()
        for name in ("local_rotary_base", "layers_without_window"):
            is_used = self.attention_window or not getattr(self, name)
            self._check(name, is_used, "left out without model.attention_window")
        for name in ("cross_attention_layers", "layers_without_rotary", "layers_without_window"):
            self._check_layers(name, "num_layers")
        self._check_layers("encoder_cross_attention_layers", "encoder_num_layers")

    def _check_heads(self) -> None:
        expected = f"a divisor of model.num_heads ({self.num_heads})"
        self._check("num_kv_heads", self.num_heads % self.kv_heads == 0, expected)
        if self.head_size is None:
            self._check_divides("hidden_size", self.hidden_size, "num_heads", self.num_heads)
        if self._encoder_has_own_heads:
            heads = self.encoder_num_heads or self.num_heads
            self._check_divides("encoder_hidden_size", self.encoder_width, "its heads", heads)
        name = "head_size" if self.rotary_size is None else "rotary_size"
        self._check(name, self.rotary_width % 2 == 0, "even, as rotary positions turn pairs")
        is_halved = not self.key_offset or self.head_width % 2 == 0
        self._check("head_size", is_halved, "even under model.key_offset")
        expected = f"at most the head size ({self.head_width})"
        self._check("rotary_size", self.rotary_width <= self.head_width, expected)

    def _check_ffn_norm(self) -> None:
        groups, has_norm = self.ffn_norm_groups, self.norm_placement == "normformer"
        self._check("ffn_norm_groups", has_norm or groups == 1, "1 without normformer")
        widths = [self.ffn_width]
        if self.reads_neighbors and self.encoder_num_layers:
            widths.append(self.encoder_layer(0).ffn_size)
        for width in widths:
            expected = f"a divisor of the feed-forward's width ({width})"
            self._check("ffn_norm_groups", width % groups == 0, expected)

    def _check_match_attention(self) -> None:
        """Refuse what match attention would ignore: options for keys, and NeMo's oddities."""
        require(
            not self.match_attention or self.cross_attention_kind == "match",
            f"model.cross_attention is {self.cross_attention!r}, but model.match_attention, which "
            "the tiny preset turns on, chooses 'match'; set model.match_attention=false",
        )
        changes = [
            f"model.{name}={str(usual).lower()}"
            for name, usual in _UNDER_MATCH_ATTENTION.items()
            if getattr(self, name) != usual
        ]
        if self.match_attention:
            require(
                not changes,
                "model.match_attention, which the tiny preset turns on, has no keys; set "
                f"{' '.join(changes)}, or model.match_attention=false",
            )
        elif self.cross_attention == "match":
            require(
                not changes, f"model.cross_attention=match has no keys; set {' '.join(changes)}"
            )

    def _check_rotary_scaling(self) -> None:
        slow, fast = self.rotary_slow_period, self.rotary_fast_period
        if self.rotary_scaling in ("linear", "longrope"):
            expected = f"null under {self.rotary_scaling} rotary_scaling"
            for name in ("rotary_slow_period", "rotary_fast_period"):
                self._check(name, getattr(self, name) is None, expected)
        else:
            self._check("rotary_fast_period", (fast or 0) > 0, "above 0")
            self._check("rotary_slow_period", (slow or 0) > (fast or 0), "above the fast period")
            self._check("rotary_base", self.rotary_base > 1, "above 1 to be scaled")

    def _check_long_rope(self) -> None:
        lists, pairs = ("rotary_short_factors", "rotary_long_factors"), self.rotary_width // 2
        if self.rotary_scaling != "longrope":
            for name in ("rotary_short_length", *lists):
                self._check(name, not getattr(self, name), "left out without longrope")
            return
        self._check("rotary_factor", self.rotary_factor == 1, "1 under longrope")
        self._check("rotary_short_length", (self.rotary_short_length or 0) > 0, "above 0")
        for name in lists:
            factors = getattr(self, name)
            is_sound = len(factors) == pairs and all(factor > 0 for factor in factors)
            self._check(name, is_sound, f"{pairs} numbers above 0, one for each rotary pair")

    def _check_lengths(self) -> None:
        limit = self.learned_positions
        if not limit:
            return
        require(
            self.sequence_length <= limit,
            f"the sequence length is {self.sequence_length}; it must be at most the model's "
            f"{limit} learned_positions",
        )
        fits = not self.reads_neighbors or 2 * self.chunk_size <= limit
        self._check("chunk_size", fits, f"at most half of model.learned_positions ({limit})")

    def _check_divides(self, name: str, width: int, heads_name: str, heads: int) -> None:
        self._check(name, width % (2 * heads) == 0, f"a multiple of twice {heads_name} ({heads})")

    def _check_layers(self, name: str, depth_name: str) -> None:
        layers, depth = getattr(self, name) or (), getattr(self, depth_name)
        self._check(
            name,
            len(set(layers)) == len(layers) and all(0 <= layer < depth for layer in layers),
            f"distinct 0-based layers below model.{depth_name} ({depth})",
        )
