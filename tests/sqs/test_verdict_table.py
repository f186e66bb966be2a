"""The manual's table "What happens to a message", run row by row for each kind of handler.

A row's handler is a list of steps. Most are in `verdict_steps`. In these, it waits for the row's
event, which is a timeout, a lost lease or the stop:

- "wait" goes on after the event. In a thread, it never meets the cancellation.
- "hang" ends by being cancelled, and "swallow" catches that cancellation and goes on.
- "slow commit" makes the inbox's commit wait.
"""

import asyncio
import contextlib
import sqlite3
import sys
import threading
import uuid
from dataclasses import dataclass, field

import pytest
import sqlalchemy
import trio
from trio.testing import wait_all_tasks_blocked

from tests.loops import use_loop
from tests.sqs.verdict_steps import ANY_HANDLER, WITH_MESSAGE, Script, batch_in_pool, in_pool
from trioruntime import ConfigError
from trioruntime.bridge import AsyncioBridge
from trioruntime.db import BlockingDatabase, Database
from trioruntime.local import Fault
from trioruntime.outbox import Inbox
from trioruntime.process import ProcessPool
from trioruntime.sqs import BatchConsumer, Consumer, DeadLetter, Message, Publisher

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")

DELETED, DEAD_LETTER = "deleted", "a dead letter"
# A message that comes back is known by the seconds that it takes.
RELEASED, EXPIRED, RETRIED, DEFERRED, FAILED = "at once", "in 5 s", "in 20 s", "in 40 s", "in 60 s"
DELAYS = {RELEASED: 0, EXPIRED: 5, RETRIED: 20, DEFERRED: 40, FAILED: 60}
OPTIONS = {"visibility_timeout": 5, "retry": 60, "dead_letter": DeadLetter("dead", max_receives=9)}
LAST_TRY = {"dead_letter": DeadLetter("dead", max_receives=1)}

# Each event has the options that it needs, and the seconds after which it has happened.
EVENTS = {
    None: ({}, 0),
    "timeout": ({"handler_timeout": 1}, 1),
    "middleware's timeout": ({}, 1),
    "lost lease": ({}, 5),
    "stop": ({}, 0),
    "end of the drain": ({"shutdown_timeout": 1}, 1),
}


async def absorb(given, call_next):
    with contextlib.suppress(OSError), trio.move_on_after(1):
        await call_next()


def absorb_and(step):
    async def middleware(given, call_next):
        await absorb(given, call_next)
        WITH_MESSAGE[step](None, given if isinstance(given, list) else [given])

    return middleware


async def try_twice(given, call_next):
    try:
        await call_next()
    except OSError:
        await call_next()


def around(*middleware):
    return {"middleware": middleware}


@dataclass
class Row:
    """Under an inbox, the transaction commits if the message is deleted, unless *commits* says."""

    steps: str
    fate: str
    event: str | None = None
    options: dict = field(default_factory=dict)
    logged: str = ""
    commits: bool | None = None


TABLE = [
    # The handler returned or raised, or the body did not decode.
    Row("return", DELETED),
    Row("return a value", DELETED),
    Row("raise", FAILED, logged="OSError"),
    Row("raise", DEAD_LETTER, options=LAST_TRY),
    Row("exit", FAILED, logged="SystemExit"),
    Row("not decodable", FAILED, logged="Script"),
    # It was cancelled. Only a timeout is the message's own fault.
    Row("hang", FAILED, "timeout", logged="handler_timeout"),
    Row("hang", RELEASED, "lost lease", LAST_TRY, logged="lost its lease"),
    Row("hang", RELEASED, "end of the drain", LAST_TRY),
    Row("hang", EXPIRED, "end of the drain", {"on_interrupt": "expire"}),
    Row("hang", FAILED, "end of the drain", {"on_interrupt": "fail"}),
    # It read `message.stopping`.
    Row("read stopping, return", DELETED),
    Row("wait, return", DELETED, "stop"),
    Row("wait, read stopping", RELEASED, "stop", LAST_TRY),
    Row("wait, read stopping", EXPIRED, "stop", {"on_interrupt": "expire"}),
    Row("wait, read stopping", FAILED, "stop", {"on_interrupt": "fail"}),
    Row("wait, read stopping, ack", DELETED, "stop"),
    Row("wait, read stopping, retry", RETRIED, "stop", LAST_TRY),
    Row("wait, read stopping", RELEASED, "stop", around(absorb_and("ack"))),
    # It was cancelled, and returned anyway.
    Row("swallow", FAILED, "timeout"),
    Row("swallow", RELEASED, "lost lease"),
    Row("swallow", RELEASED, "end of the drain"),
    Row("swallow, retry", RETRIED, "timeout"),
    Row("slow commit", DELETED, "timeout"),
    Row("wait, return", DELETED, "timeout", logged="longer than the handler_timeout"),
    # It left its work undone.
    Row("return a coroutine", FAILED, logged="ship() never ran"),
    Row("return a generator", FAILED, logged="returned a generator"),
    Row("return an exception", FAILED, logged="use `raise`"),
    Row("forget an await", FAILED, logged="send() was called but never awaited"),
    # Middleware absorbed its failure or its cancellation.
    Row("raise", FAILED, None, around(absorb), logged="OSError"),
    Row("hang", FAILED, "middleware's timeout", around(absorb), logged="middleware cancelled"),
    Row("ack, raise", FAILED, None, around(absorb)),
    Row("raise", DELETED, None, around(absorb_and("ack")), commits=False),
    Row("raise", RETRIED, None, around(absorb_and("retry"))),
    Row("raise once", DELETED, None, around(try_twice)),
    # It called `ack`.
    Row("ack", DELETED),
    Row("ack, raise", FAILED),
    Row("ack, return a coroutine", FAILED),
    Row("ack, hang", FAILED, "timeout"),
    Row("ack, hang", RELEASED, "end of the drain"),
    Row("ack now", DELETED),
    Row("ack now, raise", DELETED, commits=False),
    Row("ack now, hang", DELETED, "timeout", commits=False),
    # It gave another verdict.
    Row("retry", RETRIED),
    Row("retry, raise", RETRIED),
    Row("retry, hang", RETRIED, "timeout"),
    Row("retry", DEAD_LETTER, options=LAST_TRY),
    Row("defer", DEFERRED, options=LAST_TRY),
    Row("reject", DEAD_LETTER),
    Row("reject, raise", DEAD_LETTER),
    Row("reject", FAILED, options={"dead_letter": None}, logged="unknown product"),
]

