"""256 clients at once, of which some leave early and some send nonsense, while the weights are reloaded."""

import asyncio
import json
import random
import time
from collections import Counter

import aiohttp
import psutil
import pytest
from support.command import TIMEOUT
from support.paths import FIXTURES, needs
from support.server import serving
from support.traffic import bits_of, completion, expected_bits

import megaroll

CLIENTS = 256


def cases_for(engine):
    rng, cases = random.Random(0), []
    for seed in range(48):
        prompt = list(range(1, rng.choice([2, 20, 36]))) + rng.choices(range(100), k=rng.randint(1, 5))
        sampling = {"seed": seed, "n": rng.choice([1, 1, 2]), "max_tokens": rng.randint(1, 20)}
        cases.append((completion(prompt, **sampling), expected_bits(engine, prompt, **sampling)))
    return cases


async def one_request(session, rng, body, expected):
    kind = rng.choice(["whole", "whole", "streamed", "streamed", "leaves", "malformed"])
    if kind == "malformed":
        text = json.dumps(body | rng.choice([{"n": -1}, {"prompt": [10**9]}, {"seed": "x"}, {"other": 1}]))
        async with session.post("/v1/completions", data=rng.choice([text, text[:-5]])) as response:
            assert response.status == 400 and (await response.json())["error"]
    elif kind == "leaves":
        timeout = aiohttp.ClientTimeout(total=rng.uniform(0.001, 0.5))
        try:
            async with session.post(
                "/v1/completions", json=body | {"stream": rng.random() < 0.5}, timeout=timeout
            ) as response:
                assert response.status == 200
                await response.content.readany()
        except TimeoutError:
            pass
    else:
        async with session.post("/v1/completions", json=body | {"stream": kind == "streamed"}) as response:
            assert response.status == 200
            text = await response.text()
        found = [([], []) for _ in expected]
        for part in [text] if kind == "whole" else [line[6:] for line in text.split("\n\n")[:-2]]:
            answer = json.loads(part)
            for choice, (tokens, log_probs) in zip(answer["choices"], bits_of(answer), strict=True):
                found[choice["index"]][0].extend(tokens)
                found[choice["index"]][1].extend(log_probs)
        assert found == expected
    return kind


async def soak(server, cases, copies, seconds, update_seconds):
    """`copies` hold equal weights, so every answer can be checked bit for bit. Returns counts, and memory over time."""
    deadline, counts, megabytes = time.monotonic() + seconds, Counter(), []

    async def client(rng):
        while time.monotonic() < deadline:
            counts[await one_request(session, rng, *rng.choice(cases))] += 1

    async def trainer():
        while time.monotonic() < deadline:
            await asyncio.sleep(update_seconds)
            body = {"model_path": str(copies[counts["updates"] % len(copies)])}
            async with session.post("/update_weights_from_disk", json=body) as response:
                assert response.status == 200
            counts["updates"] += 1
            megabytes.append(psutil.Process(server.process.pid).memory_info().rss / 1e6)

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=TIMEOUT / 3)
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=timeout) as session:
        await asyncio.gather(trainer(), *(client(random.Random(number)) for number in range(CLIENTS)))
    server.wait_until_idle()
    assert len(counts) == 5
    return counts, megabytes


def test_a_few_seconds(server, engine, root):
    asyncio.run(soak(server, cases_for(engine), [root / "first"], seconds=2, update_seconds=0.5))


@pytest.mark.slow
@needs(FIXTURES)
def test_five_minutes():
    copies = [FIXTURES / "llama_tp2pp2_dist", FIXTURES / "llama_tp2pp2_legacy"]
    with megaroll.load(copies[0], device="cpu", num_threads=1) as engine:
        cases = cases_for(engine)
    with serving(copies[0], "--enable-control", "--control-root", FIXTURES, "--kv-cache-tokens", 2048) as server:
        counts, megabytes = asyncio.run(soak(server, cases, copies, seconds=300, update_seconds=3))
        print(dict(counts), server.metrics()["num_preemptions_total"], [round(value) for value in megabytes[::5]])
        fifth = len(megabytes) // 5
        assert max(megabytes[-fifth:]) - max(megabytes[: 2 * fifth]) < 10
        # Only an empty queue has room for a request of its own size.
        server.post("/v1/completions", {"prompt": [[5]] * 16, "n": 256, "max_tokens": 1})
        assert "Traceback" not in server.log
