"""CloudWatch Logs, with PutLogEvents's limits."""

import re
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec

from ._account import Account
from ._service import Json, Refusal, parse

MOST_KEPT = 200_000
HOUR = 3600 * 1000
EVENT_OVERHEAD = 26  # The bytes that AWS counts for each event, besides its message.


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


class Put(Request):
    log_events: list[Event] = msgspec.field(default_factory=list)


class Logs:
    content_type = "application/x-amz-json-1.1"

    def __init__(self, account: Account) -> None:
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

    async def perform(self, operation: str, params: Json, failing: Mapping[int, Refusal]) -> Json:
        return self.operations[operation](params)

    def legacy_code(self, code: str) -> None:
        return None

    def _create_group(self, params: Json) -> Json:
        name = parse(params, Request).log_group_name
        _require(re.fullmatch(r"(?!aws/)[\w./#-]{1,512}", name, re.ASCII), "Bad log group name.")
        if name in self.groups:
            raise Refusal("ResourceAlreadyExistsException", "The log group already exists.")
        self.groups[name] = {}
        return {}

    def _create_stream(self, params: Json) -> Json:
        request = parse(params, Request)
        _require(re.fullmatch("[^:*]{1,512}", request.log_stream_name), "Bad log stream name.")
        if request.log_stream_name in self._group(request):
            raise Refusal("ResourceAlreadyExistsException", "The log stream already exists.")
        self._group(request)[request.log_stream_name] = deque(maxlen=MOST_KEPT)
        return {}

    def _delete_group(self, params: Json) -> Json:
        self._group(request := parse(params, Request))
        del self.groups[request.log_group_name]
        return {}

    def _delete_stream(self, params: Json) -> Json:
        self._stream(request := parse(params, Request))
        del self._group(request)[request.log_stream_name]
        return {}

    def _put(self, params: Json) -> Json:
        request = parse(params, Put)
        stream, events = self._stream(request), request.log_events
        times = [event.timestamp for event in events]
        size = sum(len(event.message.encode(errors="replace")) + EVENT_OVERHEAD for event in events)
        _require(1 <= len(events) <= 10_000, "A batch must have 1 to 10,000 events.")
        _require(all(event.message for event in events), "A message must not be empty.")
        _require(size <= 2**20, "A batch may have 1,048,576 bytes at most.")
        _require(times == sorted(times), "Events must be in chronological order.")
        now = self._clock.in_epoch(self._clock.now()) * 1000
        first = sum(at < now - 14 * 24 * HOUR for at in times)
        end = sum(at <= now + 2 * HOUR for at in times)
        valid = events[first:end]
        span = valid[-1].timestamp - valid[0].timestamp if valid else 0
        _require(span <= 24 * HOUR, "A batch may not span more than 24 hours.")
        stream.extend(LogEvent(event.timestamp / 1000, event.message) for event in valid)
        rejected = {"tooOldLogEventEndIndex": first} if first else {}
        rejected |= {"tooNewLogEventStartIndex": end} if end < len(events) else {}
        return {"rejectedLogEventsInfo": rejected} if rejected else {}

    def _get(self, params: Json) -> Json:
        latest = list(self._stream(parse(params, Request)))[-10_000:]
        latest.sort(key=lambda event: event.timestamp)
        events = [Event(round(each.timestamp * 1000), each.message) for each in latest]
        return {"events": msgspec.to_builtins(events)}

    def _group(self, request: Request) -> dict[str, deque[LogEvent]]:
        if request.log_group_name not in self.groups:
            raise Refusal("ResourceNotFoundException", "The log group does not exist.")
        return self.groups[request.log_group_name]

    def _stream(self, request: Request) -> deque[LogEvent]:
        if request.log_stream_name not in self._group(request):
            raise Refusal("ResourceNotFoundException", "The log stream does not exist.")
        return self._group(request)[request.log_stream_name]


def _require(holds: object, rule: str) -> None:
    if not holds:
        raise Refusal("InvalidParameterException", rule)
