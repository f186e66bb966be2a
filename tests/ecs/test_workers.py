"""`TaskProtection` under `--workers`, where several processes share the task's one flag."""

import json
import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.cli.running import TIMEOUT, running
from trioruntime.ecs._claims import Record

SERVICE = """
from trioruntime.ecs import TaskProtection, _protection
from trioruntime.sqs import BlockingPublisher, Consumer
_protection.CHECK_INTERVAL, _protection.IDLE_TIME = 0.02, 0.1

async def handle(body: str):
    say("began")
    await until_exists(f"end-{os.getpid()}")

class Telling(TaskProtection):
    async def _release(self):
        had_claim = self._claim.is_held
        await super()._release()
        if had_claim:
            say("let go")

if is_first("sent"):
    BlockingPublisher("orders").send("one")
    BlockingPublisher("orders").send("two")
consumer = Consumer("orders", handle, concurrency=1, prefetch=0, wait_time=1)
app = App(Telling(consumer), consumer, supervision=QUICK)
"""


@pytest.fixture
def agent():
    """A server whose `states` are the values that the flag was set to."""

    class Agent(BaseHTTPRequestHandler):
        def do_PUT(self):
            state = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.states.append(state["ProtectionEnabled"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"protection": state}).encode())

    with HTTPServer(("127.0.0.1", 0), Agent) as server:
        server.states = []
        thread = threading.Thread(target=server.serve_forever)
        thread.start()
        yield server
        server.shutdown()
        thread.join(TIMEOUT)


@pytest.mark.slow
@pytest.mark.parametrize("last", ["finishes", "is killed"])
def test_the_task_is_released_only_when_no_worker_needs_it(tmp_path, agent, last):
    env = {"ECS_AGENT_URI": f"http://127.0.0.1:{agent.server_port}"}
    with running(tmp_path, SERVICE, "--workers=2", "--local", "--port=0", env=env) as run:
        first, second = run.pids("began", 2)
        (tmp_path / f"end-{first}").touch()
        run.pids("let go", 1)
        assert agent.states == [True, True]
        if last == "finishes":
            (tmp_path / f"end-{second}").touch()
        else:
            os.kill(second, signal.SIGKILL)
        run.pids("let go", 2)
        assert agent.states == [True, True, False]


def test_all_workers_give_way_together_and_none_cuts_the_release_short():
    record = Record()

    def join(slot, now):
        return record.join(slot, now, max_protected=100, release_time=30)

    assert join(1, now=0)
    assert join(2, now=90)
    assert record.give_way_at == 100
    assert not record.leave(1, now=101)
    assert not join(1, now=131)
    assert record.leave(2, now=140)
    assert not join(1, now=169)
    assert join(1, now=170)
    assert record.give_way_at == 270


def test_workers_that_take_turns_do_not_restart_the_count():
    record = Record()
    for now in range(0, 100, 20):
        slot = now // 20 % 2 + 1
        assert record.join(slot, now, max_protected=100, release_time=30)
        assert record.leave(slot, now + 10)
    assert record.give_way_at == 100
