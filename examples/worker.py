"""A worker that ships orders, and stops gracefully on SIGTERM or Ctrl-C."""

import logging
from dataclasses import dataclass

import trio

from trioruntime import App, Backoff
from trioruntime.sqs import Consumer


@dataclass
class Order:
    id: int
    sku: str


async def ship(order: Order) -> None:
    await trio.sleep(0.1)
    print(f"shipped order {order.id}: {order.sku}")


app = App(Consumer("orders", ship, concurrency=50, retry=Backoff(2)))

if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    trio.run(app.serve)
