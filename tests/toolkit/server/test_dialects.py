"""Each dialect gives the bits of the Python API, in its own shape."""

import json

import pytest
from support.server import MODEL
from support.tiny_hf import TEXT, tiny_tokenizer

from megaroll import Choice, JsonSchema, LoRARequest, Regex, SamplingParams

PROMPTS = ["Once upon a time", "the sky is"]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why is the sky blue?"}]
SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 50, "min_p": 0.01, "n": 8, "repetition_penalty": 1.1}


def generate(engine, prompts, **fields):
    return engine.generate(prompts, sampling_params=SamplingParams(**fields))


def bits(results):
    return [(result.generated_tokens, result.generated_log_probs, result.generated_text) for result in results]


def test_completions(server, engine):
    sampling = SAMPLING | {"seed": 1, "max_tokens": 12, "logit_bias": {"7": 2.5}, "stop": ["e", "xy"]}
    body = {"model": MODEL, "prompt": PROMPTS, "logprobs": 0, "return_token_ids": True} | sampling
    expected, answer = generate(engine, PROMPTS, **sampling), server.post("/v1/completions", body)
    choices = answer["choices"]
    assert [(c["token_ids"], c["logprobs"]["token_logprobs"], c["text"]) for c in choices] == bits(expected)
    assert [(c["index"], c["finish_reason"]) for c in choices] == list(enumerate(r.finish_reason for r in expected))
    assert len({tuple(choice["token_ids"]) for choice in choices[:8]}) > 4
    assert answer["usage"]["prompt_tokens"] == sum(len(result.prompt_tokens) for result in expected[::8])
    assert answer["usage"]["completion_tokens"] == sum(len(result.generated_tokens) for result in expected)

    *events, last = server.events("/v1/completions", body | {"stream_options": {"include_usage": True}})
    assert last["choices"] == [] and last["usage"]["total_tokens"] == answer["usage"]["total_tokens"]
    for choice in choices:
        parts = [part for event in events for part in event["choices"] if part["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [choice["finish_reason"]]
        for name, values in choice["logprobs"].items():
            assert [value for part in parts for value in part["logprobs"][name]] == values


def test_chat(server, engine):
    sampling = SAMPLING | {"seed": 1, "max_tokens": 12, "top_logprobs": 3}
    body = {"messages": CHAT, "logprobs": True, "return_token_ids": True} | sampling
    expected, answer = generate(engine, [CHAT], **sampling), server.post("/v1/chat/completions", body)
    assert answer["prompt_token_ids"] == expected[0].prompt_tokens
    events = list(server.events("/v1/chat/completions", body))
    for choice, result in zip(answer["choices"], expected, strict=True):
        entries = choice["logprobs"]["content"]
        assert [(choice["token_ids"], [e["logprob"] for e in entries], choice["message"]["content"])] == bits([result])
        assert [[top["logprob"] for top in e["top_logprobs"]] for e in entries] == [
            list(top.values()) for top in result.generated_top_logprobs
        ]
        spelled = bytes(byte for entry in entries for byte in entry["bytes"]).decode(errors="replace")
        assert spelled == tiny_tokenizer().decode(result.generated_tokens)
        parts = [part for event in events for part in event["choices"] if part["index"] == choice["index"]]
        assert "".join(part["delta"]["content"] for part in parts) == result.generated_text
        assert [entry for part in parts[1:] for entry in part["logprobs"]["content"]] == entries


def test_sglang(server, engine):
    expected = generate(engine, PROMPTS, **SAMPLING, seed=1, max_tokens=12, logprobs_mode="scaled")
    sampling = SAMPLING | {"sampling_seed": 1, "max_new_tokens": 12, "no_stop_trim": True}
    answer = server.post("/generate", {"text": PROMPTS, "sampling_params": sampling, "return_logprob": True})
    rows = [(reply["meta_info"]["output_token_logprobs"], reply["text"]) for reply in answer]
    assert [([row[1] for row in some], [row[0] for row in some], text) for some, text in rows] == bits(expected)

    body = {"input_ids": expected[0].prompt_tokens, "sampling_params": sampling | {"n": 1}, "return_logprob": True}
    *_, last = server.events("/generate", body)
    assert last["output_ids"] == expected[0].generated_tokens and last["text"] == expected[0].generated_text
    assert last["meta_info"]["finish_reason"] == {"type": "length", "length": 12}

    scoring = {"text": TEXT, "sampling_params": {"max_new_tokens": 0}, "return_logprob": True, "logprob_start_len": 3}
    (scored,) = generate(engine, TEXT, prompt_logprobs=True)
    found = server.post("/generate", scoring)["meta_info"]["input_token_logprobs"]
    assert [row[0] for row in found] == [None, *scored.prompt_log_probs[3:]]


@pytest.mark.parametrize("keeps", [False, True])
def test_sglang_trims_what_stopped_a_sample_unless_told_not_to(server, keeps):
    sampling = {"no_stop_trim": keeps, "skip_special_tokens": False}
    ended = server.post("/generate", {"text": "a", "sampling_params": sampling | {"logit_bias": {"0": 99}}})
    assert ended["text"] == "<|end|>" * keeps and ended["output_ids"] == [0]
    repeated = {"logit_bias": {str(tiny_tokenizer().convert_tokens_to_ids("x")): 99}, "stop": "xx"}
    assert server.post("/generate", {"text": "a", "sampling_params": sampling | repeated})["text"] == "xx" * keeps


def test_a_stop_string_that_is_a_special_token_stops_on_every_route(server):
    sampling = {"logit_bias": {"1": 99}, "stop": "<|start|>"}
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 4}
    for path, body in (("/v1/completions", {"prompt": "a"}), ("/v1/chat/completions", chat)):
        assert server.post(path, body | sampling)["choices"][0]["finish_reason"] == "stop"
        assert list(server.events(path, body | sampling))[-1]["choices"][0]["finish_reason"] == "stop"
    answer = server.post("/generate", {"text": "a", "sampling_params": sampling})
    assert answer["output_ids"] == [1] and answer["meta_info"]["finish_reason"]["type"] == "stop"


def test_megatron(server, engine):
    expected = generate(engine, PROMPTS, seed=1, max_tokens=9, temperature=0.7, prompt_logprobs=True)
    body = {"prompts": PROMPTS, "temperature": 0.7, "top_k": 0, "top_p": 0, "logprobs": True, "random_seed": 1}
    answer = server.post("/api", body | {"tokens_to_generate": 9}, "PUT")
    assert answer["tokens"] == [result.prompt_tokens + result.generated_tokens for result in expected]
    assert answer["logprobs"] == [result.prompt_log_probs + result.generated_log_probs for result in expected]
    assert answer["text"] == [result.prompt + result.generated_text for result in expected]
    scored = server.post("/api", body | {"tokens_to_generate": 0}, "PUT")
    assert scored["logprobs"] == [result.prompt_log_probs for result in expected]
    assert scored["text"] == ["".join(segments) for segments in scored["segments"]] == PROMPTS


@pytest.mark.parametrize("mode", ["raw", "sampled"])
def test_echo_with_top_k_is_strict_json_and_the_prompt_ignores_the_filter(server, engine, mode):
    (plain,) = generate(engine, TEXT, prompt_logprobs=True, top_logprobs=5)
    body = {"prompt": TEXT, "echo": True, "logprobs": 5, "top_k": 1, "max_tokens": 3, "logprobs_mode": mode}
    (choice,) = server.post("/v1/completions", body | {"prompt_logprobs": 2})["choices"]
    scores, count = choice["logprobs"], len(plain.prompt_tokens)
    assert scores["token_logprobs"][:count] == [None, *plain.prompt_log_probs]
    assert [list(top.values())[:5] for top in scores["top_logprobs"][1:count]] == [
        list(top.values()) for top in plain.prompt_top_logprobs
    ]
    assert all(isinstance(value, float) for top in scores["top_logprobs"][1:] for value in top.values())
    assert all(TEXT.startswith(*pair) for pair in zip(scores["tokens"][:count], scores["text_offset"], strict=False))
    ranked = zip(choice["prompt_logprobs"][1:], plain.prompt_tokens[1:], strict=True)
    assert [row[str(token)]["logprob"] for row, token in ranked] == plain.prompt_log_probs


def test_no_new_tokens_with_echo_scores_the_prompt(server):
    answer = server.post("/v1/completions", {"prompt": [[5], [5] * 256], "max_tokens": 0, "echo": True, "logprobs": 0})
    assert [len(choice["logprobs"]["token_logprobs"]) for choice in answer["choices"]] == [1, 256]


SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}


