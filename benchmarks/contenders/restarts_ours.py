"""The App of `benchmarks.restarts`. A request sends a message, whose handler writes it down."""

import os

import trio

from trioruntime import App, Backoff, Supervision
from trioruntime.http import HttpServer
from trioruntime.sqs import Consumer, Message, Publisher

REQUEST_TIME = 0.05
HANDLER_TIME = 0.3


def create_app() -> App:
    journal = os.open(os.environ["TRIAL_JOURNAL"], os.O_WRONLY | os.O_APPEND)
    publisher = Publisher("orders")

    async def api(scope, receive, send) -> None:
        if scope["type"] == "http":
            await trio.sleep(REQUEST_TIME)
            await publisher.send(scope["path"].lstrip("/"))
            await send({"type": "http.response.start", "status": 204, "headers": []})
            await send({"type": "http.response.body"})

    async def handle(message: Message[str]) -> None:
        if "TRIAL_ACKS_FIRST" in os.environ:  # The control, which must lose messages.
            message.ack(now=True)
        await trio.sleep(HANDLER_TIME)
        os.write(journal, f"{message.body}\n".encode())

    return App(
        publisher,
        Consumer("orders", handle, concurrency=50, wait_time=1, visibility_timeout=6),
        HttpServer(api, port=0),
        # The default would give up on a worker that is killed this often.
        supervision=Supervision(restarts=1000, backoff=Backoff(0.1, limit=0.1)),
    )
