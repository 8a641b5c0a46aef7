"""What the user says of the tokens, which other projects' files leave out."""

from dataclasses import dataclass

from retro.config.database import MAX_VOCAB_SIZE
from retro.errors import require
from retro.tokenizer import Tokenizer


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer, or the vocabulary's size and special ids, as far as they were given."""

    tokenizer: Tokenizer | None = None
    size: int | None = None
    eos_id: int | None = None
    pad_id: int | None = None

    def __post_init__(self) -> None:
        for option, value, least in (
            ("`vocab_size`", self.size, 1),
            ("`eos_id`", self.eos_id, 0),
            ("`pad_id`", self.pad_id, -1),
        ):
            require(
                value is None or least <= value <= MAX_VOCAB_SIZE,
                f"{option} is {value}; it must be from {least} to {MAX_VOCAB_SIZE}",
            )
