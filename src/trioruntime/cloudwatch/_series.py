"""A metric's name, unit and dimensions, checked against PutMetricData's rules."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import msgspec

# PutMetricData's limits. The limit on a name applies to metrics and to dimensions.
MAX_DIMENSIONS = 30
MAX_NAME_LENGTH = 255
MAX_DIMENSION_VALUE_LENGTH = 1024

# The units that CloudWatch accepts. Each unit of size, and "Count", also exists as a rate.
SIZE_UNITS = (
    *("Bytes", "Kilobytes", "Megabytes", "Gigabytes", "Terabytes"),
    *("Bits", "Kilobits", "Megabits", "Gigabits", "Terabits"),
)
RATE_UNITS = tuple(f"{unit}/Second" for unit in (*SIZE_UNITS, "Count"))
TIME_UNITS = ("Seconds", "Milliseconds", "Microseconds")
UNITS = frozenset({*SIZE_UNITS, *RATE_UNITS, *TIME_UNITS, "Count", "Percent", "None"})

# Printable ASCII that is not only spaces.
VALID_TEXT = re.compile(r"(?! *$)[ -~]+")


@dataclass(frozen=True)
class Series:
    """What identifies a metric. The dimensions are sorted, so their order makes no new series."""

    name: str
    unit: str | None
    dimensions: tuple[tuple[str, str], ...]

    @functools.cached_property
    def fields(self) -> dict[str, Any]:
        """The part of a datum that names this series."""
        fields: dict[str, Any] = {"MetricName": self.name}
        if self.unit:
            fields["Unit"] = self.unit
        if self.dimensions:
            fields["Dimensions"] = [
                {"Name": name, "Value": value} for name, value in self.dimensions
            ]
        return fields

    @functools.cached_property
    def size(self) -> int:
        """The bytes that `fields` takes as JSON."""
        return len(msgspec.json.encode(self.fields))


# This is called for every sample, and the cache lets most calls skip the checks.
@functools.lru_cache(4096)
def series_of(name: str, unit: str | None, dimensions: tuple[tuple[str, str], ...]) -> Series:
    """Return the series, or raise `ValueError` if CloudWatch would refuse it."""
    name = _check_text("a metric's name", name, MAX_NAME_LENGTH)
    if unit is not None:
        if unit not in UNITS:
            raise ValueError(f"{name}: unit must be CloudWatch's, such as 'Count', got {unit!r}")
        unit = _plain_str(unit)
    if len(dimensions) > MAX_DIMENSIONS:
        raise ValueError(f"{name}: {MAX_DIMENSIONS} dimensions are allowed, got {len(dimensions)}")
    checked: dict[str, str] = {}
    for key, value in dimensions:
        plain_key = _check_text(f"{name}: a dimension's name", key, MAX_NAME_LENGTH)
        plain_value = _check_text(f"{name}: dimension {key!r}", value, MAX_DIMENSION_VALUE_LENGTH)
        checked[plain_key] = plain_value
    if any(key.startswith(":") for key in checked):
        raise ValueError(f"{name}: a dimension's name may not begin with ':'")
    return Series(name, unit, tuple(sorted(checked.items())))


def _check_text(subject: str, text: str, max_length: int) -> str:
    if not (isinstance(text, str) and len(text) <= max_length and VALID_TEXT.fullmatch(text)):
        raise ValueError(
            f"{subject} must be 1 to {max_length:,} printable ASCII characters, and not blank"
        )
    return _plain_str(text)


def _plain_str(text: str) -> str:
    """Return the characters of *text* as an exact `str`, because msgspec refuses a subclass."""
    # `str(text)` would call the subclass's own `__str__`, which may return something else.
    return str.__str__(text)
