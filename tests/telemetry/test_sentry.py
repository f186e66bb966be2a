import asyncio
import json
import logging
import subprocess
import sys

import celery
import httpx
import pydantic
import pytest
import sentry_sdk
import trio
from fastapi import FastAPI, Request
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.integrations.fastapi import FastApiIntegration
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.integrations.starlette import StarletteIntegration
from sentry_sdk.transport import Transport

from trioruntime import App, ComponentError, Job, Periodic, Resource, Supervision
from trioruntime.bridge import AsyncioBridge
from trioruntime.http import HttpServer
from trioruntime.sqs import BatchConsumer, Consumer, Publisher
from trioruntime.telemetry import SentryIntegration

# An event quotes the lines around each frame, so the secret is never written out.
SECRET = "-".join(["card", "4111", "1111"])
WITHHELD = "<withheld, as it may quote the body>"


class Recorder(Transport):
    def __init__(self):
        super().__init__()
        self.events = []
        self.flushed = []

    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            self.events.append(event)

    def flush(self, timeout, callback=None):
        self.flushed.append(len(self.events))


@pytest.fixture
def sentry():
    """Return a function that starts the real SDK, and returns the transport that it sends to."""

    def init(*integrations):
        transport = Recorder()
        sentry_sdk.init(
            dsn="http://key@127.0.0.1:9/1",
            release="test",
            transport=transport,
            default_integrations=False,
            integrations=[SentryIntegration(), *integrations],
        )
        return transport

    yield init
    sentry_sdk.get_client().close()
    sentry_sdk.get_global_scope().set_client(None)


@pytest.fixture
def events(sentry):
    return sentry(LoggingIntegration(level=None, event_level=logging.ERROR)).events


def error_of(event):
    last = event["exception"]["values"][-1]
    return last["type"], last["value"]


def crumbs_of(event):
    return [crumb["message"] for crumb in event["breadcrumbs"]["values"]]


async def run_until_failed(count, *components):
    def observe(observation):
        nonlocal count
        count -= observation.stage == "failure"
        if not count:
            app.request_stop()

    app = App(*components, observers=[observe])
    await app.serve()


def note(tenant):
    sentry_sdk.set_tag("tenant", tenant)
    sentry_sdk.add_breadcrumb(message=tenant)


async def on_trio(order: dict):
    note(order["tenant"])
    await trio.sleep(0.01)
    raise ValueError(order["tenant"])


def in_thread(order: dict):
    note(order["tenant"])
    trio.from_thread.run(trio.sleep, 0.01)
    raise ValueError(order["tenant"])


async def on_asyncio(order: dict):
    note(order["tenant"])
    await asyncio.sleep(0.01)
    raise ValueError(order["tenant"])


@pytest.mark.parametrize("handler", [on_trio, in_thread, on_asyncio])
async def test_each_failure_is_one_event_with_its_own_tags(local_aws, events, handler):
    queue, bridge = local_aws.create_queue("orders"), AsyncioBridge()
    ids = {f"t{n}": queue.send({"tenant": f"t{n}", "card": SECRET}) for n in range(20)}
    handler = bridge.wrap(handler) if handler is on_asyncio else handler
    await run_until_failed(20, bridge, Consumer("orders", handler, retry=600, name="shop"))
    assert sorted(error_of(event)[1] for event in events) == sorted(ids)
    for event in events:
        tenant = error_of(event)[1]
        ours = {"component": "shop", "queue": "orders", "message_id": ids[tenant]}
        assert event["tags"] == {"tenant": tenant, **ours}
        assert [crumb for crumb in crumbs_of(event) if crumb in ids] == [tenant]
    assert len({event["contexts"]["trace"]["trace_id"] for event in events}) == 20
    assert SECRET not in json.dumps(events)


async def fail_one(local_aws, handler, body=None, **options):
    queue = local_aws.create_queue("orders")
    message_id = queue.send({"card": SECRET} if body is None else body)
    async with Consumer("orders", handler, retry=600, **options).running():
        await trio.sleep(100)
    return message_id


async def test_a_batch_s_failure_lists_its_messages(local_aws, events, autojump_clock):
    async def handler(messages):
        raise ValueError([message.body for message in messages][-1])

    queue = local_aws.create_queue("orders")
    ids = [queue.send(body) for body in ("a", "b", SECRET)]
    async with BatchConsumer("orders", handler, retry=600).running():
        await trio.sleep(100)
    [event] = events
    assert event["contexts"]["trioruntime"]["message_ids"] == ids
    assert SECRET not in json.dumps(event)


