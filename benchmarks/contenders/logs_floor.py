"""`logging` alone: a handler that formats each record and sends nothing."""

import logging
import signal

from .. import meter
from ..log_workload import LogWorkload


class FormatOnly(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        self.format(record)


def main(workload: LogWorkload) -> None:
    for _ in workload.bursts(FormatOnly()):
        pass
    meter.report(done=True)
    signal.pause()


if __name__ == "__main__":
    main(LogWorkload.from_command_line())
