"""An App's stages and statistics, for Prometheus."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Unpack
from weakref import WeakValueDictionary

from .. import Component, ComponentOptions, Observation, Stage, State
from .._core.extras import needing_extra
from .._core.workers import Answer, this_process
from ..lowlevel import GaugeReader, Validator
from ._instruments import BUCKETS, DESCRIPTIONS

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry, Counter, Histogram, Metric

# The labels of the stage metrics, in the order in which `_find_series` gives their values.
LABELS = ("component", "backend", "stage", "outcome", "route")

# The stages that have no duration. The set also serves for a stage that is a plain `str`.
UNTIMED_STAGES = frozenset(stage for stage in Stage if not stage.timed)

# The fields of `Statistics` that only rise.
COUNTERS = ("dropped_events", "restarts")

# The seconds that each worker process has to give its metrics for a scrape.
WORKER_TIMEOUT = 3

# The exporter that registered last in each registry. The key is the registry's `id` and the value
# is a weak reference, so this keeps neither of them alive.
_latest_exporters: WeakValueDictionary[int, PrometheusMetrics] = WeakValueDictionary()


class PrometheusMetrics(Component):
    """Observes the App that it is in.

    Args:
        registry: Where to register at the start; by default, a registry of its own. The final
            figures stay readable there after the stop, until another `PrometheusMetrics` starts.

    Attributes:
        asgi_app: Serves all of `registry`. Under `--workers`, it serves that of every worker, with
            the slot in the label `worker`.
    """

    default_name = "prometheus"
    backend = "prometheus"

    def __init__(
        self, *, registry: CollectorRegistry | None = None, **options: Unpack[ComponentOptions]
    ) -> None:
        super().__init__(**options)
        with needing_extra("prometheus", "PrometheusMetrics"):
            import prometheus_client as client
        self.registry = client.CollectorRegistry() if registry is None else registry
        validator = Validator(f"PrometheusMetrics {self.name!r}")
        validator.instance("registry", self.registry, client.CollectorRegistry)
        self.asgi_app: Callable[..., Awaitable[None]] = client.make_asgi_app(self.registry)
        if this_process.worker:
            self.asgi_app = self._serve_all_workers
        self.app_observers = (self._record,)
        self._gauges = GaugeReader(self)
        # These metrics are not registered one by one. `open` registers this component as their
        # collector.
        self._events = client.Counter(
            "trioruntime_stage_events", DESCRIPTIONS["events"], LABELS, registry=None
        )
        self._durations = client.Histogram(
            "trioruntime_stage_duration_seconds",
            DESCRIPTIONS["duration"],
            LABELS,
            registry=None,
            buckets=BUCKETS,
        )
        self._shutdown = client.Gauge(
            "trioruntime_shutdown_duration_seconds",
            DESCRIPTIONS["shutdown"],
            ["component"],
            registry=None,
        )
        # `labels()` checks its arguments and takes a lock, so its results are cached.
        self._series = functools.cache(self._find_series)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        # A stopped exporter stays registered so that its final figures can be read. It must be
        # removed now, because a registry refuses two collectors with the same metric names.
        earlier = _latest_exporters.get(id(self.registry))
        if earlier and earlier.state is State.STOPPED:
            self.registry.unregister(earlier)
        self.registry.register(self)
        _latest_exporters[id(self.registry)] = self
        yield

    def describe(self) -> Iterator[Metric]:
        """Yield the metrics, so that the registry can reserve their names."""
        return self.collect()

    def collect(self) -> Iterator[Metric]:
        """Yield every metric with its current value. The registry calls this for each scrape."""
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        for metric in self._events, self._durations, self._shutdown:
            yield from map(_without_empty_routes, metric.collect())
        # The fields `size` in bytes and `size_bytes` have one name here, so they share a family.
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for gauge, values in self._gauges.read().items():
            kind = CounterMetricFamily if gauge.name in COUNTERS else GaugeMetricFamily
            name = f"trioruntime_{gauge.name}"
            new = kind(name, gauge.description, labels=["component"], unit=gauge.unit or "")
            family = families.setdefault(new.name, new)
            for component, value in values.items():
                family.add_metric([component], value)
        yield from families.values()

    async def _serve_all_workers(self, scope: Any, receive: Any, send: Any) -> None:
        from prometheus_client import CollectorRegistry, make_asgi_app

        assert this_process.worker
        registry = self.registry
        if answers := await this_process.worker.ask_all(_collect, [self], WORKER_TIMEOUT):
            registry = CollectorRegistry(auto_describe=True)
            registry.register(WorkersCollector(answers))
        await make_asgi_app(registry)(scope, receive, send)

    def _find_series(
        self, component: str, backend: str, stage: str, outcome: str, route: str
    ) -> tuple[Counter, Histogram | None]:
        """Return the counter for these labels, and the histogram if the stage has a duration."""
        events = self._events.labels(component, backend, stage, outcome, route)
        if stage in UNTIMED_STAGES:
            return events, None
        return events, self._durations.labels(component, backend, stage, outcome, route)

    def _record(self, observation: Observation) -> None:
        tags = observation.component, observation.backend, observation.stage, observation.outcome
        events, durations = self._series(*tags, observation.route)
        events.inc(observation.count)
        if durations is not None:
            durations.observe(observation.seconds)
        if observation.stage is Stage.SHUTDOWN:
            self._shutdown.labels(observation.component).set(observation.seconds)


async def _collect(exporter: PrometheusMetrics) -> list[Metric]:  # noqa: ASYNC124
    return list(exporter.registry.collect())


class WorkersCollector:
    """The metrics of all the workers, as one family for each name."""

    def __init__(self, answers: list[Answer[list[Metric]]]) -> None:
        from prometheus_client import Metric

        self._families: dict[str, Metric] = {}
        for answer in answers:
            for metric in answer.value or ():
                empty = Metric(metric.name, metric.documentation, metric.type, metric.unit)
                self._families.setdefault(metric.name, empty).samples.extend(
                    sample._replace(labels=_with_slot(sample.labels, answer.slot))
                    for sample in metric.samples
                )

    def collect(self) -> Iterator[Metric]:
        return iter(self._families.values())


def _with_slot(labels: dict[str, str], slot: int) -> dict[str, str]:
    # A label of the user's with the same name is renamed, as Prometheus itself would do.
    kept = {"exported_worker" if name == "worker" else name: each for name, each in labels.items()}
    return {**kept, "worker": str(slot)}


def _without_empty_routes(metric: Metric) -> Metric:
    for sample in metric.samples:
        if sample.labels.get("route") == "":
            del sample.labels["route"]
    return metric
