"""The tokens that take a conversation from the end of a sampled turn to the start of the model's next one.

Rendering the whole conversation again would change tokens that were sampled: templates rewrite earlier turns, and a
text has many tokenizations. So a marker stands in for the turn, and only what the template puts after it is tokenized.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from megaroll.base.errors import InvalidInputError
from megaroll.controllers import prompts
from megaroll.controllers.tokenizer import Tokenizer

_MARKER = "7f3c9a1eTURN5b8d"
_ANY_PROMPT = [{"role": "user", "content": "Hello."}]


def tokens_after_turn(
    tokenizer: Tokenizer,
    prompt: Any,
    last_token: int,
    messages: Sequence[Mapping[str, Any]],
    end_tokens: Collection[int],
    chat_settings: Mapping[str, Any],
) -> list[int]:
    """They close the turn, unless its `last_token` has, and then hold `messages` and the generation prompt."""
    is_open = chat_settings.get("continue_final_message")
    opening = prompt[: -1 if is_open else None] if prompts.is_chat(prompt) else _ANY_PROMPT
    settings = {**chat_settings, "add_generation_prompt": True, "continue_final_message": False}
    text = tokenizer.render_chat([*opening, {"role": "assistant", "content": _MARKER}, *messages], **settings)
    _, found, following = text.partition(_MARKER)
    if not found:
        raise InvalidInputError("The chat template leaves out the model's turn; return text or token ids instead.")
    if last_token not in end_tokens and last_token not in tokenizer.special_tokens:
        return tokenizer.encode(following, add_special_tokens=False)
    tokens = tokenizer.encode(following.lstrip(), add_special_tokens=False)
    # A model may have several end tokens, of which the template writes one.
    if tokens and (tokens[0] == last_token or (tokens[0] in end_tokens and last_token in end_tokens)):
        return tokens[1:]
    return tokenizer.encode(following, add_special_tokens=False)
