"""A handler that calls `send` and never awaits it has sent nothing, so its message must stay."""

import asyncio
import gc
import inspect
from unittest import mock

import pytest
import sniffio
import trio

from tests.sqs.helpers import counts, fill
from trioruntime import App
from trioruntime.bridge import AsyncioBridge
from trioruntime.sns import TopicPublisher
from trioruntime.sqs import BatchConsumer, Consumer, Message, Publisher

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


@pytest.fixture(scope="module", autouse=True)
def collect_dropped_sends():
    """A dropped send warns when it is collected, which must not be during another file's test."""
    yield
    gc.collect()


@pytest.fixture
def events(local_aws):
    return local_aws.create_queue("events")


@pytest.fixture
def publisher(events):
    return Publisher("events")


async def handle_once(queue, *components, handler, kind=Consumer, **options):
    """Run *handler* for one message, and return whether that was acknowledged."""

    def observe(observation):
        if getattr(observation, "stage", None) == "invoke":
            ended.set()

    ended = trio.Event()
    queue.send("a")
    consumer = kind("orders", handler, finish_polls=False, **options)
    async with App(*components, consumer, observers=[observe]).running():
        await ended.wait()
    return counts(queue)[2] == 1


@pytest.mark.parametrize("method", ["send", "send_many"])
@pytest.mark.parametrize("publisher_class", [Publisher, TopicPublisher])
@pytest.mark.parametrize("is_async", [True, False])
async def test_a_forgotten_send_fails_the_handler(
    queue, events, local_aws, caplog, method, publisher_class, is_async
):
    def forget(body: str):
        getattr(publisher, method)([body])

    async def forget_in_trio(body: str):
        forget(body)

    local_aws.create_topic("events")
    publisher = publisher_class("events")
    assert not await handle_once(queue, publisher, handler=forget_in_trio if is_async else forget)
    assert f"{method}() was called but never awaited" in caplog.text


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("returns_it", [False, True])
async def test_a_forgotten_send_fails_an_asyncio_handler(
    queue, publisher, loop_kind, returns_it, steps
):
    async def forget(body: str):
        for _ in range(steps):
            await asyncio.sleep(0)
        sending = publisher.send(body)
        return sending if returns_it else None

    bridge = AsyncioBridge()
    assert not await handle_once(queue, bridge, publisher, handler=bridge.wrap(forget))


async def test_a_forgotten_send_fails_a_batch(queue, publisher):
    async def forget(bodies: list[str]):
        publisher.send_many(bodies)

    assert not await handle_once(queue, publisher, handler=forget, kind=BatchConsumer, batch_size=1)


async def test_ack_is_refused_after_a_forgotten_send(queue, publisher):
    def forget(message: Message[str]):
        publisher.send(message.body)
        message.ack()

    assert not await handle_once(queue, publisher, handler=forget)


async def test_middleware_sees_the_failure(queue, publisher):
    async def forget(body: str):
        publisher.send(body)

    async def record(message, call_next):
        try:
            await call_next(message)
        except RuntimeError as error:
            errors.append(error)
            raise

    errors = []
    assert not await handle_once(queue, publisher, handler=forget, middleware=[record])
    assert len(errors) == 1


async def test_only_the_handler_that_forgot_fails(queue, publisher, events, autojump_clock):
    async def handle(body: str):
        sending = publisher.send(body)
        await trio.sleep(1)
        if body != "forgets":
            await sending

    fill(queue, "a", "forgets", "b", "c")
    async with App(publisher, Consumer("orders", handle, concurrency=2)).running():
        await queue.wait_for(acked=3)
    assert [message.body for message in queue.messages()] == ["forgets"]


async def pass_on(message, call_next):
    await call_next(message)


@pytest.mark.parametrize("middleware", [None, [pass_on]])
async def test_a_send_is_forgotten_though_a_caught_error_keeps_the_handlers_frame(
    queue, publisher, events, middleware, autojump_clock
):
    async def handle(body: str):
        _sending = publisher.send(body)
        with trio.move_on_after(1):
            await trio.sleep_forever()

    fill(queue, "a")
    async with App(publisher, Consumer("orders", handle, middleware=middleware)).running():
        await trio.sleep(2)
    assert [message.body for message in queue.messages()] == ["a"]


async def test_a_send_that_a_task_holds_is_not_forgotten(queue, publisher, events):
    async def handle(body: str):
        nursery.start_soon(publisher.send, body)

    async with publisher.running(), trio.open_nursery() as nursery:
        assert await handle_once(queue, handler=handle)
    assert len(events.messages()) == 1


async def test_a_send_that_an_asyncio_task_holds_is_not_forgotten(
    queue, publisher, events, loop_kind
):
    async def handle(message: Message[str]):
        task = asyncio.create_task(publisher.send(message.body))
        message.ack()
        await task

    bridge = AsyncioBridge()
    assert await handle_once(queue, bridge, publisher, handler=bridge.wrap(handle))
    assert len(events.messages()) == 1


async def test_a_send_that_was_closed_or_run_from_a_thread_is_not_forgotten(
    queue, publisher, events
):
    def handle(body: str):
        publisher.send("dropped on purpose").close()
        trio.from_thread.run(publisher.send, body)
        return publisher.send("returned")

    assert await handle_once(queue, publisher, handler=handle)
    assert [message.body for message in events.messages()] == ["a", "returned"]


@pytest.mark.parametrize("publisher_class", [Publisher, TopicPublisher])
async def test_the_sends_still_look_like_async_functions(publisher_class):
    assert inspect.iscoroutinefunction(publisher_class("events").send_many)
    fake = mock.create_autospec(publisher_class, instance=True)
    await fake.send("a")
    fake.send.assert_awaited_once_with("a")


@pytest.mark.parametrize("acks", [False, True])
async def test_a_def_handler_that_keeps_a_send_as_if_it_were_an_id_fails(
    queue, publisher, caplog, acks
):
    def forget(message: Message[str]):
        ids[message.id] = publisher.send(message.body)
        if acks:
            message.ack()

    ids = {}
    assert not await handle_once(queue, publisher, handler=forget)
    assert "call send_sync() from a def handler" in caplog.text
    ids.popitem()[1].close()


async def test_a_def_handler_can_start_a_send_in_a_nursery(queue, publisher, events):
    def handle(message: Message[str]):
        trio.from_thread.run_sync(nursery.start_soon, publisher.send, message.body)
        message.ack()

    async with publisher.running(), trio.open_nursery() as nursery:
        assert await handle_once(queue, handler=handle)
    assert len(events.messages()) == 1


@pytest.mark.parametrize("method", ["send", "send_many"])
async def test_a_def_handler_can_await_a_send_in_a_run_of_its_own(queue, publisher, events, method):
    async def send(body):
        with trio.fail_after(10):
            await getattr(publisher, method)([body])

    def handle(body: str):
        trio.run(send, body)
        asyncio.run(getattr(publisher, method)([body]))

    assert await handle_once(queue, publisher, handler=handle)
    assert len(events.messages()) == 2


async def test_an_asyncio_handler_can_send_when_anyio_started_trio(
    queue, publisher, events, loop_kind
):
    async def handle(body: str):
        libraries.append(sniffio.current_async_library())
        await publisher.send(body)

    libraries, bridge = [], AsyncioBridge()
    # `anyio.run(..., backend="trio")` sets this, and every task inherits it.
    sniffio.current_async_library_cvar.set("trio")
    assert await handle_once(queue, bridge, publisher, handler=bridge.wrap(handle))
    assert (libraries, len(events.messages())) == (["asyncio"], 1)
