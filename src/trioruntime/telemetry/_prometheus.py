"""An App's stages and statistics, for Prometheus."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Unpack
from weakref import WeakValueDictionary

from .. import Component, ComponentOptions, Observation, Stage, State
from .._core.extras import needing_extra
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

# The exporter that registered last in each registry. The key is the registry's `id` and the value
# is a weak reference, so this keeps neither of them alive.
_latest_exporters: WeakValueDictionary[int, PrometheusMetrics] = WeakValueDictionary()


class PrometheusMetrics(Component):
    """Observes the App that it is in.

    Args:
        registry: Where to register at the start; by default, a registry of its own. The final
            figures stay readable there after the stop, until another `PrometheusMetrics` starts.

    Attributes:
        asgi_app: Serves all of `registry`.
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


def _without_empty_routes(metric: Metric) -> Metric:
    for sample in metric.samples:
        if sample.labels.get("route") == "":
            del sample.labels["route"]
    return metric
