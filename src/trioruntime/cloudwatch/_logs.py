"""CloudWatch Logs: one stream, and a `logging.Handler` that feeds it."""

import logging
import re
import time
from collections.abc import Iterable, Mapping
from typing import Unpack

from .._core.component import ComponentOptions
from .._core.host import enclosing
from ..aws import AwsClient, AwsError
from ._log_buffer import OVERHEAD, Event, LogBuffer
from ._shipper import Shipper
from ._shutdown import ShutdownObserver, ShutdownPolicy

GROUP_NAME = re.compile(r"(?!aws/)[\w./#-]{1,512}", re.ASCII)
STREAM_NAME = re.compile(r"[^:*\ud800-\udfff]{1,512}")
LATEST_TIMESTAMP = 10**11  # Any later is most likely in milliseconds.
NOT_FOUND = "ResourceNotFoundException"


class CloudWatchLogs(Shipper[Event]):
    """Ships lines to *stream* in *group*. Listed first in an App, it closes last.

    Args:
        aws: A client to borrow. Without one, it makes and closes its own.
        create: Whether to make the group and the stream at the start, and if they vanish.
        flush_interval: The seconds between flushes. A full batch goes sooner.
        max_buffer_bytes: Past this, the oldest lines are dropped and counted.
        shutdown_flush_timeout: The seconds for the last flush, on top of `close_timeout`.
        shutdown_policy: Whether it is an error if that runs out.
        shutdown_observers: Callables that are given the `ShutdownObservation`.
    """

    default_name = "logs"
    backend = "cloudwatch_logs"
    _buffer: LogBuffer

    def __init__(
        self,
        group: str,
        stream: str,
        *,
        aws: AwsClient | None = None,
        create: bool = True,
        flush_interval: float = 5,
        max_buffer_bytes: int = 16 * 2**20,
        shutdown_flush_timeout: float = 5,
        shutdown_policy: ShutdownPolicy | str = ShutdownPolicy.WARN_AND_CONTINUE,
        shutdown_observers: Iterable[ShutdownObserver] = (),
        **options: Unpack[ComponentOptions],
    ) -> None:
        super().__init__(
            aws=aws,
            flush_interval=flush_interval,
            shutdown_flush_timeout=shutdown_flush_timeout,
            shutdown_policy=shutdown_policy,
            shutdown_observers=shutdown_observers,
            **options,
        )
        settings = self._settings
        allowed = "1 to 512 letters, digits and '._-/#', not beginning with 'aws/'"
        settings.matching("group", group, GROUP_NAME, allowed)
        settings.matching("stream", stream, STREAM_NAME, "1 to 512 characters, with no ':' or '*'")
        self._names = {"logGroupName": group, "logStreamName": stream}
        self._create = settings.instance("create", create, bool)
        self._buffer = LogBuffer(settings.whole("max_buffer_bytes", max_buffer_bytes, OVERHEAD + 1))

    def append(self, text: str, timestamp: float | None = None) -> None:
        """Buffer one line, from any thread and also before the start. It never waits for I/O.

        An empty line, or one that comes after the close, is counted as dropped. A line of over
        1 MB is cut. *timestamp* is in seconds since the epoch.
        """
        if not isinstance(text, str):
            raise TypeError(f"{self.name}: a line must be a str, not a {type(text).__name__}")
        if timestamp is None:
            timestamp = time.time()
        elif not 0 <= timestamp < LATEST_TIMESTAMP:
            raise ValueError(f"{self.name}: timestamp must be epoch seconds, got {timestamp!r}")
        if self._buffer.add(round(timestamp * 1000), text) and self._courier:
            self._courier.wake()

    def handler(self, level: int | str = logging.NOTSET) -> logging.Handler:
        """Return a handler that appends each record, except those that the shipping causes."""
        return Handler(self, level)

    async def _prepare(self, aws: AwsClient) -> None:
        if self._create:
            await self._create_stream(aws)

    async def _put(self, aws: AwsClient, items: list[Event]) -> int:
        try:
            reply = await aws.call("logs", "PutLogEvents", logEvents=items, **self._names)
        except AwsError as error:
            if not (self._create and error.matches(NOT_FOUND)):
                raise
            await self._create_stream(aws)
            reply = await aws.call("logs", "PutLogEvents", logEvents=items, **self._names)
        return count_rejected(reply.get("rejectedLogEventsInfo") or {}, len(items))

    async def _create_stream(self, aws: AwsClient) -> None:
        # The stream comes first, so that a role needs no right to make a group that exists.
        try:
            await _create(aws, "CreateLogStream", **self._names)
        except AwsError as error:
            if not error.matches(NOT_FOUND):
                raise
            await _create(aws, "CreateLogGroup", logGroupName=self._names["logGroupName"])
            await _create(aws, "CreateLogStream", **self._names)


class Handler(logging.Handler):
    """Its `flush` and `close` do nothing, so that reconfiguring `logging` never waits."""

    def __init__(self, logs: CloudWatchLogs, level: int | str) -> None:
        super().__init__(level)
        self._logs = logs

    def handle(self, record: logging.LogRecord) -> bool:
        # Without the handler's lock, which could deadlock with the buffer's in a signal handler.
        passed = self.filter(record)
        if passed:
            self.emit(passed if isinstance(passed, logging.LogRecord) else record)
        return bool(passed)

    def emit(self, record: logging.LogRecord) -> None:
        if (inside := enclosing.get()) and isinstance(inside[-1], CloudWatchLogs):
            return
        try:
            self._logs.append(self.format(record), record.created)
        except Exception:
            self.handleError(record)


def count_rejected(info: Mapping[str, int], events: int) -> int:
    """Count the events in the ranges of *info*, which lie at the two ends of the batch."""
    first = max(info.get("tooOldLogEventEndIndex", 0), info.get("expiredLogEventEndIndex", 0))
    return events - max(0, min(events, info.get("tooNewLogEventStartIndex", events)) - first)


async def _create(aws: AwsClient, operation: str, **names: str) -> None:
    try:
        await aws.call("logs", operation, **names)
    except AwsError as error:  # Another replica may be making it at this very moment.
        if not error.matches("ResourceAlreadyExistsException", "OperationAbortedException"):
            raise
