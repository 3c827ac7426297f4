"""What RL frameworks ask of a rollout: kept sets, the scores of chosen tokens, ranks, and each dialect's reply."""

import logging

import openai
import pytest
import torch
from support.limits import limit
from support.server import MODEL, serving
from support.sglang_trainer import KEPT_SETS, kept_sets_of, scores_of
from support.tiny_hf import VOCAB_SIZE, tiny_tokenizer
from support.traffic import later
from transformers import AutoModelForCausalLM, TopPLogitsWarper

from megaroll import LoRARequest, Regex, SamplingParams

PROMPT = [5, 6, 7, 5, 6, 7, 5, 6]
CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
WHOLE = {"top_logprobs": VOCAB_SIZE}


def generate(engine, prompt=PROMPT, **fields):
    return engine.generate([prompt], sampling_params=SamplingParams(**{"seed": 1, "max_tokens": 6} | fields))


def sglang(sampling=None, **fields):
    sampling = {"sampling_seed": 1, "max_new_tokens": 6} | (sampling or {})
    return {"input_ids": PROMPT, "return_logprob": True, "sampling_params": sampling} | fields


def test_kept_sets_are_transformers(server, root):
    reply = server.post("/generate", sglang(KEPT_SETS | {"temperature": 0.7, "top_p": 0.8, "top_k": -1}))
    tokens, log_probs = scores_of(reply)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(root / "first")(torch.tensor([PROMPT + tokens[:-1]])).logits
    filtered = TopPLogitsWarper(0.8)(None, logits[0, len(PROMPT) - 1 :] / 0.7).log_softmax(-1)
    assert kept_sets_of(reply) == [row.isfinite().nonzero()[:, 0].tolist() for row in filtered]
    assert log_probs == pytest.approx(filtered[range(len(tokens)), tokens].tolist(), abs=1e-4)


def test_kept_sets_and_chosen_tokens_with_other_features_at_once(server, engine, root):
    adapter = LoRARequest("tuned", 1, root / "adapter")
    repeating = {"logit_bias": {"5": 9, "6": 9, "7": 9}, "top_p": 0.9}  # so that draft tokens are accepted
    cases = [
        ({"top_p": 0.5, "n": 3}, {}, {}),
        ({"top_k": 7, "min_p": 0.3, "temperature": 1.3}, {}, {}),
        ({"top_p": 0.9, "temperature": 0}, {}, {}),
        ({"top_k": 1000}, {}, {}),
        (repeating | {"repetition_penalty": 1.1, "n": 2}, {}, {}),
        ({"top_p": 0.9}, {"regex": "[a-m]{9}"}, {"structured_output": Regex("[a-m]{9}")}),
        ({"top_p": 0.9, "presence_penalty": 1}, {"regex": "[a-m]{9}"}, {"structured_output": Regex("[a-m]{9}")}),
        ({"top_p": 0.6}, {}, {"lora": adapter}),
    ]
    server.post("/pause")
    bodies = [
        sglang(shared | theirs | KEPT_SETS, token_ids_logprob=[9, 3], lora_path="tuned" if "lora" in ours else None)
        for shared, theirs, ours in cases
    ]
    answers = [later(server.post, "/generate", body | {"input_ids": [PROMPT]}) for body in bodies]
    server.wait_for(num_requests_waiting=11)
    server.post("/resume")
    for answer, (shared, _, ours) in zip(answers, cases, strict=True):
        kept = generate(engine, **shared, **ours, **WHOLE, logprobs_mode="sampled")
        unfiltered = generate(engine, **shared, **ours, **WHOLE, logprobs_mode="scaled")
        for reply, result, scaled in zip(answer.result(), kept, unfiltered, strict=True):
            assert scores_of(reply) == (result.generated_tokens, result.generated_log_probs)
            assert kept_sets_of(reply) == [sorted(top) for top in result.generated_top_logprobs]
            rows = [[[top[token], token, None] for token in (9, 3)] for top in scaled.generated_top_logprobs]
            assert reply["meta_info"]["output_token_ids_logprobs"] == rows
    assert "top_p_token_ids" not in server.post("/generate", sglang(KEPT_SETS))["meta_info"]


