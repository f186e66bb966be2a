"""An App's stages and levels, for Prometheus."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Unpack
from weakref import WeakValueDictionary

from .._core.component import Component, ComponentOptions
from .._core.extras import needing_extra
from .._core.observations import UNTIMED, Observation, Stage
from .._core.settings import Settings
from .._core.states import State
from ._levels import BUCKETS, DESCRIPTIONS, levels

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry, Counter, Histogram, Metric

TAGS = ("component", "backend", "stage", "outcome")

# By the registry's id, so that nothing here keeps a registry alive.
_latest_in: WeakValueDictionary[int, PrometheusMetrics] = WeakValueDictionary()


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
        settings = Settings(f"PrometheusMetrics {self.name!r}")
        settings.instance("registry", self.registry, client.CollectorRegistry)
        self.asgi_app: Callable[..., Awaitable[None]] = client.make_asgi_app(self.registry)
        self.app_observers = (self._record,)
        self._events = client.Counter(
            "trioruntime_stage_events", DESCRIPTIONS["events"], TAGS, registry=None
        )
        self._durations = client.Histogram(
            "trioruntime_stage_duration_seconds",
            DESCRIPTIONS["duration"],
            TAGS,
            registry=None,
            buckets=BUCKETS,
        )
        self._shutdown = client.Gauge(
            "trioruntime_shutdown_duration_seconds",
            DESCRIPTIONS["shutdown"],
            ["component"],
            registry=None,
        )
        self._series = functools.cache(self._find_series)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        earlier = _latest_in.get(id(self.registry))
        if earlier and earlier.state is State.STOPPED:
            self.registry.unregister(earlier)
        self.registry.register(self)
        _latest_in[id(self.registry)] = self
        yield

    def describe(self) -> Iterator[Metric]:
        """For the registry: the metrics whose names this takes."""
        return self.collect()

    def collect(self) -> Iterator[Metric]:
        """For the registry: every metric, as it is now."""
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        for metric in self._events, self._durations, self._shutdown:
            yield from metric.collect()
        for kind, field in (
            (GaugeMetricFamily, "active_jobs"),
            (GaugeMetricFamily, "buffered_events"),
            (CounterMetricFamily, "dropped_events"),
            (CounterMetricFamily, "restarts"),
        ):
            family = kind(f"trioruntime_{field}", DESCRIPTIONS[field], labels=["component"])
            for component, level in levels(self, field).items():
                family.add_metric([component], level)
            yield family

    def _find_series(self, *tags: str) -> tuple[Counter, Histogram | None]:
        timed = tags[TAGS.index("stage")] not in UNTIMED
        return self._events.labels(*tags), self._durations.labels(*tags) if timed else None

    def _record(self, seen: Observation) -> None:
        events, durations = self._series(seen.component, seen.backend, seen.stage, seen.outcome)
        events.inc(seen.count)
        if durations is not None:
            durations.observe(seen.seconds)
        if seen.stage is Stage.SHUTDOWN:
            self._shutdown.labels(seen.component).set(seen.seconds)
