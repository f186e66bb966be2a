"""watchtower's logging handler, with default settings."""

import signal

import watchtower

from .. import meter
from ..log_workload import GROUP, STREAM, LogWorkload


def main(workload: LogWorkload) -> None:
    handler = watchtower.CloudWatchLogHandler(log_group_name=GROUP, log_stream_name=STREAM)
    for flush_due in workload.bursts(handler):
        if flush_due:
            handler.flush()
    meter.report(done=True)
    signal.pause()


if __name__ == "__main__":
    main(LogWorkload.from_command_line())
