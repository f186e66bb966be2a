"""A savepoint that rolls back takes its messages with it, as it does its writes."""

import itertools
import random

import pytest
from sqlalchemy import exc, orm, text

from tests.db.paths import insert, transact
from tests.outbox.test_add import on_async
from tests.outbox.writing import Order, open_writer


class TextSavepoint:
    """A savepoint written as SQL. All of them have the same name."""

    def __init__(self, connection):
        self._execute = connection.exec_driver_sql
        self._execute("savepoint Mine")

    def commit(self):
        self._execute("RELEASE mine")

    def rollback(self):
        self._execute("/* undo */ ROLLBACK TRANSACTION TO mine;")
        self.commit()


@pytest.mark.slow
@pytest.mark.parametrize("style", ["core", "orm", "text"])
async def test_messages_and_writes_agree_after_random_nested_savepoints(target, style):
    chance, numbers = random.Random(7), itertools.count(1)

    def block(handle, depth):
        for _ in range(chance.randrange(4)):
            if depth < 3 and chance.random() < 0.6:
                savepoint = TextSavepoint(handle) if style == "text" else handle.begin_nested()
                block(handle, depth + 1)
                chance.choice([savepoint.commit, savepoint.rollback])()
            else:
                number = next(numbers)
                w.add(handle, str(number), group=str(number % 3))
                # The session's write is only pending, so it has sent no SAVEPOINT by itself.
                if style == "orm":
                    handle.add(Order(id=number))
                else:
                    handle.execute(text(insert(number)))

    def write(connection):
        if style == "orm":
            with orm.Session(connection) as session, session.begin():
                block(session, 0)
        else:
            block(connection, 0)

    async with open_writer(target) as w:
        for _ in range(25):
            await transact(w.db, write)
        assert [int(body) for body in w.stored()] == target.ids()
        assert 10 < len(target.ids()) < next(numbers) - 10


async def test_a_failure_caught_outside_its_savepoint_drops_only_that_savepoints_messages(target):
    def write(connection):
        session = orm.Session(connection)
        w.add(session, "before")
        with pytest.raises(exc.IntegrityError), session.begin_nested():
            session.add(Order(id=1))
            w.add(session, "lost")
        w.add(session, "after")

    async with open_writer(target) as w:
        await transact(w.db, insert(1), write)
        assert (target.ids(), w.stored()) == ([1], ["before", "after"])


async def test_a_session_that_is_a_savepoint_takes_its_messages_when_it_closes(target):
    def write(connection):
        for body in "lost", "kept":
            with orm.Session(connection, join_transaction_mode="create_savepoint") as session:
                w.add(session, body)
                if body == "kept":
                    session.commit()

    async with open_writer(target) as w:
        await transact(w.db, write, lambda connection: connection.begin_nested(), w.adding("open"))
        assert w.stored() == ["kept", "open"]


@on_async
async def test_trio_code_adds_into_a_savepoint_that_run_sync_left_open(target):
    async with open_writer(target) as w:
        for begin in w.db.transaction, w.db.session:
            async with begin() as handle:
                savepoint = await handle.run_sync(lambda inner: inner.begin_nested())
                w.add(handle, "lost")
                await handle.run_sync(lambda _, savepoint: savepoint.rollback(), savepoint)
                w.add(handle, "kept")
        assert w.stored() == ["kept", "kept"]
