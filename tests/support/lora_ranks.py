"""What each rank of test_lora_layouts.py runs: `lora_ranks.py JOBS.json` writes JOBS.RANK.json."""

import dataclasses
import json
import os
import sys
from pathlib import Path

from support.results import bits, mixed_requests

import megaroll
from megaroll import JsonSchema, LoRARequest, Regex, SamplingParams

SMALL = {"max_batch_tokens": 48, "kv_cache_tokens": 320, "max_loras": 2, "max_cached_loras": 2}
SCHEMA = {"type": "object", "properties": {"a long key": {"type": "boolean"}}, "required": ["a long key"]}


def beside_others(engine, bad, good):
    """Each way in, with a refused adapter among requests that can run. No adapter may leave the cache for it."""
    params = [SamplingParams(lora=lora, seed=0, n=2, max_tokens=2) for lora in (good, bad, None)]
    engine.add_lora(good)
    cached = engine.list_loras()
    results = engine.generate([[1, 2]] * 3, sampling_params=params)
    results += engine.score([[1, 2]] * 3, [[3], [4], [5]], lora=[bad, good, bad])
    request_id = engine.scheduler.add_request(prompt_tokens=[1], sampling_params=SamplingParams(lora=bad))
    results.append(engine.scheduler.completed_request_pool.pop(request_id))
    assert [each.error is not None for each in results] == [each.sampling_params.lora == bad for each in results]
    assert engine.list_loras() == cached
    return [repr([each.error or each.generated_log_probs for each in results])]


def run(job):
    loras = [LoRARequest(f"adapter {number}", number, path) for number, path in enumerate(job["adapters"], 1)]
    with megaroll.load(job["model"], **SMALL | job.get("load", {})) as engine:
        size = engine.model.architecture.vocab_size
        prompts, params = mixed_requests(8, max_tokens=4, stop=None)
        prompts = [[token % size for token in prompt[-20:]] for prompt in prompts]
        params = [dataclasses.replace(p, lora=[*loras, None][i % (len(loras) + 1)]) for i, p in enumerate(params)]
        if job.get("guided"):
            for index, structure in [(1, JsonSchema(SCHEMA)), (2, Regex("abc[d-f]+")), (4, Regex("[a-z]{2}-xyz-."))]:
                params[index] = dataclasses.replace(params[index], structured_output=structure, max_tokens=14)
        found = bits(engine.generate(prompts, sampling_params=params))
        for path in job.get("refused", ()):
            try:
                engine.add_lora(LoRARequest("bad", 99, path))
            except megaroll.MegarollError as error:
                found.append(str(error).partition("Adapter")[2])
            found += beside_others(engine, LoRARequest("bad", 99, path), loras[0])
        return [*found, 99 in engine.list_loras()]


if __name__ == "__main__":
    path = Path(sys.argv[1])
    results = {name: run(job) for name, job in json.loads(path.read_text()).items()}
    path.with_suffix(f".{os.environ['RANK']}.json").write_text(json.dumps(results))
