"""An App's stages and statistics, for OpenTelemetry."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Unpack
from weakref import WeakSet

from .. import Component, ComponentOptions, Observation, Stage, State
from .._core.extras import needing_extra
from ..lowlevel import Validator
from ._instruments import BUCKETS, DESCRIPTIONS, UNTIMED_STAGES, read_statistic

if TYPE_CHECKING:
    from opentelemetry import metrics

# Every exporter that still exists. A provider keeps only the first callback that is registered for
# an instrument, so that callback uses this set to report the Apps that are created later too.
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
        validator = Validator(f"OpenTelemetryMetrics {self.name!r}")
        validator.instance("meter_provider", self._provider, metrics.MeterProvider)
        self.app_observers = (self._record,)
        meter = self._provider.get_meter("trioruntime")
        self._events = meter.create_counter(
            "trioruntime.stage.events", "{event}", DESCRIPTIONS["events"]
        )
        self._durations = meter.create_histogram(
            "trioruntime.stage.duration",
            "s",
            DESCRIPTIONS["duration"],
            explicit_bucket_boundaries_advisory=BUCKETS,
        )
        self._shutdown = meter.create_histogram(
            "trioruntime.shutdown.duration",
            "s",
            DESCRIPTIONS["shutdown"],
            explicit_bucket_boundaries_advisory=BUCKETS,
        )
        # These instruments are read from the App's statistics whenever the provider collects.
        create_up_down_counter = meter.create_observable_up_down_counter
        create_counter = meter.create_observable_counter
        for create, name, unit, field in (
            (create_up_down_counter, "trioruntime.jobs.active", "{job}", "active_jobs"),
            (create_up_down_counter, "trioruntime.events.buffered", "{event}", "buffered_events"),
            (create_counter, "trioruntime.events.dropped", "{event}", "dropped_events"),
            (create_counter, "trioruntime.restarts", "{restart}", "restarts"),
        ):
            callback = partial(_collect_statistic, self._provider, field)
            create(name, [callback], unit, DESCRIPTIONS[field])
        _exporters.add(self)

    def _record(self, observation: Observation) -> None:
        tags = {
            "component": observation.component,
            "backend": observation.backend,
            "stage": observation.stage.value,
            "outcome": observation.outcome.value,
        }
        if observation.route:
            tags["route"] = observation.route
        self._events.add(observation.count, tags)
        if observation.stage not in UNTIMED_STAGES:
            self._durations.record(observation.seconds, tags)
        if observation.stage is Stage.SHUTDOWN:
            self._shutdown.record(observation.seconds, {"component": observation.component})


def _collect_statistic(
    provider: metrics.MeterProvider, field: str, _: metrics.CallbackOptions
) -> Iterator[metrics.Observation]:
    """Yield one *field* of `Statistics` for the components of every App that uses *provider*."""
    from opentelemetry import metrics

    # Stopped exporters are read first. If two Apps have a component of the same name, the value
    # from the App that has not stopped then replaces the other.
    stopped_first = sorted(_exporters, key=lambda exporter: exporter.state is not State.STOPPED)
    values: dict[str, int] = {}
    for exporter in stopped_first:
        if exporter._provider is provider:
            values.update(read_statistic(exporter, field))
    for component, value in values.items():
        yield metrics.Observation(value, {"component": component})
