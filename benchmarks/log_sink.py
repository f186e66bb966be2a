"""The server's CloudWatch Logs. Every name means the same stream, and limits go unchecked."""

import asyncio
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]
Reply = Json | asyncio.Future[Json]

OUTAGES = ("503", "silent")


class Unavailable(Exception):
    """The request gets a 503."""


class LogSink:
    def __init__(self) -> None:
        self.outage: str | None = None
        self.puts = self.lines = 0
        self.seen: set[str] = set()

    def create(self, request: Json) -> Json:
        return {}

    def describe_groups(self, request: Json) -> Json:
        return {"logGroups": []}

    def put(self, request: Json) -> Reply:
        self.puts += 1
        if self.outage == "503":
            raise Unavailable
        if self.outage == "silent":
            return asyncio.get_running_loop().create_future()
        self.lines += len(request["logEvents"])
        self.seen.update(event["message"] for event in request["logEvents"])
        return {"nextSequenceToken": f"{self.puts:056}"}

    def start_outage(self, request: Json) -> Json:
        self.outage = request["Kind"]
        return {}

    def counts(self, request: Json) -> Json:
        return {"puts": self.puts, "lines": self.lines, "distinct": len(self.seen)}


LOG_OPERATIONS: dict[str, Callable[[LogSink, Json], Reply]] = {
    "Logs_20140328.CreateLogGroup": LogSink.create,
    "Logs_20140328.CreateLogStream": LogSink.create,
    "Logs_20140328.DescribeLogGroups": LogSink.describe_groups,
    "Logs_20140328.PutLogEvents": LogSink.put,
    "Control.LogOutage": LogSink.start_outage,
    "Control.LogCounts": LogSink.counts,
}
