"""Pauses, aborts, sleep and new weights, while requests are open."""

import shutil

import pytest
from support.command import TIMEOUT
from support.server import serving
from support.traffic import LONG, bits_of, completion, expected_bits, frozen_midway, later, raw_request

SHORT = {"seed": 2, "max_tokens": 5}
PROMPT = [5, 6, 7]


@pytest.fixture(scope="module")
def long_bits(engine):
    return expected_bits(engine, PROMPT, **LONG)


@pytest.fixture
def first_weights(server, root):
    yield
    server.post("/update_weights_from_disk", {"model_path": str(root / "first")})


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_aborts_its_samples(server, stream):
    before = server.metrics()["generation_tokens_total"]
    server.post("/pause?mode=keep")
    with raw_request(server, "/v1/completions", completion(PROMPT, **LONG, stream=stream)):
        server.wait_for(num_requests_waiting=LONG["n"])
    server.wait_until_idle()
    server.post("/resume")
    assert server.metrics()["generation_tokens_total"] == before


def test_a_client_that_leaves_in_the_middle_of_a_stream_frees_its_blocks(server):
    before, events = server.metrics(), server.events("/v1/completions", completion([PROMPT] * 64, **LONG | {"n": 2}))
    next(events)
    events.close()
    server.wait_until_idle()
    assert server.metrics()["generation_tokens_total"] - before["generation_tokens_total"] < 128 * LONG["max_tokens"]


def test_a_reader_that_stalls_holds_nobody_up(server, engine):
    before = server.metrics()["request_success_total"]
    body = completion(PROMPT, **LONG | {"n": 16}, stream=True) | {"logprobs": 100}  # 10 MB, past any socket buffer
    with raw_request(server, "/v1/completions", body, receive_buffer=4096) as stalled:
        server.wait_for(request_success_total=before + 16, kv_cache_usage_perc=0)
        answer = server.post("/v1/completions", completion(PROMPT, **SHORT))
        assert bits_of(answer) == expected_bits(engine, PROMPT, **SHORT)
        assert stalled.recv(15) == b"HTTP/1.1 200 OK"


def test_a_pause_keeps_open_requests_and_holds_new_ones(server, long_bits):
    kept = frozen_midway(server, completion(PROMPT, **LONG))
    held = later(server.post, "/v1/completions", completion(PROMPT, **SHORT))
    server.wait_for(num_requests_waiting=1)
    assert server.get("/is_paused") == {"is_paused": True} and not kept.done()
    server.post("/pause?mode=wait")
    assert server.metrics()["num_requests_running"] == 0
    assert bits_of(kept.result()) == long_bits and not held.done()
    server.post("/continue_generation")
    assert held.result()["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("path", "body"), [("/pause", None), ("/pause_generation", {}), ("/abort_request", {"abort_all": True})]
)
def test_an_aborted_request_answers_with_its_tokens_so_far(server, long_bits, path, body):
    aborted = frozen_midway(server, completion(PROMPT, **LONG))
    server.post(path, body)
    assert {choice["finish_reason"] for choice in aborted.result()["choices"]} == {"abort"}
    for (tokens, log_probs), whole in zip(bits_of(aborted.result()), long_bits, strict=True):
        assert tokens and (tokens, log_probs) == (whole[0][: len(tokens)], whole[1][: len(tokens)])
    server.post("/resume")


def test_an_abort_by_name_spares_the_others(server):
    server.post("/pause")
    bodies = [{"input_ids": PROMPT, "rid": rid, "sampling_params": {"max_new_tokens": 1}} for rid in ("a", "b")]
    first, second = (later(server.post, "/generate", body) for body in bodies)
    server.wait_for(num_requests_waiting=2)
    server.post("/abort_request", {"rid": "a"})
    assert first.result()["meta_info"]["finish_reason"] == {"type": "abort"}
    server.post("/resume")
    assert second.result()["meta_info"]["completion_tokens"] == 1


