"""One small JSON route. The arguments are the server and the app, as `serve.py` names them."""

import asyncio
import socket
import sys
from typing import Any

from .. import meter

HOST = "127.0.0.1"
GREETING = {"message": "Hello, world"}


def make_app(kind: str, on_asyncio: bool) -> Any:
    if kind == "fastapi":
        from fastapi import FastAPI

        api = FastAPI()

        @api.get("/")
        async def greet_with_fastapi() -> dict[str, str]:  # noqa: ASYNC124 - or it runs in a thread
            return GREETING

        return api

    from starlette.applications import Starlette
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    if on_asyncio:
        sleep = asyncio.sleep
    else:
        from trio import sleep

    async def greet(request: object) -> JSONResponse:
        if kind == "waiting":
            await sleep(0.001)
        return JSONResponse(GREETING)

    return Starlette(routes=[Route("/", greet)])


def serve_ours(server: str, kind: str) -> None:
    import trio

    from trioruntime import App
    from trioruntime.bridge import AsyncioBridge
    from trioruntime.http import HttpServer

    bridge = AsyncioBridge() if server == "trioruntime-bridge" else None
    http = HttpServer(
        make_app(kind, on_asyncio=bridge is not None),
        port=0,
        cancel_on_disconnect=server == "trioruntime-cancel",
        bridge=bridge,
    )

    async def main() -> None:
        async with App(*filter(None, [bridge, http])).running():
            meter.ready(port=str(http.port))
            await trio.sleep_forever()

    trio.run(main)


async def serve_uvicorn(app: Any) -> None:
    import uvicorn

    config = uvicorn.Config(
        app,
        http="httptools",
        access_log=False,
        proxy_headers=False,
        log_level="warning",
        timeout_keep_alive=60,  # Its connections are idle while the other servers start.
    )
    with socket.create_server((HOST, 0)) as listener:
        meter.ready(port=str(listener.getsockname()[1]))
        await uvicorn.Server(config).serve([listener])


async def serve_granian(app: Any) -> None:
    # The embedded server runs in this process, so the meter counts its Rust threads too.
    from granian.constants import Interfaces
    from granian.server.embed import Server

    # It takes no socket, and does not say which port it got.
    with socket.create_server((HOST, 0)) as listener:
        port = listener.getsockname()[1]
    server = Server(app, address=HOST, port=port, interface=Interfaces.ASGI, log_enabled=False)
    serving = asyncio.create_task(server.serve())
    while not serving.done():
        try:
            socket.create_connection((HOST, port)).close()
        except ConnectionRefusedError:
            await asyncio.sleep(0.01)
        else:
            meter.ready(port=str(port))
            break
    await serving


def main(server: str, kind: str) -> None:
    if server.startswith("trioruntime"):
        serve_ours(server, kind)
    elif server == "floor":
        import trio

        from . import floor_serve

        trio.run(floor_serve.serve, make_app(kind, on_asyncio=False), HOST)
    else:
        import uvloop

        serve = {"uvicorn": serve_uvicorn, "granian": serve_granian}[server]
        uvloop.run(serve(make_app(kind, on_asyncio=True)))


if __name__ == "__main__":
    main(*sys.argv[1:])
