"""How much wider a model is than the base model on which its settings were tuned.

The maximal update parametrization (muP; Yang et al., 2022, "Tensor Programs V") scales by these
ratios, so that the base model's best learning rate is the wider model's too:

- A matrix in a layer, whose fan-in has grown g times, starts sqrt(g) times smaller and learns g
  times slower. Embeddings, an untied head, and all vectors start and learn as in the base model.
- A readout, which sums over the width into a fixed number of scores, is divided by the growth.
- So are attention's scores, by the growth of a head.
"""

from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from retro.config.model import RetroConfig

# The base model's other sizes, in `_Base`'s order. Any that is null is inferred.
BASE_SIZES = (
    "mup_base_num_heads",
    "mup_base_head_size",
    "mup_base_ffn_hidden_size",
    "mup_base_encoder_hidden_size",
)


class Growth(NamedTuple):
    """A layer's sizes, each divided by the base model's. All are 1 without `mup_base_width`."""

    hidden: float = 1.0
    ffn: float = 1.0
    head: float = 1.0
    attention: float = 1.0  # of all heads together
    cross_states: float = 1.0  # of what its cross-attention reads, which is the other stack's


class _Base(NamedTuple):
    """The base model's sizes. One that is inferred need not be whole."""

    hidden_size: Fraction
    num_heads: Fraction
    head_size: Fraction
    ffn_size: Fraction
    encoder_size: Fraction

    @classmethod
    def of(cls, config: "RetroConfig", width: int) -> "_Base":
        """Infer the sizes that `config` does not give.

        A stated `head_size` is kept and the heads grow in number; otherwise they grow in size. The
        feed-forward grows with the model, and so does the encoder unless its width is stated.
        """
        share = Fraction(width, config.hidden_size)
        attention_size = config.num_heads * config.head_width * share
        head_size = Fraction(config.mup_base_head_size or config.head_size or 0)
        if not head_size:
            head_size = attention_size / (config.mup_base_num_heads or config.num_heads)
        return cls(
            Fraction(width),
            Fraction(config.mup_base_num_heads or attention_size / head_size),
            head_size,
            Fraction(config.mup_base_ffn_hidden_size or config.ffn_width * share),
            Fraction(config.mup_base_encoder_hidden_size or config.encoder_hidden_size or width),
        )


def decoder_growth(config: "RetroConfig") -> Growth:
    """Return the growth of the decoder's layers."""
    if config.mup_base_width is None:
        return Growth()
    base = _Base.of(config, config.mup_base_width)
    head = config.head_width / base.head_size
    return Growth(
        hidden=float(config.hidden_size / base.hidden_size),
        ffn=float(config.ffn_width / base.ffn_size),
        head=float(head),
        attention=float(head * config.num_heads / base.num_heads),
        cross_states=float(config.encoder_width / base.encoder_size),
    )


def encoder_growth(config: "RetroConfig", num_heads: int, head_size: int) -> Growth:
    """Return the growth of the encoder's layers, which have `num_heads` of `head_size`."""
    if config.mup_base_width is None:
        return Growth()
    base = _Base.of(config, config.mup_base_width)
    base_heads, base_head_size = config.encoder_num_heads or base.num_heads, base.head_size
    if config.encoder_num_heads or base.encoder_size != base.hidden_size:
        base_head_size = base.encoder_size / base_heads
    hidden = ffn = config.encoder_width / base.encoder_size
    decoder = config.hidden_size / base.hidden_size
    if config.encoder_ffn_hidden_size is None:  # it then has the proportions of the decoder's
        ffn = hidden * config.ffn_width / base.ffn_size / decoder
    return Growth(
        hidden=float(hidden),
        ffn=float(ffn),
        head=float(head_size / base_head_size),
        attention=float(num_heads * head_size / (base_heads * base_head_size)),
        cross_states=float(decoder),
    )


def describe_base(config: "RetroConfig") -> str:
    """Return the base model's other sizes as overrides, so that a user sees any that is wrong."""
    _, *sizes = _Base.of(config, config.mup_base_width or config.hidden_size)
    pairs = zip(BASE_SIZES, sizes, strict=True)
    return " ".join(f"model.{name}={float(size):g}" for name, size in pairs)


def attention_scale(head_size: int, growth: Growth, stated: float | None = None) -> float:
    """Return the base model's factor on attention's scores, divided by the growth of a head."""
    return (stated or (head_size / growth.head) ** -0.5) / growth.head