def test_a_teachers_scores_ignore_the_temperature(server, engine):
    (raw,) = generate(engine, prompt_logprobs=True, **WHOLE)
    (scaled,) = generate(engine, prompt_logprobs=True, temperature=0.5, logprobs_mode="scaled")
    body = sglang({"temperature": 0.5, "max_new_tokens": 0}, logprob_start_len=0)
    for mode, expected in ((None, raw), ("scaled", scaled)):
        rows = server.post("/generate", body | {"logprobs_mode": mode})["meta_info"]["input_token_logprobs"]
        assert [row[0] for row in rows] == [None, *expected.prompt_log_probs]

    def rows_of(position, tokens):
        return [[raw.prompt_top_logprobs[position - 1][token], token, None] for token in tokens]

    forked = sglang({"temperature": 0.5, "n": 2}, logprob_start_len=5, token_ids_logprob=[300, 2])
    for reply in server.post("/generate", forked):
        assert reply["meta_info"]["input_token_ids_logprobs"] == [None, rows_of(6, [300, 2]), rows_of(7, [300, 2])]
    sparse = [[]] * 6 + [[4, 8], [1]]
    found = server.post("/generate", body | {"token_ids_logprob_positions": sparse})["meta_info"]
    assert found["input_token_ids_logprobs"] == [None, *(rows_of(at, sparse[at]) for at in range(1, 8))]
    assert "at most 319" in server.send("/generate", body | {"token_ids_logprob": [320]}).text
    flood = sglang({"max_new_tokens": 200, "n": 200}, token_ids_logprob=list(range(300)))
    assert "log-probabilities" in server.send("/generate", flood).text


@pytest.mark.parametrize("count", [0, 3])
def test_a_prompts_tokens_have_their_true_ranks(server, engine, count):
    (expected,) = generate(engine, prompt_logprobs=True, **WHOLE)
    ranks = [list(top).index(token) + 1 for token, top in zip(PROMPT[1:], expected.prompt_top_logprobs, strict=True)]
    for choice in server.post("/v1/completions", {"prompt": PROMPT, "prompt_logprobs": count, "n": 2})["choices"]:
        rows = zip(PROMPT[1:], choice["prompt_logprobs"][1:], strict=True)
        assert [row[str(token)]["rank"] for token, row in rows] == ranks and max(ranks) > 10


def test_a_batch_may_have_settings_for_each_prompt(server):
    each = [
        sglang({"n": 2, "temperature": 0.5}, rid="first", top_logprobs_num=1, token_ids_logprob=[]),
        sglang({"max_new_tokens": 2}, rid="second", top_logprobs_num=0, token_ids_logprob=[4], input_ids=[9]),
    ]
    batch = {name: [body[name] for body in each] for name in each[0]}
    expected = [*server.post("/generate", each[0]), server.post("/generate", each[1])]
    assert server.post("/generate", batch) == expected
    last = {event.pop("index"): event for event in server.events("/generate", batch)}
    assert [last[index] for index in range(3)] == expected
    assert "3 entries for 2 prompts" in server.send("/generate", batch | {"rid": ["a", "b", "c"]}).text
    many = {"input_ids": [[5]] * 1024, "rid": ["r"] * 1024, "token_ids_logprob": [5] * 20_000}
    assert "--max-body-bytes" in server.send("/generate", many).text
    for stream in (False, True):
        assert server.send("/generate", batch | {"input_ids": [[5], [999]], "stream": stream}).status_code == 400


def test_the_finish_reason_names_what_matched(server):
    x = tiny_tokenizer().convert_tokens_to_ids("x")
    for stops, matched in (({"stop": ["y", "xx"]}, "xx"), ({"stop_token_ids": [x]}, x)):
        sampling = {"logit_bias": {str(x): 99}} | stops
        reason = server.post("/generate", sglang(sampling))["meta_info"]["finish_reason"]
        assert reason == {"type": "stop", "matched": matched}
        for field, keeps in (("no_stop_trim", False), ("no_stop_trim", True), ("include_stop_str_in_output", True)):
            body = {"prompt": PROMPT, field: keeps} | sampling
            texts = [event["choices"][0]["text"] for event in server.events("/v1/completions", body)]
            expected = ("xx" if matched == "xx" else "x") * keeps
            assert server.post("/v1/completions", body)["choices"][0]["text"] == "".join(texts) == expected


def test_megatron_rls_request(server, engine):
    client = openai.OpenAI(base_url=server.url, api_key="NONE", max_retries=0)
    extra = {"skip_prompt_log_probs": True, "add_BOS": False, "return_tokenized_data": True, "return_raw_text": True}
    asked = {"model": "", "messages": CHAT, "temperature": 0.9, "top_p": 0.0, "n": 1, "logprobs": True, "seed": 1}
    message = client.chat.completions.create(**asked, extra_body=extra).choices[0].message
    (expected,) = generate(engine, CHAT, temperature=0.9, max_tokens=None)
    assert (message.prompt_token_ids, message.generation_token_ids) == (
        expected.prompt_tokens,
        expected.generated_tokens,
    )
    assert message.generation_log_probs == expected.generated_log_probs
    assert message.raw_text == tiny_tokenizer().decode(expected.prompt_tokens) + expected.generated_text
    with pytest.raises(openai.BadRequestError, match="top_p"):  # to OpenAI it would mean greedy
        client.chat.completions.create(**asked)


