"""Good requests to every route, damaged at random. None may get a 500, or an answer that is not strict JSON."""

import json
import os
import random

import requests
from support.server import MODEL, strict_json
from support.traffic import raw_request

from megaroll.server import routes

ROUNDS = int(os.environ.get("MEGAROLL_FUZZ_ROUNDS", "800"))
ODD = [
    *("null", "true", "false", "0", "-1", "1", "3", "0.5", "-0.0", "1e-320", "1e-45", "1e38", "1e299", "1e999", "NaN"),
    *("-Infinity", str(2**31), str(2**63), str(2**64), "9" * 400, "9" * 5000, '""', '"a"', '"\\ud800"', '"\\u0000"'),
    *(
        '"\\u0661"',
        '"{"',
        '"#"',
        f'"{"9" * 5000}"',
        "[]",
        "{}",
        "[[]]",
        "[null]",
        '[""]',
        "[-1]",
        "[1.5]",
        "[{}]",
        '[1,"a"]',
    ),
    *('{"":null}', '{"5":1e299}', '{"type":[]}', '{"$ref":"#"}', f'{{"{"9" * 5000}":1}}'),
    *("[" * 190 + "]" * 190, '{"items":' * 150 + "{}" + "}" * 150, "[" * 50000),
]
SCHEMA = {"type": "object", "properties": {"a": {"$ref": "#/$defs/b"}}, "$defs": {"b": {"enum": [1]}}}
SHARED = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "n": 2, "stop": ["x"], "stop_token_ids": [3]}
SHARED |= {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.2, "logit_bias": {"5": 1}}
OPENAI = SHARED | {"model": MODEL, "max_tokens": 3, "min_tokens": 1, "seed": 1, "priority": 0, "cache_salt": "s"}
OPENAI |= {"stream": False, "stream_options": {"include_usage": True}, "prompt_logprobs": 1, "logprobs_mode": "sampled"}
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CHAT = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "content": "b", "tool_calls": [CALL]},
    ],
    "chat_template_kwargs": {"enable_thinking": False},
    "continue_final_message": False,
}
TOOLS = {"tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}]}


def good_requests(root):
    sglang = SHARED | {"max_new_tokens": 3, "sampling_seed": 1, "no_stop_trim": True}
    scores = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2, "return_text_in_logprobs": True}
    return [
        ("/v1/completions", OPENAI | {"prompt": ["a", [5]], "echo": True, "logprobs": 2, "best_of": 2}),
        ("/v1/completions", {"prompt": "a", "stream": True, "structured_outputs": {"json": SCHEMA}}),
        (
            "/v1/completions",
            {"prompt": [5], "guided_grammar": 'start: "a"', "guided_choice": None, "guided_regex": None},
        ),
        (
            "/v1/completions",
            {"prompt": [5], "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        ),
        ("/v1/chat/completions", OPENAI | CHAT | {"logprobs": True, "top_logprobs": 2, "max_completion_tokens": 2}),
        ("/v1/chat/completions", CHAT | TOOLS | {"max_tokens": 3, "tool_choice": "required", "stream": True}),
        ("/v1/chat/completions", CHAT | TOOLS | {"max_tokens": 3, "tool_choice": {"function": {"name": "f"}}}),
        ("/generate", {"input_ids": [[5]], "sampling_params": sglang, "rid": "r", "image_data": None, **scores}),
        (
            "/generate",
            {"text": ["a", "b"], "rid": ["r", "s"], "token_ids_logprob": [[5], [6]], **scores}
            | {
                "sampling_params": [
                    {"max_new_tokens": 2, "top_p": 0.5, "custom_params": {"return_top_p_token_ids": True}}
                ]
                * 2
            },
        ),
        (
            "/generate",
            {
                "text": "a",
                "token_ids_logprob_positions": [[5]],
                "routed_experts_start_len": 0,
                **scores,
                "sampling_params": {"max_new_tokens": 1},
            },
        ),
        ("/chat/completions", CHAT | {"max_tokens": 2, "input_ids": [5], "return_meta_info": True, "add_BOS": False}),
        ("/chat/completions", CHAT | {"max_tokens": 2, "functions": [{"name": "f"}], "function_call": {"name": "f"}}),
        ("/v1/chat/completions/render", CHAT),
        (
            "/inference/v1/generate",
            {"token_ids": [5], "features": {}, "sampling_params": {"top_k": 2, "max_tokens": 2}},
        ),
        (
            "/update_weights_from_distributed",
            {"names": ["a"], "dtypes": ["float32"], "shapes": [[1]], "group_name": "g"},
        ),
        ("/update_weight_version", {"new_version": "8", "abort_all_requests": False}),
        ("/resume_memory_occupation", {"tags": ["weights"]}),
        (
            "/api",
            {"prompts": ["a"], "tokens_to_generate": 2, "top_p": 0, "top_k": 0, "logprobs": True, "random_seed": 1},
        ),
        ("/tokenize", {"prompt": "a", "model": MODEL, "add_special_tokens": True, "return_token_strs": True}),
        ("/tokenize", CHAT | TOOLS),
        ("/detokenize", {"tokens": [5, 6]}),
        ("/abort_request", {"rid": "r", "abort_all": False}),
        ("/pause_generation", {"mode": "in_place"}),
        ("/update_weights_from_disk", {"model_path": str(root / "first"), "weight_version": "7", "iteration": None}),
        ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": str(root / "adapter"), "load_inplace": True}),
        ("/v1/unload_lora_adapter", {"lora_name": "b"}),
    ]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def damaged(body, rng):
    body = json.loads(json.dumps(body))
    holder, key = rng.choice(list(places(body)))
    holder[key] = "@@"
    text = json.dumps(body).replace('"@@"', rng.choice(ODD)).encode()
    cut = rng.randrange(len(text))
    return rng.choice([text] * 12 + [text[:cut], text[:cut] + b"\xff" + text[cut:], rng.choice(ODD).encode()])


def check(response, sent):
    assert response.status_code < 500, sent
    kind = response.headers.get("content-type", "")
    lines = [line[6:] for line in response.text.split("\n\n")[:-2]] if "event-stream" in kind else [response.text]
    for value in map(strict_json, lines if "json" in kind or "event-stream" in kind else ()):
        if response.status_code != 200 or "error" in value:
            assert value["error"]["message"] and value["error"]["code"] < 500, sent


def test_damaged_bodies(server, root):
    rng, good, statuses = random.Random(0), good_requests(root), []
    weights = [len(list(places(body))) for _, body in good]
    with requests.Session() as session:
        for path, body in rng.choices(good, weights, k=ROUNDS):
            content = damaged(body, rng)
            response = session.request("PUT" if path == "/api" else "POST", server.url + path, data=content)
            check(response, (path, content[:2000]))
            statuses.append(response.status_code)
            if path == "/pause_generation":
                server.post("/resume")
    assert statuses.count(200) > ROUNDS / 10  # so the damage is slight enough to reach the engine
    for model in server.get("/v1/models")["data"][2:]:
        server.post("/v1/unload_lora_adapter", {"lora_name": model["id"]})


def test_every_route_with_other_methods_queries_and_half_a_body(server):
    for path in {route.path for router in routes.routers(speaks=False) for route in router.routes} | {"/", "/%ff%00"}:
        for method in ("GET", "POST", "PUT", "DELETE"):
            check(server.send(f"{path}?level=%ff&mode=", method=method, data=b"[]"), (method, path))
        if path not in ("/pause", "/sleep"):  # which read no body
            raw_request(server, path, {"prompt": "a"}, missing=3).close()
    assert server.get("/is_paused") == {"is_paused": False}
