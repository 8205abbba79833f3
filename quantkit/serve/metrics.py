"""What `/metrics` shows."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from quantkit.serve.worker import Worker


class Metrics(Collector):
    def __init__(self, worker: Worker) -> None:
        self._worker, self.registry = worker, CollectorRegistry()
        self.responses = self._counter("responses", "HTTP responses.", "status")
        self.disconnects = self._counter("disconnects", "Replies whose client left before the end.")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens in the prompts of ended requests.")
        self.completion_tokens = self._counter("completion_tokens", "Tokens generated for ended requests.")
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"quantkit_{name}", meaning, labels, registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        batch = self._worker.batch
        running, counts = len(batch.running), batch.counts
        for name, meaning, level in (
            ("requests_processing", "Slots in use.", running),
            ("requests_waiting", "Replies that hold no slot.", max(self._worker.open_jobs - running, 0)),
            (
                "kv_cache_usage_ratio",
                "Of the KV cache, in use.",
                1 - batch.cache.available_pages / batch.cache.page_count,
            ),
        ):
            yield GaugeMetricFamily(f"quantkit_{name}", meaning, level)
        for name, meaning, total in (
            ("steps", "Passes through the model.", counts.steps),
            ("computed_tokens", "Tokens in those passes.", counts.computed),
            ("cached_tokens", "Prompt tokens that were not computed again.", counts.reused),
            ("preemptions", "Times that a reply gave up its KV cache to older ones.", counts.preempted),
        ):
            yield CounterMetricFamily(f"quantkit_{name}", meaning, total)