async def quotes_raw(message):
    raise ValueError(f"cannot use {message.raw}")


async def quotes_decoded(order: dict):
    raise ValueError(f"cannot use {order}")


async def quotes_in_cause(message):
    raise RuntimeError("no") from ValueError(message.raw)


async def quotes_in_group(message):
    raise ExceptionGroup("no", [KeyError(1), ValueError(message.raw)])


async def quotes_in_detail(message):
    error = ValueError("no")
    error.detail = message.raw
    raise error


@pytest.mark.parametrize(
    "handler", [quotes_raw, quotes_decoded, quotes_in_cause, quotes_in_group, quotes_in_detail]
)
async def test_an_error_that_quotes_the_body_is_withheld(
    local_aws, events, handler, autojump_clock
):
    await fail_one(local_aws, handler)
    [event] = events
    assert error_of(event)[1] == WITHHELD
    assert event["exception"]["values"][-1]["stacktrace"]["frames"][-1]["function"] == (
        handler.__name__
    )
    assert SECRET not in json.dumps(event)


async def test_a_handler_s_own_events_have_no_body(local_aws, events, autojump_clock):
    async def handler(order: dict):
        log = logging.getLogger("shop")
        log.warning("began")
        log.warning("got %s", order, extra={"order": order})
        sentry_sdk.add_breadcrumb(message="INSERT", data={"db.params": [order["card"]]})
        sentry_sdk.add_breadcrumb(message="order", data=order)
        sentry_sdk.capture_message("odd")
        log.error("bad %s in %s", "order", order)
        try:
            raise OSError(f"https://user:{SECRET}@127.0.0.1/x")
        except OSError:
            log.exception("failed")
            raise

    message_id = await fail_one(local_aws, handler)
    assert [event["tags"]["message_id"] for event in events] == [message_id] * 3
    assert crumbs_of(events[0]) == ["began", WITHHELD, "INSERT", "order"]
    assert error_of(events[2]) == ("OSError", "https://***@127.0.0.1/x")
    assert SECRET not in json.dumps(events)


class Order(pydantic.BaseModel):
    card: int


async def takes_model(order: Order): ...


async def takes_numbers(order: dict[str, int]): ...


async def hangs(message):
    await trio.sleep_forever()


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize(
    ("handler", "options", "kind"),
    [
        (hangs, {"handler_timeout": 5}, "TimeoutError"),
        (takes_model, {}, "DecodeError"),
        (takes_numbers, {}, "DecodeError"),
        (hangs, {"decode": int}, "ValueError"),
    ],
)
async def test_a_failure_that_the_consumer_finds_is_reported(
    local_aws, events, handler, options, kind, autojump_clock
):
    message_id = await fail_one(local_aws, handler, **options)
    [event] = events
    assert (error_of(event)[0], event["tags"]["message_id"]) == (kind, message_id)
    assert SECRET not in json.dumps(event)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
async def test_a_forgotten_await_is_reported(local_aws, events, autojump_clock):
    async def handler(message):
        Publisher("orders").send(message.raw)

    await fail_one(local_aws, handler)
    [event] = events
    assert "await" in error_of(event)[1]


async def test_a_failure_that_middleware_absorbs_is_reported(local_aws, events, autojump_clock):
    async def absorb(message, call_next):
        with pytest.raises(ValueError):
            await call_next(message)

    await fail_one(local_aws, on_trio, {"tenant": "t1"}, middleware=[absorb])
    [event] = events
    assert (error_of(event), event["tags"]["tenant"]) == (("ValueError", "t1"), "t1")


@pytest.mark.parametrize("on_interrupt", ["release", "fail"])
async def test_a_stop_s_cancellation_is_not_reported(
    local_aws, events, on_interrupt, observations, autojump_clock
):
    await fail_one(local_aws, hangs, on_interrupt=on_interrupt, observers=[observations])
    assert [each.outcome for each in observations if each.stage == "invoke"] == ["cancelled"]
    assert events == []


