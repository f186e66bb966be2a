"""A client never gets a success for a transaction that did not commit."""

import contextlib
import gc
from typing import Annotated

import fastapi
import httpx
import pytest
import trio
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import StreamingResponse
from sqlalchemy import text

from tests.db.paths import insert
from tests.db.test_lost_writes import Order
from tests.http.clients import client_of
from trioruntime import App
from trioruntime.db import Session, TransactionConflict
from trioruntime.http import HttpServer, error_handlers
from trioruntime.outbox import Outbox
from trioruntime.sqs import Publisher

on_both = pytest.mark.parametrize("target", ["async asyncpg", "async aiosqlite"], indirect=True)


async def passing(request, call_next):
    return await call_next(request)


async def buffering(request, call_next):
    response = await call_next(request)
    body = b"".join([chunk async for chunk in response.body_iterator])
    await trio.sleep(0.1)
    return fastapi.Response(body, response.status_code)


class Service:
    def __init__(self, target, middleware=None, after_yield=lambda session: None):
        async def session():
            async with self.db.session() as session:
                yield session
                after_yield(session)

        target.sql(insert(1, "taken"))
        self.db = target.database()
        self.api = fastapi.FastAPI(exception_handlers=error_handlers())
        self.Session = Annotated[Session, fastapi.Depends(session)]
        if middleware:
            self.api.middleware("http")(middleware)

    @contextlib.asynccontextmanager
    async def client(self, *components):
        server = HttpServer(self.api, port=0)
        async with App(self.db, *components, server).running(), client_of(server) as client:
            yield client


@pytest.mark.parametrize("middleware", [None, passing, buffering])
@on_both
async def test_a_failed_commit_is_the_reply_and_a_good_one_precedes_it(target, middleware):
    service = Service(target, middleware)

    @service.api.post("/{sku}")
    async def create(sku: str, session: service.Session):
        session.add(Order(id=2, sku=sku))
        return "ordered"

    async with service.client() as client:
        refused = await client.post("/taken")
        assert (refused.status_code, refused.json()["error"]) == (409, "transaction_conflict")
        assert (await client.post("/free")).json() == "ordered"
        assert target.ids() == [1, 2]


@pytest.mark.parametrize(
    ("after_yield", "status"),
    [(lambda session: session.add(Order(id=3, sku="taken")), 409), (lambda _: 1 / 0, 500)],
)
@on_both
async def test_the_code_after_yield_is_part_of_the_transaction(target, after_yield, status):
    service = Service(target, after_yield=after_yield)

    @service.api.post("/", status_code=204)
    async def create(session: service.Session):
        session.add(Order(id=2, sku="free"))

    async with service.client() as client:
        assert (await client.post("/")).status_code == status
    assert target.ids() == [1]


@pytest.mark.parametrize("middleware", [None, passing])
@on_both
async def test_a_route_may_handle_a_failed_commit(target, middleware):
    service = Service(target, middleware)

    @service.api.post("/")
    async def create():
        try:
            async with service.db.session() as session:
                session.add(Order(id=2, sku="taken"))
        except TransactionConflict:
            return "known"

    async with service.client() as client:
        assert (await client.post("/")).json() == "known"


@pytest.mark.parametrize("middleware", [None, passing])
@on_both
async def test_the_client_does_not_wait_for_a_background_task(
    target, middleware, local_aws, caplog
):
    service, answered = Service(target, middleware), trio.Event()
    queue, publisher = local_aws.create_queue("events"), Publisher("events")
    outbox = Outbox(service.db, publisher, create=True)

    async def follow_up():
        await answered.wait()
        async with service.db.session() as session:
            session.add(Order(id=3, sku="later"))
            outbox.add(session, publisher, "followed up")

    @service.api.post("/{sku}")
    async def create(sku: str, session: service.Session, tasks: fastapi.BackgroundTasks):
        session.add(Order(id=2, sku=sku))
        outbox.add(session, publisher, "ordered")
        tasks.add_task(follow_up)

    async with service.client(publisher, outbox) as client:
        assert (await client.post("/taken")).status_code == 409
        assert (await client.post("/free")).status_code == 200
        assert target.ids() == [1, 2]
        answered.set()
        await queue.wait_for(sent=2, timeout=20)
    assert (target.ids(), queue.statistics().sent) == ([1, 2, 3], 2)
    assert "after its response was complete" not in caplog.text


