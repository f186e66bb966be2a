"""A route that cleans up when its client leaves.

Run it, then `curl localhost:8000/report` and press Ctrl-C there.
It needs the http extra, and Starlette.
"""

import logging

import trio
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from trioruntime import App
from trioruntime.http import HttpServer, client_disconnected

logger = logging.getLogger("report")


async def report(request: Request) -> PlainTextResponse:
    try:
        for page in range(1, 61):
            logger.info("Rendering page %d", page)
            await trio.sleep(1)
    except trio.Cancelled:
        why = "the client left" if client_disconnected() else "the server is stopping"
        logger.info("Removing the half-made report, because %s", why)
        raise
    return PlainTextResponse("The report is ready.\n")


api = Starlette(routes=[Route("/report", report)])
app = App(HttpServer(api, cancel_on_disconnect=True))

if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    trio.run(app.serve)
