"""Declares what /metrics tells Prometheus."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from pipeline.server.admission import BodyReader, Queue
from pipeline.server.bodies import JsonObject
from stages.lib.runtime.program import Program

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class ServerMetrics:
    def __init__(self, program: Program, queue: Queue, bodies: BodyReader) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"pipeline_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"pipeline_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(f"pipeline_{name}", meaning, registry=registry).set_function(read)

        self.requests = counter(
            "requests", "Requests that ended. 499 is a client that left.", "path", "status"
        )
        self._prompt = counter("prompt_tokens", "Tokens of prompts, cached or not.")
        self._cached = counter("cached_tokens", "Tokens of prompts that were not computed again.")
        self._generated = counter("generated_tokens", "Tokens of answers.")
        self._drafted = counter("draft_tokens", "Tokens that were guessed ahead and checked.")
        self._accepted = counter("accepted_tokens", "Guesses that were right.")
        self.first_token = seconds("time_to_first_token", "From a request's arrival to its first token.")
        self.duration = seconds("request_duration", "From a request's arrival to the end of its answer.")
        gauge("slots", "Answers that can run at once.", lambda: program.slots)
        gauge("answers_running", "Answers that have a slot.", lambda: program.load.running)
        gauge("answers_waiting", "Answers that wait for a slot.", lambda: program.load.waiting)
        gauge("answers_admitted", "Answers that count against the queue's limit.", lambda: queue.answers)
        gauge("body_bytes", "The bodies of requests that have not ended.", lambda: bodies.held)
        gauge(
            "snapshot_bytes", "State that is kept for shared prefixes.", lambda: program.load.snapshot_bytes
        )

    def count_tokens(self, usage: JsonObject) -> None:
        self._prompt.inc(usage["prompt_tokens"])
        self._cached.inc(usage["prompt_tokens_details"]["cached_tokens"])
        self._generated.inc(usage["completion_tokens"])
        self._drafted.inc(usage["completion_tokens_details"]["draft_tokens"])
        self._accepted.inc(usage["completion_tokens_details"]["accepted_tokens"])
