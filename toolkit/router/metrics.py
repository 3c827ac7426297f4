"""The router's Prometheus series. No label's value comes from a client."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from megaroll.router.fleet import Fleet
from megaroll.router.recent import Recent
from megaroll.router.worker import Worker

MAX_SESSIONS = 65_536
_PREFIX = "megaroll_router_"


def _gets_requests(worker: Worker) -> bool:
    return worker.state == "ready" and not worker.is_failing


class Metrics:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._registry = CollectorRegistry()
        self._sessions: Recent[str] = Recent(MAX_SESSIONS)
        self.requests = self._counter("requests", "Forwarded requests that ended.", "route", "status")
        self.decisions = self._counter("decisions", "Workers chosen, by the rule that decided.", "rule")
        self.retries = self._counter("retries", "Attempts after a request's first.", "cause")
        self.prompts = self._counter("prompts", "Prompts, by where their tokens came from.", "source")
        self.blocks = self._counter("blocks", "Blocks looked up in the tree.")
        self.hit_blocks = self._counter("hit_blocks", "Blocks that the chosen worker had seen.")
        self._returns = self._counter("session_returns", "Later requests of a session.", "same_worker")
        for same_worker in ("true", "false"):
            self._returns.labels(same_worker)
        self.decision_seconds = Histogram(
            _PREFIX + "decision_seconds",
            "Time to choose a worker and update the tree.",
            buckets=(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.1),
            registry=self._registry,
        )
        self._registry.register(self)

    def note_session(self, session_id: bytes, url: str) -> None:
        if (last := self._sessions.get(session_id)) is not None:
            self._returns.labels(str(last == url).lower()).inc()
        self._sessions.put(session_id, url)

    def page(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Read when scraped, so that a removed worker leaves no series behind."""
        yield GaugeMetricFamily(_PREFIX + "tree_size", "Entries in the prefix tree.", len(self._fleet.policy.tree))
        yield GaugeMetricFamily(_PREFIX + "sessions", "Sessions remembered.", len(self._sessions))
        for kind, name, meaning, read in (
            (GaugeMetricFamily, "ready", "1 if it gets requests.", _gets_requests),
            (GaugeMetricFamily, "load", "Sequences in flight.", lambda worker: worker.total),
            (GaugeMetricFamily, "tokens_in_flight", "Their prompts' tokens.", lambda worker: worker.num_tokens),
            (CounterMetricFamily, "requests", "Attempts sent to it.", lambda worker: worker.num_requests),
        ):
            family = kind(f"{_PREFIX}worker_{name}", meaning, labels=["worker"])
            for worker in self._fleet.workers:
                family.add_metric([worker.url], float(read(worker)))
            yield family

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(_PREFIX + name, meaning, labels, registry=self._registry)
