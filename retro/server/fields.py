"""Which fields of a request ask for nothing, so that they can be left out before it is read."""

from collections.abc import Mapping
from typing import Any

# Labels, and hints on speed or billing. No value of theirs changes an answer.
_LABELS = {
    "annotations",
    "cache_control",
    "chat_id",
    "id",
    "include_obfuscation",
    "metadata",
    "model",  # any name means the one that is served
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_breakpoint",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "session_id",
    "user",
    # These are offers, which a model may decline. Only `tool_choice` or `function_call` demands.
    "functions",
    "tools",
}
# The values that describe what this server does anyway.
_MET: dict[str, list[Any]] = {
    "add_generation_prompt": [True],
    "add_special_tokens": [True],
    "do_sample": [True],
    "function_call": ["none", "auto"],
    "length_penalty": [1],
    "min_p": [0],
    "min_tokens": [0],
    "modalities": [["text"]],
    "num_beams": [1],
    "reasoning_effort": ["none", "minimal", "low", "medium"],
    "response_format": [{"type": "text"}],
    "tool_choice": ["none", "auto"],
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
