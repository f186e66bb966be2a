"""`TaskProtection`, against an agent on loopback. Its periods are shortened, as time is real."""

import json
from unittest.mock import ANY

import pytest
import trio

from tests.sqs.helpers import Handler, counts, fill
from trioruntime import App, ConfigError, Status
from trioruntime.ecs import TaskProtection, _agent, _protection
from trioruntime.http import HttpServer
from trioruntime.http._asgi import reply
from trioruntime.lowlevel import Notifier
from trioruntime.sqs import Consumer

PROTECT = {"ProtectionEnabled": True, "ExpiresInMinutes": ANY}
RELEASE = {"ProtectionEnabled": False}


def refusal(reason):
    return 200, {"failure": {"Arn": "arn", "Detail": None, "Reason": reason}}


class Agent:
    """Records the calls, and the handlers of `handle`, in one log."""

    def __init__(self):
        self.log, self.answer, self.protected = [], None, False
        self.refuses_releases = False
        self.may_end = trio.Event()
        self._changed = Notifier()

    def note(self, what):
        self.log.append(what)
        self._changed.notify()

    async def until(self, holds):
        with trio.fail_after(30):
            await self._changed.wait_until(holds)

    async def handle(self, body: str):
        self.note(f"began {'protected' if self.protected else 'unprotected'}")
        await self.may_end.wait()
        await trio.sleep(float(body))
        self.note(f"ended {'protected' if self.protected else 'unprotected'}")

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        assert (scope["method"], scope["path"]) == ("PUT", "/api/task/task-protection/v1/state")
        body, event = b"", {"more_body": True}
        while event["more_body"]:
            body += (event := await receive())["body"]
        state = json.loads(body)
        self.note(state)
        if self.answer == "hang":
            await trio.sleep_forever()
        if self.answer and state["ProtectionEnabled"] != self.refuses_releases:
            await reply(send, *self.answer)
        else:
            self.protected = state["ProtectionEnabled"]
            protection = {
                "ProtectionEnabled": self.protected,
                "TaskArn": "arn",
                "ExpirationDate": None,
            }
            await reply(send, 200, {"protection": protection})


@pytest.fixture
async def agent(monkeypatch, start):
    agent = Agent()
    server = await start(HttpServer(agent, port=0, cancel_on_disconnect=True))
    monkeypatch.setenv("ECS_AGENT_URI", f"{server.url}/api/task")
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:9")
    for name, seconds in {"CHECK_INTERVAL": 0.01, "IDLE_TIME": 0.1, "RELEASE_TIME": 0.1}.items():
        monkeypatch.setattr(_protection, name, seconds)
    return agent


@pytest.fixture
def queue(local_aws):
    return local_aws.create_queue("orders")


def worker(agent, **options):
    consumer = Consumer("orders", agent.handle, concurrency=2, wait_time=1, finish_polls=False)
    return App(consumer, TaskProtection(consumer, **options))


async def test_work_is_protected_by_one_call_and_an_idle_task_is_released(queue, agent):
    agent.may_end.set()
    async with worker(agent).running():
        assert agent.log == []
        fill(queue, *["0"] * 20)
        await queue.wait_for(acked=20)
        await agent.until(lambda: agent.log[-1] == RELEASE)
    assert agent.log.count("began protected") == agent.log.count("ended protected") == 20
    assert agent.log[0] == PROTECT
    assert agent.log.count(PROTECT) == agent.log.count(RELEASE) < 5


async def test_protection_is_renewed_and_the_close_releases_it(queue, agent, monkeypatch):
    monkeypatch.setattr(_protection, "RENEW_INTERVAL", 0.02)
    fill(queue, "0")
    async with worker(agent).running():
        await agent.until(lambda: agent.log.count(PROTECT) >= 3)
        assert RELEASE not in agent.log
        agent.may_end.set()
    assert "ended protected" in agent.log
    assert agent.log[-1] == RELEASE


async def test_a_task_that_is_always_busy_finishes_its_work_and_gives_way(queue, agent):
    agent.may_end.set()
    fill(queue, *["0.01"] * 5000)
    async with worker(agent, max_protected=0.1).running():
        await agent.until(lambda: agent.log.count(RELEASE) == 2)
    first_release = agent.log.index(RELEASE)
    assert agent.log[first_release + 1 :][:2] == [PROTECT, "began protected"]
    assert not {"began unprotected", "ended unprotected"} & set(map(str, agent.log))
    assert queue.statistics().visible > 0


