"""The engines on a GPU. Two are loaded at once, so each gives back all but its weights between its runs."""

import functools
import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.interpreter import allow_new_numpy
from benchmarks.peers import gpu_models
from benchmarks.peers.engines import Adapter, Sample
from benchmarks.peers.engines.detokenizer import Detokenizer
from benchmarks.peers.gpu_workloads import REST, TRAIN
from benchmarks.workloads import Prompts, Workload


class Engine(Adapter):
    """The worker's adapter. `settings["engine"]` names one of the classes below."""

    def __init__(self, model: Path, exports: dict[str, Path], threads: int, settings: dict[str, Any]) -> None:
        settings = dict(settings)
        self.peer: _Peer = _PEERS[settings.pop("engine")](model, settings.pop("device"), settings)

    def reset(self, workload: Workload) -> None:
        if workload.name == REST:
            self.peer.rest()
            gc.collect()
            torch.cuda.empty_cache()
        else:
            self.peer.get_ready(workload)
        _wait_for_the_gpu()

    def generate(self, workload: Workload, prompts: Prompts) -> Sequence[Sample]:
        if workload.name == REST:
            return []
        if workload.name != TRAIN:
            return self.peer.generate(workload, prompts)
        self.peer.train(prompts)
        _wait_for_the_gpu()
        return [Sample([0], [], "") for _ in prompts]


def _wait_for_the_gpu() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


class _Peer:
    def __init__(self, folder: Path, device: str, settings: dict[str, Any]) -> None: ...

    def get_ready(self, workload: Workload) -> None: ...

    def rest(self) -> None: ...

    def generate(self, workload: Workload, prompts: Prompts) -> Sequence[Sample]:
        raise NotImplementedError

    def train(self, prompts: Prompts) -> None:
        """The forward and backward pass of the log-probabilities of all but each prompt's first token."""
        raise NotImplementedError


class _Megaroll(_Peer):
    def __init__(self, folder: Path, device: str, settings: dict[str, Any]) -> None:
        from transformers import AutoTokenizer

        import megaroll

        if gpu_models.is_rehearsal():
            allow_new_numpy()
        self._new_model = functools.partial(gpu_models.megaroll_model, folder, device)
        self._trained: Any = None
        controller = megaroll.TextGenerationController(self._new_model(), AutoTokenizer.from_pretrained(folder))
        gc.collect()  # the weights' first copy would count against the KV cache
        self.engine = megaroll.TextEngine(controller, **settings)

    def get_ready(self, workload: Workload) -> None:
        if workload.name == TRAIN:
            if self._trained is None:
                self._trained = self._new_model(for_training=True).train()
        else:
            self.engine.wake()

    def rest(self) -> None:
        self.engine.sleep()  # which also empties its prefix cache
        if self._trained is not None:
            self._trained.zero_grad()

    def generate(self, workload: Workload, prompts: Prompts) -> list[Sample]:
        from megaroll import SamplingParams

        params = SamplingParams(
            n=workload.samples, max_tokens=workload.new_tokens, temperature=workload.temperature, ignore_eos=True
        )
        results = self.engine.generate(prompts, sampling_params=params)
        return [Sample(each.generated_tokens, each.generated_log_probs, each.generated_text) for each in results]

    def train(self, prompts: Prompts) -> None:
        from megaroll import rl

        log_probs = rl.log_probs(self._trained, [each[:1] for each in prompts], [each[1:] for each in prompts])
        torch.cat(log_probs).mean().backward()


class _Transformers(_Peer):
    """Its model in a bare loop that samples on the device and waits for it only at the end."""

    def __init__(self, folder: Path, device: str, settings: dict[str, Any]) -> None:
        self.detokenizer = Detokenizer(folder)
        self.device = device
        self.model = gpu_models.transformers_model(folder, device)

    def rest(self) -> None:
        self.model.zero_grad()

    def train(self, prompts: Prompts) -> None:
        tokens = torch.tensor(prompts, device=self.device)
        self.model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()

    @torch.inference_mode()
    def generate(self, workload: Workload, prompts: Prompts) -> list[Sample]:
        from transformers import DynamicCache

        cache, rows = DynamicCache(config=self.model.config), torch.tensor(prompts, device=self.device)
        tokens, log_probs = [], []
        for step in range(workload.new_tokens):
            logits = self.model(input_ids=rows, past_key_values=cache, logits_to_keep=1).logits[:, 0].float()
            # cuDNN's attention, which torch prefers on Hopper, would build a plan for each new length.
            torch.backends.cuda.enable_cudnn_sdp(step + 1 == workload.new_tokens)
            if step == 0 and workload.samples > 1:
                cache.batch_repeat_interleave(workload.samples)
                logits = logits.repeat_interleave(workload.samples, dim=0)
            if workload.greedy:
                rows = logits.argmax(-1, keepdim=True)
            else:
                rows = torch.multinomial((logits / workload.temperature).softmax(-1), 1)
                log_probs.append(logits.log_softmax(-1).gather(1, rows))
            tokens.append(rows)
        reported = torch.cat(log_probs, 1).tolist() if log_probs else [[] for _ in range(len(rows))]
        return self.detokenizer.samples(torch.cat(tokens, 1).tolist(), reported)


class _Vllm(_Peer):
    def __init__(self, folder: Path, device: str, settings: dict[str, Any]) -> None:
        from vllm import LLM

        free, total = torch.cuda.mem_get_info()
        self.llm = LLM(
            str(folder),
            dtype="bfloat16",
            load_format="auto" if gpu_models.has_weights(folder) else "dummy",
            gpu_memory_utilization=0.9 * free / total,
            enable_sleep_mode=True,
        )

    def get_ready(self, workload: Workload) -> None:
        self.llm.wake_up()

    def rest(self) -> None:
        self.llm.sleep()  # which also empties its prefix cache

    def generate(self, workload: Workload, prompts: Prompts) -> list[Sample]:
        from vllm import SamplingParams

        params = SamplingParams(
            n=workload.samples,
            max_tokens=workload.new_tokens,
            temperature=workload.temperature,
            ignore_eos=True,
            logprobs=None if workload.greedy else 0,
        )
        results = self.llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        samples = []
        for output in (output for result in results for output in result.outputs):
            steps = zip(output.token_ids, output.logprobs or (), strict=False)
            samples.append(Sample(list(output.token_ids), [step[token].logprob for token, step in steps], output.text))
        return samples


class _Megatron(_Peer):
    def __init__(self, folder: Path, device: str, settings: dict[str, Any]) -> None:
        from benchmarks.peers.engines import megatron

        with mock.patch.object(megatron, "open_checkpoint", lambda _: gpu_models.checkpoint(folder, device)):
            self.adapter = megatron.Engine(folder, {}, 1, {"dtype": "bfloat16"})

    def get_ready(self, workload: Workload) -> None:
        self.adapter.reset(workload)

    def rest(self) -> None:
        vars(self.adapter).pop("engine", None)

    def generate(self, workload: Workload, prompts: Prompts) -> list[Sample]:
        return self.adapter.generate(workload, prompts)


_PEERS: dict[str, type[_Peer]] = {
    "megaroll": _Megaroll,
    "transformers": _Transformers,
    "vllm": _Vllm,
    "megatron": _Megatron,
}
