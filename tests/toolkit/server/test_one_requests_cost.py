"""One request must not stop the threads that serve the others."""

import asyncio
import itertools
import json
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pydantic_core
import pytest

from megaroll import JsonSchema, SamplingParams
from megaroll.controllers import schemas
from megaroll.server.leader import Leader
from megaroll.server.messages import Command, GenerationRequest, Job
from megaroll.server.ranks import STOP
from megaroll.web import large_json
from megaroll.web.bodies import HttpError, parse_object, read_body

MANY = large_json.MAX_VALUES_AT_ONCE + 1
BACKTRACKS = "^(?=(a|a)+$)"
BAIT = "a" * 40 + "!"


def test_a_body_of_many_values_is_parsed_elsewhere_and_read_back_in_pieces(monkeypatch):
    value = {"prompt": list(range(MANY)), "more": [{"é😀": [1.5, None, True, 10**30]}, [], {}]}
    body = json.dumps(value).encode()
    reads = []
    read = large_json._Frames.read
    monkeypatch.setattr(large_json._Frames, "read", lambda self, size: reads.append(size) or read(self, size))
    monkeypatch.setattr(pydantic_core, "from_json", None)  # in this process
    assert parse_object(body) == value
    assert len(reads) > 10 and max(reads) < 1 << 17
    for ending in (b"NaN}", b'"\\ud800"}', b"[" * 300, b""):
        with pytest.raises(HttpError, match=r"not valid JSON \(.* column \d{6}"):
            parse_object(body[:-1] + b', "last": ' + ending)


def test_only_a_small_body_is_read_on_the_event_loop():
    small, large = (asyncio.run(read_body(bytes(size), lambda _: threading.get_ident())) for size in (100, 100_000))
    assert small == threading.get_ident() != large


def test_a_large_answer_is_encoded_in_small_pieces_to_the_same_bytes():
    rng = random.Random(0)

    def value(depth):
        if not depth or rng.random() < 0.2:
            return rng.choice([None, 1, -0.5, float("-inf"), 'é"', [], {}, (1, 2)])
        items = [value(depth - 1) for _ in range(rng.randrange(4))]
        return items if rng.random() < 0.5 else dict(zip([7, "a", '"'], items, strict=False))

    for each in (value(5) for _ in range(300)):
        assert large_json.encode_in_pieces(each) == large_json.encode(each)
    choice = {"logprobs": [None, *[{token: -0.5 for token in range(8)}] * 2000], "tokens": [1] * 50_000}
    answer = {"choices": [choice] * 3}
    assert large_json.encode_in_pieces(answer) == large_json.encode(answer)
    assert max(map(len, large_json._pieces(answer, False))) < 40_000


@pytest.mark.parametrize("more", [{}, {"additionalProperties": False}, {"unevaluatedProperties": False}])
def test_a_pattern_for_keys_has_a_timeout_too(monkeypatch, more):
    monkeypatch.setattr(schemas, "_PATTERN_SECONDS", 0.01)
    schema = JsonSchema({"type": "object", **more, "patternProperties": {BACKTRACKS: {"type": "null"}}}, strict=False)
    assert "timed out" in schema.fault(json.dumps({BAIT: 1}))
    assert schema.fault('{"aa": null}') is None and "type" in schema.fault('{"aa": 1}')
    assert (schema.fault('{"b": 1}') is None) == (not more)


def test_so_does_a_pattern_in_a_bundled_schema(monkeypatch):
    monkeypatch.setattr(schemas, "_PATTERN_SECONDS", 0.01)
    bundled = {"$schema": "https://json-schema.org/draft/2020-12/schema", "type": "string", "pattern": BACKTRACKS}
    assert "timed out" in JsonSchema({"type": "array", "items": bundled}, strict=False).fault(json.dumps([BAIT]))


def test_unevaluated_keys_get_the_verdicts_of_jsonschema():
    inner = {"patternProperties": {"^[ax]": {}}, "unevaluatedProperties": False}
    node = {"properties": {"x-n": {"minimum": 1}, "in": inner}, "patternProperties": {"^x-": {"type": "integer"}}}
    either = [{"patternProperties": {"^a": {"type": "null"}}, "required": ["a"]}, {}]
    schema = {"$ref": "#/$defs/node", "anyOf": either, "unevaluatedProperties": False, "$defs": {"node": node}}
    members = [("x-n", 0), ("x-n", 1), ("x-n", "1"), ("x-y", 2), ("a", None), ("ab", None), ("ab", 1), ("b", 1)]
    values = [dict(pair) for pair in itertools.combinations(members, 2)]
    values += [{"in": value, "x-y": 1} for value in values]
    expected = list(map(jsonschema.Draft202012Validator(schema).is_valid, values))
    ours = JsonSchema(schema, strict=False)
    assert [ours.fault(json.dumps(value)) is None for value in values] == expected and len(set(expected)) == 2


def test_a_slow_schema_check_holds_up_neither_the_steps_nor_other_checks(engine, monkeypatch):
    entered, go_on = threading.Event(), threading.Event()
    slow, quick = JsonSchema({"const": 1}), JsonSchema({"const": 2})
    texts = []

    def fault(text):
        texts.append(text)
        entered.set()
        assert go_on.wait(60)
        return "Too slow."

    def finish():
        while not (deltas := getattr(reports.get(timeout=60), "deltas", None)):
            pass
        ((job_id, delta, _),) = deltas
        return job_id, delta.finish.reason

    def post(job_id, **params):
        leader.post(Job(job_id, GenerationRequest(prompts=["a"], params=SamplingParams(**params)), [0]))

    monkeypatch.setattr(slow, "fault", fault)
    reports = queue.SimpleQueue()
    leader = Leader(engine, reports.put)
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(leader.run)
        try:
            post(0, structured_output=slow, n=2)
            assert entered.wait(60)
            post(1, structured_output=quick)
            assert finish() == (1, "stop")
            go_on.set()
            assert [finish(), finish()] == [(0, "error")] * 2 and texts == ["1"]
        finally:
            go_on.set()
            leader.post(Command(2, STOP, {}))
        running.result()


@pytest.mark.parametrize("stream", [False, True])
def test_a_sample_that_breaks_its_schema_still_fails_its_request(server, stream):
    schema = {"const": "b", "type": "string", "pattern": "^(?=a)"}
    body = {"prompt": "a", "n": 3, "stream": stream}
    body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    answer = server.send("/v1/completions", body)
    assert answer.status_code == (200 if stream else 400) and "breaks the schema's pattern" in answer.text
    assert '"finish_reason":"stop"' not in answer.text
