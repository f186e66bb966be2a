import json
import signal
import socket
import subprocess
import sysconfig
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import boto3
import pytest

COMMAND = Path(sysconfig.get_path("scripts"), "trioruntime")
PRELUDE = """\
import contextlib, logging, threading, trio
from trioruntime import *
"""
OPENER = """
class Part(Component):
    @contextlib.asynccontextmanager
    async def open(self):
        {}
        yield
        {}
app = App(Part(), Job(trio.sleep, 0, stop_app=True))
"""
STOP_SIGNALS = pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])


@pytest.fixture
def start(tmp_path):
    @contextmanager
    def started(source, *args):
        (tmp_path / "service.py").write_text(PRELUDE + source)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen([COMMAND, *args], cwd=tmp_path, text=True, **pipes) as process:
            deadline = threading.Timer(60, process.kill)
            deadline.start()
            try:
                yield process
            finally:
                deadline.cancel()
                process.kill()

    return started


@pytest.fixture
def finish(start):
    def finished(source, *args):
        with start(source, *args) as process:
            out, err = process.communicate()
        return process.returncode, out, err

    return finished


@STOP_SIGNALS
def test_a_signal_drains_the_component_that_a_factory_made(start, number):
    source = """
class Worker(Component):
    async def work(self, stopping):
        print("ready", flush=True)
        await stopping.wait()
        print("drained")
def make():
    return Worker()
"""
    with start(source, "run", "service:make") as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(number)
        out, err = process.communicate()
    assert (process.returncode, out) == (0, "drained\n")
    assert f"Received {number.name}" in err


@pytest.mark.parametrize(
    ("source", "target", "words"),
    [
        ("", "service", "MODULE:APP"),
        ("", "absent.module:app", "no module 'absent.module'"),
        ("", "service.py:app", "leave out the .py"),
        ("", "service:app", "no attribute 'app'"),
        ("app = 1", "service:app", "of type int"),
        ("def app(): pass", "service:app", "returned NoneType"),
        ("async def app(): pass", "service:app", "is async"),
        ("def app(scope): pass", "service:app", "without arguments"),
        ("app = App(start_timeout=-1)", "service:app", "start_timeout"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(finish, source, target, words):
    status, _, err = finish(source, "run", target)
    [line] = err.splitlines()
    assert status == 2
    assert words in line


def test_an_error_in_the_module_shows_only_its_frames(finish):
    status, _, err = finish("import absent_dependency", "run", "service:app")
    [frame] = [line for line in err.splitlines() if line.startswith("  |   File")]
    assert status == 2
    assert 'service.py", line 3' in frame
    assert "No module named 'absent_dependency'" in err


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (OPENER.format("raise ConfigError('oops')", ""), 2),
        (OPENER.format("raise OSError('oops')", ""), 3),
        (
            "async def job(): raise OSError('oops')\n"
            "app = App(Job(job), supervision=Supervision(restarts=0))",
            4,
        ),
        (OPENER.format("", "raise OSError('oops')"), 6),
    ],
    ids=["setting", "start", "work", "close"],
)
def test_the_status_tells_what_failed(finish, source, expected):
    status, _, err = finish(source, "run", "service:app")
    assert status == expected
    assert "oops" in err


def test_stuck_code_ends_the_process_with_its_stacks(finish):
    source = """
def frozen():
    threading.Event().wait()
async def stubborn():
    print("buffered")
    threading.Thread(target=frozen).start()
    with trio.CancelScope(shield=True):
        app.request_stop()
        await trio.sleep_forever()
app = App(Job(stubborn), close_timeout=0.1)
"""
    status, out, err = finish(source, "run", "service:app")
    stacks = err.partition("The shutdown is stuck")[2]
    assert (status, out) == (5, "buffered\n")
    assert "in stubborn" in stacks
    assert "in frozen" in stacks


def test_the_modules_own_logging_is_kept(finish):
    source = "logging.basicConfig(format='mine %(message)s')\n" + OPENER.format("", "")
    status, _, err = finish(source, "run", "service:app")
    assert status == 0
    assert {line.split()[0] for line in err.splitlines()} == {"mine"}


@pytest.mark.slow
def test_local_serves_boto3_from_import_to_close_and_json_logs_name_the_message(finish):
    source = """
import boto3
from trioruntime.sqs import Consumer
sqs = boto3.client("sqs")
url = sqs.get_queue_url(QueueName="orders")["QueueUrl"]
print(sqs.send_message(QueueUrl=url, MessageBody="1")["MessageId"])
async def handle(message):
    logging.getLogger("shop").warning("two\\nlines")
    app.request_stop()
class Last(Component):
    @contextlib.asynccontextmanager
    async def open(self):
        yield
        sqs.send_message(QueueUrl=url, MessageBody="2")
app = App(Last(), Consumer("orders", handle, name="orders", wait_time=1))
"""
    options = ["--local", "--port=0", "--log-format=json", "--log-level=WARNING"]
    status, out, err = finish(source, "run", "service:app", *options)
    assert status == 0, err
    endpoint, message_id = out.splitlines()
    [entry] = map(json.loads, err.splitlines())
    assert "http://127.0.0.1:" in endpoint
    assert entry["message"] == "two\nlines"
    assert (entry["component"], entry["message_id"]) == ("orders", message_id)


def test_a_missing_queue_is_one_line_and_status_3(finish):
    source = """
from trioruntime.local import LocalAws
from trioruntime.sqs import Publisher
without_queues = LocalAws().standing_in()
without_queues.__enter__()
app = App(Publisher("absent"))
"""
    status, _, err = finish(source, "run", "service:app", "--log-level=warning")
    [line] = err.splitlines()
    assert status == 3
    assert "absent" in line


@pytest.mark.slow
@STOP_SIGNALS
def test_local_serves_boto3_until_a_signal(start, number):
    with start("", "local", "--port=0", "--queue=a", "--queue=b.fifo") as process:
        _, *exports = (process.stdout.readline() for _ in range(6))
        env = dict(line.removeprefix("export ").strip().split("=") for line in exports)
        session = boto3.Session(
            env["AWS_ACCESS_KEY_ID"], env["AWS_SECRET_ACCESS_KEY"], region_name=env["AWS_REGION"]
        )
        with closing(session.client("sqs", endpoint_url=env["AWS_ENDPOINT_URL"])) as sqs:
            url = sqs.get_queue_url(QueueName="c")["QueueUrl"]
            sqs.send_message(QueueUrl=url, MessageBody="hello")
            assert sqs.receive_message(QueueUrl=url)["Messages"][0]["Body"] == "hello"
            names = {each.rpartition("/")[2] for each in sqs.list_queues()["QueueUrls"]}
            assert names == {"a", "b.fifo", "c"}
            process.send_signal(number)
            assert process.communicate() == ("", "")
    assert process.returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("args", [["local"], ["run", "service:app", "--local"]])
def test_a_busy_port_is_one_line(finish, args):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, _, err = finish("", *args, f"--port={port}")
    [line] = err.splitlines()
    assert status == 2
    assert f"cannot listen on port {port}" in line
