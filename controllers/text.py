"""Prompts to requests, and sampled tokens to results."""

import copy
import functools
import itertools
import logging
from collections.abc import Mapping
from typing import Any, Self

from megaroll.base.errors import Failure, FailureKind, InvalidInputError, UnsupportedError
from megaroll.controllers import prompts
from megaroll.controllers.chat.messages import check_only_text
from megaroll.controllers.chat.reasoning import ReasoningTracker
from megaroll.controllers.chat.reasoning_guide import ReasoningGuide
from megaroll.controllers.chat.replies import ReplyParser
from megaroll.controllers.chat.tool_calls import Schemas
from megaroll.controllers.chat.turns import tokens_after_turn
from megaroll.controllers.detokenizer import Detokenizer
from megaroll.controllers.grammars import Compiler
from megaroll.controllers.guide import Guide, TokenGuide
from megaroll.controllers.logits_processing import LogitsProcessing, shared_stop_tokens
from megaroll.controllers.request import Decoding, Request
from megaroll.controllers.tokenizer import Tokenizer
from megaroll.models.language_model import LanguageModel
from megaroll.models.layers.linear import RowLinear

logger = logging.getLogger(__name__)

# A text with more characters than this for each token of max_length is refused before it is tokenized.
MAX_CHARACTERS_PER_TOKEN = 128
_TWO_BOS = (
    "A prompt starts with two BOS tokens, since its text has one and the tokenizer adds another. Remove it from the "
    "text, or set add_special_tokens to false (--no-add-special-tokens)."
)


