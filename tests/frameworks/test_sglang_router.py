"""The sglang-router that slime starts by default, in front of a server. It adds fields of its own to every request."""

import socket
import sys
from contextlib import suppress

import requests
from support.command import started, wait_until
from support.server import MODEL, Server, serving

CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": -1}
AS_SLIME = {"stop": None, "skip_special_tokens": False, "no_stop_trim": True, "spaces_between_special_tokens": False}


def free_ports(count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


def workers_of(router):
    with suppress(requests.ConnectionError):
        return router.get("/workers")["workers"]
    return None


def test_a_server_behind_sglang_router(tiny, loopback_alone):
    """It looks for the model's tokenizer on the hub, so it gets no network."""
    port, metrics_port = free_ports(2)
    router = Server(f"http://127.0.0.1:{port}")
    flags = ["--host", "127.0.0.1", "--port", port, "--log-level", "error"]
    flags += ["--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port]
    with (
        started(sys.executable, "-m", "sglang_router.launch_router", *flags) as process,
        serving(tiny(), "--enable-control") as server,
    ):
        wait_until(lambda: workers_of(router) == [], process)
        assert router.send("/workers", {"url": server.url, "worker_type": "regular"}).status_code == 202
        wait_until(lambda: [worker["is_healthy"] for worker in workers_of(router)] == [True], process)
        (worker,) = workers_of(router)
        assert (worker["url"], worker["model_id"]) == (server.url, MODEL)

        sampling = SAMPLING | AS_SLIME | {"sampling_seed": 1, "max_new_tokens": 8}
        body = {"input_ids": [5, 6, 7], "sampling_params": sampling, "return_logprob": True, "rid": "r"}
        expected = server.post("/generate", body)
        assert len(expected["meta_info"]["output_token_logprobs"]) == 8
        assert router.post("/generate", body) == list(router.events("/generate", body))[-1] == expected

        sampling = SAMPLING | {"seed": 1, "max_tokens": 8}
        for path, body in (
            ("/v1/completions", {"model": MODEL, "prompt": "Once upon", "logprobs": 1}),
            ("/v1/chat/completions", {"messages": CHAT, "logprobs": True}),
        ):
            assert router.post(path, body | sampling)["choices"] == server.post(path, body | sampling)["choices"]
        router.post("/flush_cache")
        assert [load["load"] for load in router.get("/get_loads")["workers"]] == [0]
