"""transformers' model in a bare loop, which is faster than its `generate` and prefills a prompt's samples once.

Settings: `dtype` and `attention`.
"""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache

from benchmarks.peers.engines import Adapter, Sample
from benchmarks.peers.engines.detokenizer import Detokenizer
from benchmarks.peers.engines.sampling import Sampler
from benchmarks.workloads import Prompts, Workload


class Engine(Adapter):
    def __init__(self, model: Path, exports: dict[str, Path], threads: int, settings: dict[str, Any]) -> None:
        super().__init__(model, exports, threads, settings)
        torch.set_num_threads(threads)
        self.detokenizer = Detokenizer(model)
        self.decoder = AutoModelForCausalLM.from_pretrained(
            model, dtype=getattr(torch, settings["dtype"]), attn_implementation=settings["attention"]
        )

    @torch.inference_mode()
    def generate(self, workload: Workload, prompts: Prompts) -> list[Sample]:
        sampler = Sampler(workload)
        cache = DynamicCache(config=self.decoder.config)
        logits = self._forward(prompts, cache)
        if workload.samples > 1:
            cache.reorder_cache(torch.arange(len(prompts)).repeat_interleave(workload.samples))
        tokens = sampler.sample(logits.repeat_interleave(workload.samples, dim=0).numpy())
        for _ in range(workload.new_tokens - 1):
            tokens = sampler.sample(self._forward([[token] for token in tokens], cache).numpy())
        return self.detokenizer.samples(sampler.tokens, sampler.log_probs)

    def _forward(self, rows: Prompts, cache: DynamicCache) -> torch.Tensor:
        output = self.decoder(input_ids=torch.tensor(rows), past_key_values=cache, logits_to_keep=1)
        return output.logits[:, 0].float()
