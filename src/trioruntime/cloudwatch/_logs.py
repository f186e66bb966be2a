"""CloudWatch Logs: one stream, and a `logging.Handler` that feeds it."""

import logging
import re
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import Unpack

from .. import Need
from ..aws import AwsClient, AwsError
from ..lowlevel import RepeatedFault, Validator, current_component, get_logger
from ._base import BufferedComponent, ShippingOptions, check_settings
from ._log_buffer import EVENT_OVERHEAD, LogBuffer, LogEvent

logger = get_logger("trioruntime")

# The names that CloudWatch Logs accepts. A stream's name may not hold a lone surrogate either,
# because UTF-8 cannot encode one.
GROUP_NAME = re.compile(r"(?!aws/)[\w./#-]{1,512}", re.ASCII)
STREAM_NAME = re.compile(r"[^:*\ud800-\udfff]{1,512}")

# In seconds, this is after the year 5000. A larger timestamp was most likely given in milliseconds.
MAX_TIMESTAMP = 10**11

# The attribute of a record that was caused by sending logs. It survives copying and pickling.
MARK = "_trioruntime_log_shipping"

# The error code for a group or a stream that does not exist.
NOT_FOUND = "ResourceNotFoundException"

# What each field of `rejectedLogEventsInfo` says about the events that it covers.
REJECTION_REASONS = {
    "tooOldLogEventEndIndex": "over 14 days old",
    "expiredLogEventEndIndex": "older than the group's retention",
    "tooNewLogEventStartIndex": "over 2 hours ahead of its clock",
}


class CloudWatchLogs(BufferedComponent[LogEvent]):
    """Sends lines to *stream* in *group*. Listed first in an App, it closes last.

    `ShippingOptions` describes the *options*.

    Args:
        aws: A client to borrow. Without one, it makes and closes its own.
        create: Whether to make the group and the stream at the start, and if they are deleted.
        flush_interval: The seconds between flushes. A full batch goes sooner.
        max_buffer_bytes: Past this, the oldest lines are dropped and counted.
        capture: A level, such as `logging.INFO`. While this component is open, it ships every
            record from that level up that reaches the root logger.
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
        capture: int | str | None = None,
        **options: Unpack[ShippingOptions],
    ) -> None:
        super().__init__(aws=aws, flush_interval=flush_interval, **options)
        validator = Validator(self)
        group_rule = "1 to 512 letters, digits and '._-/#', not beginning with 'aws/'"
        validator.matching("group", group, GROUP_NAME, group_rule)
        stream_rule = "1 to 512 characters, with no ':' or '*'"
        validator.matching("stream", stream, STREAM_NAME, stream_rule)
        self._names = {"logGroupName": group, "logStreamName": stream}
        self._create = validator.instance("create", create, bool)
        min_buffer_bytes = EVENT_OVERHEAD + 1  # The size of a line of one character.
        max_buffer_bytes = validator.whole("max_buffer_bytes", max_buffer_bytes, min_buffer_bytes)
        self._buffer = LogBuffer(max_buffer_bytes)
        self._has_handler = False
        self._capture = None if capture is None else _checked_level(validator, capture)
        self._rejections = {field: RepeatedFault(logger) for field in REJECTION_REASONS}

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        with ExitStack() as stack:
            if self._capture is not None:
                stack.enter_context(_on_root_logger(self.handler(self._capture)))
            async with super().open():
                yield

    def append(self, text: str, timestamp: float | None = None) -> None:
        """Buffer one line, from any thread and also before the start. It never waits for I/O.

        An empty line, or one that comes after the close, is counted as dropped. A line of over
        1 MB is cut. *timestamp* is in seconds since the epoch.
        """
        if not isinstance(text, str):
            raise TypeError(f"{self.name}: a line must be a str, not a {type(text).__name__}")
        if timestamp is None:
            timestamp = time.time()
        elif not 0 <= timestamp < MAX_TIMESTAMP:
            raise ValueError(f"{self.name}: timestamp must be epoch seconds, got {timestamp!r}")
        batch_is_full = self._buffer.add(round(timestamp * 1000), text)
        if batch_is_full and self._flusher:
            self._flusher.wake()

    def handler(self, level: int | str = logging.NOTSET) -> logging.Handler:
        """Return a handler that appends each record, except those logged while sending logs."""
        self._has_handler = True
        _mark_records()
        return Handler(self, level)

    def describe_needs(self) -> Iterator[Need]:
        group, stream = self._names.values()
        creating = ["logs:CreateLogGroup", "logs:CreateLogStream"] if self._create else []
        # A stream is often named after its host, so the policy is for any stream of the group.
        yield Need(
            "log group" if self._create else "log stream",
            group if self._create else f"{group}:{stream}",
            writes=True,
            actions=[*creating, "logs:PutLogEvents"],
            resource=f"log-group:{group}:*",
            region=self._client_region,
        )

    async def _prepare(self, aws: AwsClient) -> None:
        if self._has_handler:
            # The program may have replaced the record factory since it made the handler.
            _mark_records()
        if self._create:
            await self._create_stream(aws)
        else:
            await check_settings(aws, "logs")

    async def _put(self, aws: AwsClient, items: list[LogEvent]) -> int:
        try:
            reply = await aws.call("logs", "PutLogEvents", logEvents=items, **self._names)
        except AwsError as error:
            if not (self._create and error.matches(NOT_FOUND)):
                raise
            # The stream or its group has been deleted since the start.
            await self._create_stream(aws)
            reply = await aws.call("logs", "PutLogEvents", logEvents=items, **self._names)
        info = reply.get("rejectedLogEventsInfo") or {}
        self._report_rejections(info, len(items))
        return count_rejected(info, len(items))

    def _report_rejections(self, info: Mapping[str, int], events: int) -> None:
        for field, reason in REJECTION_REASONS.items():
            if field in info and (count := count_rejected({field: info[field]}, events)):
                text = "%s: CloudWatch rejected %d events that are %s"
                self._rejections[field].warning(text, self.name, count, reason)

    async def _create_stream(self, aws: AwsClient) -> None:
        # The stream is tried first, so a role needs logs:CreateLogGroup only if the group is
        # missing.
        try:
            await _create_if_missing(aws, "CreateLogStream", **self._names)
        except AwsError as error:
            if not error.matches(NOT_FOUND):
                raise
            await _create_if_missing(
                aws, "CreateLogGroup", logGroupName=self._names["logGroupName"]
            )
            await _create_if_missing(aws, "CreateLogStream", **self._names)


class Handler(logging.Handler):
    """Appends each record to a `CloudWatchLogs`.

    Its `flush` and `close` send nothing, so reconfiguring `logging` never waits for CloudWatch.
    """

    def __init__(self, logs: CloudWatchLogs, level: int | str) -> None:
        super().__init__(level)
        self._logs = logs

    def handle(self, record: logging.LogRecord) -> bool:
        # Unlike the base method, this does not take the handler's lock. One thread could hold that
        # lock and wait for the buffer's, while a signal handler logs in the thread that holds the
        # buffer's lock. The two would deadlock.
        result = self.filter(record)
        if not result:
            return False
        # From Python 3.12, a filter may return a record to use in place of the original.
        if isinstance(result, logging.LogRecord):
            record = result
        self.emit(record)
        return True

    def emit(self, record: logging.LogRecord) -> None:
        # Sending a batch can itself log. If those records were buffered, each flush would leave
        # more to flush.
        if hasattr(record, MARK) or _is_shipping():
            return
        try:
            self._logs.append(self.format(record), record.created)
        except Exception:
            self.handleError(record)


class MarkingFactory:
    """A log record factory that marks what *inner* makes while logs are being sent.

    Behind a `QueueHandler`, a handler runs in another thread, where the context of the code that
    logged is gone. The factory is the only hook that runs in that context for every logger.
    """

    def __init__(self, inner: Callable[..., logging.LogRecord]) -> None:
        self._inner = inner

    def __call__(self, *args: object, **kwargs: object) -> logging.LogRecord:
        record = self._inner(*args, **kwargs)
        if _is_shipping():
            setattr(record, MARK, True)
        return record


def _mark_records() -> None:
    """Wrap the process's log record factory, unless it is already ours."""
    factory = logging.getLogRecordFactory()
    if not isinstance(factory, MarkingFactory):
        logging.setLogRecordFactory(MarkingFactory(factory))


