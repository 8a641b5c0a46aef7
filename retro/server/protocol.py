"""The bodies of requests. A demand that the server cannot meet is refused."""

import codecs
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    model_validator,
)
from starlette.responses import JSONResponse

from retro.inference.sampler import SamplingParams

# Labels, and hints on speed or billing. No value of theirs changes an answer.
_LABELS = {
    "annotations",
    "cache_control",
    "cache_prompt",
    "chat_id",
    "id",
    "include_obfuscation",
    "index",
    "keep_alive",
    "metadata",
    "model",  # any name means the one that is served
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_breakpoint",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "reasoning_content",  # of an earlier turn, which chat templates leave out too
    "request_id",
    "safety_identifier",
    "service_tier",
    "session_id",
    "timestamp",
    "tool_call_id",
    "user",
    "user_id",
    # These are offers, which a model may decline. Only `tool_choice` or `function_call` demands.
    "functions",
    "tools",
}
# The values that describe what this server does anyway.
_MET: dict[str, list[Any]] = {
    "add_generation_prompt": [True],
    "chat_template_kwargs": [{"enable_thinking": False}],
    "do_sample": [True],
    "function_call": ["none", "auto"],
    "length_penalty": [1],
    "min_p": [0],
    "min_tokens": [0],
    "mirostat": [0],
    "modalities": [["text"]],
    "no_repeat_ngram_size": [0],
    "num_beams": [1],
    "num_return_sequences": [1],
    "priority": [0],
    "reasoning": [{"effort": "none"}],
    "reasoning_effort": ["none", "minimal", "low", "medium"],
    "repeat_penalty": [1],
    "response_format": [{"type": "text"}],
    "tfs": [1],
    "tool_choice": ["none", "auto", {"type": "none"}, {"type": "auto"}],
    "top_a": [0],
    "typical_p": [1],
    "verbosity": ["medium"],
}
# Here, false or an empty value says something.
_EMPTY_COUNTS = {
    "add_generation_prompt",
    "add_special_tokens",
    "align",
    "content",
    "contexts",
    "document_prefixes",
    "messages",
    "prompt",
    "query",
    "text",
}

MAX_LOGPROBS = 20
MAX_PASSAGES = 100
MAX_QUERY_CHARACTERS = 1 << 14
MAX_TEXTS = 4096  # messages of a chat, or contexts
_MAX_FIELDS = 256
_CHAT_TOKENS = 1024
_PLAIN_ROLES = {"developer": "system", "tool": "user", "function": "user"}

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
Stops = Annotated[
    list[Annotated[str, Field(max_length=256)]],
    Field(max_length=16),
    _one_or_more,
    AfterValidator(lambda stops: [stop for stop in stops if stop]),
]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Top = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        details = {"type": _TYPES.get(self.status, kind), "param": self.param, "code": None}
        return {"error": {"message": str(self), **details}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))


def asks_for_nothing(name: str, fields: Mapping[str, Any]) -> bool:
    value = fields[name]
    if isinstance(value, dict):
        value = {key: x for key, x in value.items() if x is not None}
    if value is None or name in _LABELS or value in _MET.get(name, []):
        return True
    if name == "best_of" and value in (1, fields.get("n")):
        return True
    if name == "do_sample" and value is False:
        return fields.get("temperature") == 0
    if name == "top_logprobs" and fields.get("logprobs") is False:
        return True
    if name == "logit_bias" and isinstance(value, dict):
        return not any(value.values())
    if name == "tool_choice" and isinstance(value, dict) and "allowed_tools" in value:
        allowed = value["allowed_tools"]
        return isinstance(allowed, dict) and allowed.get("mode") == "auto"
    return (value is False or value in ("", [], {})) and name not in _EMPTY_COUNTS


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > _MAX_FIELDS:  # or each unknown one would get an error
            raise ValueError(f"it has over {_MAX_FIELDS} fields")
        asked = {name: x for name, x in fields.items() if not asks_for_nothing(name, fields)}
        if "prompt" in cls.model_fields and fields.get("prompt", "") is None:
            asked["prompt"] = ""  # OpenAI's way to start a new document
        return asked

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
            if name in _EXPECTED and first["type"] != "too_long":
                field = ".".join(place[:number])
                raise ApiError(400, f"{field} must be {_EXPECTED[name]}", place[0])
        field = ".".join(place) or "the body, which must be a JSON object in UTF-8,"
        raise ApiError(400, f"{field} is not valid: {first['msg']}", place[0] if place else None)


class SearchBody(Body):
    query: str = Field(
        validation_alias=AliasChoices("query", "text"), max_length=MAX_QUERY_CHARACTERS
    )
    k: int = Field(5, ge=1, le=MAX_PASSAGES)
    document_prefixes: Prefixes | None = None


class StreamOptions(Body):
    include_usage: bool = False


class GenerationBody(Body):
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
    add_special_tokens: bool = True  # to a prompt that is text; a chat's are in its template
    align: bool | None = None
    contexts: Annotated[Texts, Field(max_length=MAX_TEXTS), _one_or_more] | None = None
    document_prefixes: Prefixes | None = None

    @property
    @abstractmethod
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens come with each score; None without scores."""

    @property
    def scores_prompt(self) -> bool:
        return False

    @abstractmethod
    def new_tokens(self, room: int) -> int:
        """Return the most that a choice may have, where the server's limits leave `room`."""

    def params(self, choice: int, new_tokens: int) -> SamplingParams:
        penalties = {"repetition_penalty", "presence_penalty", "frequency_penalty"}
        shared = self.model_dump(include={"temperature", "top_p", "stop", "ignore_eos", *penalties})
        seed = None if self.seed is None else (self.seed + choice) % 2**63
        return SamplingParams(
            max_new_tokens=new_tokens,
            top_k=max(self.top_k, 0),
            seed=seed,
            logprobs=self.alternatives,
            prompt_logprobs=self.alternatives if self.scores_prompt else None,
            **shared,
        )


class CompletionBody(GenerationBody):
    prompt: Ids | str | Texts
    max_tokens: Count = 16
    logprobs: Top | None = None

    @property
    def prompts(self) -> list[Any]:
        is_several = isinstance(self.prompt, list) and any(
            not isinstance(x, int) for x in self.prompt[:1]
        )
        return list(self.prompt) if is_several else [self.prompt]

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None

    def new_tokens(self, room: int) -> int:
        return self.max_tokens


class TextPart(Body):
    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class Function(BaseModel):
    name: str
    arguments: str = ""


class ToolCall(BaseModel):
    function: Function


class Message(Body):
    """Another model's calls of tools, and their results, are read as plain turns."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Annotated[list[TextPart], _fail_fast] = ""
    refusal: str = ""  # what an assistant said in place of content
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], _fail_fast] = []
    function_call: Function | None = None

    def for_template(self) -> dict[str, str]:
        text = self.content or self.refusal
        lines = list(filter(None, [text])) if isinstance(text, str) else [x.text for x in text]
        called = filter(None, [self.function_call, *(call.function for call in self.tool_calls)])
        lines += [f"{function.name}({function.arguments})" for function in called]
        return {
            "role": _PLAIN_ROLES.get(self.role, self.role),
            "content": "\n".join(lines),
            **({"name": self.name} if self.name else {}),
        }


class ChatCompletionBody(GenerationBody):
    messages: list[Message] = Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Top = 0
    align: bool | None = True  # so that a short question retrieves

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    def new_tokens(self, room: int) -> int:
        limits = [x for x in (self.max_tokens, self.max_completion_tokens) if x is not None]
        return min(limits, default=max(1, min(room, _CHAT_TOKENS)))
