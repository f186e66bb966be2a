"""A worker whose handlers fail, and which reports to the Sentry server in SENTRY_DSN."""

import os
import threading

import django
import sentry_sdk
import trio
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.urls import path

from trioruntime import App, Job
from trioruntime.bridge import AsyncioBridge
from trioruntime.http import HttpServer
from trioruntime.process import ProcessPool
from trioruntime.sqs import Consumer
from trioruntime.telemetry import SentryIntegration

sentry_sdk.init(
    integrations=[SentryIntegration()],
    release="test",
    shutdown_timeout=float(os.environ.get("FLUSH_TIMEOUT", 2)),
)


def in_pool(order: dict):
    sentry_sdk.set_tag(order["tenant"], "yes")
    sentry_sdk.capture_message("in a worker")
    sentry_sdk.flush()
    raise ValueError(order["tenant"])


def view(request):
    body = request.body  # noqa: F841
    raise KeyError("view")


urlpatterns = [path("pay", view)]


def with_pool():
    pool = ProcessPool(workers=1)
    return App(pool, Consumer("orders", pool.wrap(in_pool), retry=600, wait_time=1))


def with_django():
    settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="test")
    django.setup()
    bridge = AsyncioBridge()
    server = HttpServer(get_asgi_application(), host="127.0.0.1", port=0, bridge=bridge)

    async def announce():
        print(server.url, flush=True)

    return App(bridge, server, Job(announce))


async def fail_at_stop(message):
    print("began", flush=True)
    while not message.stopping:
        await trio.sleep(0.01)
    raise ValueError("at the stop")


def stick(message):
    print("began", flush=True)
    threading.Event().wait()


def failing():
    return App(Consumer("orders", fail_at_stop, retry=600, wait_time=1))


def stuck():
    return App(Consumer("orders", stick, wait_time=1))
