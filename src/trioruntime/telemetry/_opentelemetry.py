"""An App's stages and statistics, for OpenTelemetry."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Unpack
from weakref import WeakSet

import trio

from .. import Component, ComponentOptions, Observation, Stage, State
from .._core.extras import needing_extra
from .._core.workers import this_process
from ..lowlevel import Gauge, GaugeReader, Validator
from ._instruments import BUCKETS, DESCRIPTIONS

if TYPE_CHECKING:
    from opentelemetry import metrics

# The name and the unit of each field of `Statistics` itself, and whether it only rises.
STANDARD_INSTRUMENTS = {
    "active_jobs": ("jobs.active", "{job}", False),
    "buffered_events": ("events.buffered", "{event}", False),
    "dropped_events": ("events.dropped", "{event}", True),
    "restarts": ("restarts", "{restart}", True),
}
UNITS = {None: "", "seconds": "s", "bytes": "By"}

# The seconds between two searches for gauges that have no instrument yet.
SEARCH_INTERVAL = 10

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
        self._meter = meter = self._provider.get_meter("trioruntime")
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
        self._gauges = GaugeReader(self)
        self._has_instrument: set[Gauge] = set()
        self._create_instruments()
        _exporters.add(self)

    async def work(self, stopping: trio.Event) -> None:
        # A component may not show its gauges at first, and a collection cannot add an instrument.
        while not stopping.is_set():
            self._create_instruments()
            with trio.move_on_after(SEARCH_INTERVAL):
                await stopping.wait()

    def _create_instruments(self) -> None:
        """Give each new gauge an instrument, which is read whenever the provider collects."""
        meter = self._meter
        for gauge in self._gauges.read().keys() - self._has_instrument:
            self._has_instrument.add(gauge)
            create: Callable[..., object] = meter.create_observable_gauge
            name, unit = gauge.name, UNITS[gauge.unit]
            if name in STANDARD_INSTRUMENTS:
                name, unit, only_rises = STANDARD_INSTRUMENTS[name]
                create = meter.create_observable_up_down_counter
                if only_rises:
                    create = meter.create_observable_counter
            callback = partial(_collect_gauge, self._provider, gauge)
            create(f"trioruntime.{name}", [callback], unit, gauge.description)

    def _record(self, observation: Observation) -> None:
        tags = {
            **_tags_of(observation.component),
            "backend": observation.backend,
            "stage": observation.stage.value,
            "outcome": observation.outcome.value,
        }
        if observation.route:
            tags["route"] = observation.route
        self._events.add(observation.count, tags)
        if observation.stage.timed:
            self._durations.record(observation.seconds, tags)
        if observation.stage is Stage.SHUTDOWN:
            self._shutdown.record(observation.seconds, _tags_of(observation.component))


def _tags_of(component: str) -> dict[str, str]:
    """Without the slot, the workers of one run would overwrite each other's series."""
    if worker := this_process.worker:
        return {"component": component, "worker": str(worker.slot)}
    return {"component": component}


def _collect_gauge(
    provider: metrics.MeterProvider, gauge: Gauge, _: metrics.CallbackOptions
) -> Iterator[metrics.Observation]:
    """Yield the values of *gauge* for the components of every App that uses *provider*."""
    from opentelemetry import metrics

    # Stopped exporters are read first. If two Apps have a component of the same name, the value
    # from the App that has not stopped then replaces the other.
    stopped_first = sorted(_exporters, key=lambda exporter: exporter.state is not State.STOPPED)
    values: dict[str, float] = {}
    for exporter in stopped_first:
        if exporter._provider is provider:
            values.update(exporter._gauges.read().get(gauge, {}))
    for component, value in values.items():
        yield metrics.Observation(value, _tags_of(component))
