import gc
import warnings
from dataclasses import dataclass
from functools import partial

import celery._state
import kombu.pools
import pytest
import trio
from celery import Celery
from celery.app.trace import reset_worker_optimizations
from pytest_trio import trio_fixture

from trioruntime.celery import CeleryTasks
from trioruntime.local import LocalAws
from trioruntime.sqs import Consumer


@dataclass
class Shop:
    """A real Celery app, whose client reaches a `LocalAws` over loopback."""

    app: Celery
    aws: LocalAws
    start: object

    def __post_init__(self):
        self.calls = []
        self.queue = self.aws.create_queue("celery", visibility_timeout=1800)
        self.record = self.recorder("record")

    def recorder(self, name, **options):
        """Register a task that adds its arguments to `calls`."""

        @self.app.task(name=name, shared=False, **options)
        def record(*args, **kwargs):
            self.calls.append((*args, kwargs) if kwargs else args)

        return record

    def task(self, **options):
        return lambda fn: self.app.task(name=fn.__name__, shared=False, **options)(fn)

    async def send(self, task, *args, **options):
        return await trio.to_thread.run_sync(partial(task.apply_async, args or None, **options))

    async def consume(self, queue="celery", **options):
        options = {"wait_time": 1, "finish_polls": False, **options}
        return await self.start(Consumer(queue, CeleryTasks(self.app), **options))

    async def until_empty(self, acked, queue=None):
        await (queue or self.queue).wait_for(acked=acked, visible=0, hidden=0, delayed=0)


@pytest.fixture(autouse=True)
def restore_celery(monkeypatch):
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE", raising=False)
    monkeypatch.setattr(celery._state, "default_app", None)
    yield
    reset_worker_optimizations(Celery(set_as_current=False))


@pytest.fixture(scope="module", autouse=True)
def drop_kombus_sockets(collect_garbage):
    yield
    # kombu never closes its boto3 clients.
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        gc.collect()


@trio_fixture
async def url(local_aws):
    async with local_aws.serving() as url:
        yield url


@trio_fixture
async def shop(local_aws, url, start):
    app = Celery("shop", set_as_current=False)
    app.conf.update(
        broker_url=url.replace("http://", "sqs://testing:testing@"),
        broker_transport_options={"region": "us-east-1", "is_secure": False},
        result_backend="cache+memory://",
    )
    yield Shop(app, local_aws, start)
    kombu.pools.reset()


@pytest.fixture
def connect():
    """`connect(signal, fn)` connects a receiver until the test ends."""
    connected = []

    def connect(signal, fn):
        signal.connect(fn, weak=False)
        connected.append((signal, fn))

    yield connect
    for signal, fn in connected:
        signal.disconnect(fn)