async def test_a_blocked_deployment_stops_the_polling_until_ecs_agrees(queue, agent, caplog):
    agent.answer = refusal("DEPLOYMENT_BLOCKED")
    agent.may_end.set()
    fill(queue, "0")
    async with worker(agent).running():
        await agent.until(lambda: agent.log.count(PROTECT) >= 3)
        assert counts(queue) == (0, 1, 0)
        assert "began unprotected" not in agent.log
        agent.answer = None
        await queue.wait_for(acked=1)
    assert queue.statistics().received == 1
    assert "ended protected" in agent.log
    assert "answered 'DEPLOYMENT_BLOCKED' with status 200" in caplog.text


@pytest.mark.parametrize(
    ("answer", "says"),
    [
        (refusal("TASK_NOT_VALID"), "'TASK_NOT_VALID' with status 200"),
        ((400, {"error": {"Code": "AccessDeniedException"}}), "allow ecs:UpdateTaskProtection"),
        ((200, {"protection": {"ProtectionEnabled": False}}), "'something else'"),
        ((502, "not an object"), "status 502"),
        ("hang", "did not answer"),
    ],
)
async def test_after_any_other_failure_the_work_goes_on_and_protection_is_tried_again(
    queue, agent, caplog, monkeypatch, answer, says
):
    monkeypatch.setattr(_protection, "RETRY_INTERVAL", 0.02)
    monkeypatch.setattr(_agent, "CALL_TIMEOUT", 0.5 if answer == "hang" else 30)
    agent.answer = answer
    fill(queue, "0")
    async with worker(agent).running() as app:
        await agent.until(lambda: "began unprotected" in agent.log)
        health = await app.health()
        assert (health.status, health.components["task-protection"].status) == (
            Status.UP,
            Status.DOWN,
        )
        agent.answer = None
        await agent.until(lambda: agent.protected)
        agent.may_end.set()
    assert says in caplog.text


async def test_a_failed_release_is_repeated(queue, agent, monkeypatch):
    monkeypatch.setattr(_protection, "RETRY_INTERVAL", 0.02)
    agent.answer, agent.refuses_releases = refusal("THROTTLED"), True
    agent.may_end.set()
    fill(queue, "0")
    async with worker(agent).running():
        await agent.until(lambda: agent.log.count(RELEASE) >= 2)
        agent.answer = None
        await agent.until(lambda: not agent.protected)
        assert agent.log.count(PROTECT) == 1


async def test_a_handler_that_hangs_does_not_keep_the_task_for_good(queue, agent, monkeypatch):
    monkeypatch.setattr(_protection, "MIN_FINISH_TIME", 0.05)
    fill(queue, "0")
    async with worker(agent, max_protected=0.05).running():
        await agent.until(lambda: RELEASE in agent.log)
        fill(queue, "0")
        await agent.until(lambda: agent.log.count("began protected") == 2)
        assert "ended protected" not in agent.log
        agent.may_end.set()


async def test_giving_way_does_not_undo_the_users_pause(queue, agent):
    fill(queue, "0")
    app = worker(agent, max_protected=0.01)
    async with app.running():
        await agent.until(lambda: "began protected" in agent.log)
        app.components[0].pause()
        agent.may_end.set()
        await agent.until(lambda: agent.log.count(RELEASE) == 2)
        assert app.components[0].statistics().paused


async def test_without_an_agent_it_does_nothing(queue, monkeypatch, autojump_clock):
    monkeypatch.delenv("ECS_AGENT_URI", raising=False)
    consumer = Consumer("orders", Handler())
    fill(queue, "a")
    async with App(TaskProtection(consumer), consumer).running():
        await queue.wait_for(acked=1)
    assert counts(queue) == (0, 0, 1)


@pytest.mark.parametrize("arguments", [(), ("orders",)])
def test_it_needs_consumers(arguments):
    with pytest.raises(ConfigError, match="consumer"):
        TaskProtection(*arguments)
