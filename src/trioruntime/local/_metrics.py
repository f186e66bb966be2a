"""CloudWatch's PutMetricData, with its limits."""

import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import msgspec

from ._account import Account
from ._json_codec import JsonCodec
from ._service import ErrorReply, Json, Permission, Shape, parse

# How many of the latest datums are kept.
MAX_KEPT_DATUMS = 100_000

# AWS's limits for one call.
MAX_REQUEST_BYTES = 1_000_000
MAX_DATUMS = 1000

# AWS's limits for one datum. Its timestamp may be `MAX_AGE` seconds in the past, or `MAX_LEAD`
# seconds in the future.
MAX_NAME_LENGTH = 255
MAX_DIMENSIONS = 30
MAX_DIMENSION_VALUE_LENGTH = 1024
MAX_DISTINCT_VALUES = 150
MAX_MAGNITUDE = 2.0**360
MAX_AGE = 14 * 86_400
MAX_LEAD = 7200

# The units that CloudWatch knows.
UNIT = re.compile(
    r"Seconds|(Milli|Micro)seconds|Percent|None"
    r"|(Count|Bytes|Bits|(Kilo|Mega|Giga|Tera)(bytes|bits))(/Second)?"
)


@dataclass(frozen=True, kw_only=True)
class MetricDatum:
    """A datum that CloudWatch accepted. *counts* says how often each value was sampled."""

    namespace: str
    name: str
    unit: str
    dimensions: Mapping[str, str]
    timestamp: float
    counts: Mapping[float, float]


class Dimension(Shape):
    name: str
    value: str


class Datum(Shape):
    metric_name: str
    unit: str = "None"
    dimensions: list[Dimension] = msgspec.field(default_factory=list)
    timestamp: float | None = None
    value: float | None = None
    values: list[float] | None = None
    counts: list[float] | None = None


class PutRequest(Shape):
    namespace: str
    metric_data: list[Datum]


class Metrics:
    """The CloudWatch metrics service."""

    codec = JsonCodec("application/x-amz-json-1.0", lambda code: code.removesuffix("Exception"))
    operations = ("PutMetricData",)

    def __init__(self, account: Account) -> None:
        self.data: deque[MetricDatum] = deque(maxlen=MAX_KEPT_DATUMS)
        self._clock = account.clock

    def permissions(self, operation: str, params: Json) -> Iterator[Permission]:
        context = {"cloudwatch:namespace": str(params.get("Namespace"))}
        yield Permission(f"cloudwatch:{operation}", context=context)

    async def perform(self, operation: str, params: Json) -> Json:
        request = parse(params, PutRequest)
        if len(msgspec.json.encode(params)) > MAX_REQUEST_BYTES:
            raise ErrorReply(
                "RequestEntityTooLarge", "A request may have 1 MB at most.", status=413
            )
        namespace = request.namespace
        _require(_is_name(namespace) and not namespace.startswith("AWS/"), "Namespace")
        _require(1 <= len(request.metric_data) <= MAX_DATUMS, "MetricData")
        now = self._clock.to_epoch_time(self._clock.now())
        # Every datum is checked before any is stored, so a refused request stores nothing.
        self.data.extend([_check_datum(namespace, each, now) for each in request.metric_data])
        return {}


def _check_datum(namespace: str, datum: Datum, now: float) -> MetricDatum:
    """Return *datum* as it is stored, or raise `ErrorReply` if it breaks a limit."""
    values = (datum.values or []) if datum.value is None else [datum.value]
    counts = datum.counts or [1.0] * len(values)
    timestamp = now if datum.timestamp is None else datum.timestamp
    _require(_is_text(datum.metric_name, MAX_NAME_LENGTH), "MetricName")
    _require(UNIT.fullmatch(datum.unit), "Unit")
    _require(len(datum.dimensions) <= MAX_DIMENSIONS, "Dimensions")
    for dimension in datum.dimensions:
        _require(_is_name(dimension.name), "Dimension")
        _require(_is_text(dimension.value, MAX_DIMENSION_VALUE_LENGTH), "Dimension")
    _require(1 <= len(set(values)) <= MAX_DISTINCT_VALUES, "Values")
    _require(all(abs(value) <= MAX_MAGNITUDE for value in values), "Values")
    _require(len(counts) == len(values), "Counts")
    _require(-MAX_AGE <= timestamp - now <= MAX_LEAD, "Timestamp")
    totals = dict.fromkeys(values, 0.0)
    for value, count in zip(values, counts, strict=True):
        totals[value] += count
    return MetricDatum(
        namespace=namespace,
        name=datum.metric_name,
        unit=datum.unit,
        dimensions={each.name: each.value for each in datum.dimensions},
        timestamp=timestamp,
        counts=totals,
    )


def _is_text(text: str, max_length: int) -> bool:
    return len(text) <= max_length and text.isascii() and text.isprintable() and bool(text.strip())


def _is_name(text: str) -> bool:
    return _is_text(text, MAX_NAME_LENGTH) and not text.startswith(":")


def _require(condition: object, parameter: str) -> None:
    if not condition:
        raise ErrorReply("InvalidParameterValueException", f"The parameter {parameter} is invalid.")
