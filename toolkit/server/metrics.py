"""Prometheus series, under the names that vLLM's routers and dashboards read."""

import bisect
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from megaroll.engines.frontend.outputs import Delta
from megaroll.engines.scheduling.scheduler import Load
from megaroll.server.messages import FinishStats

_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 60.0, 150.0, 600.0)


class _Seconds:
    """A histogram whose observations have weights, which prometheus_client's lacks."""

    def __init__(self) -> None:
        self.counts = [0] * (len(_BOUNDS) + 1)
        self.total = 0.0

    def observe(self, total: float, count: int = 1) -> None:
        self.counts[bisect.bisect_left(_BOUNDS, total / count)] += count
        self.total += total


class Totals:
    """Plain numbers, since they are counted for every token."""

    def __init__(self) -> None:
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self.reasons: Counter[str] = Counter()
        self.first_token = _Seconds()
        self.between_tokens = _Seconds()
        self.whole = _Seconds()

    def count(self, delta: Delta, stats: FinishStats | None) -> None:
        self.generated_tokens += len(delta.tokens)
        if (prompt := delta.prompt) is not None and prompt.sample_index == 0:
            self.prompt_tokens += len(prompt.tokens)
            self.cached_tokens += prompt.num_cached_tokens
        if (finish := delta.finish) is not None:
            assert stats is not None
            self.reasons[finish.reason] += 1
            self.whole.observe(stats.first_token_seconds + stats.decode_seconds)
            if finish.num_tokens:
                self.first_token.observe(stats.first_token_seconds)
            if finish.num_tokens > 1:
                self.between_tokens.observe(stats.decode_seconds, finish.num_tokens - 1)


@dataclass
class Series:
    """A collector of prometheus_client's, for the sum of all replicas."""

    model_name: str
    totals: Totals
    loads: Collection[Load]

    def collect(self) -> Iterator[Metric]:
        totals = self.totals
        load = Load(*map(sum, zip(*self.loads, strict=True)))
        labels = ["model_name"]
        usage = load.usage / len(self.loads)
        for kind, name, meaning, value in (
            (GaugeMetricFamily, "num_requests_running", "Samples in the batch.", load.running),
            (GaugeMetricFamily, "num_requests_waiting", "Samples in the queue.", load.waiting),
            (GaugeMetricFamily, "kv_cache_usage_perc", "Share of the cache that samples hold, 0 to 1.", usage),
            (GaugeMetricFamily, "gpu_cache_usage_perc", "An older name of kv_cache_usage_perc.", usage),
            (CounterMetricFamily, "prefix_cache_queries", "Prompt tokens looked up.", totals.prompt_tokens),
            (CounterMetricFamily, "prefix_cache_hits", "Prompt tokens found in the cache.", totals.cached_tokens),
            (CounterMetricFamily, "prompt_tokens", "Prompt tokens.", totals.prompt_tokens),
            (CounterMetricFamily, "generation_tokens", "Generated tokens.", totals.generated_tokens),
            (CounterMetricFamily, "num_preemptions", "Times that a sample lost its blocks.", load.preemptions),
        ):
            family = kind(f"vllm:{name}", meaning, labels=labels)
            family.add_metric([self.model_name], value)
            yield family
        ended = CounterMetricFamily("vllm:request_success", "Samples that ended.", labels=[*labels, "finished_reason"])
        for reason in ("stop", "length", "abort", "error"):
            ended.add_metric([self.model_name, reason], totals.reasons[reason])
        yield ended
        for name, meaning, seconds in (
            ("time_to_first_token", "From a sample's arrival to its first token.", totals.first_token),
            ("inter_token_latency", "Between two tokens, as the mean of their sample.", totals.between_tokens),
            ("e2e_request_latency", "From a sample's arrival to its end.", totals.whole),
        ):
            histogram = HistogramMetricFamily(f"vllm:{name}_seconds", meaning, labels=labels)
            buckets = zip([*map(str, _BOUNDS), "+Inf"], itertools.accumulate(seconds.counts), strict=True)
            histogram.add_metric([self.model_name], list(buckets), seconds.total)
            yield histogram
