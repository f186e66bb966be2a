"""`TaskProtection` with its real periods, on virtual time, against an agent that refuses."""

import functools
import json
import math
from types import SimpleNamespace

import httpx
import pytest
import trio

from tests.sqs.helpers import counts
from trioruntime import App
from trioruntime.ecs import TaskProtection, _protection
from trioruntime.sqs import Consumer

STOPPING = "TASK_STOPPING_OR_STOPPED"


class Agent:
    """Grants the first *grants* requests, and refuses the rest with *reason*."""

    def __init__(self, monkeypatch, *, grants, reason):
        self.grants, self.reason = grants, reason
        self.requests, self.protected_until = 0, -math.inf
        self.begun, self.ended_protected = 0, []
        client = functools.partial(httpx.AsyncClient, transport=httpx.MockTransport(self.answer))
        monkeypatch.setattr(_protection, "httpx", SimpleNamespace(AsyncClient=client))
        monkeypatch.setenv("ECS_AGENT_URI", "http://127.0.0.1:9")

    def answer(self, request):
        state = json.loads(request.content)
        enabled = state["ProtectionEnabled"]
        self.requests += 1
        if self.requests > self.grants and (enabled or self.reason == STOPPING):
            return httpx.Response(200, json={"failure": {"Reason": self.reason}})
        minutes = state.get("ExpiresInMinutes", 0)
        assert not enabled or 1 <= minutes <= 2880
        self.protected_until = trio.current_time() + minutes * 60
        return httpx.Response(200, json={"protection": {"ProtectionEnabled": enabled}})

    async def handle(self, seconds: int):
        self.begun += 1
        await trio.sleep(seconds)
        self.ended_protected.append(trio.current_time() < self.protected_until)


@pytest.mark.parametrize("reason", ["DEPLOYMENT_BLOCKED", "THROTTLED"])
@pytest.mark.parametrize("max_protected", [60, 3600, 7 * 86400])
async def test_a_long_handler_stays_protected_although_every_renewal_is_refused(
    local_aws, autojump_clock, monkeypatch, reason, max_protected
):
    agent = Agent(monkeypatch, grants=1, reason=reason)
    monkeypatch.setattr(_protection, "CHECK_INTERVAL", 30)
    queue = local_aws.create_queue("videos", visibility_timeout=3600)
    queue.send(1800)
    consumer = Consumer("videos", agent.handle, concurrency=1)
    async with App(TaskProtection(consumer, max_protected=max_protected), consumer).running():
        await queue.wait_for(acked=1)
    assert agent.ended_protected == [True]


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize(
    ("grants", "seconds"),
    [(0, None), (1, 150), (1, 1)],
    ids=["the first request", "a renewal", "a release"],
)
async def test_a_task_that_is_stopping_takes_no_more_work_and_asks_no_more(
    local_aws, autojump_clock, monkeypatch, grants, seconds, order
):
    agent = Agent(monkeypatch, grants=grants, reason=STOPPING)
    queue = local_aws.create_queue("videos")
    consumer = Consumer("videos", agent.handle)
    async with App(*order([TaskProtection(consumer), consumer])).running():
        if seconds:
            queue.send(seconds)
            await trio.sleep(125)
        for _ in range(8):
            queue.send(1)
            await trio.sleep(8)
    assert (agent.begun, agent.requests) == (grants, grants + 1)
    assert counts(queue) == (8, 0, grants)
