"""Seeded traffic that mixes an engine's features, and what becomes of it on one rank."""

import itertools
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from support import threads
from support.pool_audit import audit
from support.tiny_hf import VOCAB_SIZE, tiny_tokenizer
from support.tiny_vlm import IMAGE_TOKEN, picture

import megaroll
from megaroll import Choice, JsonSchema, Regex, SamplingParams, rl

MAX_LENGTH = 128
THINK = tiny_tokenizer().encode("<think>")
SCHEMA = {"type": "object", "properties": {"the sky": {"type": "boolean"}}, "required": ["the sky"]}
STRUCTURES = [JsonSchema(SCHEMA), Regex("[a-c]{2}-xyz-[0-9]+"), Choice(["the light of the sun", "the story"])]
KINDS = [
    {"temperature": 0},
    {"temperature": 0.7, "logprobs_mode": "scaled"},
    {"top_k": 5, "logprobs_mode": "sampled", "top_logprobs": 2},
    {"top_p": 0.8, "prompt_logprobs": True},
    {"min_p": 0.1, "repetition_penalty": 1.3, "presence_penalty": 0.5},
    {"stop": ["e"], "min_tokens": 2},
    {
        "temperature": 0.3,
        "logit_bias": {7: 7.0, 8: 5.5},
        "max_tokens": 30,
    },  # it repeats itself, so draft tokens are accepted
]
EVENTS = ["update", "update", "abort", "abort", "add", "add", "score", "sleep", "forget"]


class Model(NamedTuple):
    folders: list  # weight version v is that of folders[v % 2]
    adapters: list  # of which the last is refused
    sees: bool
    precision: tuple = ()  # options of `load`, as pairs


class Ask(NamedTuple):
    tokens: list
    images: list  # their seeds
    params: SamplingParams


@dataclass
class Outcome:
    """One sample, as its caller got it."""

    ask: Ask
    sample_index: int
    versions: range  # those that the engine had while it was open
    tokens: list = field(default_factory=list)
    log_probs: list = field(default_factory=list)
    result: dict | None = None  # a stream gives none for a sample that is aborted
    scored: bool = False


def call(method, asks, *arguments, **settings):
    """`method` of an engine of either kind."""
    if isinstance(method.__self__, megaroll.VLMEngine):
        settings["images"] = [[picture(seed) for seed in ask.images] for ask in asks]
    return method([ask.tokens for ask in asks], *arguments, **settings)


def play_all(model, layout, seeds):
    """For each seed: the outcomes that all ranks share, those of this replica, and how often each feature fired."""
    with megaroll.load(model.folders[0], kv_cache_tokens=MAX_LENGTH, **layout, **dict(model.precision)) as loaded:
        sources = [model.folders, [rl.training_model(folder) for folder in model.folders]]
        return {seed: _Game(loaded, model, sources, seed).play() for seed in seeds}


def train_once(model, layout, seed):
    """A training pass with random options; with no `layout`, with none. Every replica has the same sequences."""
    rng = random.Random(seed)
    stem = [rng.randrange(VOCAB_SIZE) for _ in range(20)] + [IMAGE_TOKEN] * model.sees
    words = [[rng.randrange(VOCAB_SIZE) for _ in range(rng.randint(1, 9))] for _ in range(8)]
    asks = [Ask(stem[rng.choice([0, 0, 15]) :] + each, [0] * model.sees, None) for each in words[:4]]
    options = {
        "recompute": rng.random() < 0.7,
        "sequence_parallel": rng.random() < 0.7,
        "max_batch_tokens": rng.choice([1, 40, 60]),
    }
    compute_dtype = dict(model.precision).get("compute_dtype", "auto")
    trainer = rl.training_model(model.folders[0], compute_dtype=compute_dtype, **layout or {})
    values, entropies = rl.log_probs(
        trainer,
        [ask.tokens for ask in asks],
        words[4:],
        images=[[picture(0)]] * len(asks) if model.sees else None,
        return_entropy=True,
        **options if layout else {},
    )
    torch.cat(values + entropies).sum().backward()
    rl.finalize_grads(trainer)
    grad = trainer.decoder.layers[0].input_layernorm.weight.grad.tolist() if trainer.pre_process else None
    norm = float(rl.clip_grad_norm(trainer, 1.0))
    return asks, words[4:], [each.tolist() for each in values], [each.tolist() for each in entropies], grad, norm


