"""What SGLang, Megatron and OpenAI's older function calling add to a chat."""

import functools
import uuid
from typing import Any

from megaroll.base.errors import InvalidInputError
from megaroll.controllers.image_prompts import MultimodalPrompt
from megaroll.engines.frontend.intake import TokenizerSettings
from megaroll.engines.frontend.outputs import Delta
from megaroll.server import images
from megaroll.server.fields import Fields
from megaroll.server.messages import GenerationRequest
from megaroll.server.output_stream import OutputStream
from megaroll.server.routes.meta_info import MetaInfo, routes_start
from megaroll.server.routes.openai import Exchange
from megaroll.server.service import Model
from megaroll.server.spelling import finite

_MEGATRON_FIELDS = ("add_BOS", "return_tokenized_data", "return_raw_text", "skip_prompt_log_probs")


def translate_functions(fields: Fields) -> None:
    """Restate `functions` and the messages of their calls as tools. Call it before the messages are read."""
    choice = fields.take("function_call")
    if not isinstance(functions := fields.peek("functions"), list) or not functions:
        if choice not in (None, "none", "auto"):
            raise InvalidInputError("function_call names a function, but there are no functions; add it.")
        return
    if fields.peek("tools") or fields.peek("tool_choice"):
        raise InvalidInputError("Give either functions or tools, not both.")
    fields.put("tools", [{"type": "function", "function": function} for function in functions])
    fields.put("tool_choice", {"type": "function", "function": choice} if isinstance(choice, dict) else choice)
    fields.put("parallel_tool_calls", False)
    call_id = ""
    messages = fields.peek("messages")
    for number, message in enumerate(messages if isinstance(messages, list) else ()):
        if isinstance(message, dict) and (call := message.pop("function_call", None)):
            call_id = f"call{number:05}"  # Mistral's templates want nine characters
            message["tool_calls"] = [{"id": call_id, "type": "function", "function": call}]
        elif isinstance(message, dict) and message.get("role") == "function":
            message |= {"role": "tool", "tool_call_id": call_id}


def generation_request(
    exchange: Exchange, fields: Fields, messages: list[Any], top_logprobs: int | None, settings: TokenizerSettings
) -> GenerationRequest:
    """`top_logprobs` is None if no log-probabilities are wanted."""
    if fields.take("functions", list):
        exchange.amendments.append(_as_function_call)
    if any(fields.peek(name) is not None for name in _MEGATRON_FIELDS):
        _read_megatron(exchange, fields, settings)
    if fields.take("return_meta_info", bool):
        _read_meta_info(exchange, fields, top_logprobs)
    elif fields.peek("return_routed_experts"):
        raise InvalidInputError("return_routed_experts needs return_meta_info to be true; set it.")
    prompt: Any = messages
    if (tokens := fields.take("input_ids", list)) is not None:
        if not {*map(type, tokens)} <= {int}:
            raise InvalidInputError(f"input_ids must be token ids, not {tokens!r:.60}.")
        pictures = images.in_messages(messages)
        prompt = MultimodalPrompt(tokens, pictures) if pictures else tokens
    return exchange.generation_request([prompt], top_logprobs or 0, settings=settings)


def _read_megatron(exchange: Exchange, fields: Fields, settings: TokenizerSettings) -> None:
    if exchange.sampling.get("top_p") == 0:  # which is off in Megatron's API alone
        del exchange.sampling["top_p"]
    if (add_bos := fields.take("add_BOS", bool)) is not None:
        settings["add_BOS"] = add_bos
    wants_tokens = fields.take("return_tokenized_data", bool, False)
    wants_text = fields.take("return_raw_text", bool, False)
    if wants_tokens or wants_text:
        _require_whole(exchange, "return_tokenized_data" if wants_tokens else "return_raw_text")
    if not exchange.streamed:
        exchange.amendments.append(functools.partial(_add_tokens, exchange.model, wants_text))


def _read_meta_info(exchange: Exchange, fields: Fields, top_logprobs: int | None) -> None:
    _require_whole(exchange, "return_meta_info")
    meta = MetaInfo(
        model=exchange.model,
        id=exchange.name or uuid.uuid4().hex,
        logprobs=top_logprobs is not None,
        num_top=top_logprobs or 0,
        routes_start=routes_start(fields),
    )
    exchange.sampling["routed_experts"] = meta.routes_start is not None
    exchange.default_logprobs_mode = "scaled"

    def add_meta_info(stream: OutputStream, delta: Delta, choice: dict[str, Any]) -> None:
        choice["meta_info"] = meta.of(stream, delta)
        choice["message"]["content"] = choice["message"]["content"] or ""  # never null from SGLang

    exchange.amendments.append(add_meta_info)


def _require_whole(exchange: Exchange, name: str) -> None:
    if exchange.streamed:
        raise InvalidInputError(f"{name} cannot be streamed; leave out one of the two.")


def _add_tokens(model: Model, wants_text: bool, _: OutputStream, delta: Delta, choice: dict[str, Any]) -> None:
    assert delta.prompt is not None
    message = choice["message"]
    message["content"] = message["content"] or ""  # never null from Megatron
    message["prompt_token_ids"] = delta.prompt.tokens
    message["generation_token_ids"] = delta.tokens
    message["generation_log_probs"] = list(map(finite, delta.log_probs))
    if wants_text:
        message["raw_text"] = model.text_of(delta.prompt.tokens) + delta.text


def _as_function_call(_: OutputStream, __: Delta, choice: dict[str, Any]) -> None:
    message = choice["message"] if "message" in choice else choice["delta"]
    if calls := message.pop("tool_calls", None):
        message["function_call"] = calls[0]["function"]
    if choice["finish_reason"] == "tool_calls":
        choice["finish_reason"] = "function_call"
