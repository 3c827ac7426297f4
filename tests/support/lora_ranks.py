"""What each rank of test_lora_layouts.py runs: `lora_ranks.py JOBS.json` writes JOBS.RANK.json."""

import dataclasses
import json
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.results import bits, mixed_requests

import megaroll
from megaroll import JsonSchema, LoRARequest, Regex

SMALL = {"max_batch_tokens": 48, "kv_cache_tokens": 320, "max_loras": 2, "max_cached_loras": 2}
SCHEMA = {"type": "object", "properties": {"a long key": {"type": "boolean"}}, "required": ["a long key"]}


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
        return [*found, 99 in engine.list_loras()]


if __name__ == "__main__":
    path = Path(sys.argv[1])
    results = {name: run(job) for name, job in json.loads(path.read_text()).items()}
    path.with_suffix(f".{os.environ['RANK']}.json").write_text(json.dumps(results))
