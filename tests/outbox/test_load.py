"""The relay keeps up with busy handlers, and a commit costs only the publishers that it uses."""

import pytest
import trio
from sqlalchemy import event

from tests.db.paths import transact
from tests.outbox.relaying import bodies, running_replica
from trioruntime import App
from trioruntime.outbox import Outbox, _relay
from trioruntime.sqs import Publisher
from trioruntime.testing import Observations


@pytest.mark.slow
async def test_the_relay_keeps_up_with_500_handlers_that_compete_for_the_pool(
    on_postgres, local_aws
):
    async def handle():
        await transact(r.db, "SELECT pg_sleep(0.02)", lambda c: r.outbox.add(c, r.queue, "a"))
        relayed_at_each_commit.append(r.observed.total("forward"))

    relayed_at_each_commit = []
    db = on_postgres.database(engine_options={"pool_timeout": 120})
    async with running_replica(on_postgres, local_aws, db=db, poll_interval=1) as r:
        async with trio.open_nursery() as nursery:
            for _ in range(500):
                nursery.start_soon(handle)
        await r.until_sent(500)
    assert relayed_at_each_commit[399] >= 300
    assert len(bodies(r.shipments)) == 500


async def test_publishers_that_got_no_message_cost_a_commit_nothing(target, local_aws, monkeypatch):
    async def statements_of_one_commit(count):
        def observe(observation):
            observed(observation)
            if observation.stage == "poll":
                polled.set()
            if observation.stage == "poll" and observed.total("forward"):
                settled.set()

        observed, polled, settled, statements = Observations(), trio.Event(), trio.Event(), []
        db, publishers = target.database(), [Publisher(f"q{n}") for n in range(count)]
        outbox = Outbox(db, *publishers, create=True, poll_interval=600, observers=[observe])
        async with App(db, publishers[0], outbox).running():
            await polled.wait()
            event.listen(db._engine, "before_cursor_execute", lambda *_: statements.append(1))
            await transact(db, lambda c: outbox.add(c, publishers[0], "a"))
            await settled.wait()
            return len(statements)

    monkeypatch.setattr(_relay, "OTHER_KIND_INTERVAL", 600)
    local_aws.create_queue("q0")
    assert await statements_of_one_commit(50) == await statements_of_one_commit(1)
