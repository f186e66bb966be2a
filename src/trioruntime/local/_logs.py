"""CloudWatch Logs, with PutLogEvents's limits."""

import bisect
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec

from ._account import Account
from ._json_codec import JsonCodec
from ._service import ErrorReply, Json, Permission, parse

# How many of the latest events each stream keeps.
MAX_KEPT_EVENTS = 200_000

# One hour in milliseconds, the unit of the API's timestamps.
HOUR = 3600 * 1000

# AWS's limits for one call. It counts `EVENT_OVERHEAD` bytes for each event, besides its message.
MAX_BATCH_EVENTS = 10_000
MAX_BATCH_BYTES = 2**20
MAX_BATCH_SPAN = 24 * HOUR
EVENT_OVERHEAD = 26

# AWS rejects an event that is further in the past, or further in the future, than this.
MAX_EVENT_AGE = 14 * 24 * HOUR
MAX_EVENT_LEAD = 2 * HOUR


@dataclass(frozen=True, slots=True)
class LogEvent:
    """A line that CloudWatch Logs accepted. *timestamp* is in epoch seconds."""

    timestamp: float
    message: str


class Request(msgspec.Struct, rename="camel"):
    log_group_name: str
    log_stream_name: str = ""


class Event(msgspec.Struct):
    timestamp: int
    message: str


class PutRequest(Request):
    log_events: list[Event] = msgspec.field(default_factory=list)


class Logs:
    """The CloudWatch Logs service."""

    codec = JsonCodec("application/x-amz-json-1.1")

    def __init__(self, account: Account) -> None:
        # The events, by the name of their group and then by the name of their stream.
        self.groups: dict[str, dict[str, deque[LogEvent]]] = {}
        self.operations: dict[str, Callable[[Json], Json]] = {
            "CreateLogGroup": self._create_group,
            "CreateLogStream": self._create_stream,
            "DeleteLogGroup": self._delete_group,
            "DeleteLogStream": self._delete_stream,
            "PutLogEvents": self._put,
            "GetLogEvents": self._get,
        }
        self._clock = account.clock

    def permissions(self, operation: str, params: Json) -> Iterator[Permission]:
        request = parse(params, Request)
        group = f"log-group:{request.log_group_name}"
        # AWS checks a call on a group as one on a stream with no name, so `GROUP:*` covers it too.
        stream = f"{group}:log-stream:{request.log_stream_name}"
        also = (group,) if operation.endswith("Group") else ()
        yield Permission(f"logs:{operation}", stream, also_known_as=also)

    async def perform(self, operation: str, params: Json) -> Json:
        return self.operations[operation](params)

    def _create_group(self, params: Json) -> Json:
        name = parse(params, Request).log_group_name
        _require(re.fullmatch(r"(?!aws/)[\w./#-]{1,512}", name, re.ASCII), "Bad log group name.")
        if name in self.groups:
            raise ErrorReply("ResourceAlreadyExistsException", "The log group already exists.")
        self.groups[name] = {}
        return {}

    def _create_stream(self, params: Json) -> Json:
        request = parse(params, Request)
        _require(re.fullmatch("[^:*]{1,512}", request.log_stream_name), "Bad log stream name.")
        if request.log_stream_name in self._group(request):
            raise ErrorReply("ResourceAlreadyExistsException", "The log stream already exists.")
        self._group(request)[request.log_stream_name] = deque(maxlen=MAX_KEPT_EVENTS)
        return {}

    def _delete_group(self, params: Json) -> Json:
        request = parse(params, Request)
        self._group(request)  # This raises if the group does not exist.
        del self.groups[request.log_group_name]
        return {}

    def _delete_stream(self, params: Json) -> Json:
        request = parse(params, Request)
        self._stream(request)  # This raises if the stream does not exist.
        del self._group(request)[request.log_stream_name]
        return {}

    def _put(self, params: Json) -> Json:
        request = parse(params, PutRequest)
        stream = self._stream(request)
        events = request.log_events
        times = [event.timestamp for event in events]
        size = sum(len(event.message.encode(errors="replace")) + EVENT_OVERHEAD for event in events)
        _require(1 <= len(events) <= MAX_BATCH_EVENTS, "A batch must have 1 to 10,000 events.")
        _require(all(event.message for event in events), "A message must not be empty.")
        _require(size <= MAX_BATCH_BYTES, "A batch may have 1,048,576 bytes at most.")
        _require(times == sorted(times), "Events must be in chronological order.")
        now = self._clock.to_epoch_time(self._clock.now()) * 1000
        # The times are sorted, so the events that are too old come first and those that are too
        # new come last. AWS keeps the ones between, and reports the two indexes.
        first_valid = bisect.bisect_left(times, now - MAX_EVENT_AGE)
        first_too_new = bisect.bisect_right(times, now + MAX_EVENT_LEAD)
        valid = events[first_valid:first_too_new]
        span = valid[-1].timestamp - valid[0].timestamp if valid else 0
        _require(span <= MAX_BATCH_SPAN, "A batch may not span more than 24 hours.")
        stream.extend(LogEvent(event.timestamp / 1000, event.message) for event in valid)
        rejected = {}
        if first_valid > 0:
            rejected["tooOldLogEventEndIndex"] = first_valid
        if first_too_new < len(events):
            rejected["tooNewLogEventStartIndex"] = first_too_new
        return {"rejectedLogEventsInfo": rejected} if rejected else {}

    def _get(self, params: Json) -> Json:
        latest = list(self._stream(parse(params, Request)))[-MAX_BATCH_EVENTS:]
        latest.sort(key=lambda event: event.timestamp)
        events = [Event(round(each.timestamp * 1000), each.message) for each in latest]
        return {"events": msgspec.to_builtins(events)}

    def _group(self, request: Request) -> dict[str, deque[LogEvent]]:
        if request.log_group_name not in self.groups:
            raise ErrorReply("ResourceNotFoundException", "The log group does not exist.")
        return self.groups[request.log_group_name]

    def _stream(self, request: Request) -> deque[LogEvent]:
        if request.log_stream_name not in self._group(request):
            raise ErrorReply("ResourceNotFoundException", "The log stream does not exist.")
        return self._group(request)[request.log_stream_name]


def _require(condition: object, rule: str) -> None:
    if not condition:
        raise ErrorReply("InvalidParameterException", rule)
