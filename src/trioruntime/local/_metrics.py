"""CloudWatch's PutMetricData, with its limits."""

import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from ._account import Account
from ._service import Json, Refusal, Shape, parse

MOST_KEPT = 100_000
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


class Put(Shape):
    namespace: str
    metric_data: list[Datum]


class Metrics:
    content_type = "application/x-amz-json-1.0"
    operations = ("PutMetricData",)

    def __init__(self, account: Account) -> None:
        self.data: deque[MetricDatum] = deque(maxlen=MOST_KEPT)
        self._clock = account.clock

    async def perform(self, operation: str, params: Json, failing: Mapping[int, Refusal]) -> Json:
        request = parse(params, Put)
        if len(msgspec.json.encode(params)) > 1_000_000:
            raise Refusal("RequestEntityTooLarge", "A request may have 1 MB at most.", status=413)
        namespace = request.namespace
        _require(_is_name(namespace) and not namespace.startswith("AWS/"), "Namespace")
        _require(1 <= len(request.metric_data) <= 1000, "MetricData")
        now = self._clock.in_epoch(self._clock.now())
        self.data.extend([_checked(namespace, each, now) for each in request.metric_data])
        return {}

    def legacy_code(self, code: str) -> str:
        return code.removesuffix("Exception")


def _checked(namespace: str, datum: Datum, now: float) -> MetricDatum:
    values = (datum.values or []) if datum.value is None else [datum.value]
    counts = datum.counts or [1.0] * len(values)
    timestamp = now if datum.timestamp is None else datum.timestamp
    _require(_is_text(datum.metric_name, 255), "MetricName")
    _require(UNIT.fullmatch(datum.unit), "Unit")
    _require(len(datum.dimensions) <= 30, "Dimensions")
    for dimension in datum.dimensions:
        _require(_is_name(dimension.name) and _is_text(dimension.value, 1024), "Dimension")
    _require(1 <= len(set(values)) <= 150 and all(abs(v) <= 2.0**360 for v in values), "Values")
    _require(len(counts) == len(values), "Counts")
    _require(-14 * 86_400 <= timestamp - now <= 7200, "Timestamp")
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


def _is_text(text: str, most: int) -> bool:
    return len(text) <= most and text.isascii() and text.isprintable() and bool(text.strip())


def _is_name(text: str) -> bool:
    return _is_text(text, 255) and not text.startswith(":")


def _require(holds: object, parameter: str) -> None:
    if not holds:
        raise Refusal("InvalidParameterValueException", f"The parameter {parameter} is invalid.")