PLAIN_KINDS = ["trio", "def", "asyncio", "trio-asyncio", "pool"]
# An inbox gives its transaction to a Trio or a `def` handler. The third awaits asyncio code in it.
INBOX_KINDS = ["Database", "BlockingDatabase", "Database and asyncio"]
# `inbox.once` makes a handler of one message, which a `BatchConsumer` refuses.
KINDS = [(kind, 1) for kind in PLAIN_KINDS + INBOX_KINDS] + [(kind, 2) for kind in PLAIN_KINDS]
QUICK_KINDS = [("trio", 1), ("trio", 2), ("def", 1), ("asyncio", 1), ("BlockingDatabase", 1)]


def applies(row, kind, size):
    steps = set(row.steps.split(", "))
    if kind == "trio-asyncio" and sys.version_info >= (3, 14):
        return False  # That library does not run there.
    if kind == "pool" and not steps <= {*ANY_HANDLER, "hang", "not decodable"}:
        # A worker has no `Message` and no publisher, and a cancellation kills it.
        return False
    if "slow commit" in steps:
        return kind in INBOX_KINDS
    if "wait" in steps and row.event == "timeout":
        # Only a thread can miss a cancellation, and a database's thread meets it at the commit.
        return kind == "def"
    # The coroutine of a `def` is awaited, as that of `lambda message: ship(message)` must be.
    return not ("return a coroutine" in steps and kind == "def")


def cases():
    for kind, size in KINDS:
        marks = () if (kind, size) in QUICK_KINDS else pytest.mark.slow
        for row in TABLE:
            if applies(row, kind, size):
                parts = [kind, "batch" * (size > 1), row.steps, row.event, *row.options, row.fate]
                yield pytest.param(row, kind, size, marks=marks, id="-".join(filter(None, parts)))


class Actor:
    """Takes a script's steps in each kind of handler."""

    def __init__(self):
        self.is_waiting = trio.Event()
        self.has_happened = threading.Event()
        self.delays_commit = False
        self._token = trio.lowlevel.current_trio_token()
        self._steps = {
            **ANY_HANDLER,
            **WITH_MESSAGE,
            "forget an await": lambda *_: Publisher("events").send("shipped") and None,
            "slow commit": lambda *_: setattr(self, "delays_commit", True),
        }

    def wait(self):
        self._token.run_sync_soon(self.is_waiting.set)
        assert self.has_happened.wait(60)

    def on_commit(self, connection):
        if self.delays_commit:
            self.wait()

    def in_thread(self, messages):
        result = None
        for step in messages[0].body.steps:
            if step in self._steps:
                result = self._steps[step](messages[0].body, messages)
                continue
            self.wait()
            if step != "wait":
                with contextlib.suppress(trio.Cancelled if step == "swallow" else ()):
                    trio.from_thread.check_cancelled()
        return result

    async def in_task(self, messages, *, library):
        result = None
        for step in messages[0].body.steps:
            if step in self._steps:
                result = self._steps[step](messages[0].body, messages)
            elif step == "wait":
                await (trio.to_thread.run_sync if library is trio else asyncio.to_thread)(self.wait)
            else:
                self._token.run_sync_soon(self.is_waiting.set)
                with contextlib.suppress(BaseException if step == "swallow" else ()):
                    await library.Event().wait()
        return result


