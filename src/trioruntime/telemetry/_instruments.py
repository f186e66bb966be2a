"""What the Prometheus and OpenTelemetry exporters share: descriptions, buckets and statistics."""

from collections import Counter
from collections.abc import Iterator

from .. import Component, Stage, Statistics

# The upper bounds of the duration histograms, in seconds. They cover everything from decoding one
# body to running a long job.
BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900)

# The stages that have no duration. A caller may build an `Observation` whose stage is a plain
# `str`, which has no `timed`. Looking the stage up in this set works for both.
UNTIMED_STAGES = frozenset(stage for stage in Stage if not stage.timed)

# The help text of each metric. The last four keys are the names of fields of `Statistics`.
DESCRIPTIONS = {
    "events": "Messages, calls, requests or log lines that have been through a stage",
    "duration": "The time that one operation of a stage took",
    "shutdown": "The time from the start of a component's stop to its end",
    "active_jobs": "Handlers, requests, ticks or transactions that are running",
    "buffered_events": "Items that wait in memory for their turn",
    "dropped_events": "Log lines or samples that will never be sent",
    "restarts": "Restarts of a component's work after a crash",
}


def read_statistic(exporter: Component, field: str) -> Counter[str]:
    """Return one *field* of `Statistics` for each component in *exporter*'s App, by name.

    Components in different nested Apps may have the same name. Their values are added up.
    """
    totals: Counter[str] = Counter()
    if exporter.app is None:
        return totals
    for name, statistics in _leaf_components(exporter.app.statistics()):
        totals[name] += getattr(statistics, field)
    return totals


def _leaf_components(statistics: Statistics) -> Iterator[tuple[str, Statistics]]:
    """Yield the name and statistics of each member, with a nested App replaced by its members."""
    for name, member in statistics.components.items():
        if member.components:
            yield from _leaf_components(member)
        else:
            yield name, member
