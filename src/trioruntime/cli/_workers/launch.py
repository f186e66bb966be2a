"""The options of `trioruntime run` that the parent passes on to its workers."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Launch:
    """What every worker of a run is started with."""

    target: str
    count: int
    log_format: str | None
    log_level: str | None
    local_url: str | None