@pytest.mark.heavy
def test_megatrons_add_bos(tiny, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token = "<|start|>"
    tokenizer.save_pretrained(tmp_path)
    with serving(tiny(), "--tokenizer", tmp_path) as server:
        for adds in (False, True):
            body = {"prompts": ["<|start|><|start|>a"], "tokens_to_generate": 0, "add_BOS": adds}
            assert server.post("/api", body, "PUT")["tokens"] == [[1] * (1 if adds else 2) + tokenizer.encode("a")]
            answer = server.post("/chat/completions", {"messages": CHAT, "max_tokens": 1, "add_BOS": adds})
            assert (answer["choices"][0]["message"]["prompt_token_ids"][0] == 1) == adds


def test_a_null_limit_is_sglangs_default(server):
    reply = server.post("/generate", sglang({"max_new_tokens": None, "ignore_eos": True}))
    assert len(reply["output_ids"]) == 128


def test_the_chats_of_miles_session_server(server, engine):
    body = {"messages": CHAT, "input_ids": PROMPT, "logprobs": True, "return_meta_info": True, "no_stop_trim": False}
    (choice,) = server.post("/v1/chat/completions", body | {"seed": 1, "max_tokens": 6, "temperature": 0.6})["choices"]
    (expected,) = generate(engine, temperature=0.6, logprobs_mode="scaled")
    assert scores_of(choice) == (expected.generated_tokens, expected.generated_log_probs)
    assert (choice["meta_info"]["completion_tokens"], choice["message"]["content"]) == (6, expected.generated_text)
    assert "cannot be streamed" in server.send("/v1/chat/completions", body | {"stream": True}).text


def test_openais_older_functions(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    schema = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"], "additionalProperties": False}
    asked = {
        "model": MODEL,
        "functions": [{"name": "f", "parameters": schema}],
        "function_call": {"name": "f"},
        "seed": 0,
    }
    (choice,) = client.chat.completions.create(messages=CHAT, **asked).choices
    call = choice.message.function_call
    assert (choice.finish_reason, call.name, "".join(call.arguments.split())) == ("function_call", "f", '{"a":1}')
    later_turn = [*CHAT, choice.message, {"role": "function", "name": "f", "content": "Yes."}]
    extra = {"extra_body": {"return_token_ids": True}}
    answer = client.chat.completions.create(messages=later_turn, max_tokens=1, **asked, **extra)
    assert "<|start|>tool\nYes." in tiny_tokenizer().decode(answer.prompt_token_ids)


@pytest.fixture
def trl_client(server, monkeypatch):
    from trl.generation import vllm_client

    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda **_: True)  # it needs vLLM only to send weights
    monkeypatch.setattr(vllm_client, "logger", logging.getLogger(__name__))
    return vllm_client.VLLMClient(server.url)


def test_trls_sampling_masks_and_large_batches(trl_client, server, engine):
    sampling = {"n": 2, "top_p": 0.8, "top_k": 40, "max_tokens": 6}
    more = {"seed": 1, "logprobs_mode": "sampled"}
    found = trl_client.generate([PROMPT], **sampling, generation_kwargs=more, return_sampling_mask=True)
    expected = generate(engine, **sampling, **more, **WHOLE)
    assert found["completion_ids"] == [result.generated_tokens for result in expected]
    assert found["logprobs"] == [[[value] for value in result.generated_log_probs] for result in expected]
    assert found["sampling_mask"] == [list(map(sorted, result.generated_top_logprobs)) for result in expected]

    assert trl_client.get_server_info()["model_config"]["return_sampling_mask"] and trl_client.get_world_size() == 1
    assert server.send("/inference/v1/generate", method="GET").status_code == 405  # which is how TRL looks for it
    assert "/inference/v1/generate" in server.get("/openapi.json")["paths"]
    trl_client.reset_encoder_cache()
    assert len(trl_client.generate([[5]] * 1200, n=4, max_tokens=1, logprobs=None)["completion_ids"]) == 4800


@pytest.mark.heavy
def test_the_kept_sets_of_a_request_are_limited(server):
    with limit("Tokens in the kept sets of a response") as most:
        parts = 512  # which share the limit, so that few tokens reach it
        num_tokens = most // parts // VOCAB_SIZE
    short = {"max_new_tokens": 1}
    for count, status in ((num_tokens, 200), (num_tokens + 1, 400)):
        long = KEPT_SETS | {"top_k": VOCAB_SIZE, "max_new_tokens": count, "ignore_eos": True}
        response = server.send(
            "/generate", {"input_ids": [[5]] * parts, "sampling_params": [long] + [short] * (parts - 1)}
        )
        assert response.status_code == status
    assert f"over {most:,} tokens" in response.text
