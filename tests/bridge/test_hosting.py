import asyncio
import contextlib
import socket

import fastapi
import httpx
import pytest
import trio
import uvicorn

from trioruntime import (
    App,
    Component,
    ComponentFailed,
    Job,
    LifecycleError,
    StartError,
    State,
    StopReason,
    Supervision,
)
from trioruntime.bridge import AsyncioBridge, running_in_asyncio
from trioruntime.sqs import Consumer, Publisher


def test_a_lifespan_under_uvicorn_hosts_handlers_on_its_own_loop(local_aws):
    async def ship(number: int):
        shipped.put_nowait((number, asyncio.get_running_loop()))

    @contextlib.asynccontextmanager
    async def lifespan(api):
        async with running_in_asyncio(App(bridge, publisher, consumer)):
            yield

    queue, shipped = local_aws.create_queue("orders"), asyncio.Queue()
    bridge, publisher, api = (
        AsyncioBridge(),
        Publisher("orders"),
        fastapi.FastAPI(lifespan=lifespan),
    )
    consumer = Consumer("orders", bridge.wrap(ship), finish_polls=False)

    @api.post("/")
    async def order():
        return await bridge.call_trio(publisher.send, 7)

    async def main(listener):
        server = uvicorn.Server(uvicorn.Config(api, log_config=None, ws="none"))
        serving = asyncio.create_task(server.serve([listener]))
        async with httpx.AsyncClient(trust_env=False) as client:
            await client.post("http://{}:{}/".format(*listener.getsockname()))
        assert await shipped.get() == (7, asyncio.get_running_loop())
        server.should_exit = True
        await serving

    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(main(listener))
    assert (queue.statistics().acked, consumer.state) == (1, State.STOPPED)


async def crash():
    raise OSError("broken")


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: Consumer("missing", crash_on), StartError),
        (lambda: Job(crash, supervision=Supervision(restarts=0)), ComponentFailed),
    ],
)
def test_a_failure_is_raised_when_it_happens(local_aws, make, error):
    async def main():
        with pytest.raises(error):
            async with running_in_asyncio(App(make())):
                await asyncio.Event().wait()
        assert not asyncio.current_task().cancelling()

    asyncio.run(main())


async def crash_on(message):
    await crash()


@pytest.mark.parametrize(
    ("error", "reason"), [(KeyError, StopReason.REQUESTED), (TimeoutError, StopReason.CANCELLED)]
)
def test_the_blocks_error_or_cancellation_passes_after_the_stop(error, reason):
    class Draining(Component):
        async def work(self, stopping):
            await (stopping.wait() if error is KeyError else trio.sleep_forever())

    async def main():
        async with asyncio.timeout(None) as timeout, running_in_asyncio(app):
            if error is KeyError:
                raise KeyError
            timeout.reschedule(0)
            await asyncio.Event().wait()

    app = Draining(shutdown_timeout=600)
    with pytest.raises(error):
        asyncio.run(main())
    assert (app.state, app.stop_reason) == (State.STOPPED, reason)


def test_serving_from_asyncio_points_the_way():
    async def enter():
        async with App().running():
            pass

    for wrong in App().serve, enter:
        with pytest.raises(LifecycleError, match="running_in_asyncio"):
            asyncio.run(wrong())
