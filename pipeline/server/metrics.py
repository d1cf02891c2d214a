"""Declares what /metrics tells Prometheus."""

from collections.abc import Iterator
from time import monotonic

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from pipeline.server.endpoint import Core
from pipeline.server.records import Record, Usage

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_TOKENS = {
    "prompt": "Tokens of prompts, cached or not.",
    "cached": "Tokens of prompts that were not computed again.",
    "generated": "Tokens of answers.",
    "draft": "Tokens that were guessed ahead and checked.",
    "accepted": "Guesses that were right.",
}
_SECONDS = {
    "time_to_first_token": "From a request's arrival to its first token.",
    "request_duration": "From a request's arrival to the end of its answer.",
    "queue": "From when a request is ready to run until it starts.",
    "prefill": "From a request's start to its first token, or to its result.",
    "decode": "From a request's first token to its last.",
}
_GAUGES = {
    "slots": "Answers that can run at once.",
    "answers_running": "Answers that have a slot.",
    "answers_waiting": "Answers that wait for a slot.",
    "answers_admitted": "Answers that count against the queue's limit, also while they are tokenized.",
    "snapshot_bytes": "State that is kept for shared prefixes.",
}


class ServerMetrics(Collector):
    def __init__(self, core: Core) -> None:
        self._core = core
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)
        meaning = (
            "Requests that ended, by path and status, without the successful ones for /health and /metrics. "
            "499 is a client that left."
        )
        self._requests = Counter("pipeline_requests", meaning, ["path", "status", "model"], registry=registry)
        self._tokens = {
            name: Counter(f"pipeline_{name}_tokens", meaning, ["model"], registry=registry)
            for name, meaning in _TOKENS.items()
        }
        self._seconds = {
            name: Histogram(
                f"pipeline_{name}_seconds", meaning, ["model"], buckets=_BUCKETS, registry=registry
            )
            for name, meaning in _SECONDS.items()
        }
        for name in (name for model in core.models for name in model.names):
            self._count_tokens(Usage(), name)  # A rate needs a first sample, so they start at 0.

    def count(self, record: Record) -> None:
        """Add a request that has ended."""
        self._requests.labels(record.path, record.status, record.model).inc()
        if record.usage is None:
            return
        self._count_tokens(record.usage, record.model)
        seconds = record.times.phases()
        if record.usage.generated and record.times.first_output:
            seconds["time_to_first_token"] = record.times.first_output - record.arrived
        if record.status == 200:
            seconds["request_duration"] = monotonic() - record.arrived
        for name, value in seconds.items():
            self._seconds[name].labels(record.model).observe(value)

    def collect(self) -> Iterator[Metric]:
        """Yield the gauges, which are read from the models that are served now."""
        gauges = {
            name: GaugeMetricFamily(f"pipeline_{name}", meaning, labels=["model"])
            for name, meaning in _GAUGES.items()
        }
        gauges["answers_admitted"].add_metric([""], self._core.unparsed.answers)
        for model in self._core.models:
            for name, value in model.gauges().items():
                gauges[name].add_metric([model.name], value)
        yield from gauges.values()
        meaning = "The bodies of requests that have not ended."
        yield GaugeMetricFamily("pipeline_body_bytes", meaning, self._core.bodies.held)

    def _count_tokens(self, usage: Usage, model: str) -> None:
        for name, counter in self._tokens.items():
            counter.labels(model).inc(getattr(usage, name))
