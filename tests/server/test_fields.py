"""Which fields ask for nothing, with OpenAI's own client as the list of those that exist."""

import json
import typing

import pytest
from openai.types import chat, completion_create_params

from retro.server.protocol import ApiError, ChatCompletionBody, CompletionBody, SearchBody

ASKED = {
    ChatCompletionBody: {"messages": [{"role": "user", "content": "a"}]},
    CompletionBody: {"prompt": "a"},
    SearchBody: {"query": "a"},
}
TOOL = {"type": "function", "function": {"name": "time", "parameters": {}}}
CALL = {"name": "time", "arguments": "{}"}


def parsed(kind, **fields):
    return kind.parse(json.dumps(ASKED[kind] | fields).encode())


@pytest.mark.parametrize("nothing", [None, False, "", [], {}])
@pytest.mark.parametrize(
    ("kind", "theirs"),
    [
        (ChatCompletionBody, chat.completion_create_params.CompletionCreateParamsStreaming),
        (CompletionBody, completion_create_params.CompletionCreateParamsStreaming),
    ],
)
def test_every_field_of_the_openai_client_may_be_empty(kind, theirs, nothing):
    fields = dict.fromkeys([*typing.get_type_hints(theirs), "not_invented_yet"], nothing)
    assert parsed(kind, **fields | ASKED[kind]) == parsed(kind)


@pytest.mark.parametrize(
    "fields",
    [
        {"metadata": {"a": "b"}, "user": "me", "safety_identifier": "me", "service_tier": "flex"},
        {"prompt_cache_key": "k", "prompt_cache_retention": "24h", "store": False},
        {"prompt_cache_options": {"ttl": "30m"}, "prediction": {"type": "content", "content": "a"}},
        {"modalities": ["text"], "response_format": {"type": "text"}, "verbosity": "medium"},
        {"stream_options": {"include_obfuscation": True}, "reasoning_effort": "none"},
        {"tools": [TOOL], "parallel_tool_calls": True},
        {"tools": [TOOL], "tool_choice": "auto"},
        {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}}},
        {"functions": [TOOL["function"]], "function_call": "none"},
        {"logit_bias": {"5": 0}, "stop": [""], "min_p": 0.0, "best_of": 1},
        {"logprobs": False, "top_logprobs": 3},
        {"repeat_penalty": 1.0, "priority": 0, "mirostat": 0, "keep_alive": "5m"},
        {"response_format": {"type": "text", "json_schema": None}, "tool_choice": {"type": "auto"}},
        {"messages": [{"role": "user", "content": "a", "name": "", "id": "1", "audio": None}]},
    ],
)
def test_labels_hints_and_offers_change_nothing(fields):
    assert parsed(ChatCompletionBody, **fields) == parsed(ChatCompletionBody)


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": "required", "tools": [TOOL]},
        {"tool_choice": TOOL},
        {"function_call": {"name": "time"}},
        {"modalities": ["text", "audio"]},
        {"response_format": {"type": "json_object"}},
        {"logit_bias": {"5": -100}},
        {"best_of": 3, "n": 2},
        {"store": True},
        {"min_p": 0.1},
        {"do_sample": False},
        {"add_generation_prompt": False},
    ],
)
def test_a_demand_that_cannot_be_met_is_refused_by_name(fields):
    with pytest.raises(ApiError, match=f"^{next(iter(fields))} is not supported"):
        parsed(ChatCompletionBody, **fields)


@pytest.mark.parametrize(
    ("said", "content"),
    [
        ({"content": None, "tool_calls": [], "function_call": None}, ""),
        ({"content": None, "refusal": "No"}, "No"),
        ({"content": "a", "reasoning_content": "b", "timestamp": 5}, "a"),
        ({"content": None, "tool_calls": [{"id": "1", "function": CALL}]}, "time({})"),
        ({"content": "a", "function_call": CALL}, "a\ntime({})"),
        ({"content": [{"type": "refusal", "refusal": "No"}]}, "No"),
        ({"content": [{"type": "text", "text": "a", "prompt_cache_breakpoint": {"a": 1}}]}, "a"),
    ],
)
def test_an_assistants_message_is_read_in_any_of_its_forms(said, content):
    (message,) = parsed(ChatCompletionBody, messages=[{"role": "assistant", **said}]).messages
    assert message.for_template() == {"role": "assistant", "content": content}


def test_a_tools_result_is_read_as_the_users_turn():
    (message,) = parsed(
        ChatCompletionBody, messages=[{"role": "tool", "tool_call_id": "1", "content": "a"}]
    ).messages
    assert message.for_template() == {"role": "user", "content": "a"}


def test_false_and_empty_values_that_mean_something_are_kept():
    scores = [parsed(CompletionBody, logprobs=x).params(0, 1).logprobs for x in (False, 0, 2)]
    assert scores == [None, 0, 2]
    body = parsed(
        ChatCompletionBody, align=False, contexts=[], document_prefixes=[], temperature=0, seed=0
    )
    assert (body.align, body.contexts, body.document_prefixes) == (False, [], [])
    assert (body.temperature, body.seed) == (0, 0)
    assert parsed(CompletionBody, prompt=None).prompts == [""]


@pytest.mark.parametrize(
    ("kind", "fields", "limit"),
    [
        (SearchBody, {"query": "a " * 500_000}, "16384"),
        (ChatCompletionBody, {"messages": ASKED[ChatCompletionBody]["messages"] * 4097}, "4096"),
        (CompletionBody, {"contexts": ["a"] * 4097}, "4096"),
        (CompletionBody, {f"field {number}": 1 for number in range(300)}, "256"),
    ],
)
def test_a_long_list_or_query_is_refused_with_its_limit(kind, fields, limit):
    with pytest.raises(ApiError, match=limit):
        parsed(kind, **fields)
