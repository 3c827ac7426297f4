"""The lines of an OpenAI batch file: each is a request, and its result gets OpenAI's `response`."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from megaroll.base.errors import InvalidInputError

if TYPE_CHECKING:
    from megaroll.controllers.request import Request

_URLS = ("/v1/chat/completions", "/v1/completions")
_LABELS = ("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
_OFF = {"stream": False, "echo": False, "tool_choice": "auto", "parallel_tool_calls": True, "logprobs": False}


def is_request(row: Any) -> bool:
    return isinstance(row, dict) and "custom_id" in row and isinstance(row.get("body"), dict)


def body_of(row: Mapping[str, Any]) -> dict[str, Any]:
    """The prompt and the settings, under the names that any row has for them."""
    if row.get("url", _URLS[0]) not in _URLS:
        raise InvalidInputError(f"url must be {' or '.join(_URLS)}, not {row['url']!r:.60}.")
    body = {name: value for name, value in row["body"].items() if name not in _LABELS and value is not None}
    body = {name: value for name, value in body.items() if name not in _OFF or value != _OFF[name]}
    if unsupported := sorted(body.keys() & _OFF):
        raise InvalidInputError(f"a batch file cannot set {unsupported[0]}; leave it out, or use `megaroll serve`.")
    if "reasoning_effort" in body and isinstance(variables := body.get("chat_template_kwargs", {}), dict):
        body["chat_template_kwargs"] = {"reasoning_effort": body.pop("reasoning_effort")} | variables
    if (wanted := body.pop("response_format", {"type": "text"})) != {"type": "text"}:
        body["structured_output"] = _structure(wanted)
    return body


def response(row: Mapping[str, Any], result: "Request", message: Mapping[str, Any] | None) -> dict[str, Any]:
    """`message` is the parsed reply to a chat."""
    choice: dict[str, Any] = {"index": result.sample_index, "finish_reason": result.finish_reason}
    if message is None:
        choice["text"] = result.generated_text
    elif calls := message.get("tool_calls"):
        choice["message"] = {**message, "tool_calls": list(map(_with_text_arguments, calls))}
        choice["finish_reason"] = "tool_calls" if result.finish_reason == "stop" else result.finish_reason
    else:
        choice["message"] = message
    read, generated = len(result.prompt_tokens), len(result.generated_tokens)
    body = {
        "id": f"batch-{result.prompt_index}-{result.sample_index}",
        "object": "text_completion" if message is None else "chat.completion",
        "created": 0,  # a time would make a resumed run's rows differ
        "model": row["body"].get("model") or "",
        "choices": [choice],
        "usage": {"prompt_tokens": read, "completion_tokens": generated, "total_tokens": read + generated},
    }
    return {"status_code": 200, "body": body}


def _with_text_arguments(call: Mapping[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return {**call, "function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


def _structure(wanted: Any) -> dict[str, Any]:
    if wanted == {"type": "json_object"}:
        return {"json_object": True}
    described = wanted.get("json_schema") if isinstance(wanted, dict) else None
    if not isinstance(described, dict) or "schema" not in described:
        raise InvalidInputError(f"response_format must be text, json_object or a json_schema, not {wanted!r:.60}.")
    return {"json_schema": described["schema"], "strict": bool(described.get("strict"))}
