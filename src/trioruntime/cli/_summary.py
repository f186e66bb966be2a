"""Observations, added up into a table with a row for each stage."""

from statistics import fmean

from .. import Stage
from ..testing import Observations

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


def summary_table(observed: Observations) -> list[str]:
    """Return a heading, and a row for each stage that was seen.

    The time is that of one operation, which for some stages covers a batch.
    """
    rows = [ROW_FORMAT.format("stage", "counts", "ok", "failed", "mean time")]
    for stage, unit in STAGE_UNITS.items():
        if operations := [each for each in observed if each.stage is stage]:
            ok = observed.total(stage)
            failed = sum(each.count for each in operations) - ok
            mean = fmean(each.seconds for each in operations)
            time = f"{mean * 1000:,.3f} ms" if mean else "-"
            rows.append(ROW_FORMAT.format(stage, unit, f"{ok:,}", f"{failed:,}", time))
    return rows
