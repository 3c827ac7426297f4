"""Writes a step's sampled tokens and scores into its requests, and finishes those that stop."""

import numpy as np
import torch

from megaroll.base.errors import Failure, FailureKind
from megaroll.controllers import sampling
from megaroll.controllers.details import TOO_MANY_KEPT, Detail
from megaroll.controllers.request import Request
from megaroll.controllers.text import TextGenerationController
from megaroll.engines.scheduling.scheduler import Scheduler
from megaroll.engines.scheduling.sequence import Sequence
from megaroll.engines.step import routed_experts
from megaroll.engines.step.model_input import SampleSlot, Scoring, StepPlan
from megaroll.engines.step.runner import Runner
from megaroll.engines.step.sampler import ModelOutput
from megaroll.ops.sampler_types import EDITS_NOT_FINITE, NOT_FINITE, SamplerOutput


class OutputProcessor:
    def __init__(self, scheduler: Scheduler, controller: TextGenerationController, runner: Runner) -> None:
        self._scheduler = scheduler
        self._controller = controller
        self._runner = runner
        self.weight_version = 0
        self._routes = np.empty(0)  # of the step being committed, by sampling entry
        self._details: dict[int, Detail] = {}  # likewise

    def commit(self, plan: StepPlan, output: ModelOutput) -> None:
        if output.routes is not None:
            self._routes = routed_experts.by_entry(output.routes, plan.model_input)
        self._details = output.details or {}
        for scoring in plan.scorings:
            self._take_scores(scoring, output.sampler_output)
        for slot in () if plan.step.decodes else plan.sample_slots:
            if slot.sequence.forks:
                self._scheduler.fork(slot.sequence)
        # Draft tokens are verified one depth at a time, so that logits are processed only for tokens that are emitted.
        sample_slots = plan.sample_slots
        depth = 0
        while sample_slots:
            if plan.model_input.needs_processing:
                self._sample_processed(plan, output, sample_slots, depth)
            sample_slots = self._emit(sample_slots, depth, output.sampler_output)
            depth += 1
        for sequence, draft in zip(plan.drafted_for, output.drafts, strict=True):
            sequence.draft = draft

    def _take_scores(self, scoring: Scoring, sampler_output: SamplerOutput) -> None:
        sequence, positions, first = scoring
        request = sequence.request
        for index, position in enumerate(positions, first):
            # The other samples of a prompt take its scores from this one, even if it is being aborted.
            if sequence.finished or (sequence.abort_after_step and not sequence.generates):
                return
            if (token := sampler_output.tokens.item(index)) < 0:
                return self._scheduler.finish(sequence, "error", sampling.FAILURES[token])
            if position + 1 >= len(request.prompt_tokens):
                self._append(sequence, sampler_output, index)
                continue
            self._add_route(request, index)
            if index in self._details and (details := request.decoding.details) is not None:
                details.prompt[position + 1] = self._details[index]
            if request.prompt_log_probs is not None:
                request.prompt_log_probs.append(sampler_output.log_probs.item(index))
                if request.prompt_top_logprobs is not None:
                    request.prompt_top_logprobs.append(_top(sampler_output, index))
        sequence.to_score = range(positions.stop, sequence.to_score.stop)
        if not sequence.generates and not sequence.to_score:
            self._scheduler.fork(sequence)
            self._scheduler.finish(sequence, "stop")

    def _sample_processed(
        self, plan: StepPlan, output: ModelOutput, sample_slots: list[SampleSlot], depth: int
    ) -> None:
        needs_processing = set(plan.model_input.needs_processing)
        by_added_tokens: dict[int, list[SampleSlot]] = {}  # only logits of one vocabulary can be stacked
        for slot in sample_slots:
            if slot.first_entry in needs_processing and wants_tokens(slot.sequence):
                by_added_tokens.setdefault(slot.sequence.request.decoding.num_added_tokens, []).append(slot)
        for added, same_vocabulary in by_added_tokens.items():
            # Each sample of a prompt gets its own copy of the logits, so their number is limited here too.
            max_rows = self._runner.sampler.max_rows
            for first in range(0, len(same_vocabulary), max_rows):
                self._process_and_sample(plan, output, same_vocabulary[first : first + max_rows], depth, added)

    def _process_and_sample(
        self, plan: StepPlan, output: ModelOutput, sample_slots: list[SampleSlot], depth: int, added: int
    ) -> None:
        indexes = [slot.first_entry + depth for slot in sample_slots]
        metadata = plan.model_input.sampling_metadata[indexes]
        logits = torch.from_numpy(np.stack([output.raw_logits[row] for row in metadata["row"].tolist()]))
        logits = logits.to(self._runner.model.device)
        edited = logits[:, : self._controller.vocab_size + added].clone(memory_format=torch.contiguous_format)
        for slot, row in zip(sample_slots, edited, strict=True):
            try:
                if wants_tokens(slot.sequence):
                    sampling.process_logits(slot.sequence.request, row)
            except Exception as error:
                failure = Failure(FailureKind.LOGITS_PROCESSOR, f"The logits processor raised {error!r}.")
                self._scheduler.finish(slot.sequence, "error", failure)
        metadata["row"] = metadata["edited_row"] = np.arange(len(sample_slots))
        sampled = self._runner.sampler.sample_processed(logits, metadata, edited, plan.model_input.masks, added)
        output.sampler_output.put(indexes, sampled)
        if wanted := plan.model_input.wanted_details:
            arguments = logits, metadata, edited, plan.model_input.masks, added
            self._details |= self._runner.sampler.details_of_processed(*arguments, indexes, wanted)
        for row in np.flatnonzero(sampled.tokens == NOT_FINITE).tolist():
            sequence = sample_slots[row].sequence
            if sequence.request.sampling_params.logits_processor is None and logits[row].max().isfinite():
                self._scheduler.finish(sequence, "error", sampling.FAILURES[EDITS_NOT_FINITE])

    def _emit(self, sample_slots: list[SampleSlot], depth: int, sampler_output: SamplerOutput) -> list[SampleSlot]:
        """Give each sequence one token. Returns those where it equals the draft token, which makes the next row valid.

        This is most of the host's work in a decode step, so `wants_tokens` and `_append` are written out.
        """
        tokens = sampler_output.tokens.tolist()
        log_probs = sampler_output.log_probs.tolist()
        after_token = self._controller.after_token
        details = self._details
        matching = []
        for slot in sample_slots:
            sequence, index, draft = slot
            request = sequence.request
            if request.finish_reason is not None or sequence.abort_after_step:
                continue
            index += depth
            if (token := tokens[index]) < 0:
                self._scheduler.finish(sequence, "error", sampling.FAILURES[token])
                continue
            if details and index in details and (own := request.decoding.details) and not own.append(details[index]):
                self._scheduler.finish(sequence, "error", TOO_MANY_KEPT)
                continue
            if request.generated_top_logprobs is None and request.routed_experts is None:
                request.generated_tokens.append(token)
                request.generated_log_probs.append(log_probs[index])
                request.weight_versions.append(self.weight_version)
            else:
                self._append(sequence, sampler_output, index)
            sequence.tokens.append(token)
            try:
                reason = after_token(request)
            except Exception as error:
                message = f"The tokenizer cannot decode token {token} ({error!r}); check it."
                self._scheduler.finish(sequence, "error", Failure(FailureKind.TOKENIZER, message))
                continue
            if reason is not None:
                self._scheduler.finish(sequence, reason)
                continue
            if request.decoding.streamed:
                sequence.notify()
            if draft and depth < len(draft) and token == draft[depth]:
                sequence.num_computed += 1
                matching.append(slot)
        return matching

    def _append(self, sequence: Sequence, sampler_output: SamplerOutput, index: int) -> None:
        request = sequence.request
        request.generated_tokens.append(sampler_output.tokens.item(index))
        request.generated_log_probs.append(sampler_output.log_probs.item(index))
        request.weight_versions.append(self.weight_version)
        if request.generated_top_logprobs is not None:
            request.generated_top_logprobs.append(_top(sampler_output, index))
        self._add_route(request, index)

    def _add_route(self, request: Request, index: int) -> None:
        if request.routed_experts is not None:
            request.routed_experts.append(self._routes[index].tolist())


def wants_tokens(sequence: Sequence) -> bool:
    return sequence.request.finish_reason is None and not sequence.abort_after_step


def _top(sampler_output: SamplerOutput, index: int) -> dict[int, float]:
    pairs = zip(sampler_output.top_tokens[index].tolist(), sampler_output.top_log_probs[index].tolist(), strict=True)
    return {token: log_prob for token, log_prob in pairs if token >= 0}