@pytest.mark.parametrize(
    ("fields", "structure"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, JsonSchema(SCHEMA)),
        ({"guided_json": json.dumps(SCHEMA), "guided_decoding_backend": "xgrammar"}, JsonSchema(SCHEMA)),
        ({"structured_outputs": {"regex": "[a-c]{5}", "json": None}}, Regex("[a-c]{5}")),
        ({"guided_choice": ["yes", "no"]}, Choice(["yes", "no"])),
    ],
)
def test_structured_output(server, engine, fields, structure):
    (choice,) = server.post("/v1/completions", {"prompt": "a", "seed": 3} | fields)["choices"]
    (expected,) = generate(engine, "a", seed=3, structured_output=structure)
    assert (choice["text"], choice["finish_reason"]) == (expected.generated_text, "stop")


def test_an_adapter_is_a_model(server, engine, root):
    assert [model["id"] for model in server.get("/v1/models")["data"]] == [MODEL, "tuned"]
    (expected,) = generate(engine, "a", seed=3, lora=LoRARequest("tuned", 1, root / "adapter"))
    answer = server.post("/v1/completions", {"model": "tuned", "prompt": "a", "seed": 3, "logprobs": 0})
    assert answer["choices"][0]["logprobs"]["token_logprobs"] == expected.generated_log_probs


