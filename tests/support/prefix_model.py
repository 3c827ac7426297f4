"""The real step loop over a model of strings. Each place in its caches holds the prefix that was computed into it.

So a step that reads a stale, foreign or overwritten block or state slot fails at once, with no kernel involved.
"""

import contextlib
import itertools
import zlib
from collections import Counter, deque
from types import SimpleNamespace

from support.pool_audit import audit

from megaroll import SamplingParams
from megaroll.controllers.request import Decoding, Request
from megaroll.engines.scheduling import prefix_groups
from megaroll.engines.scheduling.scheduler import Limits, Scheduler
from megaroll.engines.scheduling.sequence import Sequence
from megaroll.engines.step.loop import StepLoop
from megaroll.engines.step.model_input import StepPlan
from megaroll.engines.step.output_processor import OutputProcessor
from megaroll.engines.step.sampler import ModelOutput
from megaroll.models.stages.batch import NO_STATE, ZERO_STATE
from megaroll.models.stages.stage import Resident
from megaroll.ops.sampler_types import SamplerOutput

MAX_LENGTH = 4096


def text(tokens):
    return "".join(map(chr, tokens))


def log_prob(prefix):
    return -float(zlib.crc32(prefix.encode()) % 1000)


def next_token(prefix, sample):
    """Sequences soon repeat themselves, so that draft tokens are accepted."""
    return (sum(map(ord, prefix[-2:])) + sample + (len(prefix) % 11 == 0)) % 3


class PrefixModel:
    """It stands where the runner does. With `runs_ahead` it keeps its block tables, as a GPU's stage does."""

    def __init__(self, limits, stages, runs_ahead):
        self.limits, self.can_run_ahead = limits, runs_ahead
        self.resident = Resident(MAX_LENGTH if runs_ahead else 0)
        self.sampler = SimpleNamespace(max_rows=64)
        ranks = SimpleNamespace(num_stages=stages, ep_leaders=[0], ep_group=[0, 1], raise_if_timed_out=lambda: None)
        ranks.exchange = lambda _, value: [value]
        ranks.heartbeat = SimpleNamespace(callback=lambda _: contextlib.nullcontext())
        self.model = SimpleNamespace(ranks=ranks)
        self.outputs, self.sampled, self.counts = deque(), [], Counter()
        self.tables, self.window_tables = {}, {}
        self.forget()

    def forget(self):
        self.keys, self.window_keys, self.states = {}, {}, {}

    def launch(self, model_input):
        batch, metadata = model_input.batch, model_input.sampling_metadata
        assert len(batch.tokens) <= self.limits.max_batch_tokens
        if not batch.tokens:  # for the experts of another replica
            return self.outputs.append(ModelOutput(SamplerOutput.empty(metadata), {}))
        tokens = [self.sampled[entry] for entry in batch.feed] or batch.tokens
        self.counts.update(tokens=len(tokens), steps=1, ahead=bool(batch.feed))
        self.take_in(batch, self.tables, batch.tables, self.keys, batch.block_copies)
        prefixes = []
        for token, position, start in zip(tokens, batch.positions, batch.table_starts, strict=True):
            prefixes.append((self.keys[self.place(self.tables, start, position - 1)] if position else "") + chr(token))
            self.keys[self.place(self.tables, start, position)] = prefixes[-1]
        for start, prefix in dict(zip(batch.table_starts, prefixes, strict=True)).items():  # each chunk's last
            self.attend(self.keys, self.tables, start, prefix, len(prefix))
        if self.limits.window:
            self.run_window(batch, prefixes)
        if self.limits.num_state_slots:
            self.run_recurrence(batch, prefixes)
        output = SamplerOutput.empty(metadata)
        for entry, (row, target, sample) in enumerate(metadata[["row", "target", "sample"]].tolist()):
            prefix = prefixes[batch.outputs[row]]
            output.tokens[entry] = next_token(prefix, sample) if target < 0 else target
            output.log_probs[entry] = log_prob(prefix)
        self.sampled = output.tokens.tolist()
        self.outputs.append(ModelOutput(output, {}))

    def collect(self):
        return self.outputs.popleft()

    def forget_outputs(self):
        self.outputs.clear()

    def take_in(self, batch, tables, entries, cache, copies):
        indexes = range(len(entries)) if batch.table_indexes is None else batch.table_indexes
        tables.update(zip(indexes, entries, strict=True))
        for (source, destination), slot in itertools.product(copies, range(self.limits.block_size)):
            cache[destination, slot] = cache.get((source, slot))

    def place(self, tables, start, position):
        index, slot = divmod(position, self.limits.block_size)
        return tables[start + index], slot

    def attend(self, cache, tables, start, prefix, window):
        for position in range(max(0, len(prefix) - window), len(prefix)):
            assert cache[self.place(tables, start, position)] == prefix[: position + 1]

    def run_window(self, batch, prefixes):
        assert max(batch.window_tables, default=0) < self.limits.num_window_blocks
        self.take_in(batch, self.window_tables, batch.window_tables, self.window_keys, batch.window_block_copies)
        for prefix, start in zip(prefixes, batch.table_starts, strict=True):
            self.window_keys[self.place(self.window_tables, start, len(prefix) - 1)] = prefix
        for prefix, start in zip(prefixes, batch.table_starts, strict=True):
            self.attend(self.window_keys, self.window_tables, start, prefix, self.limits.window)

    def run_recurrence(self, batch, prefixes):
        """Chunks run side by side, so each reads what was there before the step."""
        written, readers = {}, []
        rows = zip(prefixes, batch.table_starts, batch.state_reads, batch.state_writes, strict=True)
        state = None
        for prefix, chunk, read, write in rows:
            if read != NO_STATE:
                state = "" if read == ZERO_STATE else self.states[read]
                readers.append((read, chunk))
            assert state == prefix[:-1]
            state = prefix
            if write != NO_STATE:
                assert write not in written and 0 <= write < self.limits.num_state_slots
                written[write] = chunk, prefix
        assert all(written[read][0] == chunk for read, chunk in readers if read in written)
        self.states |= {slot: prefix for slot, (_, prefix) in written.items()}
        self.counts["state writes"] += len(written)