def test_new_weights_under_a_running_request(server, root, engine, second_engine, first_weights):
    prompt = list(range(10, 90))
    assert bits_of(server.post("/v1/completions", completion(prompt, **SHORT))) == expected_bits(
        engine, prompt, **SHORT
    )
    running = frozen_midway(server, completion(PROMPT, **LONG))
    reply = server.post("/update_weights_from_disk", {"model_path": str(root / "second"), "weight_version": "v1.5"})
    assert reply["success"] is True
    server.post("/resume")
    answer = server.post("/v1/completions", completion(prompt, **SHORT))
    assert bits_of(answer) == expected_bits(second_engine, prompt, **SHORT)
    assert server.post("/generate", {"text": "a"})["meta_info"]["weight_version"] == "v1.5"
    tokens, log_probs = bits_of(running.result())[0]
    assert log_probs[0] == engine.score([PROMPT], [tokens])[0].generated_log_probs[0]
    assert log_probs[-1] == second_engine.score([PROMPT], [tokens])[0].generated_log_probs[-1]


def test_sleep(server, root, engine, long_bits, first_weights):
    body, kept = completion(PROMPT, **SHORT), frozen_midway(server, completion(PROMPT, **LONG))
    for level in (1, 2, 2):
        server.post(f"/sleep?level={level}")
    server.post("/resume")
    assert server.get("/is_sleeping") == {"is_sleeping": True} and server.send("/health", method="GET").ok
    assert "/wake_up" in server.send("/v1/completions", body).text
    server.post("/wake_up")
    refused = server.send("/v1/completions", body)
    assert refused.status_code == 503 and "dropped its weights" in refused.text
    server.post("/update_weights_from_disk", {"model_path": str(root / "first")})
    assert bits_of(server.post("/v1/completions", body)) == expected_bits(engine, PROMPT, **SHORT)
    assert bits_of(kept.result()) == long_bits


def test_control_routes_read_only_under_the_root(server, root, tiny, engine):
    (root / "link").symlink_to(tiny(seed=1))
    shutil.copytree(root / "second", root / "inner", ignore=shutil.ignore_patterns("*.safetensors"))
    (root / "inner/model.safetensors").symlink_to(tiny(seed=1) / "model.safetensors")
    outside = [tiny(seed=1), root / "link", root / "inner", root / ".." / tiny(seed=1).name, f"{root}-more"]
    for path, status in [*((path, 403) for path in outside), (root / "missing", 400), (root / "adapter", 400)]:
        response = server.send("/update_weights_from_disk", {"model_path": str(path)})
        assert (response.status_code, response.json()["success"]) == (status, False), path
    for path in outside:
        assert server.send("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": str(path)}).status_code == 403
    assert bits_of(server.post("/v1/completions", completion(PROMPT, **SHORT))) == expected_bits(
        engine, PROMPT, **SHORT
    )


def test_a_request_finishes_with_an_adapter_that_is_unloaded(server, root):
    load = {"lora_name": "brief", "lora_path": str(root / "adapter")}
    server.post("/v1/load_lora_adapter", load)
    assert "is taken" in server.send("/v1/load_lora_adapter", load).text
    server.post("/v1/load_lora_adapter", load | {"load_inplace": True})
    server.post("/pause")
    held = later(server.post, "/v1/completions", completion(PROMPT, model="brief", **SHORT))
    server.wait_for(num_requests_waiting=1)
    server.post("/v1/unload_lora_adapter", {"lora_name": "brief"})
    server.post("/resume")
    assert bits_of(held.result()) == bits_of(server.post("/v1/completions", completion(PROMPT, model="tuned", **SHORT)))


def test_a_web_page_cannot_call_a_control_route(server):
    assert server.send("/pause", headers={"Origin": server.url}).status_code == 403
    assert server.send("/flush_cache", method="GET", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403


@pytest.mark.heavy
def test_sigterm_does_not_wait_for_a_paused_request(root):
    with serving(root / "first", "--enable-control", "--drain-seconds", 3600) as server:
        kept = frozen_midway(server, completion(PROMPT, **LONG))
        server.process.terminate()
        assert {choice["finish_reason"] for choice in kept.result()["choices"]} == {"abort"}
        assert server.process.wait(TIMEOUT) == 0


@pytest.mark.heavy
def test_what_outlasts_the_drain_is_aborted(root):
    with serving(root / "first", "--drain-seconds", 1) as server:
        events = server.events("/v1/completions", completion([PROMPT] * 64, **LONG))  # a million tokens
        received = [next(events)]
        server.process.terminate()
        reasons = [reason for event in [*received, *events] if (reason := event["choices"][0]["finish_reason"])]
        assert len(reasons) == 64 * LONG["n"] and "abort" in reasons
        assert server.process.wait(TIMEOUT) == 0 and "Traceback" not in server.log
