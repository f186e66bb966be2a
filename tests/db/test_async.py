import pytest
import trio
from sqlalchemy import orm, select, text

from tests.db.paths import insert
from trioruntime.db import Database, TransactionConflict, TransactionError

pytestmark = pytest.mark.parametrize(
    "target", ["async asyncpg", "async psycopg", "async aiosqlite"], indirect=True
)


class Base(orm.DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    sku: orm.Mapped[str]


async def test_the_orm_follows_the_same_rules(target):
    async with Database(target.url).running() as db:
        async with db.session() as session:
            session.add_all([first := Order(id=1, sku="A"), Order(id=2, sku="B")])
        assert first.sku == "A"
        async with db.session() as session:
            (await session.get(Order, 1)).sku = "C"
            await session.delete(await session.get_one(Order, 2))
            assert [each.sku for each in await session.scalars(select(Order))] == ["C"]
        with pytest.raises(TransactionConflict):
            async with db.session() as session:
                session.add_all([Order(id=3, sku="D"), Order(id=4, sku="C")])
        with trio.CancelScope() as scope:
            async with db.session() as session:
                await session.merge(Order(id=5, sku="E"))
                await session.flush()
                scope.cancel()
        await target.assert_nothing_is_held(db)
    assert target.sql("SELECT sku FROM orders") == ["C"]


async def test_a_cancelled_statement_dooms_its_transaction_loudly(target):
    async with Database(target.url).running() as db:
        with pytest.raises(TransactionError, match="rolled back, because"):
            async with db.transaction() as tx:
                await tx.execute(text(insert(1)))
                with trio.move_on_after(0.05):
                    await tx.execute(text(target.endless))
        async with db.transaction() as tx:
            pass
        with pytest.raises(TransactionError, match="has ended"):
            await tx.scalar(text("SELECT 1"))
        await target.assert_nothing_is_held(db)
    assert target.ids() == []


async def test_tasks_that_share_a_transaction_take_turns(target):
    async with Database(target.url).running() as db, db.transaction() as tx:
        async with trio.open_nursery() as nursery:
            for number in range(10):
                nursery.start_soon(tx.execute, text(insert(number)))
        assert await tx.scalar(text("SELECT count(*) FROM orders WHERE id < :n"), {"n": 5}) == 5
