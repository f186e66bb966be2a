"""trioruntime's logging handler, with default settings."""

import trio

from trioruntime.cloudwatch import CloudWatchLogs

from .. import meter
from ..log_workload import GROUP, STREAM, LogWorkload


async def main(workload: LogWorkload) -> None:
    logs = CloudWatchLogs(GROUP, STREAM)
    async with logs.running():
        for flush_due in workload.bursts(logs.handler()):
            if flush_due:
                await logs.flush()
            await trio.lowlevel.checkpoint()
        meter.report(done=True, dropped=logs.statistics().dropped_events)
        await trio.sleep_forever()


if __name__ == "__main__":
    trio.run(main, LogWorkload.from_command_line())
