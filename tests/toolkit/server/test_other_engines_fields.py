"""A field at its neutral value changes nothing, and the status routes answer as their clients expect."""

from urllib.parse import urlsplit

import openai
import pytest
from support.server import MODEL
from support.traffic import later

CHAT = [{"role": "user", "content": "a"}]
SHORT = {"seed": 1, "max_tokens": 4}
GENERATE = {"text": "a", "rid": "r", "sampling_params": {"sampling_seed": 1, "max_new_tokens": 4}}
FROM_SGLANG_ROUTER = {"no_stop_trim": False, "return_hidden_states": False}


@pytest.mark.parametrize(
    ("path", "body", "neutral", "changed"),
    [
        (
            "/generate",
            GENERATE,
            dict.fromkeys(("background", "no_logs", "return_bytes", "return_entropy", "return_indexer_topk"), False),
            {"return_indexer_topk": True},
        ),
        (
            "/generate",
            GENERATE,
            {"sampling_params": GENERATE["sampling_params"] | {"num_beams": 1, "custom_params": {}, "stop_regex": []}},
            {"sampling_params": {"custom_params": {"thinking_budget": 3}}},
        ),
        ("/v1/completions", {"prompt": "a"} | SHORT, FROM_SGLANG_ROUTER | {"num_beams": 1}, {"num_beams": 2}),
        ("/v1/completions", {"prompt": "a"} | SHORT, {"max_tokens": 9, "max_new_tokens": 4}, {"background": 1}),
        (
            "/v1/chat/completions",
            {"messages": CHAT} | SHORT,
            FROM_SGLANG_ROUTER | {"model": "unknown", "separate_reasoning": True, "stream_reasoning": True},
            {"return_hidden_states": True},
        ),
        (
            "/v1/chat/completions",
            {"messages": CHAT} | SHORT,
            {"verbosity": "medium", "functions": [], "function_call": "none", "prompt_cache_options": {"ttl": "30m"}},
            {"verbosity": "low"},
        ),
        (
            "/v1/chat/completions",
            {"messages": CHAT} | SHORT,
            {"stream_options": {"include_obfuscation": False}},
            {"stream_options": {"include_usge": True}},
        ),
        (
            "/api",
            {"prompts": ["a"], "tokens_to_generate": 4, "random_seed": 1},
            {"stop_token": 50256, "length_penalty": 1.0, "add_BOS": False},
            {"stop_on_eol": True},
        ),
    ],
)
def test_a_neutral_value_passes_and_another_is_refused_by_name(server, path, body, neutral, changed):
    method = "PUT" if path == "/api" else "POST"
    plain, found = (server.post(path, each, method) for each in (body, body | neutral))
    assert found.get("choices", found) == plain.get("choices", plain)
    refused = server.send(path, body | changed, method)
    assert refused.status_code == 400 and next(iter(changed)) in refused.json()["message"]


def test_usage_in_every_event(server):
    body = {"prompt": [5, 6], "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    *events, last = server.events("/v1/completions", body | SHORT | {"return_token_ids": True})
    count = 0
    for event in events:
        count += len(event["choices"][0]["token_ids"])
        assert event["usage"] == {"prompt_tokens": 2, "completion_tokens": count, "total_tokens": 2 + count}
    assert last["usage"]["completion_tokens"] == count


def test_one_model(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    assert [client.models.retrieve(name) for name in (MODEL, "tuned")] == list(client.models.list())
    for name in ("an/other", "default"):
        with pytest.raises(openai.NotFoundError, match=name):
            client.models.retrieve(name)


def test_what_slime_and_miles_compare_as_they_start(server):
    expected = {"enable_memory_saver": False, "host": "127.0.0.1", "port": urlsplit(server.url).port}
    expected |= dict.fromkeys(("tp_size", "pp_size", "dp_size", "ep_size", "nnodes", "gpu_id_step"), 1)
    expected |= {"node_rank": 0, "enable_return_routed_experts": False}
    for path in ("/server_info", "/get_server_info"):
        assert expected.items() <= server.get(path).items()
    assert server.send("/health_generate", method="GET").ok


def test_an_abort_takes_a_prefix_and_the_loads_show_it(server):
    def num_waiting():
        (load,) = server.get("/v1/loads?include=core")["loads"]
        return load["num_waiting_reqs"]

    server.post("/pause")
    *group, other = (later(server.post, "/generate", GENERATE | {"rid": rid}) for rid in ("g1-0", "g1-1", "g2-0"))
    server.wait_for(num_requests_waiting=3)
    assert num_waiting() == 3
    assert [server.post("/abort_request", {"rid": "g1-"})["aborted"] for _ in range(2)] == [True, False]
    assert num_waiting() == 1
    server.post("/resume")
    reasons = [answer.result()["meta_info"]["finish_reason"]["type"] for answer in (*group, other)]
    assert reasons == ["abort", "abort", "length"]


@pytest.mark.parametrize(
    ("sleep", "wake"),
    [
        (("/sleep?level=2",), lambda tag: (f"/wake_up?tags={tag}",)),
        (("/release_memory_occupation", {}), lambda tag: ("/resume_memory_occupation", {"tags": [tag]})),
    ],
)
def test_the_weights_wake_before_the_cache(server, root, sleep, wake):
    before = server.post("/generate", GENERATE)["output_ids"]
    server.post(*sleep)
    server.post(*wake("weights"))
    assert server.get("/is_sleeping") == {"is_sleeping": True}
    assert server.send("/health_generate", method="GET").status_code == 503
    server.post("/update_weights_from_disk", {"model_path": str(root / "first")})
    server.post(*wake("kv_cache"))
    assert server.post("/generate", GENERATE)["output_ids"] == before


def test_a_query_is_obeyed_or_refused(server):
    for path in ("/sleep?levle=2", "/wake_up?tags=weight", "/resume?mode=keep", "/pause_generation?mode=keep"):
        assert server.send(path).status_code == 400
    assert server.get("/is_sleeping") == {"is_sleeping": False}
    server.post("/pause")
    waiting = later(server.post, "/generate", GENERATE)
    server.wait_for(num_requests_waiting=1)
    server.post("/sleep?mode=abort")
    assert waiting.result()["meta_info"]["finish_reason"] == {"type": "abort"}
    server.post("/wake_up")
    assert server.get("/is_paused") == {"is_paused": True}
    server.post("/resume")
