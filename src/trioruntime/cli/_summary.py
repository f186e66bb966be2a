"""Observations, added up into a table with a row for each stage."""

from collections import Counter, defaultdict

from .. import Observation, Outcome, Stage

# The stages that get a row, in order, and what the count of each is a count of.
STAGE_UNITS = {
    Stage.SEND: "messages",
    Stage.POLL: "calls",
    Stage.RECEIVE: "messages",
    Stage.CONVERT: "bodies",
    Stage.INVOKE: "handlers",
    Stage.ACKNOWLEDGE: "messages",
    Stage.RELEASE: "messages",
}
ROW_FORMAT = "{:<12} {:<9} {:>7} {:>7} {:>11}"


class Summary:
    """An observer that keeps totals.

    Attributes:
        counts: How many items, such as messages, ended each stage with each outcome.
    """

    def __init__(self) -> None:
        self.counts = Counter[tuple[Stage, Outcome]]()
        self._operations = Counter[Stage]()
        self._seconds = defaultdict[Stage, float](float)

    def __call__(self, observation: Observation) -> None:
        self.counts[observation.stage, observation.outcome] += observation.count
        self._operations[observation.stage] += 1
        self._seconds[observation.stage] += observation.seconds

    def table(self) -> list[str]:
        """Return a heading, and a row for each stage that was seen.

        The time is that of one operation, which for some stages covers a batch.
        """
        heading = ROW_FORMAT.format("stage", "counts", "ok", "failed", "mean time")
        return [heading, *(self._row(stage) for stage in STAGE_UNITS if self._operations[stage])]

    def _row(self, stage: Stage) -> str:
        ok = self.counts[stage, Outcome.SUCCESS]
        failed = sum(self.counts[stage, outcome] for outcome in Outcome) - ok
        mean = self._seconds[stage] / self._operations[stage]
        time = f"{mean * 1000:,.3f} ms" if mean else "-"
        return ROW_FORMAT.format(stage, STAGE_UNITS[stage], f"{ok:,}", f"{failed:,}", time)
