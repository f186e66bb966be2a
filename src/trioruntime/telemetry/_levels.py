"""What both exporters publish beside the stages."""

from collections import Counter
from collections.abc import Iterator

from .._core.component import Component
from .._core.health import Statistics

# In seconds: from decoding one body to a long job.
BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900)
DESCRIPTIONS = {
    "events": "Messages, calls, requests or log lines that have been through a stage",
    "duration": "The time that one operation of a stage took",
    "shutdown": "The time from the start of a component's stop to its end",
    "active_jobs": "Handlers, requests, ticks or transactions that are running",
    "buffered_events": "Items that wait in memory for their turn",
    "dropped_events": "Log lines or samples that will never be sent",
    "restarts": "Restarts of a component's work after a crash",
}


def levels(exporter: Component, field: str) -> Counter[str]:
    """Return that *field* of the statistics of everything in *exporter*'s App, by name."""
    totals: Counter[str] = Counter()
    for name, statistics in _leaves(exporter.app.statistics()) if exporter.app else ():
        totals[name] += getattr(statistics, field)
    return totals


def _leaves(statistics: Statistics) -> Iterator[tuple[str, Statistics]]:
    for name, member in statistics.components.items():
        yield from _leaves(member) if member.components else [(name, member)]
