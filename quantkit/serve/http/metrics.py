"""What `/metrics` shows."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from quantkit.serve.pool import Pool


class Metrics(Collector):
    def __init__(self, pool: Pool) -> None:
        self._pool, self.registry = pool, CollectorRegistry()
        self.responses = self._counter("responses", "HTTP responses.", "status")
        self.disconnects = self._counter("disconnects", "Replies whose client left before the end.")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens in the prompts of ended requests.")
        self.completion_tokens = self._counter("completion_tokens", "Tokens generated for ended requests.")
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"quantkit_{name}", meaning, labels, registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        workers = [model.worker for model in self._pool.loaded if model.worker]
        running, caches = sum(len(one.batch.running) for one in workers), [one.batch.cache for one in workers]
        usage = max((1 - cache.available_pages / cache.page_count for cache in caches), default=0)
        for name, meaning, level in (
            ("requests_processing", "Slots in use.", running),
            (
                "requests_waiting",
                "Replies that hold no slot.",
                max(sum(one.open_jobs for one in workers) - running, 0),
            ),
            ("kv_cache_usage_ratio", "Of the fullest KV cache, in use.", usage),
            ("models_loaded", "Models in memory.", len(self._pool.loaded)),
        ):
            yield GaugeMetricFamily(f"quantkit_{name}", meaning, level)
        for name, meaning, field in (
            ("steps", "Passes through a model that generates.", "steps"),
            ("computed_tokens", "Tokens in those passes.", "computed"),
            ("cached_tokens", "Prompt tokens that were not computed again.", "reused"),
            ("drafted_tokens", "Guesses that were tried.", "drafted"),
            ("accepted_tokens", "Guesses that were right.", "accepted"),
            ("preemptions", "Times that a reply gave up its KV cache to older ones.", "preempted"),
        ):
            total = sum(getattr(model.counts, field) for model in self._pool.models)
            yield CounterMetricFamily(f"quantkit_{name}", meaning, total)
