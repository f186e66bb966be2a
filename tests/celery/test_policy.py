"""Celery's tasks run under the policy that `describe` gives their consumer."""

from functools import partial

import kombu.pools
import pytest
import trio
from celery import Celery

from tests.cli.policies import check_least, run_for
from tests.process.watching import until
from trioruntime.celery import CeleryTasks
from trioruntime.sqs import Consumer


def create_celery(url, *, is_predefined):
    app = Celery("shop", set_as_current=False)
    options = {"region": "us-east-1", "is_secure": False}
    if is_predefined:
        options["predefined_queues"] = {"celery": {"url": f"{url}/000000000000/celery"}}
    app.conf.update(
        broker_url=url.replace("http://", "sqs://testing:testing@"),
        broker_transport_options=options,
        task_publish_retry=False,
    )

    @app.task(name="flaky", bind=True, shared=False)
    def flaky(task):
        if not task.request.retries:
            raise task.retry(countdown=1)

    return app


def create_consumer(app):
    return Consumer("celery", CeleryTasks(app), retry=10, wait_time=1, finish_polls=False)


@pytest.mark.slow
@pytest.mark.parametrize("is_predefined", [False, True])
async def test_a_task_that_retries_needs_its_policy_and_no_more(shop, is_predefined):
    # The producer has a role of its own, so its message is made elsewhere.
    for name in ("flaky", "unknown"):
        await trio.to_thread.run_sync(partial(shop.app.send_task, name))

    async def exercise(local, _, is_allowed):
        kombu.pools.reset()
        queue = local.create_queue("celery")
        for message in shop.queue.messages():
            queue.send(message.body)

        def is_done():
            now = queue.statistics()
            # The unknown task's message stays, and its retry changes its visibility.
            return now.acked >= 2 and now.visible + now.hidden + now.delayed == 1

        async with local.serving() as url:
            consumer = create_consumer(create_celery(url, is_predefined=is_predefined))
            await run_for(
                consumer, 0, is_allowed, lambda: until(lambda: local.denials or is_done())
            )

    unreached = create_celery("http://127.0.0.1:9", is_predefined=is_predefined)
    await check_least(lambda: create_consumer(unreached), exercise)