class _Game:
    def __init__(self, loaded, model, sources, seed):
        rng = self.rng = random.Random(seed)
        self.model, self.sources, self.fired = model, sources, Counter()
        self.num_live_updates = seed
        self.stems = [self.words(20, 40), self.words(1, 20), []]
        self.routes = loaded.model.architecture.experts is not None
        options = {
            "max_length": MAX_LENGTH,
            "kv_cache_tokens": rng.choice([MAX_LENGTH, MAX_LENGTH, 192, 2048]),
            "block_size": rng.choice([1, 4, 5, 16]),
            "max_batch_size": rng.choice([2, 3, 8, 64]),
            "max_batch_tokens": rng.choice([9, 24, 256]),
            "policy": rng.choice(["fcfs", "priority", "lpm"]),
            "prefix_caching": rng.random() < 0.8,
            "speculation": dict(model.precision).get("speculation", rng.random() < 0.7),
            "max_loras": (slots := rng.randint(1, 3)),
            "max_cached_loras": slots,
        }
        self.engine = type(loaded)(loaded.text_generation_controller, **options)
        self.fired[options["policy"]] += 1
        self.shared, self.own, self.added, self.ids, self.aborted = [], [], {}, [], set()
        update_from_output = self.engine.scheduler.update_from_output
        scheduler = self.engine.scheduler
        scheduler.update_from_output = lambda step: (self.count(step), update_from_output(step), audit(scheduler))

    def words(self, low, high):
        return [self.rng.randrange(VOCAB_SIZE) for _ in range(self.rng.randint(low, high))]

    def ask(self, **fixed):
        rng, (*adapters, refused) = self.rng, self.model.adapters
        tokens, images = list(rng.choice(self.stems)), []
        for _ in range(rng.choice([0, 1, 1, 2]) * self.model.sees):
            tokens.append(IMAGE_TOKEN)
            images.append(rng.randrange(2))
        fields = {
            "seed": rng.randrange(1000),
            "max_tokens": rng.randint(1, 20),
            "n": rng.choice([1, 1, 2, 3]),
            "priority": rng.randrange(3),
            "lora": refused if rng.random() < 0.05 else rng.choice([None, None, *adapters]),
            "routed_experts": self.routes and rng.random() < 0.2,
        }
        if rng.random() < 0.3:
            fields |= rng.choice(KINDS[:5]) | {"structured_output": rng.choice(STRUCTURES)}
        else:
            fields |= rng.choice([*KINDS, KINDS[-1]])
        if fields["seed"] % 5 == 0:
            fields |= {"after_reasoning": True, "thinking_token_budget": fields["seed"] % 4}
            return Ask(tokens + self.words(1, 18) + THINK, images, SamplingParams(**fields | {"min_tokens": 0} | fixed))
        fields["min_tokens"] = min(fields.get("min_tokens", 0), fields["max_tokens"])
        return Ask(tokens + self.words(1, 18), images, SamplingParams(**fields | fixed))

    def play(self):
        engine, rng = self.engine, self.rng
        asks = [self.ask() for _ in range(rng.randint(3, 8))]
        events = {rng.randrange(12 * len(asks)): rng.choice(EVENTS) for _ in range(rng.randint(2, 9))}
        leave_at = rng.randrange(10, 30) if rng.random() < 0.25 else None
        outcomes = {(i, k): Outcome(ask, k, range(1)) for i, ask in enumerate(asks) for k in range(ask.params.n)}
        self.ids += range(len(outcomes))
        chunks = call(engine.stream, asks, sampling_params=[ask.params for ask in asks])
        for number, chunk in enumerate(chunks):
            outcome = outcomes[chunk.prompt_index, chunk.sample_index]
            assert chunk.request_id not in self.aborted and outcome.result is None
            outcome.tokens += chunk.tokens
            outcome.log_probs += chunk.log_probs
            outcome.versions = range(engine.weight_version + 1)
            outcome.result = chunk.result and chunk.result.serialize()
            if number == leave_at:
                self.aborted.update(range(len(outcomes)))
                chunks.close()
                assert engine.scheduler.requests.keys() <= self.added.keys()
                self.fired["left a stream"] += 1
            elif number in events:
                getattr(self, events[number])()
        for request_id, outcome in enumerate(outcomes.values()):
            assert outcome.result or request_id in self.aborted
            self.fired["aborted after some tokens"] += bool(outcome.tokens and not outcome.result)
        self.shared += outcomes.values()

        engine.run_engine()
        for request_id, (ask, version) in self.added.items():
            result = engine.scheduler.completed_request_pool.pop(request_id)
            assert result.finish_reason != "abort" or request_id in self.aborted
            self.own.append(self.outcome(ask, result, version))
        # The same prompts again, which the cache may serve only from the present weights.
        for result in call(engine.generate, asks[:2], sampling_params=[ask.params for ask in asks[:2]]):
            self.shared.append(self.outcome(asks[result.prompt_index], result, engine.weight_version))

        scheduler = engine.scheduler
        assert not (scheduler.requests or scheduler.completed_request_pool or any(scheduler.pool.holders))
        assert scheduler.pool.num_available == scheduler.pool.num_blocks
        if engine.weight_version % 2:
            engine.update_weights(self.model.folders[0])
        engine.close()
        return self.shared, self.own, self.fired

    def outcome(self, ask, result, since, **more):
        versions, values = range(since, self.engine.weight_version + 1), result.generated_log_probs
        return Outcome(ask, result.sample_index, versions, result.generated_tokens, values, result.serialize(), **more)

    def update(self):
        engine = self.engine
        source = self.rng.choice(self.sources)[(engine.weight_version + 1) % 2]
        if not isinstance(source, torch.nn.Module) or (route := self.num_live_updates % 3) == 0:
            engine.update_weights(source)
        else:
            self.update_in_buckets(source, in_place=route == 1)
        self.num_live_updates += isinstance(source, torch.nn.Module)

    def update_in_buckets(self, model, in_place):
        tensors = [(name, value) for name, value in model.state_dict().items() if value is not None]
        with self.engine.begin_weight_update(in_place=in_place) as update:
            for start in range(0, len(tensors), 7):
                update.add(tensors[start : start + 7])
            update.commit()

    def abort(self):
        self.aborted.add(request_id := self.rng.choice(self.ids))
        self.engine.abort(request_id)

    def add(self):
        ask, engine, images = self.ask(n=1), self.engine, None
        tokens = ask.tokens
        if self.model.sees:
            tokens, images = engine.text_generation_controller.tokenize_prompt(tokens, list(map(picture, ask.images)))
        self.ids.append(engine.scheduler.add_request(None, tokens, images, ask.params))
        self.added[self.ids[-1]] = ask, engine.weight_version

    def score(self):
        asks = [self.ask(n=1)] * 3 + [self.ask(n=1)]
        start, loras = self.words(0, 6), [ask.params.lora for ask in asks]
        results = call(self.engine.score, asks, [start + self.words(1, 6) for _ in asks], lora=loras)
        for ask, result in zip(asks, results, strict=True):
            self.shared.append(self.outcome(ask, result, self.engine.weight_version, scored=True))

    def sleep(self):
        self.fired["slept with open requests"] += bool(self.engine.scheduler.active_request_pool)
        self.engine.sleep()
        self.engine.wake()

    def forget(self):
        self.engine.reset_prefix_cache()

    def count(self, step):
        fired = self.fired
        fired["preempted for blocks"] += step.preempted
        fired["drafted with an MTP layer"] += any(step.draft_depths or ())
        fired["gave back a block"] += any(chunk.sequence.num_passed for chunk in step.chunks)
        fired["copied a shared block"] += bool(step.block_copies)
        fired["mixed adapters in a step"] += len({p.sequence.request.sampling_params.lora for p in step.chunks}) > 1
        for sequence, _, end, draft in step.chunks:
            request = sequence.request
            fired["chunked a prompt"] += end < len(request.prompt_tokens) and sequence.generates
            if draft and len(sequence.tokens) > end:
                kind = "forced" if request.sampling_params.structured_output else "draft"
                fired[f"{'accepted' if sequence.tokens[end] == draft[0] else 'rejected'} a {kind} token"] += 1


