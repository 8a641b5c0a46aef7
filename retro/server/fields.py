"""Which fields of a request ask for nothing, so that they can be left out before it is read."""

from collections.abc import Mapping
from typing import Any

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
