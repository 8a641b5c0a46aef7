"""The bodies of HTTP requests, and errors in OpenAI's shape.

Clients send many fields that this server has no use for. One that asks for nothing is dropped, and
any other is refused by name.
"""

import codecs
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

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

from retro.answering.form import THINKING_TOKENS
from retro.inference.sampler import SamplingParams
from retro.retrieval.passages.passage import Passage

Json = dict[str, Any]

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """An error for the client, with its HTTP status and the field at fault."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param

    def body(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        details = {"type": _ERROR_TYPES.get(self.status, kind), "param": self.param, "code": None}
        return {"error": {"message": str(self), **details}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _ERROR_HEADERS.get(self.status))


# Labels, and hints on speed or billing. No value of theirs changes an answer.
_IGNORED_FIELDS = {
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
    # A model may decline to call these, unless `tool_choice` or `function_call` demands it.
    "functions",
    "tools",
}
# The values that ask for what this server does anyway.
_NEUTRAL_VALUES: dict[str, list[Any]] = {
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
# In any other field, false or an empty value is the same as leaving the field out.
_MEANINGFUL_WHEN_EMPTY = {
    "add_generation_prompt",
    "add_special_tokens",
    "align",
    "content",
    "contexts",
    "document",
    "document_prefixes",
    "messages",
    "prompt",
    "query",
    "text",
}

_MAX_LOGPROBS = 20
_MAX_PASSAGES = 100
_MAX_QUERY_CHARACTERS = 1 << 14
_MAX_TEXTS = 4096  # messages of a chat, or contexts
_MAX_FIELDS = 256
_DEFAULT_CHAT_TOKENS = 1024
_PLAIN_ROLES = {"developer": "system", "tool": "user", "function": "user"}

_EXPECTED = {
    "prompt": "text, a list of token ids, or a list of either",
    "contexts": "a list of passages, each text, a list of token ids, or an object with text",
    "content": "text, or a list of parts of type text",
}

_one_or_more = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_fail_fast = Field(fail_fast=True)  # or a long list would get an error for each entry
_Ids = Annotated[list[StrictInt], _fail_fast]
_Texts = Annotated[list[str | _Ids], _fail_fast]
_Prefixes = Annotated[
    list[Annotated[str, Field(max_length=1024)]], Field(max_length=64), _one_or_more
]
_Stops = Annotated[
    list[Annotated[str, Field(max_length=256)]],
    Field(max_length=16),
    _one_or_more,
    AfterValidator(lambda stops: [stop for stop in stops if stop]),
]
_Count = Annotated[int, Field(ge=0, lt=2**31)]
_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh"]
_NumTop = Annotated[int, Field(ge=0, le=_MAX_LOGPROBS)]


def _asks_for_nothing(name: str, fields: Mapping[str, Any]) -> bool:
    """Return whether the field `name` could be left out of `fields` with the same meaning."""
    value = fields[name]
    if isinstance(value, dict):
        value = {key: x for key, x in value.items() if x is not None}
    if value is None or name in _IGNORED_FIELDS or value in _NEUTRAL_VALUES.get(name, []):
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
    return (value is False or value in ("", [], {})) and name not in _MEANINGFUL_WHEN_EMPTY


class Body(BaseModel):
    """A JSON object that refuses unknown fields, unless they ask for nothing."""

    model_config = ConfigDict(extra="forbid")
    own_fields: ClassVar[tuple[str, ...]] = ()  # whose `_NEUTRAL_VALUES` mean something here

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > _MAX_FIELDS:  # or each unknown one would get an error
            raise ValueError(f"it has over {_MAX_FIELDS} fields")
        asked = {name: x for name, x in fields.items() if not _asks_for_nothing(name, fields)}
        asked |= {name: fields[name] for name in cls.own_fields if fields.get(name)}
        if "prompt" in cls.model_fields and fields.get("prompt", "") is None:
            asked["prompt"] = ""  # OpenAI's way to start a new document
        return asked

    @classmethod
    def parse(cls, content: bytes) -> Self:
        """Parse `content`, or raise a 400 that names the first field at fault."""
        try:
            return cls.model_validate_json(content.removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
        path = [str(name)[:100] for name in first["loc"]]
        if not path:
            subject = "the body, which must be a JSON object in UTF-8,"
            raise ApiError(400, f"{subject} is not valid: {first['msg']}")
        if first["type"] == "extra_forbidden" and "content" not in path:
            raise ApiError(400, f"{'.'.join(path)} is not supported; leave it out", path[0])
        # For a union of types, pydantic's first error is about only one of them.
        for depth, name in enumerate(path, start=1):
            if name in _EXPECTED and first["type"] != "too_long":
                raise ApiError(400, f"{'.'.join(path[:depth])} must be {_EXPECTED[name]}", path[0])
        raise ApiError(400, f"{'.'.join(path)} is not valid: {first['msg']}", path[0])


class SearchBody(Body):
    """The body for /v1/search."""

    query: str = Field(
        validation_alias=AliasChoices("query", "text"), max_length=_MAX_QUERY_CHARACTERS
    )
    k: int = Field(5, ge=1, le=_MAX_PASSAGES)
    rerank: bool = False
    document_prefixes: _Prefixes | None = None


class DocumentBody(Body):
    """The body for /v1/document."""

    document: str
    start: _Count = 0
    end: _Count | None = None
    document_prefixes: _Prefixes | None = None


class PassageBody(BaseModel):
    """A passage of an earlier response, given back as a context. Its tokens are made anew."""

    text: str
    document: str | None = None
    score: float = 0.0
    start: _Count | None = None
    line: _Count | None = None
    page: _Count | None = None
    metadata: Json = {}

    def context(self) -> str | Passage:
        """Return it as `Engine` takes it."""
        if self.document is None:
            return self.text
        end = None if self.start is None else self.start + len(self.text)
        place = self.start, end, self.line, self.page
        return Passage(self.document, self.text, [], self.score, *place, self.metadata)


_Contexts = Annotated[list[str | _Ids | PassageBody], _fail_fast]


class StreamOptions(Body):
    include_usage: bool = False


class GenerationBody(Body):
    """The fields that both generating routes take."""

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
    stop: _Stops = []
    ignore_eos: bool = False
    seed: int | None = None
    add_special_tokens: bool = True  # to a prompt that is text; a chat's are in its template
    align: bool | None = None
    contexts: Annotated[_Contexts, Field(max_length=_MAX_TEXTS), _one_or_more] | None = None
    document_prefixes: _Prefixes | None = None

    @property
    @abstractmethod
    def num_top_logprobs(self) -> int | None:
        """The number of likeliest tokens to list with each score, or None for no scores."""

    @property
    def scores_prompt(self) -> bool:
        """Whether the prompt's tokens get log-probabilities too."""
        return False

    @abstractmethod
    def max_new_tokens(self, room: int, may_think: bool) -> int:
        """Return the new tokens that a choice asks for. A default is cut to fit in `room`."""

    def params(self, choice: int, new_tokens: int) -> SamplingParams:
        """Return the sampling options for a prompt's choice number `choice`."""
        penalties = {"repetition_penalty", "presence_penalty", "frequency_penalty"}
        shared = self.model_dump(include={"temperature", "top_p", "stop", "ignore_eos", *penalties})
        seed = None if self.seed is None else (self.seed + choice) % 2**63
        return SamplingParams(
            max_new_tokens=new_tokens,
            top_k=max(self.top_k, 0),
            seed=seed,
            logprobs=self.num_top_logprobs,
            prompt_logprobs=self.num_top_logprobs if self.scores_prompt else None,
            **shared,
        )


