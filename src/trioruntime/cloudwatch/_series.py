"""What names a metric, checked against PutMetricData's rules. No I/O happens here."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import msgspec

MAX_DIMENSIONS = 30
PREFIXES = ("Kilo", "Mega", "Giga", "Tera")
SIZES = ("Bytes", "Bits", *(prefix + unit for prefix in PREFIXES for unit in ("bytes", "bits")))
UNITS = frozenset(
    {"Seconds", "Milliseconds", "Microseconds", "Percent", "None"}
    | {unit + rate for unit in (*SIZES, "Count") for rate in ("", "/Second")}
)
TEXT = re.compile(r"(?! *$)[ -~]+")


@dataclass(frozen=True)
class Series:
    name: str
    unit: str | None
    dimensions: tuple[tuple[str, str], ...]

    @functools.cached_property
    def fields(self) -> dict[str, Any]:
        """The part of a datum that names this series."""
        dimensions = [{"Name": name, "Value": value} for name, value in self.dimensions]
        fields = {"MetricName": self.name, "Unit": self.unit, "Dimensions": dimensions}
        return {key: value for key, value in fields.items() if value}

    @functools.cached_property
    def size(self) -> int:
        return len(msgspec.json.encode(self.fields))


@functools.lru_cache(4096)
def series_of(name: str, unit: str | None, dimensions: tuple[tuple[str, str], ...]) -> Series:
    """Return the series, or raise `ValueError` if CloudWatch would refuse it."""
    name = _text("a metric's name", name, 255)
    if unit is not None and unit not in UNITS:
        raise ValueError(f"{name}: unit must be CloudWatch's, such as 'Count', got {unit!r}")
    if len(dimensions) > MAX_DIMENSIONS:
        raise ValueError(f"{name}: {MAX_DIMENSIONS} dimensions are allowed, got {len(dimensions)}")
    checked: dict[str, str] = {}
    for key, value in dimensions:
        plain_key = _text(f"{name}: a dimension's name", key, 255)
        checked[plain_key] = _text(f"{name}: dimension {key!r}", value, 1024)
    if any(key.startswith(":") for key in checked):
        raise ValueError(f"{name}: a dimension's name may not begin with ':'")
    return Series(name, unit and str.__str__(unit), tuple(sorted(checked.items())))


def _text(what: str, text: str, most: int) -> str:
    if not (isinstance(text, str) and len(text) <= most and TEXT.fullmatch(text)):
        raise ValueError(f"{what} must be 1 to {most:,} printable ASCII characters, and not blank")
    return str.__str__(text)  # msgspec refuses a subclass.