class PrefixEngine:
    def __init__(self, stages=1, runs_ahead=False, drafter=None, **limits):
        limits = Limits(**{"max_batch_size": 8, "max_batch_tokens": 64, "num_blocks": 2048, "block_size": 4} | limits)
        self.scheduler = Scheduler(limits, Request.close, drafter)
        self.model = PrefixModel(limits, stages, runs_ahead)
        processor = OutputProcessor(self.scheduler, SimpleNamespace(after_token=self.after_token), self.model)
        self.loop = StepLoop(self.scheduler, StepPlan, self.model, processor)
        self.requests, self.stops_at, self.continuations = [], {}, {}

    def share_experts(self, rng):
        """With a replica that at random is busy, runs ahead, or cannot."""
        self.model.model.ranks.exchange = lambda _, flags: [flags, [rng.random() < 0.4 for _ in flags]]

    def after_token(self, request):
        """The scheduler knows of `max_tokens` beforehand, and of a stop only afterwards."""
        count = len(request.generated_tokens)
        is_stop = count == self.stops_at.get(request.request_id)
        return "length" if count == request.decoding.max_tokens else "stop" if is_stop else None

    def generate(self, prompt, max_tokens=1, n=1, stops_at=None, **fields):
        params = SamplingParams(**fields)
        requests = [self.request(prompt, params, Decoding(max_tokens=max_tokens), index) for index in range(n)]
        self.stops_at |= {request.request_id: stops_at for request in requests}
        self.scheduler.submit([Sequence.of(request, lambda: None) for request in requests])
        return requests

    def score(self, pairs):
        requests = [
            self.request(prompt, SamplingParams(), Decoding(max_tokens=len(more), continuation=more))
            for prompt, more in pairs
        ]
        for group in prefix_groups.split(requests, self.scheduler.max_batch_size):
            self.scheduler.submit([Sequence.of(request, lambda: None) for request in group])
        return requests

    def request(self, prompt, params, decoding, sample_index=0):
        fields = {"prompt": None, "prompt_tokens": prompt, "sampling_params": params, "sample_index": sample_index}
        self.requests.append(Request(request_id=self.scheduler.get_new_request_id(), decoding=decoding, **fields))
        self.continuations[self.requests[-1].request_id] = decoding.continuation
        return self.requests[-1]

    def step(self):
        self.loop.step()
        audit(self.scheduler)

    def sleep(self, num_blocks):
        """As for a weight update too: nothing that was computed before may be read again."""
        self.loop.drain()
        self.scheduler.forget_all_kv()
        self.scheduler.resize_pool(num_blocks)
        self.model.limits = self.scheduler.limits
        self.model.forget()

    def finish(self):
        """Runs until all have ended, and checks every token. Returns how many tokens that computed."""
        before = self.model.counts["tokens"]
        for _ in range(5000):
            if not self.scheduler.requests:
                break
            self.step()
        assert not self.scheduler.requests, "no progress"
        assert not any(count for pool in self.scheduler.pools for count in pool.holders)
        for request in self.requests:
            assert request.finish_reason in ("length", "stop", "abort"), request.error
            prefix, given = text(request.prompt_tokens), self.continuations[request.request_id]
            assert given is None or request.finish_reason == "abort" or request.generated_tokens == given
            for token, value in zip(request.generated_tokens, request.generated_log_probs, strict=True):
                assert value == log_prob(prefix)
                assert given or token == next_token(prefix, request.sample_index)
                prefix += chr(token)
        self.requests = []
        return self.model.counts["tokens"] - before
