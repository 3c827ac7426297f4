"""Runs work on the ranks of a replica: the leader sends it out, each stage does its part, the last one samples."""

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megaroll.base.options import EngineOptions
from megaroll.engines import sizing
from megaroll.engines.step import routed_experts
from megaroll.engines.step.model_input import ModelInput
from megaroll.engines.step.multimodal import EncoderCache
from megaroll.models.language_model import LanguageModel
from megaroll.models.lora.slots import AdapterSlots, output_slots
from megaroll.models.parallel import collectives
from megaroll.models.parallel.ranks import OUTCOME, PLAN
from megaroll.models.stages.cpu import FusedStage
from megaroll.models.stages.stage import Batch, Stage
from megaroll.ops import native
from megaroll.ops.backends import uses_triton
from megaroll.ops.sampler_types import SamplerOutput

if TYPE_CHECKING:
    from megaroll.models.stages.cuda import CudaStage
    from megaroll.ops.cuda.sampling import PendingSamplerOutput


class ModelOutput(NamedTuple):
    sampler_output: SamplerOutput
    raw_logits: dict[int, np.ndarray]  # by row


class Runner:
    """It leaves a caller's inference mode: buffers made there could not be written by a later call outside it."""

    @torch.inference_mode(False)
    def __init__(self, model: LanguageModel, num_blocks: int, options: EngineOptions) -> None:
        self.model, self.num_threads, self._ranks = model, sizing.num_threads(options), model.ranks
        self._cache_size = num_blocks, options.block_size
        self.encoder_cache = EncoderCache(model)
        max_tokens = min(
            options.max_batch_tokens or sizing.defaults(model).batch_tokens, num_blocks * options.block_size
        )
        self.adapters = AdapterSlots(model, options.max_loras, options.max_lora_rank, max_tokens)
        self._gpu_stage = _gpu_stage(model, *self._cache_size, options.deterministic)
        self.wake()
        self._vocab_size = model.architecture.vocab_size
        padded_size = model.architecture.padded_vocab_size
        self._softmax_size = padded_size if options.softmax_over_padding else self._vocab_size
        self.logits_rows = sizing.defaults(model).logits_rows
        self._followers = [rank for rank in self._ranks.replica if rank != self._ranks.leader]
        self._outputs: deque[ModelOutput | PendingSamplerOutput | None] = deque()
        # A pipeline overlaps its steps anyway, and replicas that share experts must agree on each.
        alone = self._ranks.num_stages == 1 and self._ranks.ep_group == self._ranks.replica
        self.can_run_ahead = self._gpu_stage is not None and alone

    def sleep(self) -> None:
        """Give back the KV cache, and all else that keeps the weights alive."""
        if self._gpu_stage is not None:
            self._gpu_stage.sleep()
        self.encoder_cache.forget()
        self.adapters.forget()
        del self.stage

    @torch.inference_mode(False)
    def wake(self) -> None:
        if self._gpu_stage is not None:
            self._gpu_stage.refresh()
        host_stage = FusedStage if FusedStage.supports(self.model) and not uses_triton(self.model.device) else Stage
        self.stage: Stage = self._gpu_stage or host_stage(self.model, *self._cache_size)

    def weights_changed(self) -> None:
        """The weights have new values or new addresses. The KV cache keeps its contents."""
        self.encoder_cache.forget()
        if self._gpu_stage is not None:
            self._gpu_stage.refresh()
        elif isinstance(self.stage, FusedStage):
            self.stage.forget_recordings()

    def close(self) -> None:
        """NCCL cannot destroy a group while a graph that uses it exists."""
        if self._gpu_stage is not None:
            self._gpu_stage.forget_graphs()
            self._gpu_stage.sleep()

    def launch(self, model_input: ModelInput) -> None:
        """On the leader: tell the others, and run our own stage."""
        if model_input.placeholders:
            self.encoder_cache.load_sources(model_input.placeholders)
        if model_input.adapters:
            new = {
                slot: adapter
                for slot, adapter in model_input.adapters.items()
                if not self.adapters.holds(slot, adapter)
            }
            model_input = model_input._replace(adapters=new)
        if self._followers:
            self._ranks.send(model_input, self._followers, PLAN)
        output = self._run(model_input)  # None while the last stage has yet to send it
        self._outputs.append(
            output if model_input.batch.tokens else ModelOutput(SamplerOutput.empty(model_input.draws), {})
        )

    def collect(self) -> ModelOutput:
        """On the leader: the outcome of the oldest launched work."""
        output = self._outputs.popleft()
        return self._receive_output() if output is None else _waited_for(output)

    def forget_outputs(self) -> None:
        """On the leader of a replica with one stage: nobody will collect what has been launched."""
        self._outputs.clear()

    def dismiss_followers(self) -> None:
        """They may exit once they are free, so what they owe of the steps in flight is taken now."""
        if self._followers:
            self._ranks.send(None, self._followers, PLAN)
            self._outputs = deque(self._receive_output() if each is None else each for each in self._outputs)

    def follow(self) -> None:
        """On the other ranks: run what the leader sends, until it dismisses us."""
        while (model_input := self._ranks.receive(self._ranks.leader, PLAN)) is not None:
            if (output := self._run(model_input)) is not None:
                self._ranks.send(_waited_for(output), [self._ranks.leader], OUTCOME)

    def sample(
        self,
        logits: Tensor,
        draws: np.ndarray,
        edited: Tensor | None = None,
        masks: np.ndarray | None = None,
        added: int = 0,
    ) -> SamplerOutput:
        """`added` tokens of an adapter take the place of the vocabulary's padding."""
        sizes = (self._vocab_size + added,) * 2 if added else (self._vocab_size, self._softmax_size)
        with native.using_threads(self.num_threads):
            draws, edited = self._without_placeholders(logits, draws, edited, added)
            return self.model.kernels.sample(logits, draws, sizes[0], sizes[1], edited, masks)

    def _without_placeholders(
        self, logits: Tensor, draws: np.ndarray, edited: Tensor | None = None, added: int = 0
    ) -> tuple[np.ndarray, Tensor | None]:
        """Rule them out for drawing. They still count in the model's own log-probabilities."""
        if not (tokens := [token for token in self.model.placeholder_tokens if 0 <= token < self._vocab_size]):
            return draws, edited
        if edited is None:
            draws, edited = (
                draws.copy(),
                logits[:, : self._vocab_size + added].clone(memory_format=torch.contiguous_format),
            )
            draws["edited_row"] = draws["row"]
        for token in tokens:
            edited[:, token].fill_(-torch.inf)
        return draws, edited

    def _run(self, model_input: ModelInput) -> "ModelOutput | PendingSamplerOutput | None":
        model = self.model
        # Neither our bits nor the buffers that we keep may depend on the modes of whoever calls us.
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(model.device.type, enabled=False),
            native.using_threads(self.num_threads),
        ):
            if not model_input.batch.tokens:
                model.serve_experts()
                return None
            hidden = None if model.pre_process else self._receive_hidden(model_input.batch)
            for slot, adapter in model_input.adapters.items() if model_input.adapters else ():
                self.adapters.load(slot, adapter)
            model_input.batch.needs_python = model_input.routes is not None
            with self.adapters.applied(model_input.batch), routed_experts.recorded(model, model_input):
                hidden = self.stage.forward(
                    model_input.batch, self._embed(model_input) if model.pre_process else hidden
                )
            if model.post_process:
                return self._draw(hidden, model_input)
            self._ranks.send_tensor(hidden.clone(), self._neighbour(+1), model.pg_collection.pp)
            return None

    def _embed(self, model_input: ModelInput) -> Tensor | None:
        """The first layer's input, or None if the tokens' own embeddings are all of it."""
        return (
            self.encoder_cache.embed(model_input.batch, model_input.placeholders) if model_input.placeholders else None
        )

    def _receive_output(self) -> ModelOutput:
        output = self._ranks.receive(self._ranks.sampler, OUTCOME)
        assert isinstance(output, ModelOutput)
        return output

    def _receive_hidden(self, batch: Batch) -> Tensor:
        model = self.model
        hidden = torch.empty(
            len(batch.tokens), model.config.hidden_size, dtype=model.activation_dtype, device=model.device
        )
        dist.recv(hidden, self._neighbour(-1), model.pg_collection.pp)
        return hidden

    def _neighbour(self, direction: int) -> int:
        group = self.model.pg_collection.pp
        return dist.get_global_rank(group, collectives.rank_in(group) + direction)

    def _draw(self, hidden: Tensor, model_input: ModelInput) -> "ModelOutput | PendingSamplerOutput | None":
        is_sampler, most = self._ranks.me == self._ranks.sampler, self.logits_rows
        slots = output_slots(model_input.batch) if model_input.batch.slots else None
        slots = slots if slots is not None and self.adapters.changes_logits(slots) else None
        if 0 < len(hidden) <= most and not model_input.needs_processing and slots is None:  # nearly every step
            if self._gpu_stage is not None:
                # Every rank with the logits draws the same tokens, and so can feed them to its next step.
                logits = self.stage.logits(hidden)
                draws, edited = self._without_placeholders(logits, model_input.draws)
                drawing = self._gpu_stage.start_draws(
                    logits, draws, self._vocab_size, self._softmax_size, edited, model_input.masks
                )
                return drawing if is_sampler else None
            if is_sampler:
                sampler_output = None
                if (
                    isinstance(self.stage, FusedStage)
                    and not self.model.placeholder_tokens
                    and model_input.masks is None
                ):
                    sampler_output = self.stage.draw(model_input.draws, self._vocab_size, self._softmax_size)
                return ModelOutput(
                    sampler_output
                    or self.sample(self.stage.logits(hidden), model_input.draws, masks=model_input.masks),
                    {},
                )
        output, rows = ModelOutput(SamplerOutput.empty(model_input.draws), {}), model_input.draws["row"]
        needs_processing = np.zeros(len(rows), dtype=bool)
        needs_processing[model_input.needs_processing] = True
        for members, logits, added in self._logits_in_parts(hidden, slots):
            if not is_sampler:
                continue
            here = np.isin(rows, members)
            indexes = np.flatnonzero(here & ~needs_processing)
            draws = model_input.draws[indexes]
            draws["row"] = members.searchsorted(draws["row"])
            output.sampler_output.put(indexes, self.sample(logits, draws, None, model_input.masks, added))
            for row in np.unique(rows[here & needs_processing]).tolist():
                output.raw_logits[row] = (
                    logits[int(members.searchsorted(row))].to("cpu", torch.float32, copy=True).numpy()
                )
        return output if is_sampler else None

    def _logits_in_parts(self, hidden: Tensor, slots: np.ndarray | None) -> Iterator[tuple[np.ndarray, Tensor, int]]:
        """Rows of `hidden` in ascending order, their logits, and the number of tokens that their adapter adds."""
        for first in range(0, len(hidden), self.logits_rows):
            some = hidden[first : first + self.logits_rows]
            if slots is None:
                yield np.arange(first, first + len(some)), self.stage.logits(some), 0
                continue
            for rows, logits, added in self.adapters.logits(some, slots[first : first + len(some)]):
                yield first + rows, logits, added


def _gpu_stage(model: LanguageModel, num_blocks: int, block_size: int, deterministic: bool) -> "CudaStage | None":
    if not uses_triton(model.device):
        return None
    from megaroll.models.stages.cuda import CudaStage

    return CudaStage(model, num_blocks, block_size, deterministic) if CudaStage.supports(model) else None


def _waited_for(output: "ModelOutput | PendingSamplerOutput") -> ModelOutput:
    return output if isinstance(output, ModelOutput) else ModelOutput(output.wait(), {})
