"""The bodies of requests. A field that would have no effect is refused."""

import codecs
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    model_validator,
)

from retro.inference.sampling import SamplingParams
from retro.server.errors import ApiError

MAX_LOGPROBS = 20
MAX_PASSAGES = 100
_CHAT_TOKENS = 1024

# Clients send these although they ask for nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "annotations": [[]],
    "best_of": [1],
    "logit_bias": [{}],
    "response_format": [{"type": "text"}],
    "store": [False],
    "suffix": [""],
    "tool_calls": [[]],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
}
_EXPECTED = {
    "prompt": "text, a list of token ids, or a list of either",
    "contexts": "a list of passages, each text or a list of token ids",
    "content": "text, or a list of parts of type text",
}

_one_or_more = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_fail_fast = Field(fail_fast=True)  # or a long list would get an error for each entry
Ids = Annotated[list[StrictInt], _fail_fast]
Texts = Annotated[list[str | Ids], _fail_fast]
Prefixes = Annotated[
    list[Annotated[str, Field(max_length=1024)]], Field(max_length=64), _one_or_more
]
Stops = Annotated[list[Annotated[str, Field(max_length=256)]], Field(max_length=16), _one_or_more]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Top = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_empty_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: x for name, x in fields.items() if x not in [None, *_NEUTRAL.get(name, [])]}

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            return cls.model_validate_json(content.removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
        place = [str(part)[:100] for part in first["loc"]]
        if first["type"] == "extra_forbidden" and "content" not in place:
            raise ApiError(400, f"{'.'.join(place)} is not supported; leave it out", place[0])
        for number, name in enumerate(place, start=1):
            if name in _EXPECTED:
                field = ".".join(place[:number])
                raise ApiError(400, f"{field} must be {_EXPECTED[name]}", place[0])
        field = ".".join(place) or "the body, which must be a JSON object in UTF-8,"
        raise ApiError(400, f"{field} is not valid: {first['msg']}", place[0] if place else None)


class Search(Body):
    query: str = Field(validation_alias=AliasChoices("query", "text"))
    k: int = Field(5, ge=1, le=MAX_PASSAGES)
    document_prefixes: Prefixes | None = None


class StreamOptions(Body):
    include_usage: bool = False


class Generation(Body):
    model: str = ""  # any name means the one model that is served
    user: str = ""  # the caller's own label
    n: int = Field(1, ge=1)
    echo: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float = 1.0
    top_k: int = Field(0, ge=-1, lt=2**31)
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop: Stops = []
    ignore_eos: bool = False
    seed: int | None = None
    align: bool | None = None
    contexts: Annotated[Texts, _one_or_more] | None = None
    document_prefixes: Prefixes | None = None

    def _params(self, choice: int, **own: Any) -> SamplingParams:
        penalties = {"repetition_penalty", "presence_penalty", "frequency_penalty"}
        shared = self.model_dump(include={"temperature", "top_p", "stop", "ignore_eos", *penalties})
        seed = None if self.seed is None else (self.seed + choice) % 2**63
        return SamplingParams(top_k=max(self.top_k, 0), seed=seed, **shared, **own)


class Completions(Generation):
    prompt: Ids | str | Texts
    max_tokens: Count = 16
    logprobs: Top | None = None

    @property
    def prompts(self) -> list[Any]:
        is_several = isinstance(self.prompt, list) and any(
            not isinstance(x, int) for x in self.prompt[:1]
        )
        return list(self.prompt) if is_several else [self.prompt]

    def params(self, choice: int, room: int) -> SamplingParams:
        return self._params(
            choice,
            max_new_tokens=self.max_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=self.logprobs if self.echo else None,
        )


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[TextPart], _fail_fast]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        text = self.content
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": text if isinstance(text, str) else "\n".join(part.text for part in text),
            **({"name": self.name} if self.name else {}),
        }


class Chat(Generation):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Top = 0
    align: bool | None = True  # so that a short question retrieves

    def params(self, choice: int, room: int) -> SamplingParams:
        """`room` is what the cache leaves for new tokens."""
        limits = [x for x in (self.max_tokens, self.max_completion_tokens) if x is not None]
        return self._params(
            choice,
            max_new_tokens=min(limits, default=max(1, min(room, _CHAT_TOKENS))),
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
        )