class TextGenerationController:
    """`model` is the `engine.model` of a loaded engine; `tokenizer` is transformers', Megatron's or None."""

    def __init__(self, model: LanguageModel, tokenizer: Any) -> None:
        if not isinstance(model, LanguageModel):
            raise UnsupportedError(f"Cannot run a {type(model).__name__}; use `megaroll.load` or `megaroll.attach`.")
        if any(isinstance(part, RowLinear) and part.matrix is None for part in model.modules()):
            raise UnsupportedError("This model is being trained, so its weights change; use `megaroll.attach(model)`.")
        self.model = model
        self.tokenizer = tokenizer
        self.vocab_size = model.architecture.vocab_size
        self._text = Tokenizer(tokenizer)
        self._end_tokens = self._text.end_tokens | {*model.end_tokens}
        self._compiler: Compiler | None = None
        self._warned: set[str] = set()  # shared with the copies for adapters

    def with_vocabulary(self, tokenizer: Any, vocab_size: int) -> Self:
        """A copy for the requests of an adapter that adds tokens."""
        controller = copy.copy(self)
        controller.tokenizer = tokenizer
        controller.vocab_size = vocab_size
        controller._text = Tokenizer(tokenizer)
        controller._compiler = None
        controller._end_tokens = self._end_tokens | controller._text.end_tokens
        return controller

    def tokenize_prompt(self, prompt: Any, add_BOS: bool | None = None, **settings: Any) -> list[int]:
        """The tokens for `scheduler.add_request`. See `with_bos` for `add_BOS`."""
        is_empty = add_BOS and isinstance(prompt, str) and not prompt
        return self.with_bos([] if is_empty else self.tokenize_text(prompt, **settings), add_BOS)

    def with_bos(self, tokens: list[int], add_BOS: bool | None) -> list[int]:
        """As in Megatron, True starts them with one BOS and False with none. None leaves them as they are."""
        if add_BOS is None:
            return tokens
        begin = self._text.begin_token
        if add_BOS and begin is None:
            raise InvalidInputError("add_BOS is set, but the tokenizer has no BOS token; leave add_BOS out.")
        rest = list(itertools.dropwhile(lambda token: token == begin, tokens))
        return [begin, *rest] if add_BOS and begin is not None else rest

    def tokenize_text(
        self,
        prompt: Any,
        *,
        add_special_tokens: bool = True,
        max_length: int | None = None,
        chat_settings: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """A string gets the tokenizer's special tokens, a chat only its template's, and token ids none."""
        prompt = prompts.plain(prompt)
        if prompts.is_chat(prompt):
            prompt = self._render_chat(prompt, chat_settings)
            add_special_tokens = False
        if isinstance(prompt, str):
            if not prompt:
                raise InvalidInputError(prompts.EMPTY)
            if max_length is not None and len(prompt) > max_length * MAX_CHARACTERS_PER_TOKEN:
                raise InvalidInputError(
                    f"The prompt has {len(prompt):,} characters but max_length is {max_length:,} tokens; shorten it."
                )
            prompt = self._text.encode(prompt, add_special_tokens)
            if add_special_tokens and prompt[:2] == [self._text.begin_token] * 2:
                self._warn_once(_TWO_BOS)
        return prompts.token_ids(prompt, self.vocab_size)

    def tokenize_pair(self, prompt: Any, continuation: Any, **settings: Any) -> tuple[list[int], list[int]]:
        """The tokens of a prompt and of its continuation. See `Tokenizer.encode_pair` for two texts."""
        is_text = isinstance(continuation, str)
        if is_text and prompts.is_chat(prompt):
            prompt = self._render_chat(prompt, settings.get("chat_settings"))
            settings["add_special_tokens"] = False
        if is_text and isinstance(prompt, str):
            encode = functools.partial(self.tokenize_text, **settings)
            context, ending = self._text.encode_pair(prompt, continuation, encode)
            return context, self.tokenize_text(ending)
        context = self.tokenize_text(prompt, **settings)
        if prompts.is_chat(continuation):
            raise InvalidInputError("A continuation is a string or token ids, not chat messages.")
        settings["add_special_tokens"] = False
        return context, self.tokenize_text(continuation or [], **settings)

    def tokenize_next_turn(
        self, prompt: Any, last_token: int, messages: Any, chat_settings: Mapping[str, Any]
    ) -> list[int]:
        """See `tokens_after_turn`."""
        tokens = tokens_after_turn(self._text, prompt, last_token, messages, self._end_tokens, chat_settings)
        return prompts.token_ids(tokens, self.vocab_size)

    def reply_parser(self, schemas: Schemas, **settings: Any) -> ReplyParser:
        """For the replies to a chat whose tools have these `schemas`. `settings` are the parser's."""
        if not self._text:
            raise InvalidInputError("There is no tokenizer to read a reply with; name one when loading.")
        return ReplyParser(self._text, schemas, **settings)

    def detokenize(self, tokens: Any, skip_special_tokens: bool = True) -> str:
        if not self._text:
            raise InvalidInputError("There is no tokenizer to make text with; name one when loading.")
        return self._text.decode(list(prompts.plain(tokens)), skip_special_tokens)

    def token_text(self, token: int) -> str:
        """A token alone, as the key of Megatron's `top_n_logprobs`. Without a tokenizer, it is the id's digits."""
        return self._text.decode([token], skip_special_tokens=False) if self._text else str(token)

    def start(
        self, request: Request, seed: int, max_length: int, streamed: bool, continuation: list[int] | None = None
    ) -> None:
        """Make `request` ready to run, or raise InvalidInputError. `seed` is used if the request has no seed."""
        params = request.sampling_params
        length = len(request.prompt_tokens)
        self.check_room(length, max_length, continuation)
        end_tokens = frozenset() if params.ignore_eos else self._end_tokens
        stop_tokens = shared_stop_tokens(tuple(params.stop_token_ids or ()), end_tokens, self.vocab_size)
        edits_logits = LogitsProcessing.is_asked_for(params)
        processing = LogitsProcessing(params, stop_tokens, self.vocab_size) if edits_logits else None
        if params.stop and not self._text:
            raise InvalidInputError("Stop strings need a tokenizer; use stop_token_ids, or name a tokenizer.")
        if params.routed_experts and self.model.architecture.experts is None:
            raise InvalidInputError("routed_experts needs a mixture of experts, but this model is dense; leave it out.")
        request.decoding = Decoding(
            seed=seed if params.seed is None else params.seed % 2**64,
            max_tokens=min(params.max_tokens or max_length, max_length - length),
            stop_tokens=stop_tokens,
            logits_processing=processing,
            streamed=streamed,
            continuation=continuation,
        )
        if (params.after_reasoning or params.thinking_token_budget is not None) and not self._text:
            raise InvalidInputError("Only a tokenizer can tell where the reasoning ends; name one when loading.")
        if params.after_reasoning and params.stop:
            request.decoding.reasoning = ReasoningTracker(self._text, request.prompt_tokens)
        if params.structured_output is not None or params.thinking_token_budget is not None:
            request.decoding.guide = self._guide(request)
        if self._text:
            request.generated_text = ""
            request.decoding.detokenizer = Detokenizer(
                self._text, request.prompt_tokens, params.skip_special_tokens, params.stop or ()
            )
        request.routed_experts = [] if params.routed_experts else None
        request.prompt_log_probs = [] if params.prompt_logprobs else None
        request.generated_top_logprobs = [] if params.top_logprobs else None
        request.prompt_top_logprobs = [] if params.prompt_logprobs and params.top_logprobs else None

    def _guide(self, request: Request) -> TokenGuide:
        params, stop_tokens = request.sampling_params, request.decoding.stop_tokens
        compiler = self._compiler = self._compiler or Compiler(self.tokenizer, self.vocab_size, self._end_tokens)
        answer = None if params.structured_output is None else Guide(compiler, params.structured_output, stop_tokens)
        if answer is not None and not params.after_reasoning:
            return answer
        tracker = ReasoningTracker(self._text, request.prompt_tokens)
        return ReasoningGuide(compiler, tracker, answer, params, stop_tokens)

    def resume(self, request: Request) -> None:
        """Check and take in the tokens that a started request had generated before it was interrupted."""
        tokens = request.generated_tokens
        try:
            prompts.token_ids(tokens, self.vocab_size)
        except InvalidInputError as error:
            request.close("error", Failure(FailureKind.INVALID_INPUT, str(error)))
            return
        if len(tokens) >= request.decoding.max_tokens:  # this engine's max_length is lower than the first one's
            self.finish(request, "length")
        elif request.decoding.detokenizer is not None and request.sampling_params.stop:
            request.decoding.detokenizer.update(tokens, may_stop=False)  # a stop string in them came before min_tokens

    @staticmethod
    def check_room(length: int, max_length: int, continuation: list[int] | None = None) -> None:
        """Raise unless a prompt of `length` tokens leaves room for one new token, or for its continuation."""
        if length == 0:
            raise InvalidInputError(prompts.EMPTY)
        # The last token of a continuation is only predicted, so it needs no room.
        needed = length + (1 if continuation is None else len(continuation) - 1)
        if needed > max_length:
            what = "leaves no room for a new one" if continuation is None else f"{len(continuation):,} follow it"
            raise InvalidInputError(
                f"The prompt has {length:,} tokens and {what}, as max_length is {max_length:,}; "
                "shorten it, or raise max_length or kv_cache_tokens."
            )

    def after_token(self, request: Request) -> str | None:
        """Check the stop conditions after the request's newest token. Returns the finish reason, or None."""
        decoding = request.decoding
        tokens = request.generated_tokens
        if tokens[-1] in decoding.stop_tokens:
            return "stop"
        # Only streams and stop strings need incremental detokenization. Other requests are decoded once, at the end.
        if decoding.detokenizer is not None and (decoding.streamed or request.sampling_params.stop):
            may_stop = len(tokens) > request.sampling_params.min_tokens
            may_stop &= decoding.reasoning is None or decoding.reasoning.has_answer(tokens)
            if decoding.detokenizer.update(tokens, may_stop=may_stop):
                if decoding.guide is not None:
                    decoding.guide.stopped_at(decoding.detokenizer.text)
                return "stop"
            if decoding.streamed:
                request.generated_text = decoding.detokenizer.settled_text
        if decoding.guide is not None and decoding.guide.ends_after(tokens):
            return "stop"
        return "length" if len(tokens) >= decoding.max_tokens else None

    @staticmethod
    def finish(request: Request, reason: str, failure: Failure | None = None) -> None:
        if (detokenizer := request.decoding.detokenizer) is not None:
            try:
                detokenizer.finish(request.generated_tokens)
                request.generated_text = detokenizer.text
            except Exception as error:
                message = f"The tokenizer cannot decode the tokens ({error!r}); check it."
                failure = failure or Failure(FailureKind.TOKENIZER, message)
        guide = request.decoding.guide
        if reason == "stop" and not failure and guide is not None and (fault := guide.fault(request.generated_tokens)):
            failure = Failure(FailureKind.STRUCTURE, fault)
        request.close("error" if failure else reason, failure)

    def _render_chat(self, messages: Any, chat_settings: Mapping[str, Any] | None) -> str:
        if self.model.architecture.vision is None:
            check_only_text(messages)
        return self._text.render_chat(messages, **chat_settings or {})

    def _warn_once(self, message: str) -> None:
        if message not in self._warned and self.model.ranks.is_leader:
            self._warned.add(message)
            logger.warning(message)
