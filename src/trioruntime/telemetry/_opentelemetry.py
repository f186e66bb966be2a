"""An App's stages and levels, for OpenTelemetry."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Unpack
from weakref import WeakSet

from .._core.component import Component, ComponentOptions
from .._core.extras import needing_extra
from .._core.observations import UNTIMED, Observation, Stage
from .._core.settings import Settings
from .._core.states import State
from ._levels import BUCKETS, DESCRIPTIONS, levels

if TYPE_CHECKING:
    from opentelemetry import metrics

# A provider keeps only the first callback of an instrument, which must then serve later Apps too.
_exporters: WeakSet[OpenTelemetryMetrics] = WeakSet()


class OpenTelemetryMetrics(Component):
    """Observes the App that it is in, through the OpenTelemetry API alone.

    Args:
        meter_provider: By default the global one. Its owner flushes it and shuts it down.
    """

    default_name = "opentelemetry"
    backend = "opentelemetry"

    def __init__(
        self,
        *,
        meter_provider: metrics.MeterProvider | None = None,
        **options: Unpack[ComponentOptions],
    ) -> None:
        super().__init__(**options)
        with needing_extra("otel", "OpenTelemetryMetrics"):
            from opentelemetry import metrics
        self._provider = meter_provider or metrics.get_meter_provider()
        settings = Settings(f"OpenTelemetryMetrics {self.name!r}")
        settings.instance("meter_provider", self._provider, metrics.MeterProvider)
        self.app_observers = (self._record,)
        meter = self._provider.get_meter("trioruntime")
        histogram = partial(meter.create_histogram, explicit_bucket_boundaries_advisory=BUCKETS)
        self._events = meter.create_counter(
            "trioruntime.stage.events", "{event}", DESCRIPTIONS["events"]
        )
        self._durations = histogram("trioruntime.stage.duration", "s", DESCRIPTIONS["duration"])
        self._shutdown = histogram("trioruntime.shutdown.duration", "s", DESCRIPTIONS["shutdown"])
        level = meter.create_observable_up_down_counter
        total = meter.create_observable_counter
        for create, name, unit, field in (
            (level, "jobs.active", "{job}", "active_jobs"),
            (level, "events.buffered", "{event}", "buffered_events"),
            (total, "events.dropped", "{event}", "dropped_events"),
            (total, "restarts", "{restart}", "restarts"),
        ):
            read = partial(_read, self._provider, field)
            create(f"trioruntime.{name}", [read], unit, DESCRIPTIONS[field])
        _exporters.add(self)

    def _record(self, seen: Observation) -> None:
        tags = {
            "component": seen.component,
            "backend": seen.backend,
            "stage": seen.stage.value,
            "outcome": seen.outcome.value,
        }
        self._events.add(seen.count, tags)
        if seen.stage not in UNTIMED:
            self._durations.record(seen.seconds, tags)
        if seen.stage is Stage.SHUTDOWN:
            self._shutdown.record(seen.seconds, {"component": seen.component})


def _read(
    provider: metrics.MeterProvider, field: str, _: metrics.CallbackOptions
) -> Iterator[metrics.Observation]:
    from opentelemetry import metrics

    latest: dict[str, int] = {}
    for exporter in sorted(_exporters, key=lambda each: each.state is not State.STOPPED):
        if exporter._provider is provider:
            latest.update(levels(exporter, field))
    for component, level in latest.items():
        yield metrics.Observation(level, {"component": component})