async def insert_later(session, order):
    await session.execute(text(insert(3, "later")))


async def add_later(session, order):
    session.add(Order(id=3, sku="later"))


async def change_later(session, order):
    order.sku = "later"


@pytest.mark.parametrize("follow_up", [insert_later, add_later, change_later])
@on_both
async def test_a_background_task_is_refused_the_routes_transaction(target, follow_up, caplog):
    # Another transaction would silently lack what a function had set, such as a tenant's schema.
    service = Service(target)

    @service.api.post("/")
    async def create(session: service.Session, tasks: fastapi.BackgroundTasks):
        session.add(order := Order(id=2, sku="free"))
        tasks.add_task(follow_up, session, order)

    async with service.client() as client:
        assert (await client.post("/")).status_code == 200
    assert target.sql("SELECT sku FROM orders ORDER BY id") == ["taken", "free"]
    assert "open a new one in the task" in caplog.text


# Starlette drops a generator of its own when a send fails.
@pytest.mark.filterwarnings("ignore:Async generator .starlette:ResourceWarning")
@pytest.mark.parametrize("layers", ["", "http", "http gzip", "gzip http", "http http"])
@pytest.mark.parametrize("target", ["async asyncpg"], indirect=True)
async def test_a_failing_background_task_neither_delays_nor_undoes_the_write(target, layers):
    service, (answer, answers) = Service(target), trio.open_memory_channel(1)
    for layer in layers.split():
        if layer == "http":
            service.api.middleware("http")(passing)
        else:
            service.api.add_middleware(GZipMiddleware, minimum_size=1)

    async def fail():
        await answers.receive()
        raise OSError("the mail server is down")

    @service.api.post("/{kind}/{number}/{sku}")
    async def create(
        kind: str, number: int, sku: str, session: service.Session, tasks: fastapi.BackgroundTasks
    ):
        async def chunks():
            yield "ordered"
            session.add(Order(id=number, sku=sku))

        tasks.add_task(fail)
        if kind == "whole":
            session.add(Order(id=number, sku=sku))
            return fastapi.Response("ordered")
        return StreamingResponse(
            chunks(), headers={"content-length": "7"} if kind == "sized" else {}
        )

    async with service.client() as client:
        for number, kind in enumerate(["whole", "stream", "sized"], 2):
            reply = await client.post(f"/{kind}/{number}/{kind}", headers={"connection": "close"})
            assert (reply.text, target.ids()[-1]) == ("ordered", number)
            await answer.send(None)
        assert (await client.post("/whole/5/taken")).status_code == 409
    gc.collect()
    assert target.ids() == [1, 2, 3, 4]


@on_both
async def test_a_stream_flows_inside_its_transaction_and_ends_only_if_that_commits(target):
    service, (resume, resumed) = Service(target), trio.open_memory_channel(1)

    @service.api.post("/{first}/{last}")
    async def create(first: str, last: str, session: service.Session):
        async def chunks():
            yield "begun"
            await resumed.receive()
            session.add(Order(id=3, sku=last))

        session.add(Order(id=2, sku=first))
        return StreamingResponse(chunks())

    async def read(path):
        async with client.stream("POST", path) as response:
            async for chunk in response.aiter_text():
                assert (chunk, target.ids()) == ("begun", [1])
                resume.send_nowait(None)

    async with service.client() as client:
        assert (await client.post("/taken/b")).status_code == 409
        with pytest.raises(httpx.RemoteProtocolError):
            await read("/a/taken")
        await read("/a/b")
        assert target.ids() == [1, 2, 3]
