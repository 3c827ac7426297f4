"""What one request at its limits costs a second client, who keeps asking the same server for 4 tokens.

The cost is the CPU time that the server spends during that client's longest wait, which other work on the machine
changes less than it does the wait. The model is a random one of 2 layers on one thread, with a real tokenizer.
"""

import argparse
import http.client
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from transformers import AutoTokenizer

from benchmarks import models, small_model
from benchmarks.server import serving

MAX_LENGTH = 8192
SMALL = {"prompt": "Once upon a time", "max_tokens": 4, "ignore_eos": True}
MANY = SMALL | {"n": 64, "max_tokens": 8}


class Case(NamedTuple):
    body: dict[str, Any]
    path: str = "/v1/completions"
    status: int = 200


def cases(vocab_size: int) -> dict[str, Case]:
    def chat(messages: int, **fields: Any) -> dict[str, Any]:
        return {"messages": [{"role": "user", "content": "Hi"}] * messages, "max_tokens": 4, **fields}

    def schema(value: dict[str, Any]) -> dict[str, Any]:
        response_format = {"type": "json_schema", "json_schema": {"schema": value}}
        return {"prompt": "a", "n": 8, "max_tokens": 200, "response_format": response_format}

    tokens = list(range(vocab_size))
    penalties = {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.2}
    stops = [f"stop string {number:04}" for number in range(256)]
    tools = [{"type": "function", "function": {"name": f"tool_{number}"}} for number in range(256)]
    backtracking = {"const": "a" * 60 + "!", "type": "string", "pattern": "^(?=a)(a|a)+$"}
    ambiguous = "start: part+\npart: part part | /[a-z ]/"
    return {
        "`n=64`, for comparison": Case(MANY),
        "`n=256`": Case(MANY | {"n": 256}),
        "1,024 prompts": Case(SMALL | {"prompt": [f"Story {number}" for number in range(1024)]}),
        "`n=64` with a `logit_bias` for every token": Case(MANY | {"logit_bias": dict.fromkeys(tokens, 1)}),
        "`n=64` with all but 10 tokens in `stop_token_ids`, and `min_tokens`": Case(
            MANY | {"stop_token_ids": tokens[10:], "min_tokens": 8}
        ),
        "`n=64`, streamed, with 256 stop strings": Case(MANY | {"stream": True, "stop": stops}),
        "`n=64` with all three penalties and a prompt of 8,000 tokens": Case(
            MANY | penalties | {"prompt": tokens[:8000]}
        ),
        "`n=64` with 128 top log-probabilities for each of 64 tokens": Case(MANY | {"logprobs": 128, "max_tokens": 64}),
        "128 top log-probabilities for each token of a prompt of 2,000": Case(
            SMALL | {"prompt": tokens[-2000:], "prompt_logprobs": 128}
        ),
        "`n=64` with a `top_k` of all but one token": Case(MANY | {"top_k": vocab_size - 1}),
        "`n=64` with a `top_p` of 0.999": Case(MANY | {"top_p": 0.999}),
        "`n=64` with a choice of 20,000 strings": Case(MANY | {"guided_choice": list(map(str, range(20_000)))}),
        "`n=64` with a highly ambiguous grammar": Case(MANY | {"guided_grammar": ambiguous}),
        "`n=8` with a schema whose pattern backtracks until its timeout": Case(schema(backtracking), status=400),
        "A chat of 16,384 messages, which is too long": Case(chat(16_384), "/v1/chat/completions", 400),
        "A chat with 256 tools": Case(chat(1, tools=tools, tool_choice="none"), "/v1/chat/completions"),
        "`/tokenize` of 1,048,576 characters": Case({"prompt": "a b " * 2**18}, "/tokenize"),
        "`/detokenize` of 1,048,576 tokens": Case({"tokens": [vocab_size // 2] * 2**20}, "/detokenize"),
        "A body of 30 MB that holds 10 million empty lists": Case({"prompt": [[]] * 10**7}, status=400),
    }


def post(port: int, path: str, body: bytes, status: int) -> None:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", path, body)
        response = connection.getresponse()
        answer = response.read()
    if response.status != status:
        raise SystemExit(f"{path} answered {response.status}, not {status}: {answer[:300]!r}")


def longest_wait(port: int, server: psutil.Process, case: Case) -> float:
    body = json.dumps(case.body, separators=(",", ":")).encode()
    waits: list[float] = []
    with ThreadPoolExecutor(1) as first_client:
        request = first_client.submit(post, port, case.path, body, case.status)
        while not (waits and request.done()):
            start = sum(server.cpu_times()[:2])
            post(port, "/v1/completions", json.dumps(SMALL).encode(), 200)
            waits.append(sum(server.cpu_times()[:2]) - start)
        request.result()
    return max(waits)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark interference", description=__doc__)
    parser.add_argument("--model", default=models.DEFAULT, help="the folder or hub name of the tokenizer's model")
    parser.add_argument("--only", default="", help="send only the requests with this in their name")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        tokenizer = AutoTokenizer.from_pretrained(models.find(arguments.model, Path(temporary)))
        model = small_model.write(Path(temporary, "model"), tokenizer, MAX_LENGTH)
        with serving(model, "--num-threads", "1", "--kv-cache-tokens", str(4 * MAX_LENGTH)) as port:
            (server,) = (child for child in psutil.Process().children() if "serve" in child.cmdline())
            longest_wait(port, server, Case(SMALL | {"guided_regex": "a+"}))  # the first grammar reads the tokenizer
            print("| Request | Server CPU seconds during the other client's longest wait |\n|---|---|")
            for name, case in cases(len(tokenizer)).items():
                if arguments.only in name:
                    print(f"| {name} | {longest_wait(port, server, case):.2f} |", flush=True)


if __name__ == "__main__":
    main()
