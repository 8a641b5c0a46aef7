"""NeMo's three kinds of call: ordinary, prefill and step."""

import enum

from retro.errors import require


class Call(enum.Enum):
    ORDINARY = enum.auto()
    PREFILL = enum.auto()
    STEP = enum.auto()

    @classmethod
    def of(cls, set_memory: bool, max_length: int | None) -> "Call":
        require(
            max_length is not None or not set_memory,
            "set_inference_key_value_memory needs inference_max_sequence_len; give both",
        )
        return cls.PREFILL if set_memory else cls.ORDINARY if max_length is None else cls.STEP


class Progress:
    """How far a module is through the sequences that it is decoding."""

    def __init__(self) -> None:
        self.rows = self.length = self.max_length = 0

    def length_after(self, call: Call, rows: int, tokens: int, max_length: int | None) -> int:
        """The sequences' length once this call has added its `tokens`. Nothing changes yet."""
        require(rows and tokens, f"the input has {rows} rows of {tokens} tokens; give at least one")
        if call is Call.STEP:
            require(self.length, "a step needs a prompt; start with set_inference_key_value_memory")
            require(
                (rows, tokens) == (self.rows, 1),
                f"a step has {rows} rows of {tokens} tokens; give {self.rows} rows of one",
            )
            tokens, max_length = self.length + 1, self.max_length
        require(
            max_length is None or tokens <= max_length,
            f"{tokens} tokens are over inference_max_sequence_len ({max_length}); start with more",
        )
        return tokens

    def record(self, call: Call, rows: int, length: int, max_length: int | None) -> None:
        if call is Call.PREFILL:
            self.rows, self.max_length = rows, max_length or length
        if call is not Call.ORDINARY:
            self.length = length
