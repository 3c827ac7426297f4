"""The back end for lm-eval. Importing it registers the model type `megaroll`."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError, UnsupportedError
from megaroll.base.extras import needing
from megaroll.controllers.image_prompts import MultimodalPrompt
from megaroll.controllers.params import SamplingParams
from megaroll.controllers.sampling import derive_seed
from megaroll.controllers.tokenizer import Tokenizer
from megaroll.engines.text import TextEngine
from megaroll.evaluation import lm_eval_images
from megaroll.evaluation.model import NOTHING_TO_SCORE, Model
from megaroll.loading import load

with needing("eval"):
    import lm_eval.models  # noqa: F401 (it registers its own models only while there are none)
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "min_tokens", "seed", "logit_bias", "stop_token_ids", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
_OTHER_SETTINGS = ("until", "stop", "do_sample", "max_gen_toks", "max_length", "skip_special_tokens", "num_beams")


@register_model("megaroll")
class LMEvalModel(TemplateLM):
    """lm-eval's interface to a checkpoint or an engine, with the conventions of its transformers back end.

    `pretrained` is an engine, or a source for `megaroll.load`, which gets `options`. The engine batches by itself,
    so `batch_size` is ignored. Under torchrun, every rank runs the same evaluation and the engine splits the work.
    """

    def __init__(
        self,
        pretrained: str | PathLike[str] | TextEngine | Model,
        *,
        seed: int = 1234,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        max_gen_toks: int = 256,
        chat_template_args: Mapping[str, Any] | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        batch_size: int | str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.seed = checks.integer("seed", seed)
        self.max_gen_toks = checks.integer("max_gen_toks", max_gen_toks, 1)
        if isinstance(pretrained, TextEngine | Model) and options:
            raise InvalidInputError(f"The engine is loaded already; pass {min(options)} to megaroll.load.")
        if not isinstance(pretrained, TextEngine | Model):
            pretrained = load(pretrained, **options)
        self._model = pretrained if isinstance(pretrained, Model) else Model(pretrained)
        self._text = Tokenizer(self._model.tokenizer)
        if self.engine.model.architecture.vision is not None:
            self.MULTIMODAL = True  # lm-eval also asks whether it is there
        if not self._text:
            raise InvalidInputError("lm-eval's tasks are text, and this model has no tokenizer; name one.")
        self.tokenizer = self._text.wrapped if hasattr(self._text.wrapped, "chat_template") else None
        self._prefix_token = self._model.first_token if prefix_token_id is None else prefix_token_id
        self._prefix_text = self._text.decode([self._prefix_token], skip_special_tokens=False)
        self._add_bos_token = add_bos_token
        self._chat_settings = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._chat_settings["enable_thinking"] = enable_thinking
        is_id = isinstance(think_end_token, int) or (think_end_token or "").isdecimal()
        self._think_end = int(think_end_token) if is_id and think_end_token is not None else think_end_token
        self._encode = functools.lru_cache(maxsize=4)(self._text.encode)  # a context comes once for each choice

    @property
    def engine(self) -> TextEngine:
        return self._model.engine

    @property
    def eot_token_id(self) -> int:
        return self._model.end_token

    @property
    def prefix_token_id(self) -> int:
        return self._prefix_token

    @property
    def max_length(self) -> int:
        return self.engine.max_length

    @property
    def tokenizer_name(self) -> str:
        """lm-eval keys its cache of rendered chats by this."""
        return f"megaroll-{derive_seed(getattr(self.tokenizer, 'chat_template', None), self._chat_settings):x}"

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return list(
            self._encode(string, self._adds_special(string) if add_special_tokens is None else add_special_tokens)
        )

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return render_chat(self._text, chat_history, add_generation_prompt, **self._chat_settings)

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        if any(request.args == ("", "") for request in requests):  # which lm-eval would crash on
            raise InvalidInputError(NOTHING_TO_SCORE)
        if all(len(request.args) == 2 for request in requests):
            return super().loglikelihood(requests, disable_tqdm=True)
        pairs = map(self._pair_with_images, requests)
        return [(found.log_prob, found.is_greedy) for found in self._model.likelihoods(pairs, len(requests))]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = True) -> list[float]:
        texts = ([self._prefix_token, *self.tok_encode(request.args[0])] for request in requests)
        windows = [(index, pair) for index, tokens in enumerate(texts) for pair in self._model.windows(tokens)]
        found = self._model.likelihoods((pair for _, pair in windows), len(windows))
        totals = [0.0] * len(requests)
        for (index, _), likelihood in zip(windows, found, strict=True):
            totals[index] += likelihood.log_prob
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = True) -> list[str]:
        prompts: list[Any] = []
        each = []
        repeats = Counter[str]()
        end_text = self._text.decode([self.eot_token_id], skip_special_tokens=False) if self.tokenizer else None
        for request in requests:
            context, settings = request.args[:2]
            images = lm_eval_images.images_of(request)
            tokens = (
                self._with_placeholders(context, images) if images else self.tok_encode(context) or [self._prefix_token]
            )
            if images and "max_length" in settings:
                raise UnsupportedError(
                    "A task with images cannot have the generation setting max_length; use max_gen_toks."
                )
            params = sampling_params(settings, self.max_gen_toks)
            assert params.max_tokens is not None
            if (room := self._model.fitting(len(tokens) + params.max_tokens) - params.max_tokens) < 1:
                raise InvalidInputError(
                    f"The task generates up to {params.max_tokens:,} tokens, but max_length is {self.max_length:,}; "
                    "raise it, or lower max_gen_toks."
                )
            prompts.append(tokens if images else tokens[-room:])  # an image is never cut
            repeats[context] += 1
            seed = derive_seed(self.seed if params.seed is None else params.seed, prompts[-1], repeats[context])
            max_tokens = settings["max_length"] - len(prompts[-1]) if "max_length" in settings else params.max_tokens
            each.append(dataclasses.replace(params, seed=seed, max_tokens=max(1, max_tokens)))
            if images:
                prompts[-1] = MultimodalPrompt(tokens, images)
        texts = []
        # With reasoning, the stop strings are only cut from the answer afterwards.
        sent = each if self._think_end is None else [dataclasses.replace(params, stop=None) for params in each]
        for request, params, (result,) in zip(requests, each, self._model.completions(prompts, sent), strict=True):
            if (
                result.finish_reason == "length"
                and len(result.generated_tokens) < (params.max_tokens or 0)
                and len(request.args) > 2
            ):
                raise InvalidInputError(
                    f"A question with its images has {len(result.prompt_tokens):,} tokens, and max_length cuts its "
                    "answer short; raise max_length, or shrink the images with processor_options."
                )
            # Decoded without the prompt, as lm-eval's other back ends do: some tokenizers then drop a leading space.
            text = self._answer(result.generated_tokens, request.args[1].get("skip_special_tokens", True))
            stops = [*(params.stop or ()), *([end_text] if end_text and not params.ignore_eos else [])]
            texts.append(postprocess_generated_text(text, stops, None))
        return texts

    def _answer(self, tokens: list[int], skip_special_tokens: bool) -> str:
        """What follows the last `think_end_token`. Without one, all of the text is the answer, as in lm-eval."""
        if isinstance(end := self._think_end, int):
            start = max((at + 1 for at, token in enumerate(tokens) if token == end), default=0)
            return self._text.decode(tokens[start:], skip_special_tokens).lstrip()
        text = self._text.decode(tokens, skip_special_tokens)
        return postprocess_generated_text(text, None, end)

    def _adds_special(self, text: str) -> bool:
        """A chat template may have put the first token there already."""
        return self._add_bos_token is not False and not text.startswith(self._prefix_text)

    def _with_placeholders(self, text: str, images: list[Any]) -> list[int]:
        return lm_eval_images.tokenize(self.engine.text_generation_controller, text, images, self._adds_special(text))

    def _pair_with_images(self, request: Instance) -> tuple[Any, list[int]]:
        """A choice with no context is also scored without its images."""
        context, continuation = request.args[:2]
        if not context:
            return [self._prefix_token], self.tok_encode(continuation, add_special_tokens=False)
        if not (images := lm_eval_images.images_of(request)):
            return self._encode_pair(context, continuation)
        encode = functools.partial(self._with_placeholders, images=images)
        tokens, ending = self._text.encode_pair(context, continuation, encode)
        return MultimodalPrompt(tokens, images), ending

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        if not context.strip():  # all of it goes with the continuation, so there is no boundary
            return super()._encode_pair(context, continuation)
        return self._text.encode_pair(context, continuation, self.tok_encode)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        pairs = ((context or [self._prefix_token], continuation) for _, context, continuation in requests)
        return [(found.log_prob, found.is_greedy) for found in self._model.likelihoods(pairs, len(requests))]


def render_chat(
    tokenizer: Tokenizer, chat_history: list[dict[str, str]], add_generation_prompt: bool = True, **settings: Any
) -> str:
    chat_history = lm_eval_images.with_image_parts(chat_history, tokenizer.wrapped)
    return tokenizer.render_chat(chat_history, continue_final_message=not add_generation_prompt, **settings)


def sampling_params(generation_kwargs: Mapping[str, Any], max_gen_toks: int = 256) -> SamplingParams:
    """A task's generation settings. One that would be ignored is refused."""
    try:
        given = normalize_gen_kwargs(dict(generation_kwargs), max_gen_toks)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"Cannot use the generation settings ({error}); correct them.") from None
    checks.known_names("generation setting", given, (*_SAMPLING, *_OTHER_SETTINGS))
    if given.get("num_beams", 1) != 1:
        raise UnsupportedError("There is no beam search; set num_beams to 1.")
    fields: dict[str, Any] = {"temperature": 1.0 if given["do_sample"] else 0.0}
    fields |= {name: given[name] for name in _SAMPLING if given.get(name) is not None}
    more_stops = given.get("stop") or []
    stops = [*given["until"], *([more_stops] if isinstance(more_stops, str) else more_stops)]
    return SamplingParams(
        **fields,
        max_tokens=given["max_gen_toks"],
        stop=[stop for stop in stops if stop],
        skip_special_tokens=False,  # a stop string may be a special token
    )