class CompletionBody(GenerationBody):
    """The body for /v1/completions."""

    prompt: _Ids | str | _Texts
    max_tokens: _Count = 16
    logprobs: _NumTop | None = None

    @property
    def prompts(self) -> list[Any]:
        """The prompts, each as text or as a list of ids."""
        if isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int):
            return list(self.prompt)
        return [self.prompt]

    @property
    def num_top_logprobs(self) -> int | None:
        return self.logprobs

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None

    def max_new_tokens(self, room: int, may_think: bool) -> int:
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
    """One turn of a chat. Another model's tool calls and their results are read as plain text."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Annotated[list[TextPart], _fail_fast] = ""
    refusal: str = ""  # what an assistant said in place of content
    reasoning: str = ""  # the newer name of `reasoning_content`, and left out as that is
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], _fail_fast] = []
    function_call: Function | None = None

    def for_template(self) -> dict[str, str]:
        """Return the message as a chat template takes it, with all its content as one text."""
        content, lines = self.content or self.refusal, []
        if isinstance(content, list):
            lines = [text_part.text for text_part in content]
        elif content:
            lines = [content]
        for function in (self.function_call, *(call.function for call in self.tool_calls)):
            if function:
                lines.append(f"{function.name}({function.arguments})")
        message = {"role": _PLAIN_ROLES.get(self.role, self.role), "content": "\n".join(lines)}
        if self.name:
            message["name"] = self.name
        return message


class ChatCompletionBody(GenerationBody):
    """The body for /v1/chat/completions."""

    messages: list[Message] = Field(min_length=1, max_length=_MAX_TEXTS, fail_fast=True)
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _NumTop = 0
    k: int | None = Field(None, ge=0, le=_MAX_PASSAGES)  # passages to put in the prompt
    rerank: bool = False

    @property
    def num_top_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    def max_new_tokens(self, room: int, may_think: bool) -> int:
        limits = [x for x in (self.max_tokens, self.max_completion_tokens) if x is not None]
        default = _DEFAULT_CHAT_TOKENS + (THINKING_TOKENS if may_think else 0)
        return min(limits, default=max(1, min(room, default)))

    def think(self, can_switch_on: bool) -> bool | None:
        """Return whether the model is to think, or None if the call does not say."""
        return None


class TemplateOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    enable_thinking: bool | None = None


class Reasoning(Body):
    effort: _Effort | None = None


class ThinkingChatBody(ChatCompletionBody):
    """The body for /v1/chat/completions, if the model has a notion of thinking."""

    own_fields = ("chat_template_kwargs", "reasoning", "reasoning_effort")

    chat_template_kwargs: TemplateOptions = TemplateOptions()
    reasoning: Reasoning = Reasoning()
    reasoning_effort: _Effort | None = None

    def think(self, can_switch_on: bool) -> bool | None:
        efforts = {"reasoning": self.reasoning.effort, "reasoning_effort": self.reasoning_effort}
        wishes = {name: x not in ("none", "minimal") for name, x in efforts.items() if x}
        if self.chat_template_kwargs.enable_thinking is not None:
            wishes["chat_template_kwargs"] = self.chat_template_kwargs.enable_thinking
        if not wishes:
            return None
        name, think = next(iter(wishes.items()))
        if len(set(wishes.values())) > 1:
            raise ApiError(400, f"{' and '.join(wishes)} disagree on thinking; give just one", name)
        if think and not can_switch_on:
            cause = "this model's chat template has no way to switch thinking on"
            raise ApiError(400, f"{cause}; leave {name} out", name)
        return think