@pytest.mark.slow
async def test_celery_s_integration_adds_no_copy_and_no_arguments(local_aws, sentry):
    events = sentry(CeleryIntegration()).events
    app = celery.Celery(broker="memory://", set_as_current=False)

    @app.task(name="charge", shared=False)
    def charge(card):
        raise ValueError(f"{card} was declined")

    def handler(order: dict):
        tracer = celery.app.trace.build_tracer("charge", charge, app=app, eager=True)
        error = tracer("task-1", [order["card"]], {}, {}).info.retval
        raise RuntimeError("a stand-in").with_traceback(error.__traceback__)

    queue = local_aws.create_queue("orders")
    message_id = queue.send({"card": SECRET})
    await run_until_failed(1, Consumer("orders", handler, retry=600, wait_time=1))
    [event] = events
    assert event["tags"]["message_id"] == message_id
    assert event["extra"]["celery-job"] == {"task_name": "charge"}
    assert SECRET not in json.dumps(event)


async def crash():
    password = SECRET  # noqa: F841
    raise OSError("no disk")


async def test_each_crash_of_a_component_is_one_event(events, autojump_clock):
    with pytest.raises(ComponentError) as raised:
        await App(Job(crash, supervision=Supervision(restarts=2))).serve()
    # Sentry's excepthook does this when the error ends the program.
    sentry_sdk.capture_exception(raised.value)
    found = [(error_of(event), event["tags"]) for event in events]
    assert found == [(("OSError", "no disk"), {"component": "crash"})] * 3
    assert SECRET not in json.dumps(events)


async def test_a_failed_start_is_reported_and_flushed(sentry):
    transport = sentry()
    with pytest.raises(ComponentError):
        await App(Resource(lambda: 1 / 0, name="cache")).serve()
    [event] = transport.events
    assert (error_of(event)[0], event["tags"]) == ("StartError", {"component": "cache"})
    assert transport.flushed == [1]


async def test_a_failure_is_reported_though_the_logger_is_off(events, monkeypatch, autojump_clock):
    # `logging.config.dictConfig` does this by default.
    monkeypatch.setattr(logging.getLogger("trioruntime"), "disabled", True)
    async with Periodic(crash, every=10).running():
        await trio.sleep(15)
    assert [error_of(event) for event in events] == [("OSError", "no disk")] * 2


async def test_a_client_without_the_integration_gets_nothing(local_aws, sentry, autojump_clock):
    transport = sentry()
    sentry_sdk.get_client().integrations.clear()
    await fail_one(local_aws, quotes_raw)
    assert transport.events == transport.flushed == []


def plain_app(sleep):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            body = await receive()  # noqa: F841
            note(scope["path"][1:])
            await sleep(0.01)
            raise ValueError(scope["path"][1:])

    return app


def fastapi_app(sleep):
    app = FastAPI()

    @app.post("/{tenant}")
    async def pay(tenant: str, request: Request):
        body = await request.json()  # noqa: F841
        note(tenant)
        await sleep(0.01)
        raise ValueError(tenant)

    return app


@pytest.mark.parametrize("is_bridged", [False, True])
@pytest.mark.parametrize("make_app", [plain_app, fastapi_app])
async def test_each_failed_request_is_one_event_with_its_own_tags(sentry, make_app, is_bridged):
    logs = LoggingIntegration(level=None, event_level=logging.ERROR)
    events = sentry(logs, StarletteIntegration(), FastApiIntegration()).events
    bridge, tenants = AsyncioBridge(), [f"t{n}" for n in range(6)]
    app = make_app(asyncio.sleep if is_bridged else trio.sleep)
    server = HttpServer(app, host="127.0.0.1", port=0, bridge=bridge if is_bridged else None)

    async def post(tenant):
        reply = await client.post(f"{server.url}/{tenant}", json={"card": SECRET})
        assert reply.status_code == 500

    async with (
        App(bridge, server).running(),
        httpx.AsyncClient() as client,
        trio.open_nursery() as nursery,
    ):
        for tenant in tenants:
            nursery.start_soon(post, tenant)
    assert sorted(error_of(event)[1] for event in events) == tenants
    for event in events:
        tenant = error_of(event)[1]
        assert event["tags"]["tenant"] == tenant
        assert event["contexts"]["trioruntime"] == {"method": "POST", "path": f"/{tenant}"}
        assert [crumb for crumb in crumbs_of(event) if crumb in tenants] == [tenant]
    assert SECRET not in json.dumps(events)


def test_only_the_integration_itself_needs_the_sdk():
    code = (
        "import sys; sys.modules['sentry_sdk'] = None\n"
        "from trioruntime.telemetry import *\n"
        "print('imported'); SentryIntegration()"
    )
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ended.stdout == "imported\n"
    assert "install trioruntime with its 'sentry' extra" in ended.stderr