def build(kind, size, actor, path):
    """Return the components that a handler of this *kind* needs, and that handler."""
    given_type = list[Message[Script]] if size > 1 else Message[Script]
    library = asyncio if "asyncio" in kind else trio
    bridge, pay = AsyncioBridge(), sqlalchemy.text("INSERT INTO payments VALUES (1)")

    def blocking(given: given_type):
        return actor.in_thread(given if size > 1 else [given])

    async def awaiting(given: given_type):
        return await actor.in_task(given if size > 1 else [given], library=library)

    def save_blocking(message: Message[Script], connection):
        connection.execute(pay)
        return blocking(message)

    async def save(message: Message[Script], tx):
        await tx.execute(pay)
        return await (awaiting if library is trio else bridge.wrap(awaiting))(message)

    if kind in ("trio", "def"):
        return [], awaiting if kind == "trio" else blocking
    if kind == "pool":
        pool = ProcessPool(1)
        return [pool], pool.wrap(batch_in_pool if size > 1 else in_pool)
    if kind in PLAIN_KINDS:
        return [bridge], bridge.wrap(awaiting)
    if kind == "BlockingDatabase":
        inbox = Inbox(db := BlockingDatabase(f"sqlite:///{path}"), create=True)
        return [db, inbox], inbox.once(save_blocking)
    inbox = Inbox(db := Database(f"sqlite+aiosqlite:///{path}", bridge=bridge), create=True)
    return [bridge, db, inbox], inbox.once(save)


@pytest.fixture
async def actor():
    actor = Actor()
    sqlalchemy.event.listen(sqlalchemy.Engine, "commit", on_commit := actor.on_commit)
    yield actor
    actor.has_happened.set()
    sqlalchemy.event.remove(sqlalchemy.Engine, "commit", on_commit)


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return connection.execute(statement).fetchone()


def fates(queue, dead, clock):
    """Return what has become of each message that was not deleted."""
    found = [DEAD_LETTER] * len(dead.messages())
    began, seen = clock.current_time(), 0
    for fate, delay in DELAYS.items():
        clock.jump(began + delay - clock.current_time())
        visible = queue.statistics().visible
        found += [fate] * (visible - seen)
        seen = visible
    assert seen == len(queue.messages())
    return found


@pytest.mark.parametrize(("row", "kind", "size"), list(cases()))
async def test_each_row_holds_for_each_kind_of_handler(
    row, kind, size, actor, local_aws, queue, mock_clock, tmp_path, monkeypatch, caplog
):
    use_loop(monkeypatch, "trio" if kind == "trio-asyncio" else "thread")
    path, dead = tmp_path / "shop.db", local_aws.create_queue("dead")
    if kind in INBOX_KINDS:
        sql(path, "CREATE TABLE payments (amount)")
    script = Script(uuid.uuid4().hex, row.steps.split(", "))
    for _ in range(size):
        queue.send("junk" if row.steps == "not decodable" else script)
    if row.event == "lost lease":
        local_aws.inject("ChangeMessageVisibilityBatch", Fault.error("AccessDenied"), times=None)
    has_ended, calls = trio.Event(), []
    # A batch that fails its last try is split, and each member then fails alone.
    is_split = size > 1 and (row.steps, row.fate) == ("raise", DEAD_LETTER)

    def observe(observation):
        if observation.stage == ("failure" if row.steps == "not decodable" else "invoke"):
            calls.append(observation)
        if len(calls) == 1 + size * is_split:
            # A row is about one try, so the message must not be received again.
            consumer.pause()
            has_ended.set()

    event_options, seconds = EVENTS[row.event]
    options = OPTIONS | event_options | row.options | {"concurrency": 1, "observers": [observe]}
    components, handler = build(kind, size, actor, path)
    if size > 1:
        consumer = BatchConsumer("orders", handler, batch_size=size, **options)
    else:
        consumer = Consumer("orders", handler, **options)

    async with contextlib.AsyncExitStack() as stack:
        for component in [*components, consumer]:
            await stack.enter_async_context(component.running())
        if row.event:
            if kind == "pool":
                await queue.wait_for(received=size)
            else:
                await actor.is_waiting.wait()
            await wait_all_tasks_blocked()
            # Only `ack(now=True)` acts while the handler runs.
            mock_clock.jump(0.1)
            await wait_all_tasks_blocked()
            assert queue.statistics().hidden == (0 if "ack now" in row.steps else size)
            if row.event in ("stop", "end of the drain"):
                consumer.request_stop()
                await wait_all_tasks_blocked()
            mock_clock.jump(seconds)
            await wait_all_tasks_blocked()
            actor.has_happened.set()
        await has_ended.wait()

    assert fates(queue, dead, mock_clock) == ([] if row.fate is DELETED else [row.fate] * size)
    assert row.logged in caplog.text
    if kind in INBOX_KINDS:
        rows = int(row.fate is DELETED if row.commits is None else row.commits)
        assert sql(path, "SELECT count(*) FROM payments") == (rows,)
        assert sql(path, "SELECT count(*) FROM trioruntime_inbox") == (rows,)


def test_a_batch_consumer_refuses_a_handler_of_an_inbox(tmp_path):
    inbox = Inbox(BlockingDatabase(f"sqlite:///{tmp_path}/shop.db"))
    with pytest.raises(ConfigError, match="a function of a list"):
        BatchConsumer("orders", inbox.once(lambda message, connection: None))
