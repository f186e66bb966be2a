"""No value of a row is in the traceback of a failed transaction."""

import contextlib
import traceback
import warnings

import pytest
from sqlalchemy import exc, orm, text

from tests.db.paths import insert, transact
from tests.db.test_lost_writes import Order
from trioruntime.db import TransactionConflict, TransactionError

SECRET = "ada@example.com"
INSERT = text("INSERT INTO orders VALUES (:id, :sku)")


async def failure_of(target, *steps, kind=TransactionError):
    db = target.database(engine_options={"hide_parameters": False})
    async with db.open():
        with pytest.raises(kind) as raised:
            await transact(db, *steps)
    error = raised.value
    assert SECRET not in "".join(traceback.format_exception(error))
    assert SECRET not in repr(error.__cause__)
    return error


def add(number):
    return lambda connection: connection.execute(INSERT, {"id": number, "sku": SECRET})


async def test_a_duplicate_shows_its_constraint_and_not_its_key(target):
    error = await failure_of(target, add(1), add(2), kind=TransactionConflict)
    assert isinstance(error.__cause__, exc.IntegrityError)
    assert "sku" in str(error.__cause__)
    if target.is_postgres:
        assert error.__cause__.orig.sqlstate == "23505"


@pytest.mark.parametrize(
    "steps",
    [
        ["ALTER TABLE orders ADD CHECK (id > 0)", add(0)],
        [add(None)],
        [add(SECRET)],
        [insert(1, SECRET), "SELECT CAST(sku AS int) FROM orders"],
        [f"SELECT 1 '{SECRET}'"],
        [f"DO $$ BEGIN RAISE unique_violation USING MESSAGE = '{SECRET}'; END $$"],
    ],
    ids=["check", "null", "parameter", "cast", "syntax", "raise"],
)
async def test_no_other_failure_shows_a_value(on_postgres, steps):
    await failure_of(on_postgres, *steps)


async def test_an_error_of_the_program_does_not_show_the_value_through_its_cause(on_postgres):
    def work(connection):
        try:
            add(None)(connection)
        except exc.IntegrityError as error:
            raise KeyError from error

    await failure_of(on_postgres, work, kind=KeyError)


async def test_a_session_does_not_repeat_the_value_of_a_failed_flush(on_postgres):
    def work(connection):
        session = orm.Session(connection)
        session.add(Order(id=0, sku=SECRET))
        with contextlib.suppress(exc.IntegrityError):
            session.flush()
        session.get(Order, 1)

    await failure_of(on_postgres, "ALTER TABLE orders ADD CHECK (id > 0)", work)


async def test_no_warning_shows_a_duplicate_primary_key(target):
    def add_again(connection):
        session = orm.Session(connection)
        loaded = session.get(Order, 1)
        session.add(Order(id=loaded.id, sku="B"))
        session.flush()

    with warnings.catch_warnings(record=True) as shown:
        warnings.resetwarnings()
        await failure_of(target, add(1), add_again, kind=TransactionConflict)
    assert [each.message for each in shown if each.category is exc.SAWarning] == []