@pytest.mark.parametrize(
    ("path", "fields", "status", "fix"),
    [
        ("/v1/completions", {"model": "other"}, 404, f"such as '{MODEL}', 'tuned'"),
        ("/v1/completions", {"lora_name": "tuned"}, 400, "name as the model"),
        ("/v1/completions", {"qqq": 1}, 400, "temperature"),
        ("/completions", {}, 404, "base URL with /v1"),
    ],
)
def test_a_usual_mistake_is_told_its_fix(server, path, fields, status, fix):
    answer = server.send(path, {"prompt": "a"} | fields)
    assert answer.status_code == status and fix in answer.text and "use_beam_search" not in answer.text


def test_cached_tokens_and_salts(server):
    def cached(salt):
        body = {"prompt": list(range(10, 50)), "max_tokens": 2, "cache_salt": salt}
        return server.post("/v1/completions", body)["usage"]["prompt_tokens_details"]["cached_tokens"]

    before = server.metrics()
    assert [cached(salt) for salt in ("a", "a", "b")] == [0, 32, 0]
    gained = {name: value - before[name] for name, value in server.metrics().items()}
    assert (gained["prefix_cache_hits_total"], gained["prefix_cache_queries_total"]) == (32, 120)
    assert gained["time_to_first_token_seconds_count"] == 3 and gained["inter_token_latency_seconds_sum"] > 0
    server.post("/reset_prefix_cache")
    assert cached("a") == 0


def test_the_tokenizer_routes(server):
    tokenizer = tiny_tokenizer()
    tokens = server.post("/tokenize", {"prompt": "héllo<|end|>"})["tokens"]
    assert tokens == tokenizer.encode("héllo<|end|>")
    assert server.post("/detokenize", {"tokens": tokens}) == {"prompt": "héllo<|end|>"}
    assert server.post("/tokenize", {"prompt": ""})["tokens"] == []
    expected = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert server.post("/tokenize", {"messages": CHAT})["tokens"] == expected
    assert server.get("/tokenizer_info")["eos_token"] == "<|end|>"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/completions", {"prompt": "a", "temprature": 1}, "'temprature'; did you mean 'temperature'"),
        ("/v1/completions", {"prompt": "a", "best_of": 3}, "best_of is not supported"),
        ("/v1/completions", {"prompt": ["a", [5] * 300]}, "Prompt 1: The prompt has 300 tokens"),
        ("/v1/completions", {"prompt": [CHAT]}, "must be a string, token ids"),
        ("/v1/completions", {"prompt": "a", "guided_regex": "("}, "is invalid"),
        ("/v1/chat/completions", {"messages": CHAT, "chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        ("/v1/chat/completions", {"messages": CHAT, "chat_template_kwargs": {"chat_template": "x"}}, "cannot set"),
        ("/v1/chat/completions", {"messages": CHAT, "chat_template_kwargs": {"self": 1}}, "template refused"),
        ("/v1/chat/completions", {"messages": CHAT, "chat_template_kwargs": {"messages": 1}}, "template refused"),
        ("/v1/audio/speech", {"input": "Hi."}, "has a text model"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "takes no images"),
        ("/generate", {"text": "a", "sampling_params": {"beams": 2}}, "sampling_params.beams"),
    ],
)
def test_a_mistake_is_a_400_that_names_it(server, path, body, cause, stream):
    response = server.send(path, body | {"stream": stream})
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_a_sample_that_fails_as_it_runs_fails_its_request(server):
    body = {"prompt": "a", "guided_regex": "abc", "stop": "b"}
    assert "before it was whole" in server.send("/v1/completions", body).json()["error"]["message"]
    assert "before it was whole" in list(server.events("/v1/completions", body))[-1]["error"]["message"]
