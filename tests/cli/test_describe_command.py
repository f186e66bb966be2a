"""`trioruntime describe`, and the manual's pages that quote it."""

import functools
import json
import re
import socket
import sys
import types

import pytest
from click.testing import CliRunner

from tests.test_docs import ROOT, blocks
from trioruntime import App, Component, ConfigError, Need, State
from trioruntime.cli import main
from trioruntime.db import BlockingDatabase
from trioruntime.outbox import Inbox
from trioruntime.sns import TopicPublisher
from trioruntime.sqs import Consumer, Publisher

PLACE = ["--account", "123456789012", "--region", "eu-west-1"]


@pytest.fixture
def describe(monkeypatch):
    def refuse(*args):
        raise AssertionError("describe used a socket")

    def describe(app, *options):
        monkeypatch.setitem(sys.modules, "service", types.SimpleNamespace(app=app))
        return CliRunner().invoke(main, ["describe", "service:app", *options])

    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket.socket, "bind", refuse)
    return describe


class Own(Component):
    def __init__(self, *needs, **options):
        super().__init__(**options)
        self._needs = needs

    def describe_needs(self):
        yield from self._needs


async def ship(body: str): ...


def as_json(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_members_come_in_order_with_their_needs_and_nothing_opens(describe, tmp_path):
    db = BlockingDatabase(f"sqlite:///{tmp_path}/shop.db")
    table = Need(
        "table", "stock", writes=True, actions=["dynamodb:PutItem"], resource="table/stock"
    )
    app = App(db, App(Own(table, db), name="inner"), Consumer("orders", ship), grace_period=60)
    found = as_json(describe(app, "--format", "json", *PLACE))
    assert [(each["name"], each["type"], each["uses"]) for each in found["members"]] == [
        ("db", "BlockingDatabase", []),
        ("inner/own", "Own", ["db"]),
        ("orders", "Consumer", []),
    ]
    assert found["policy"]["Statement"][0] == {
        "Effect": "Allow",
        "Action": ["dynamodb:PutItem"],
        "Resource": ["arn:aws:dynamodb:eu-west-1:123456789012:table/stock"],
    }
    assert found["stop"].pop("grace_period") == 60
    assert sum(found["stop"].values()) == pytest.approx(58.75, abs=0.02)
    assert as_json(describe(app, "--format", "iam", *PLACE)) == found["policy"]
    text = describe(app).stdout
    assert re.search(
        r"2\. inner/own.*writes table stock.*reads queue orders.*handler ship", text, re.S
    )
    assert "stops within 59 s" in text
    assert app.state is State.NEW
    assert not list(tmp_path.iterdir())


def test_each_note_goes_once_its_option_is_given(describe):
    def notes(*options):
        return as_json(describe(Consumer("orders", ship), "--format=json", *options))["notes"]

    named = re.findall(r"give (--[\w-]+)", " ".join(notes()))
    assert named == ["--region", "--account", "--redrive", "--kms-key", "--sends-to"]
    [left] = notes(*PLACE, "--redrive=orders:dead", "--kms-key=alias/shop")
    assert "BlockingPublisher" in left


def test_the_policy_is_alone_on_standard_output(describe):
    def create_app():
        print("loading")
        return App()

    result = describe(create_app, "--format=iam", "--sends-to=mail", *PLACE)
    [statement] = as_json(result)["Statement"]
    assert statement["Resource"] == ["arn:aws:sqs:eu-west-1:123456789012:mail"]
    assert "sqs:SendMessage" in statement["Action"]
    assert "loading" in result.stderr
    assert "Note: Only the members" in result.stderr


@pytest.mark.parametrize("form", ["text", "json", "mermaid", "iam"])
def test_no_secret_is_printed(describe, form):
    async def get_url():
        raise AssertionError("describe called the URL function")

    url = "postgresql://shop:hunter2@127.0.0.1/shop?sslpassword=hunter2"
    handler = functools.partial(lambda secret, message: None, "hunter2")
    own = Own(Need("cache", url, reads=True, note=f"It is at {url}."))
    app = App(BlockingDatabase(url), BlockingDatabase(get_url), own, Consumer("orders", handler))
    result = describe(app, "--format", form)
    assert result.exit_code == 0, result.output
    assert "hunter2" not in result.output


def test_names_stay_text(describe):
    name = '"] --> x; `a` *b* _c_ <i>&amp; %% direction LR #35; fa:fa-x'
    need = Need("queue", f"{name}\nclick n1\x1b", reads=True, purpose=f"|{name}")
    app = App(Own(need, name=name), Publisher("end", name="end"))
    first, *lines = describe(app, "--format=mermaid").stdout.splitlines()
    label = r'"((?:[a-zA-Z0-9 ./,-]|#\d+;)+)"'
    shapes = rf"    n\d(?:\[{label}\]|\(\[{label}\]\)| -->(?:\|{label}\|)? n\d)"
    labels = [text for line in lines for text in re.fullmatch(shapes, line).groups() if text]
    assert first == "flowchart LR"
    assert not any("direction LR" in each for each in labels)
    assert {re.sub(r"#(\d+);", lambda code: chr(int(code[1])), each) for each in labels} == {
        f"queue {need.name}",
        f"Own {name}",
        need.purpose,
        "Publisher end",
        "queue end",
    }
    assert "\\nclick n1\\x1b" in describe(app).stdout


class Lazy:
    def __getattribute__(self, name):
        raise AssertionError("describe ran the user's code")


def handlers_that_use(events):
    lazy, holder = Lazy(), types.SimpleNamespace(events=events)

    async def announce():
        await holder.events.send(lazy.value)

    async def through_a_function(body: str):
        await announce()

    async def given(publisher, body: str): ...

    class Service:
        __slots__ = ("_events",)

        def __init__(self):
            self._events = events

        async def __call__(self, body: str):
            await self.announce()

        async def handle(self, body: str):
            await self.announce()

        async def announce(self):
            await self._events.send("a")

    def stored(body: str, connection):
        events.send_sync(body)

    once = Inbox(BlockingDatabase("sqlite:///unused.db")).once(stored)
    return [through_a_function, functools.partial(given, events), Service(), Service().handle, once]


@pytest.mark.parametrize("index", range(5))
def test_the_chart_leads_from_a_queue_through_its_handler_to_a_topic(describe, index):
    events = TopicPublisher("events")
    app = App(events, Publisher("unused"), Consumer("orders", handlers_that_use(events)[index]))
    chart = describe(app, "--format=mermaid").stdout
    names = dict(re.findall(r'(n\d+)\(?\["([^"<]+)', chart))
    assert {(names[a], names[b]) for a, b in re.findall(r"(n\d+) \S+> (n\d+)", chart)} == {
        ("queue orders", "Consumer orders"),
        ("Consumer orders", "TopicPublisher events-publisher"),
        ("TopicPublisher events-publisher", "topic events"),
        ("Publisher unused-publisher", "queue unused"),
    }


def test_a_publisher_that_is_used_but_is_no_member_is_named(describe):
    app = Consumer("orders", handlers_that_use(TopicPublisher("events"))[0])
    assert "orders uses events-publisher, which is not a member" in describe(app).stdout


@pytest.mark.parametrize(
    ("option", "explanation"),
    [
        ("--account=12", "12 digits"),
        ("--region=*", "such as eu-west-1"),
        ("--redrive=order:dead", "no consumer reads a queue named 'order'"),
        ("--redrive=orders:dead.fifo", "FIFO only if"),
        ("--redrive=orders:http://a:hunter2@b/c", "not a URL"),
        ("--kms-key=order=alias/a", "no member uses"),
        ("--kms-key=*", "expected [NAME=]KEY"),
        ("--kms-key=a --kms-key=b", "a NAME of its own"),
        ("--sends-to=http://a:hunter2@b/c", "must be a queue's URL"),
    ],
)
def test_a_bad_option_is_explained(describe, option, explanation):
    result = describe(Consumer("orders", ship), *option.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert explanation in result.stderr
    assert "hunter2" not in result.stderr


def test_a_mistake_in_the_hook_or_the_timeouts_is_explained(describe):
    assert "must yield a Need or a Component, got a str" in describe(Own("orders")).stderr
    assert "do not fit" in describe(App(Own(shutdown_timeout=60), grace_period=10)).stderr
    with pytest.raises(ConfigError, match="resource must be given with actions"):
        Need("table", "stock", actions=["dynamodb:PutItem"])
    with pytest.raises(ConfigError, match="actions must be a list"):
        Need("table", "stock", actions="dynamodb:PutItem", resource="*")


@pytest.mark.parametrize(("form", "language"), [("iam", "json"), ("mermaid", "mermaid")])
def test_the_manual_shows_what_the_example_prints(describe, monkeypatch, form, language):
    monkeypatch.chdir(ROOT / "examples")
    for name in ("QUEUE", "REPORT_QUEUE", "DEAD_LETTER_QUEUE", "LOG_GROUP", "DATABASE_URL"):
        monkeypatch.delenv(name, raising=False)
    [command] = blocks("docs/permissions.md", "console")
    result = CliRunner().invoke(main, [*command.split()[2:], "--format", form])
    assert [result.stdout] == blocks("docs/permissions.md", language), result.output
