"""Runs a step on the ranks of a replica: the leader sends it out, each stage does its part, the last one samples."""

from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from megaroll.base.options import EngineOptions
from megaroll.engines import sizing
from megaroll.engines.scheduling.cache_sizes import CacheSizes
from megaroll.engines.step import routed_experts
from megaroll.engines.step.model_input import ModelInput
from megaroll.engines.step.mtp import MtpRunner
from megaroll.engines.step.multimodal import EncoderCache
from megaroll.engines.step.sampler import ModelOutput, PendingOutput, Sampler
from megaroll.engines.step.transport import Transport
from megaroll.models.language_model import LanguageModel
from megaroll.models.lora.slots import AdapterSlots
from megaroll.models.stages.batch import as_numpy
from megaroll.models.stages.factory import new_stage
from megaroll.models.stages.stage import StageOptions
from megaroll.ops import native
from megaroll.ops.sampler_types import SamplerOutput


class Runner:
    """It leaves a caller's inference mode: buffers made there could not be written by a later call outside it."""

    @torch.inference_mode(False)
    def __init__(self, model: LanguageModel, sizes: CacheSizes, options: EngineOptions) -> None:
        ranks = model.ranks
        num_blocks = sizes.num_blocks
        defaults = sizing.defaults(model)
        max_tokens = min(options.max_batch_tokens or defaults.batch_tokens, num_blocks * options.block_size)
        self.model = model
        self._options = options
        self._stream: torch.cuda.Stream | None = None
        self._first_sizes = sizes
        self.num_threads = sizing.num_threads(options)
        stage_options = StageOptions(
            num_blocks,
            options.block_size,
            options.softmax_over_padding,
            options.deterministic,
            max_sequences=options.max_batch_size or defaults.batch_size,
            max_length=sizing.max_length(options, model, num_blocks * options.block_size),
            max_tokens=max_tokens,
            max_logits_rows=defaults.logits_rows,
            num_state_slots=sizes.num_state_slots,
            num_window_blocks=sizes.num_window_blocks,
        )
        self.stage = new_stage(model, stage_options)
        self.resident = self.stage.resident
        self._stages = [self.stage]  # a modality may add one, which then sleeps and wakes with it
        self._mtp = MtpRunner(model, stage_options) if options.speculation == "mtp" and model.post_process else None
        if self._mtp is not None:
            self._stages.append(self._mtp.stage)
        self.encoder_cache = EncoderCache(model)
        self.adapters = AdapterSlots(model, options.max_loras, options.max_lora_rank, max_tokens)
        self.sampler = Sampler(self.stage, self.adapters, defaults.logits_rows, self.num_threads)
        self._transport = Transport(model)
        self._outputs: deque[PendingOutput | None] = deque()  # None while the last stage has yet to send it
        self.can_run_ahead = self.stage.runs_ahead and ranks.num_stages == 1  # a pipeline overlaps its steps anyway

    def warm_up(self) -> None:
        """All ranks must call."""
        ranks = self.model.ranks
        # A trainer's layout may leave the last stage no layers, and so a plainer kind of stage than the leader's.
        limit = min(ranks.exchange(ranks.replica, self.resident.max_edited_entries))
        self.resident = self.resident._replace(max_edited_entries=limit)
        with self._own_modes():
            self.stage.warm_up()
            if self._mtp is not None:
                self._mtp.stage.warm_up()

    def launch(self, model_input: ModelInput) -> None:
        """On the leader: send the step to the followers, and run our own stage."""
        if model_input.multimodal:
            self.encoder_cache.load_sources(model_input.multimodal)
        if model_input.adapters:
            model_input.adapters = self.adapters.not_loaded(model_input.adapters)
        self._transport.broadcast_input(model_input)
        output = self._run(model_input)
        if not model_input.batch.tokens:
            output = PendingOutput(SamplerOutput.empty(model_input.sampling_metadata), {})
        self._outputs.append(output)

    def collect(self) -> ModelOutput:
        """On the leader: the output of the oldest launched step."""
        output = self._outputs.popleft()
        return self._transport.receive_output() if output is None else output.wait()

    def forget_outputs(self) -> None:
        """On the leader of a replica with one stage: nobody will collect what has been launched."""
        self._outputs.clear()

    def dismiss_followers(self) -> None:
        """On the leader. Followers may exit next, so the outputs of the steps in flight are received now."""
        self._transport.broadcast_input(None)
        self._outputs = deque(output or PendingOutput(*self._transport.receive_output()) for output in self._outputs)

    def follow(self) -> None:
        """On the other ranks: run what the leader sends, until it dismisses us."""
        while (model_input := self._transport.receive_input()) is not None:
            output = self._run(model_input)
            if output is not None and self.model.ranks.me == self.model.ranks.sampler:
                self._transport.send_output(output.wait())

    def weights_changed(self) -> None:
        """The weights have new values or new addresses. The KV cache keeps its contents."""
        self._follow_stream()
        self.encoder_cache.forget()
        if self.adapters.weights_changed():
            self.stage.forget_recordings()
        if self._mtp is not None:
            self._mtp.forget_weights()
        for stage in self._stages:
            stage.weights_changed()

    def sleep(self) -> None:
        """Give back the KV cache, and all else that keeps the weights alive."""
        for stage in self._stages:
            stage.sleep()
        self.encoder_cache.forget()
        self.adapters.forget()
        if self._mtp is not None:
            self._mtp.forget_weights()

    def release_cache(self) -> None:
        for stage in self._stages:
            stage.release_cache()

    def num_blocks_that_fit(self) -> int:
        """For `wake`, while the KV cache is released."""
        return sizing.num_blocks_on_waking(self._options, self.model, self._first_sizes)

    @torch.inference_mode(False)
    def wake(self, num_blocks: int) -> None:
        self._follow_stream()
        sizes = self._first_sizes.scaled_to(num_blocks)
        self.stage.resize_cache(num_blocks, sizes.num_state_slots, sizes.num_window_blocks)
        if self._mtp is not None:
            self._mtp.stage.resize_cache(num_blocks)
        for stage in self._stages:
            stage.wake()

    def close(self) -> None:
        for stage in self._stages:
            stage.close()

    def _run(self, model_input: ModelInput) -> PendingOutput | None:
        """This rank's part of the step. Only the last stage has an output."""
        model = self.model
        batch = model_input.batch
        with self._own_modes():
            if not batch.tokens:
                self.stage.serve_experts()
                if self._mtp is not None:
                    self._mtp.stage.serve_experts()
                return None
            if self._mtp and model_input.mtp and len(batch.outputs) < len(batch.tokens):
                batch = replace(batch, outputs=array("i", range(len(batch.tokens))))  # the MTP layer reads every row
            hidden = None if model.pre_process else self._transport.receive_hidden(len(batch.tokens))
            for slot, adapter in model_input.adapters.items():
                self.adapters.load(slot, adapter)
            with self.adapters.applied(batch), routed_experts.recorded(model, model_input) as routes:
                hidden = self.stage.forward(batch, self._embed(model_input) if model.pre_process else hidden)
            if routes is not None and not model.pre_process:
                routes.of_earlier_stages = self._transport.receive_routes()
            if model.post_process:
                output = self._sample(hidden, model_input) if self._mtp is None else self._draft(hidden, model_input)
                return output if routes is None else output._replace(routes=routes)
            self._transport.send_hidden(hidden)
            if routes is not None:
                self._transport.send_routes(routes.wait())
            return None

    @contextmanager
    def _own_modes(self) -> Iterator[None]:
        """Neither our results nor the buffers that we keep may depend on the modes of whoever calls us."""
        self._follow_stream()
        kind = "cuda" if self.model.device.type == "cuda" else "cpu"
        with (  # a step is short enough for the cost of entering these to show
            torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(),
            torch.set_grad_enabled(False),
            torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext(),
            native.using_threads(self.num_threads),
        ):
            yield

    def _follow_stream(self) -> None:
        """Work goes to the caller's CUDA stream. A step that ran ahead, or new weights, may be queued on another."""
        if self.model.device.type != "cuda":
            return
        stream = torch.cuda.current_stream(self.model.device)
        if self._stream is not None and stream != self._stream:
            stream.wait_stream(self._stream)
        self._stream = stream

    def _embed(self, model_input: ModelInput) -> Tensor | None:
        """The first layer's input, or None if the tokens' own embeddings are all of it."""
        if not model_input.multimodal:
            return None
        return self.encoder_cache.merge_into(self.stage.embed(model_input.batch), model_input.multimodal)

    def _sample(self, hidden: Tensor, model_input: ModelInput) -> PendingOutput:
        return self.sampler.sample(hidden, model_input)

    def _draft(self, hidden: Tensor, model_input: ModelInput) -> PendingOutput:
        """Sample, and then run the MTP layer."""
        assert self._mtp is not None
        batch = model_input.batch
        wanted = hidden
        if len(hidden) > len(batch.outputs):
            wanted = hidden.index_select(0, torch.tensor(as_numpy(batch.outputs)).to(hidden.device, non_blocking=True))
        output = self._sample(wanted, model_input)
        return output._replace(drafts=self._mtp.run(batch, model_input.mtp, hidden, output.sampler_output))
