"""Answers, retries and failures, in front of workers that are not ours."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import requests
from support.foreign_worker import DONE, EVENT, complete, reply
from support.router import eventually

COMPLETIONS = "/v1/completions"
STREAMED = {"prompt": "a", "stream": True}


def dying(*chunks, kind="text/event-stream"):
    def answer(exchange):
        exchange.start(kind)
        for data in chunks:
            exchange.chunk(data)
        exchange.die()

    return answer


def half_of_a_json_body(exchange):
    exchange.start("application/json", headers={"Content-Length": 100})
    exchange.wfile.write(b'{"choices": ')
    exchange.die()


def unframed(*events):
    def answer(exchange):
        exchange.start(headers={"Connection": "close"})
        exchange.wfile.write(b"".join(events))

    return answer


def test_bodies_pass_unchanged_and_the_clients_key_does_not(pair, route):
    router = route(pair, api_key="front", worker_api_key="back")
    body = b'{"prompt":  "a", "logit_bias": {"1": -Infinity}}'
    headers = {
        "Authorization": "Bearer front",
        "X-Request-Id": "7",
        "Cookie": "a=b",
        "Content-Type": "application/json",
    }
    pair[0].routes[COMPLETIONS] = reply(422, b'{"detail": 1.10}')
    answer = router.post(COMPLETIONS + "?a=b%20c", data=body, headers=headers)
    assert (answer.status_code, answer.content) == (422, b'{"detail": 1.10}') and pair[1].paths() == []
    path, passed, received = pair[0].seen[-1]
    assert (path, received) == (COMPLETIONS + "?a=b%20c", body)
    assert (passed["authorization"], passed["x-request-id"], passed.get("cookie")) == ("Bearer back", "7", None)


@pytest.mark.parametrize(
    ("path", "kind", "piece"),
    [
        (COMPLETIONS, "text/event-stream", EVENT.replace(b"\n", b"\r\n")),
        ("/v1/audio/speech", "audio/pcm", bytes(range(256))),
    ],
    ids=["events", "speech"],
)
def test_a_stream_arrives_as_it_is_made(pair, route, path, kind, piece):
    received = threading.Event()

    def stream(exchange):
        exchange.start(kind)
        exchange.chunk(piece[:-1]), exchange.chunk(piece[-1:])
        assert received.wait(60)
        exchange.chunk(piece), exchange.chunk(b"")

    pair[0].routes[path] = stream
    answer = route(pair).post(path, STREAMED, stream=True)
    assert answer.headers["content-type"] == kind and answer.raw.read(len(piece)) == piece
    received.set()
    assert answer.raw.read() == piece


def test_look_ups_do_not_disturb_the_turns(pair, route):
    router = route(pair, policy="round-robin")
    for worker in pair * 2:
        assert router.get("/v1/models").json()["data"] == [{"id": "foreign"}]
        assert router.worker_for(prompt="a") == worker.url


FAILURES = {
    "429": reply(429, {}),
    "503": reply(503, {}),
    "no answer": lambda exchange: exchange.die(),
    "headers only": dying(),
    "headers of audio only": dying(kind="audio/wav"),
    "an error as the first event": unframed(b'data: {"error": {"message": "No.", "code": 503}}\n\n', DONE),
    "half an event": dying(EVENT[:20]),
    "half of a JSON body": half_of_a_json_body,
    "headers of an unframed stream": unframed(),
}


def test_a_request_goes_elsewhere_until_its_answer_begins(pair, route):
    router = route(pair, policy="round-robin")
    for number, (name, failure) in enumerate(FAILURES.items(), 1):
        pair[0].routes[COMPLETIONS] = failure
        assert router.post(COMPLETIONS, STREAMED).content == EVENT * 2 + DONE, name
        assert router.metric("retries_total") == pair[0].paths().count(COMPLETIONS) == number
        assert {router.worker_for(messages=[]) for _ in pair} == {worker.url for worker in pair}  # ends its failures
    assert router.workers("load") == router.workers("tokens_in_flight") == [0, 0]


def test_retries_are_limited_and_the_last_refusal_is_passed_on(new_worker, route):
    workers = [new_worker() for _ in range(4)]
    for worker in workers:
        worker.routes[COMPLETIONS] = reply(429, {"error": "full"})
    answer = route(workers, max_retries=2).post(COMPLETIONS, STREAMED)
    assert (answer.status_code, answer.json()) == (429, {"error": "full"})
    assert [len(worker.paths()) for worker in workers] == [1, 1, 1, 0]

    workers[3].routes[COMPLETIONS] = FAILURES["no answer"]
    answer = route(workers[3:], max_retries=2).post(COMPLETIONS, STREAMED)
    assert answer.status_code == 502 and workers[3].url in answer.json()["error"]["message"]
    assert len(workers[3].paths()) == 3


def test_dead_workers_use_up_no_retries(new_worker, route):
    workers = [new_worker() for _ in range(5)]
    router = route(workers, max_retries=1, health_interval=3600)
    for worker in workers[:4]:
        worker.stop()
    assert router.worker_for(prompt="a") == workers[4].url
    assert router.workers("state") == ["down"] * 4 + ["ready"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_answer_that_breaks_off_ends_in_an_error(pair, route):
    router = route(pair[:1])
    client = openai.OpenAI(base_url=router.url + "/v1", api_key="none", max_retries=0)
    for failure in (dying(EVENT, EVENT[:20]), unframed(EVENT, EVENT[:20])):
        pair[0].routes[COMPLETIONS] = failure
        stream = client.completions.create(model="foreign", **STREAMED)
        assert next(stream).choices[0].text == "a"
        with pytest.raises(openai.APIError, match="was lost"):
            next(stream)
    pair[0].routes[COMPLETIONS] = unframed(EVENT, DONE)
    assert router.post(COMPLETIONS, STREAMED).content == EVENT + DONE

    pair[0].routes["/v1/audio/speech"] = dying(b"RIFF", kind="audio/wav")
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        router.post("/v1/audio/speech", {})
    assert router.metric("retries_total") == 0


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_client_that_leaves_closes_the_workers_request(pair, route, has_begun):
    def slow(exchange):
        if has_begun:
            exchange.start(), exchange.chunk(EVENT)
        exchange.wait_for_close()

    pair[0].routes[COMPLETIONS] = slow
    router, body = route(pair, max_requests=1), b'{"prompt": [[1, 2], [3, 4]], "n": 3}'
    with socket.create_connection(("127.0.0.1", int(router.url.rpartition(":")[2]))) as client:
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        eventually(pair[0].paths)
        assert not has_begun or client.recv(1)
        assert (router.workers("load"), router.workers("tokens_in_flight")) == ([6, 0], [4, 0])
        assert router.post(COMPLETIONS, {}).status_code == 429
    assert pair[0].closed.wait(30)
    eventually(lambda: router.workers("load") == [0, 0])
    assert pair[1].paths() == [] and router.worker_for(prompt="a")


def test_a_silent_worker_loses_its_requests_but_one_that_drains_does_not(pair, route):
    go_on = threading.Event()
    pair[0].routes[COMPLETIONS] = lambda exchange: go_on.wait(60) and complete(exchange)
    router = route(pair, health_timeout=1.5, policy="round-robin")
    with ThreadPoolExecutor() as pool:
        served_by = pool.submit(router.worker_for, prompt="a")
        eventually(pair[0].paths)
        pair[0].routes["/health"] = reply(503, {})
        router.wait_for("down", "ready")
        go_on.set()
        assert served_by.result() == pair[0].url

        pair[0].routes["/health"] = reply(200, {})
        router.wait_for("ready", "ready")
        assert router.worker_for(prompt="a") == pair[1].url
        pair[0].routes[COMPLETIONS] = lambda exchange: exchange.wait_for_close()
        served_by = pool.submit(router.worker_for, prompt="a")
        eventually(lambda: len(pair[0].paths()) == 2)
        pair[0].routes["/health"] = lambda exchange: exchange.wait_for_close()
        eventually(lambda: router.workers("state")[0] == "down")
        assert served_by.result() == pair[1].url


def test_polled_load_counts_the_requests_of_others(pair, route):
    page = 'vllm:num_requests_running{model_name="a b"} 20.0\nvllm:num_requests_waiting{model_name="a b"} 1e1\n'
    router = route(pair, load_source="metrics")
    home = router.worker_for(prompt=list(range(64)))
    pair[0].routes["/metrics"] = reply(200, f"{page}vllm:num_requests_waiting_by_reason 9\n".encode())
    eventually(lambda: router.workers("load") == [30, 0])
    assert router.worker_for(prompt=list(range(64))) != home and router.metric("decisions_total", rule="imbalance")
    for broken in (b"vllm:num_requests_running NaN", b"vllm:num_requests_running +Inf", b"vllm:num_requests_running{"):
        pair[0].routes["/metrics"] = reply(200, broken)
        eventually(lambda: router.workers("load") == [0, 0])
        pair[0].routes["/metrics"] = reply(200, page.encode())
        eventually(lambda: router.workers("load") == [30, 0])
