"""Whatever a client sends, the router answers, and never with a 500."""

import http.client
import json
import random

from support.foreign_worker import reply

from megaroll.router.app import FORWARDED_ROUTES, STATE_ROUTES, WORKER_ROUTES
from megaroll.web import CONTROL_ROUTES

NAMES = [
    *("prompt", "input_ids", "text", "prompts", "messages", "role", "content", "type", "image_url", "tools", "n"),
    *("tool_calls", "sampling_params", "model", "cache_salt", "image_data", "session_id", "lora_name", "stream"),
]
ATOMS = [None, True, 0, -1, 3, 2**63, 10**400, 1.5, 1e308, "", "user", "é😀\0" * 90, "\ud800", [], {}, [[]], [1] * 70]
BROKEN = [b"", b"[]", b"null", b"{", b"\xff\xfe{}", b'{"n": NaN}', b'{"n": 1e999}', b"[" * 5000, b'{"a":' * 300]
# None of these is a URL that the router takes.
QUERIES = ["", "", "?url=", "?url=%00", "?url=http://[", "?url=http://127.0.0.1:x", "?mode=%ff%", "?a=|{}\\", "?&=&"]


def value(rng, depth):
    kind = rng.randrange(4) if depth else 0
    if kind < 2:
        return rng.choice(ATOMS)
    return [value(rng, depth - 1) for _ in range(rng.randrange(4))] if kind == 2 else fields(rng, depth - 1)


def fields(rng, depth):
    chosen = {name: value(rng, depth) for name in rng.sample(NAMES, rng.randrange(5))}
    if depth > 1 and rng.random() < 0.3:
        chosen["messages"] = [{"role": value(rng, 0), "content": value(rng, 2)} | fields(rng, 1), value(rng, 1)]
    return chosen


def test_fuzz(pair, route, capfd):
    from support.tiny_hf import tiny_tokenizer

    rng = random.Random(0)
    methods = FORWARDED_ROUTES | dict.fromkeys(CONTROL_ROUTES + WORKER_ROUTES, "POST")
    methods |= dict.fromkeys((*STATE_ROUTES, "/health", "/workers", "/metrics", "/nowhere"), "GET")
    for worker in pair:
        worker.routes |= dict.fromkeys(methods, reply(200, {"tokens": [1]}))
    router, statuses = route(pair, tokenizer=tiny_tokenizer(), block_size=4), set()
    connection = http.client.HTTPConnection(router.url.removeprefix("http://"), timeout=60)
    for number in range(800):
        path = rng.choice([*methods, *["/v1/completions", "/v1/chat/completions", "/generate"] * 15])
        method = methods[path] if rng.random() < 0.9 else rng.choice(["GET", "POST", "DELETE"])
        body = json.dumps(fields(rng, 3)).encode() if rng.random() < 0.85 else rng.choice(BROKEN)
        headers = {
            rng.choice(["X-Session-Id", "Content-Type", "Accept"]): rng.choice([str(number), "\xe9", "", "a\tb"])
        }
        connection.request(method, path + rng.choice(QUERIES), body, headers)
        answer = connection.getresponse()
        text = answer.read()
        assert answer.status < 500, (method, path, body, text)
        assert answer.status == 200 or json.loads(text)["error"]["message"]
        statuses.add(answer.status)
    assert statuses == {200, 400, 404, 405} and router.workers("load") == [0, 0]
    routes = {sample.labels["route"] for sample in router.samples() if "route" in sample.labels}
    assert routes <= set(FORWARDED_ROUTES) and len(router.samples()) < 100
    assert "Traceback" not in capfd.readouterr().err
