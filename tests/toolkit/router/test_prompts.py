"""Which requests find each other's worker, by each source of tokens."""

import json
import random

import pytest
from support.foreign_worker import reply
from support.router import eventually

from megaroll.router import demands, metrics


def text(seed, length=900):
    return "".join(random.Random(seed).choices("abcdefg hij", k=length))


def user(content):
    return {"role": "user", "content": content}


def picture(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def tokenize(exchange):
    fields = json.loads(exchange.body)
    spelled = fields.get("prompt") or "".join(f"<{m['role']}>{m['content']}" for m in fields["messages"])
    exchange.reply(200, {"tokens": list((spelled + "<think>" * 20 * fields.get("add_generation_prompt", 1)).encode())})


@pytest.fixture(params=["characters", "worker", "tokenizer"])
def source(request):
    return request.param


@pytest.fixture
def router(source, pair, route):
    if source == "tokenizer":
        from support.tiny_hf import tiny_tokenizer

        return route(pair, tokenizer=tiny_tokenizer())
    if source == "worker":
        pair[1].routes["/tokenize"] = tokenize
    return route(pair)


def hits(router, **fields):
    """The blocks that the router found of the prompt, and all its blocks."""
    before = router.metric("hit_blocks_total"), router.metric("blocks_total")
    router.worker_for(**fields)
    return router.metric("hit_blocks_total") - before[0], router.metric("blocks_total") - before[1]


def test_prefixes_are_found_and_keys_cover_all_that_shapes_the_cache(router, source):
    chats = [[user(text(seed))] for seed in range(4)]
    homes = [router.worker_for(messages=chat) for chat in chats]
    assert homes[0] != homes[1]
    for number in (1, 1, 3, 0, 2):
        _, seen = hits(router, messages=chats[number])
        chats[number] += [{"role": "assistant", "content": "a", "refusal": None}, user(text(f"{number}{seen}"))]
        assert hits(router, messages=chats[number])[0] == seen > 0
        assert router.worker_for(messages=chats[number]) == homes[number]
    assert router.metric("prompts_total", source=source) >= 9
    assert router.metric("prompts_total", source="characters") == (19 if source == "characters" else 0)

    for scope in ({}, {"model": "adapter"}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"image_data": "x"}):
        assert hits(router, prompt=text("scope"), **scope)[0] == 0
        assert hits(router, prompt=text("scope") + "more", temperature=0, **scope)[0] > 0

    def seeing(data, question):
        return hits(router, messages=[user([picture(data), {"type": "text", "text": question}])])

    assert seeing("AAAA", "What?")[0] == 0 and seeing("BBBB", "What?")[0] == 0
    assert seeing("AAAA", "Why?")[0] > 0


def test_token_ids_are_read_in_each_dialect(pair, route):
    router, ids = route(pair, block_size=4), list(range(16))
    for worker in pair:
        worker.routes |= {"/generate": reply(200, {}), "/api": reply(200, {})}
    home = router.worker_for(prompt=ids)
    answers = [
        router.post("/v1/completions", {"prompt": [ids, [1]]}),
        router.post("/generate", {"input_ids": ids, "sampling_params": {"n": 2}}),
        router.call("PUT", "/api", json={"prompts": [ids]}),
    ]
    assert [answer.headers["x-megaroll-worker"] for answer in answers] == [home] * 3
    assert router.metric("hit_blocks_total") == 12 and router.metric("prompts_total", source="request") == 4


def test_characters_serve_when_tokenizing_fails(pair, route):
    pair[0].routes["/tokenize"] = tokenize
    pair[1].routes["/tokenize"] = reply(200, {"tokens": []})  # llama.cpp's, which wants another field
    router = route(pair)
    for number, failing in enumerate([reply(500, b"no"), reply(200, {"tokens": ["a"]}), lambda each: each.die()], 1):
        pair[0].routes["/tokenize"] = failing
        assert router.worker_for(prompt=text(number)) == router.worker_for(prompt=text(number))
        assert router.metric("prompts_total", source="characters") == 2 * number
    pair[0].routes["/tokenize"] = tokenize
    eventually(lambda: router.worker_for(prompt="a") and router.metric("prompts_total", source="worker"))
    assert [seen.path for seen in pair[1].seen].count("/tokenize") == 1


def test_workers_are_not_asked_for_tokens_when_that_is_off(pair, route):
    route(pair, worker_tokenize=False).worker_for(prompt=text(0))
    assert [seen.path for worker in pair for seen in worker.seen] == ["/v1/completions"]


def test_the_tree_expires_and_keeps_to_its_cap(pair, route):
    router = route(pair, tree_size=10, block_size=1)
    assert hits(router, prompt=list(range(50))) == (0, 50) and router.metric("tree_size") == 10
    router = route(pair, tree_ttl=0.05)
    router.worker_for(prompt=text(0))
    eventually(lambda: router.metric("tree_size") == 0)
    assert hits(router, prompt=text(0))[0] == 0


def test_sessions_and_tokenized_prompts_are_kept_in_bounded_tables(pair, route, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_SESSIONS", 3)
    monkeypatch.setattr(demands, "MAX_REMEMBERED_PROMPTS", 2)
    pair[0].routes["/tokenize"] = tokenize
    router = route(pair)
    for seed in (0, 0, 0, 1):
        router.worker_for(prompt=text(seed), session_id="a")
    assert [router.metric("session_returns_total", same_worker=same) for same in ("true", "false")] == [2, 1]
    assert router.metric("prompts_total", source="remembered") == 2
    for seed in (2, 3, 4, 0):
        router.post("/v1/completions", {"prompt": text(seed)}, headers={"X-Session-Id": str(seed)})
    assert router.metric("sessions") == 3 and router.metric("prompts_total", source="remembered") == 2
