"""Celery's tasks run under the policy that `describe` gives their consumer."""

from functools import partial

import kombu.pools
import pytest
import trio
from celery import Celery

from tests.cli.policies import grants, policy_of
from tests.process.watching import until
from trioruntime.celery import CeleryTasks
from trioruntime.local import LocalAws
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
    return Consumer("celery", CeleryTasks(app), wait_time=1, finish_polls=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_predefined", "removed"),
    [(False, None), (True, None), (False, "sqs:ListQueues"), (True, "sqs:SendMessage")],
)
async def test_a_task_that_retries_needs_the_described_policy(shop, is_predefined, removed):
    unreached = create_celery("http://127.0.0.1:9", is_predefined=is_predefined)
    policy = policy_of(create_consumer(unreached))
    allowed = [each for each in grants(policy) if each["Action"] != removed]
    assert any(each["Action"] == "sqs:ListQueues" for each in grants(policy)) is not is_predefined
    local = LocalAws(policy={**policy, "Statement": allowed})
    queue = local.create_queue("celery")
    # The producer has a role of its own, so its message is made elsewhere.
    await trio.to_thread.run_sync(partial(shop.app.send_task, "flaky"))
    queue.send(shop.queue.messages()[0].body)
    kombu.pools.reset()

    def is_done():
        now = queue.statistics()
        return now.acked >= 2 and not (now.visible or now.hidden or now.delayed)

    async with local.serving() as url:
        with local.standing_in():
            async with create_consumer(create_celery(url, is_predefined=is_predefined)).running():
                await until(lambda: local.denials or is_done())
    assert {each.action for each in local.denials} == {removed} - {None}
