"""What every contender is asked to do."""

import sys
import time
from dataclasses import dataclass
from typing import Self

import msgspec

QUEUE = "orders"
TOPIC = "arn:aws:sns:us-east-1:123456789012:orders"
BUCKET = "payloads"
FULL_BATCH = 10
WAIT_TIME = 20


@dataclass
class Order:
    id: int
    sku: str
    note: str

    def age(self) -> float:
        """Return the seconds since the server took this order, if it came from `send_stamped`."""
        return (time.monotonic_ns() - self.id) / 1e9


def order_body(number: int, size: int) -> str:
    """Return an `Order` as JSON, padded to *size* bytes."""
    order = Order(id=number, sku=f"SKU-{number:06}", note="")
    order.note = "x" * (size - len(msgspec.json.encode(order)))
    return msgspec.json.encode(order).decode()


@dataclass(frozen=True, kw_only=True)
class Workload:
    messages: int = 20_000
    body_size: int = 200
    concurrency: int = 100
    handler_time: float = 0.0
    latency: float = 0.0
    tls: bool = False
    report_delays: bool = False  # Whether each handler reports its order's age.
    handler: str = "trio"  # Or "asyncio" or "def". Only the contenders of `handlers.py` read it.
    # Only the consumer of `large_bodies_ours` reads these two.
    prefetch: int = 0
    payloads: bool = False  # Whether the bodies are in `BUCKET`.

    @classmethod
    def from_command_line(cls) -> Self:
        return msgspec.json.decode(sys.argv[1], type=cls)

    def to_argument(self) -> str:
        return msgspec.json.encode(self).decode()

    def lanes(self) -> list[int]:
        """Split the concurrency into receives that are as full as possible: 25 is [10, 10, 5]."""
        return [min(free, FULL_BATCH) for free in range(self.concurrency, 0, -FULL_BATCH)]

    def bodies(self) -> list[str]:
        return [order_body(number, self.body_size) for number in range(self.messages)]

    def __str__(self) -> str:
        return (
            f"{self.messages:,} messages of {self.body_size:,} bytes, "
            f"concurrency {self.concurrency:,}, {self.handler_time * 1000:g} ms handlers, "
            f"{self.latency * 1000:g} ms latency, {'TLS' if self.tls else 'plain HTTP'}"
        )
