"""SGLang's `meta_info` of a sample, and its rule for the text of a stop."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from megaroll.controllers.details import Detail, DetailOptions
from megaroll.controllers.params import SamplingParams
from megaroll.engines.frontend.outputs import Delta
from megaroll.server.fields import Fields
from megaroll.server.output_stream import OutputStream
from megaroll.server.service import Model
from megaroll.server.spelling import finite, likeliest, positions

_Position = tuple[int, float | None, dict[int, float]]


@dataclass(frozen=True, kw_only=True)
class MetaInfo:
    model: Model
    id: str
    logprobs: bool
    num_top: int
    routes_start: int | None
    prompt_start: int = -1  # of the prompt's rows; -1 for none
    spells: bool = False

    def of(self, stream: OutputStream, sample: Delta) -> dict[str, Any]:
        """`sample` holds all of its output so far."""
        prompt = sample.prompt
        finish = sample.finish
        assert prompt is not None
        meta: dict[str, Any] = {
            "id": self.id,
            "finish_reason": _finish_reason(sample),
            "prompt_tokens": len(prompt.tokens),
            "completion_tokens": len(sample.tokens),
            "cached_tokens": prompt.num_cached_tokens,
            "weight_version": finish and stream.weight_versions[sample.index],
        }
        options = stream.generation.details or DetailOptions()
        if self.logprobs:
            meta |= self._scores(sample, options)
        if finish is not None and options.kept_sets:
            kept_sets = [detail.kept_set for detail in finish.details or () if detail.kept_set is not None]
            meta["top_p_token_ids"] = _packed(np.concatenate(kept_sets) if kept_sets else [])
            meta["top_p_token_offsets"] = _packed(np.cumsum([0, *map(len, kept_sets)]))
        if finish is not None and finish.routed_experts is not None:
            meta |= self._routes(finish.routed_experts, len(prompt.tokens) + len(sample.tokens))
        return meta

    def _scores(self, sample: Delta, options: DetailOptions) -> dict[str, Any]:
        prompt = sample.prompt
        assert prompt is not None
        start = self.prompt_start
        scored: list[_Position] = []
        if 0 <= start < len(prompt.tokens):  # the first row has no value, wherever it stands
            later = positions(prompt.tokens[start + 1 :], prompt.log_probs[start:], prompt.top_logprobs[start:])
            scored = [(prompt.tokens[start], None, {}), *later]
        generated: list[_Position] = list(positions(sample.tokens, sample.log_probs, sample.top_logprobs))
        meta: dict[str, Any] = {}
        for side, rows in (("input", scored), ("output", generated)):
            meta[f"{side}_token_logprobs"] = [self._row(token, log_prob) for token, log_prob, _ in rows]
            if self.num_top:
                tops = [[self._row(*pair) for pair in likeliest(top, self.num_top)] for _, _, top in rows]
                meta[f"{side}_top_logprobs"] = [top or None for top in tops]
        if options.tokens or options.tokens_by_position:
            found = prompt.details or {}
            later_rows = [
                self._chosen(options.tokens_at(position), found.get(position))
                for position in range(start + 1, start + len(scored))
            ]
            meta["input_token_ids_logprobs"] = [None, *later_rows] if scored else []
            details = sample.finish and sample.finish.details
            meta["output_token_ids_logprobs"] = [self._chosen(options.tokens, each) for each in details or ()]
        return meta

    def _chosen(self, tokens: Sequence[int], detail: Detail | None) -> list[list[Any]]:
        log_probs = [] if detail is None or detail.log_probs is None else detail.log_probs.tolist()
        return [self._row(token, finite(log_prob)) for token, log_prob in zip(tokens, log_probs, strict=False)]

    def _row(self, token: int, log_prob: float | None) -> list[Any]:
        return [log_prob, token, self.model.speller.text(token) if self.spells else None]

    def _routes(self, routes: list[list[list[int]]], num_tokens: int) -> dict[str, Any]:
        """[every token but the last, layer, top-k], with zeros for the dense layers."""
        start = self.routes_start or 0
        if len(routes) != num_tokens - 1 or start >= len(routes):  # it was aborted in its prefill, or has no rows
            return {}
        architecture = self.model.controller.model.architecture
        experts = architecture.experts
        assert experts is not None
        table = np.zeros((len(routes) - start, architecture.num_layers, experts.topk), np.int32)
        table[:, sorted(experts.layers)] = routes[start:]
        return {"routed_experts": _packed(table), "routed_experts_start_len": start}


def routes_start(fields: Fields) -> int | None:
    """The first position whose routed experts are wanted, if any are."""
    start: int = fields.integer("routed_experts_start_len", 0, default=0)
    return start if fields.take("return_routed_experts", bool) else None


def text_at_stop(model: Model, params: SamplingParams, delta: Delta, keeps_stop: bool) -> str:
    """The engine leaves out a stop string, and keeps a stop token's text. Here `keeps_stop` decides on both."""
    matched = delta.finish and delta.finish.matched
    if matched is None or model.controller.tokenizer is None:
        return delta.text
    if params.skip_special_tokens and model.speller.is_special(delta.tokens[-1]):
        return delta.text
    if isinstance(matched, int):
        return delta.text if keeps_stop else delta.text.removesuffix(model.speller.text(matched))
    return delta.text + str(matched) if keeps_stop else delta.text


def _finish_reason(sample: Delta) -> dict[str, Any] | None:
    if (finish := sample.finish) is None:
        return None
    more: dict[str, Any] = {"stop": {"matched": finish.matched}, "length": {"length": finish.num_tokens}}
    return {"type": finish.reason, **more.get(finish.reason, {})}


def _packed(values: Any) -> str:
    return base64.b64encode(np.asarray(values, "<i4").tobytes()).decode()
