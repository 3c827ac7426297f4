import pytest
from support.limits import limit
from support.traffic import later, raw_request

ONE = {"prompt": [5], "max_tokens": 1}
HELLO = {"role": "user", "content": ""}


def nested(levels):
    return [nested(levels - 1)] if levels else 0


def tools(count):
    listed = [{"function": {"name": f"f{number}"}} for number in range(count)]
    return {"messages": [HELLO], "max_tokens": 1, "tools": listed, "tool_choice": "none"}


CASES = {
    "n in a request to the server": ("/v1/completions", lambda count: ONE | {"n": count}),
    "Top log-probabilities per position, from the server": ("/v1/completions", lambda count: ONE | {"logprobs": count}),
    "Characters of a request's stop strings": (
        "/v1/completions",
        lambda count: ONE | {"stop": ["a", "b" * (count - 1)]},
    ),
    "Characters of a rid, salt, version or adapter name": (
        "/v1/completions",
        lambda count: ONE | {"cache_salt": "a" * count},
    ),
    "Levels of nesting in a request's fields": ("/v1/completions", lambda count: ONE | {"metadata": nested(count)}),
    "Messages of a chat, with their parts and calls": (
        "/tokenize",
        lambda count: {"messages": [HELLO | {"content": [""] * (count - 1)}]},
    ),
    "Tools of a chat": ("/v1/chat/completions", tools),
    "Characters for /tokenize": ("/tokenize", lambda count: {"prompt": ("scattered " * count)[:count]}),
    "Tokens for /detokenize": ("/detokenize", lambda count: {"tokens": [5] * count}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_limit_is_the_last_value_taken(server, name):
    path, body = CASES[name]
    with limit(name) as most:
        assert [server.send(path, body(count)).status_code for count in (most, most + 1)] == [200, 400]


def test_a_large_body_is_refused_before_it_is_sent(server):
    with limit("Bytes of a request's body, by default") as most:
        assert server.send("/tokenize", data=b'{"prompt": "a"}'.ljust(most)).status_code == 200
        with raw_request(server, "/tokenize", "a" * (most - 1), missing=most) as connection:
            assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.heavy
def test_the_queue_counts_samples(server):
    with limit("Samples in the server's queue, by default") as most:
        filling = ONE | {"prompt": [[5]] * (most // 256), "n": 256}
    for too_many in (filling | {"prompt": [[5]] * (most // 256 + 1)}, ONE | {"prompt": [[5]] * (most + 1)}):
        assert "--max-queue" in server.send("/v1/completions", too_many).text
    server.post("/pause")
    held = later(server.post, "/v1/completions", filling)
    server.wait_for(num_requests_waiting=most)
    refused = server.send("/v1/completions", ONE)
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    server.post("/resume")
    assert len(held.result()["choices"]) == most
    server.post("/v1/completions", ONE)


def test_the_scores_of_prompts_are_counted_before_any_is_made(server):
    with limit("Prompt log-probabilities in a response") as most:
        prompts = [[5] * 256] * (most // (256 * 128))
    body = {"prompt": prompts, "max_tokens": 0, "echo": True, "logprobs": 127}
    server.post("/pause")
    with raw_request(server, "/v1/completions", body):
        server.wait_for(num_requests_waiting=len(prompts))
    for more in ({"prompt": [*prompts, [5]]}, {"prompt": [[5] * 255] * 2, "n": 256, "max_tokens": 1}):
        assert f"over {most:,} log-probabilities" in server.send("/v1/completions", body | more).text
    server.wait_until_idle()
    server.post("/resume")
