"""Writes the dumps of a new version of the tables: `python -m tests.limits.write_dumps`.

A dump that exists is never written again.
"""

import tempfile
from pathlib import Path

import trio
from sqlalchemy import MetaData, NullPool, create_engine
from sqlalchemy.schema import CreateIndex, CreateTable

from tests.limits.helpers import Jobs, command, per_letter, until
from tests.postgres_server import running_postgres
from trioruntime import App
from trioruntime.db import BlockingDatabase
from trioruntime.limits import Rate
from trioruntime.limits._tables import VERSION, define_tables
from trioruntime.local import LocalAws
from trioruntime.sqs import Consumer


def dump(url):
    engine, statements = create_engine(url, poolclass=NullPool), []
    with engine.connect() as connection:
        for table in define_tables(MetaData()):
            statements += [CreateTable(table), *map(CreateIndex, sorted(table.indexes, key=str))]
            statements += [
                table.insert().values(**r._asdict()) for r in connection.execute(table.select())
            ]
    texts = (str(e.compile(engine, compile_kwargs={"literal_binds": True})) for e in statements)
    return "".join(f"{text.strip()};\n" for text in texts)


async def write(url, path):
    local, db = LocalAws(), BlockingDatabase(url)
    queue = local.create_queue("orders")
    queue.send("a!")
    queue.send("a Grüße", attributes={"raw": b"\0\xff"})
    queue.send("a2")
    with local.standing_in():
        limits = [per_letter(db), Rate(5, db=db, name="crm")]
        consumer = Consumer("orders", Jobs(), limits=limits, shutdown_timeout=0, finish_polls=False)
        async with App(db, consumer).running():
            await until(lambda: consumer.statistics().parked_messages == 2)
            for arguments in (["set", "crm", "50"], ["pause", "crm"]):
                await trio.to_thread.run_sync(command, url, *arguments)
            with path.open("x", encoding="utf-8") as file:
                file.write(dump(url))


if __name__ == "__main__":
    dumps = Path(__file__).parent / "dumps"
    with tempfile.TemporaryDirectory() as directory, running_postgres() as postgres:
        trio.run(write, f"sqlite:///{directory}/db", dumps / f"{VERSION}-sqlite.sql")
        trio.run(write, postgres.url(), dumps / f"{VERSION}-postgresql.sql")