def play_in_threads(model, seed):
    """The outcomes of three threads' calls of one engine, while a fourth updates, sleeps, aborts and forks."""
    with megaroll.load(model.folders[0], kv_cache_tokens=MAX_LENGTH) as loaded:
        game = _Game(loaded, model, [model.folders], seed)
        engine, rng = game.engine, game.rng
        scripts = [[[game.ask() for _ in range(rng.randint(1, 3))] for _ in range(4)] for _ in range(3)]

        def generate(asks):
            return call(engine.generate, asks, sampling_params=[ask.params for ask in asks])

        def stream(asks):
            chunks = call(engine.stream, asks, sampling_params=[ask.params for ask in asks])
            return [chunk.result for chunk in chunks if chunk.result]

        def make_calls(script):
            outcomes = []
            for asks, method in zip(script, itertools.cycle([generate, stream])):
                while True:
                    since = engine.weight_version
                    try:
                        results = method(asks)
                        break
                    except megaroll.MegarollError as error:
                        assert "asleep" in str(error)
                outcomes += [game.outcome(asks[result.prompt_index], result, since) for result in results]
            return outcomes

        def sleep():
            engine.sleep()
            time.sleep(0.002)
            engine.wake()

        def fork():
            message = threads.error_in_a_child(
                lambda: engine.generate([[1]], sampling_params=SamplingParams(max_tokens=1))
            )
            assert message == "" or "load an engine" in message, message

        adapter = model.adapters[0]
        events = [
            lambda: engine.update_weights(model.folders[(engine.weight_version + 1) % 2]),
            lambda: engine.abort(rng.choice([*engine.scheduler.requests, 0])),
            lambda: (engine.remove_lora(adapter.id), engine.add_lora(adapter), engine.list_loras()),
            *(sleep, fork, engine.reset_prefix_cache, engine.step),
        ]
        with ThreadPoolExecutor(3) as pool, engine:
            callers = [pool.submit(make_calls, script) for script in scripts]
            deadline = time.monotonic() + threads.TIMEOUT
            while not all(caller.done() for caller in callers):
                assert time.monotonic() < deadline, "a call hangs"
                rng.choice(events)()
                wait(callers, timeout=0.01)
            assert not engine.scheduler.requests and not any(engine.scheduler.pool.holders)
        return [outcome for caller in callers for outcome in caller.result()]