def _checked_level(validator: Validator, level: int | str) -> int:
    number = logging.getLevelNamesMapping().get(level.upper()) if isinstance(level, str) else level
    if isinstance(number, bool) or not isinstance(number, int) or number < 0:
        validator.refuse("capture", "a level, such as logging.INFO", level)
    return number


@contextmanager
def _on_root_logger(handler: logging.Handler) -> Iterator[None]:
    """Within the block, give *handler* every record of its level that reaches the root logger."""
    root = logging.getLogger()
    handler.setFormatter(logging.Formatter("%(levelname)s %(name)s: %(message)s"))
    added = [handler]
    if not root.handlers and logging.lastResort:
        # Python prints warnings only while there is no handler. They must still be printed, not
        # least those which say that CloudWatch cannot be reached.
        added.append(logging.lastResort)
    earlier_level, level = root.level, min(root.level, handler.level)
    root.setLevel(level)
    for each in added:
        root.addHandler(each)
    try:
        yield
    finally:
        for each in added:
            root.removeHandler(each)
        if root.level == level:
            root.setLevel(earlier_level)


def _is_shipping() -> bool:
    return isinstance(current_component(), CloudWatchLogs)


def count_rejected(info: Mapping[str, int], events: int) -> int:
    """Return how many of a batch's *events* were rejected, given its `rejectedLogEventsInfo`.

    A batch is in order of time. Events that are too old or have expired are therefore at its
    start, those that are too new are at its end, and the accepted ones lie between them.
    """
    too_old_end = info.get("tooOldLogEventEndIndex", 0)
    expired_end = info.get("expiredLogEventEndIndex", 0)
    too_new_start = info.get("tooNewLogEventStartIndex", events)
    accepted_start = max(too_old_end, expired_end)
    accepted_end = min(too_new_start, events)
    accepted = max(0, accepted_end - accepted_start)
    return events - accepted


async def _create_if_missing(aws: AwsClient, operation: str, **names: str) -> None:
    try:
        await aws.call("logs", operation, **names)
    except AwsError as error:
        # OperationAbortedException means that another replica is creating it at the same time.
        if not error.matches("ResourceAlreadyExistsException", "OperationAbortedException"):
            raise
