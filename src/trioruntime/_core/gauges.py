"""Reads the gauges of an App's components, for an exporter."""

import time
from collections import defaultdict
from dataclasses import dataclass, field, fields

from .app import App
from .component import Component
from .logs import RepeatedFault, logger
from .states import State, Statistics, gauge

# OpenTelemetry sends a whole number in 64 bits. One value past that would fail a whole export.
MAX_VALUE = 2**63


@dataclass(frozen=True)
class Gauge:
    """A field of `Statistics` that was declared with `gauge`."""

    name: str
    unit: str | None
    description: str = field(compare=False)


def _gauges_of(kind: type[Statistics]) -> list[Gauge]:
    return [
        Gauge(each.name, *each.metadata[gauge]) for each in fields(kind) if gauge in each.metadata
    ]


STANDARD_GAUGES = _gauges_of(Statistics)
Readings = dict[Gauge, dict[str, float]]


class GaugeReader:
    """Reads the gauges of the App of which *exporter* is a member, and of all that is in it."""

    def __init__(self, exporter: Component) -> None:
        self._exporter = exporter
        self._faults = defaultdict[str, RepeatedFault](
            lambda: RepeatedFault(logger, clock=time.monotonic)
        )

    def read(self) -> Readings:
        """Return the values of each gauge by component. Those of the same name are added up.

        A `statistics` that raises, or a value that is not a finite number, is logged and left out.
        """
        readings: Readings = {each: {} for each in STANDARD_GAUGES}
        if self._exporter.app is not None:
            self._read_tree(self._exporter.app, readings)
        return readings

    def _read_tree(self, component: Component, readings: Readings) -> None:
        name, is_app = component.name, isinstance(component, App)
        try:
            # A plain App has only the sums of its members, which are read one by one below.
            if type(component).statistics is not App.statistics:
                self._add(name, component.statistics(), readings, is_app=is_app)
        except Exception:
            # A component may need to be open before it can answer.
            if component.state not in (State.NEW, State.STARTING):
                self._faults[name].error("%s failed to give its statistics", name, exc_info=True)
        for member in component.components if isinstance(component, App) else ():
            self._read_tree(member, readings)

    def _add(self, name: str, statistics: Statistics, readings: Readings, *, is_app: bool) -> None:
        for each in dict.fromkeys(STANDARD_GAUGES + _gauges_of(type(statistics))):
            values = readings.setdefault(each, {})
            value = getattr(statistics, each.name)
            if value is None or (statistics.components and each in STANDARD_GAUGES):
                continue
            if isinstance(value, int | float) and abs(value) < MAX_VALUE:
                values[name] = values.get(name, 0) + value
            else:
                text = "%s: the gauge %s is left out, as its %s is no int or float within 2**63"
                fault = self._faults[f"{name}/{each.name}"]
                fault.error(text, name, each.name, type(value).__name__)
        if not is_app:
            for part_name, part in statistics.components.items():
                self._add(part_name, part, readings, is_app=False)
