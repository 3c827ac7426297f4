"""The router in front of two `megaroll serve` processes."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import clients
from support.lora import save_peft
from support.router import eventually, routing
from support.server import MODEL, serving

UPDATE = "/update_weights_from_disk"
LOAD = "/v1/load_lora_adapter"
STORY = "Once upon a time there was a little model that wanted to tell the user why the sky is blue. "


@pytest.fixture(scope="module")
def own_server(root):
    with serving(root / "first", "--enable-control", "--control-root", root) as server:
        yield server


@pytest.fixture
def servers(own_server, server, root):
    version = server.get("/server_info")["weight_version"]  # which other tests may have raised
    own_server.post(UPDATE, {"model_path": str(root / "first"), "weight_version": version})
    return own_server, server


@pytest.fixture
def router(servers):
    with routing([server.url for server in servers], block_size=16, load_source="metrics") as router:
        router.wait_for("ready", "ready")
        yield router


def sample(seed, **fields):
    return {"model": MODEL, "prompt": f"{seed} {STORY}", "seed": seed, "max_tokens": 24, "ignore_eos": True} | fields


def test_openai_and_trl(router, engine, root):
    clients.check_openai(router.url, engine)
    clients.check_trl(router.url, engine, root / "adapter")
    assert min(router.workers("requests")) >= 4


def test_lm_eval(router, root, tmp_path):
    clients.check_lm_eval(router.url, root / "first", tmp_path)
    assert min(router.workers("requests")) >= 4


def test_later_turns_find_their_cache(router):
    chats = [[{"role": "user", "content": f"{number} {STORY}"}] for number in range(4)]
    lengths, homes = {}, set()
    for number in (0, 1, 2, 3, 2, 0, 3, 1):
        answer = router.post("/v1/chat/completions", {"messages": chats[number], "max_tokens": 1, "session_id": number})
        usage = answer.json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] > lengths.get(number, 0) - 32
        lengths[number] = usage["prompt_tokens"]
        homes.add(answer.headers["x-megaroll-worker"])
        chats[number] += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}]
    assert min(lengths.values()) > 64 and len(homes) == 2
    assert router.metric("session_returns_total", same_worker="true") == 4
    assert router.metric("prompts_total", source="worker") + router.metric("prompts_total", source="characters") == 8


def test_a_late_worker_gets_the_weights_and_adapters(servers, root):
    early, late = servers
    texts = {}
    early.post("/update_weights_from_disk", {"model_path": str(root / "first"), "weight_version": 40})
    with routing([early.url]) as router:
        before = router.post("/v1/completions", sample(0)).json()["choices"]
        try:
            assert router.post("/update_weights_from_disk", {"model_path": str(root / "second")}).json()["success"]
            assert router.post("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": str(root / "adapter")}).ok
            router.post("/add_worker", params={"url": late.url})
            router.wait_for("ready", "ready")
            for model in (MODEL, "a"):
                texts[model] = early.post("/v1/completions", sample(0, model=model))["choices"]
                assert late.post("/v1/completions", sample(0, model=model))["choices"] == texts[model]
            assert before != texts[MODEL] != texts["a"]
            assert [each.get("/server_info")["weight_version"] for each in servers] == ["41", "41"]
        finally:
            assert router.post("/v1/unload_lora_adapter", {"lora_name": "a"}).ok
            assert router.post("/update_weights_from_disk", {"model_path": str(root / "first")}).ok


def test_a_new_router_finds_stale_weights_and_adapters(servers, root):
    behind, ahead = servers
    update = {"model_path": str(root / "first")}
    adapter = {"lora_name": "a", "lora_path": str(root / "adapter"), "load_inplace": True}
    save_peft(root / "first", root / "other-adapter", seed=1)
    for older, newer in (("9", "10"), ("warm", "cold")):
        behind.post(UPDATE, update | {"weight_version": older})
        ahead.post(UPDATE, update | {"weight_version": newer})
        with routing([behind.url, ahead.url]) as router:
            router.wait_for("stale", "ready")
            assert router.workers("weight_version") == [older, newer]
            assert f"version '{older}', but another worker has '{newer}'" in router.workers("reason")[0]
            assert {router.worker_for(**sample(seed)) for seed in range(3)} == {ahead.url}
            assert router.post(UPDATE, update | {"weight_version": 2}).ok  # a rollback is fine
            router.wait_for("ready", "ready")

    behind.post(LOAD, adapter)
    ahead.post(LOAD, adapter | {"lora_path": str(root / "other-adapter")})
    with routing([behind.url, ahead.url], policy="round-robin") as router:
        try:
            router.wait_for("stale", "ready")
            assert "a newer adapter 'a'" in router.workers("reason")[0]
            assert router.post(LOAD, adapter).ok
            router.wait_for("ready", "ready")
            assert {router.worker_for(**sample(seed, model="tuned")) for seed in range(3)} == {ahead.url}
            assert router.metric("retries_total") == 0
        finally:
            assert router.post("/v1/unload_lora_adapter", {"lora_name": "a"}).ok


@pytest.mark.parametrize(
    ("config", "flags", "reason"),
    [
        ({}, ["--api-key", "another"], "refuses the router's API key"),
        ({}, ["--served-model-name", "other"], "it serves other (2 layers"),
        ({"num_hidden_layers": 1}, [], "it serves tiny (1 layers"),
    ],
    ids=["key", "name", "shape"],
)
def test_a_foreign_worker_gets_no_request(server, tiny, config, flags, reason):
    with serving(tiny(**config), *flags) as foreign, routing([server.url, foreign.url]) as router:
        router.wait_for("ready", "foreign")
        assert reason in router.workers("reason")[1]
        assert {router.worker_for(**sample(seed)) for seed in range(4)} == {server.url}
        assert router.post("/flush_cache").ok and router.workers("requests")[1] == 0


def test_a_frozen_worker_hangs_no_client_and_no_control_call(servers):
    frozen, other = servers
    with routing([frozen.url, other.url], health_timeout=2) as router, ThreadPoolExecutor() as pool:
        router.wait_for("ready", "ready")
        frozen.process.send_signal(signal.SIGSTOP)
        try:
            resumed = pool.submit(router.post, "/resume")
            assert router.worker_for(**sample(0)) == other.url
            assert {row["url"]: row["success"] for row in resumed.result().json()["workers"]}[other.url]
            router.wait_for("down", "ready")
        finally:
            frozen.process.send_signal(signal.SIGCONT)
        router.wait_for("ready", "ready")


def test_killing_a_worker_under_load_loses_no_request_that_had_not_begun(servers):
    """This comes last, since it leaves one server."""
    victim, survivor = servers
    expected = [survivor.post("/v1/completions", sample(seed))["choices"][0]["text"] for seed in range(12)]
    stop = threading.Event()

    def client(seed):
        while not stop.is_set():
            answer = router.post("/v1/completions", sample(seed, stream=seed % 2 == 0))
            assert answer.status_code == 200, answer.text
            pieces = [json.loads(each.removeprefix(b"data: ")) for each in answer.content.splitlines() if b"{" in each]
            text = "".join(piece["choices"][0]["text"] for piece in pieces if "choices" in piece)
            if "error" in pieces[-1]:
                assert len(pieces) > 1 and expected[seed].startswith(text) and "was lost" in str(pieces[-1])
            else:
                assert text == expected[seed]

    with routing([victim.url, survivor.url], policy="round-robin") as router, ThreadPoolExecutor(12) as pool:
        jobs = [pool.submit(client, seed) for seed in range(12)]
        try:
            eventually(lambda: min(router.workers("requests")) > 12)
            victim.post("/pause?mode=keep&clear_cache=false")  # so that it dies with every client's request
            eventually(lambda: router.workers("load") == [12, 0])
            sent = router.workers("requests")[1]
            victim.process.send_signal(signal.SIGKILL)
            eventually(lambda: router.workers("requests")[1] > sent + 24)
        finally:
            stop.set()
            victim.process.kill()
        for each in jobs:
            each.result()
        assert router.workers("state") == ["down", "ready"] and router.metric("retries_total", cause="lost") >= 6
