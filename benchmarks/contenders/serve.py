"""One Starlette route on Trio. The arguments are the server, and `plain` or `cancel`."""

import sys
from typing import Any
from urllib.parse import urlsplit

import anycorn
import trio
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from .. import meter


# Starlette would run a plain function in a thread.
async def greet(request: Request) -> JSONResponse:  # noqa: ASYNC124
    return JSONResponse({"message": "Hello, world"})


app = Starlette(routes=[Route("/", greet)])


async def serve_anycorn(cancel: bool) -> None:
    config = anycorn.Config()
    config.bind = ["127.0.0.1:0"]
    config.accesslog = None
    config.loglevel = "WARNING"
    config.keep_alive_max_requests = sys.maxsize
    served: Any = app
    if cancel:
        from trioruntime.http import CancelOnDisconnect

        served = CancelOnDisconnect(app)
    async with trio.open_nursery() as nursery:
        [url] = await nursery.start(anycorn.serve, served, config)
        meter.ready(port=str(urlsplit(url).port))


async def serve_ours(cancel: bool) -> None:
    # Imported here so that the baseline's process holds none of trioruntime.
    from trioruntime.http import HttpServer

    server = HttpServer(app, port=0, cancel_on_disconnect=cancel)
    async with server.running():
        meter.ready(port=str(server.port))
        await trio.sleep_forever()


if __name__ == "__main__":
    server, mode = sys.argv[1:]
    trio.run({"anycorn": serve_anycorn, "trioruntime": serve_ours}[server], mode == "cancel")
