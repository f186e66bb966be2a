"""The tables go through Alembic's autogenerate, as they do in a user's project."""

import re

from alembic import command
from alembic.config import Config
from sqlalchemy import MetaData, create_engine, inspect

from trioruntime import App
from trioruntime.db import BlockingDatabase
from trioruntime.outbox import Inbox, Outbox
from trioruntime.sqs import Publisher

ENV = """
from alembic import context

given = context.config.attributes
with given["engine"].connect() as connection:
    context.configure(connection, target_metadata=given["metadata"], compare_server_default=True)
    with context.begin_transaction():
        context.run_migrations()
"""


async def test_a_generated_migration_makes_tables_that_work(
    empty_url, tmp_path, local_aws, request
):
    metadata, db, publisher = MetaData(), BlockingDatabase(empty_url), Publisher("events.fifo")
    outbox, inbox = Outbox(db, publisher, metadata=metadata), Inbox(db, metadata=metadata)
    engine = create_engine(empty_url)
    request.addfinalizer(engine.dispose)
    config = Config(tmp_path / "alembic.ini", attributes={"engine": engine, "metadata": metadata})
    config.set_main_option("script_location", str(tmp_path / "migrations"))
    config.set_main_option("path_separator", "os")
    command.init(config, str(tmp_path / "migrations"))
    (tmp_path / "migrations/env.py").write_text(ENV)

    command.revision(config, "add the tables", autogenerate=True)
    [migration] = tmp_path.glob("migrations/versions/*.py")
    assert not re.search(r"\btrioruntime\b", migration.read_text())
    command.upgrade(config, "head")
    tables = {
        "alembic_version",
        "trioruntime_inbox",
        "trioruntime_outbox",
        "trioruntime_outbox_schedules",
    }
    assert set(inspect(engine).get_table_names()) == tables
    command.check(config)  # This raises if a second autogenerate would write anything.

    def write(connection):
        return outbox.add(connection, publisher, "hello", group="a")

    queue = local_aws.create_queue("events.fifo")
    async with App(db, publisher, outbox, inbox).running():
        event_id = await db.run(write)
        await queue.wait_for(sent=1)
    assert queue.messages()[0].attributes["trioruntime.event_id"] == event_id

    command.downgrade(config, "base")
    assert inspect(engine).get_table_names() == ["alembic_version"]
