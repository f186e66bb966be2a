"""A secret that is planted in a URL or an argument reaches no log, error text or dead letter."""

import dataclasses
import functools
import http.client
import logging
import sys
import traceback
import urllib.parse

import httpx
import pytest
import trio

from tests.http.clients import client_of
from trioruntime import ComponentFailed, ConfigError, Job, Supervision
from trioruntime._core.redaction import blank_secrets
from trioruntime.cli._exit import SetupError
from trioruntime.cli._target import load
from trioruntime.db import BlockingDatabase
from trioruntime.http import HttpServer
from trioruntime.lowlevel import Validator, get_logger
from trioruntime.outbox import Inbox
from trioruntime.sqs import Consumer, DeadLetter

SECRET = "hunter2"
URL = f"https://shop:{SECRET}@crm.example/orders?token={SECRET}"
BLANKED = "https://***@crm.example/orders?***"

logger = get_logger("trioruntime")


async def call_crm(*args):
    httpx.Response(403, request=httpx.Request("GET", URL)).raise_for_status()


def all_that_a_handler_sees(caplog):
    return caplog.text + repr([vars(record) for record in caplog.records])


@pytest.mark.parametrize(
    ("text", "blanked"),
    [
        (f"for url '{URL}'.", f"for url '{BLANKED}'."),
        ("redis://:pw@cache:6379/0", "redis://***@cache:6379/0"),
        ("https://token@git.example/a", "https://***@git.example/a"),
        ("postgresql://u:p/s?s@w#d@db/shop", "postgresql://***@db/shop"),
        ("https://u:it's@h/?a=it's&b=2 failed", "https://***@h/?*** failed"),
        ("smtp://ada@example.com:p/w@mail", "smtp://***@mail"),
        (f"https://u:{'long/' * 1000}@h", "https://***@h"),
        ("https://h?key", "https://h?***"),
        ("https://h/back#access_token=abc", "https://h/back#***"),
        ("characters. '/p?q=a b&token=abc' (found", "characters. '/p?***' (found"),
        ("Redirect location: 'cb?token=abc'", "Redirect location: 'cb?***'"),
        ("""url 'https://h/?f={"a":1}&token=abc'""", "url 'https://h/?***'"),
        ("url 'https://h/?a=it's&token=abc'", "url 'https://h/?***'"),
        ("with url: /v1?key=abc (Caused by", "with url: /v1?*** (Caused by"),
        ('{"a":"http://h/?k=1","b":"http://u:p@h"}', '{"a":"http://h/?***","b":"http://***@h"}'),
    ],
)
def test_a_urls_secrets_are_blanked(text, blanked):
    assert blank_secrets(text) == blanked
    assert blank_secrets(blanked) == blanked


@pytest.mark.parametrize(
    "text",
    [
        "http://127.0.0.1:4566/000000000000/orders",
        "http://[::1]:80/users/ada@example.com",
        "http://h:8080/users/ada@example.com",
        "see https://docs.example/errors#timeout, or ask ada@example.com",
        "is it in /etc/shop? SELECT 1 WHERE a=? AND b=?",
    ],
)
def test_other_text_stays(text):
    assert blank_secrets(text) == text


@pytest.mark.parametrize(
    "parse",
    [
        lambda: http.client.HTTPConnection(f"shop:{SECRET}@127.0.0.1"),
        lambda: urllib.parse.urlsplit(f"https://shop:{SECRET}/x@127.0.0.1").port,
    ],
)
def test_a_password_that_was_taken_for_a_port_is_blanked(parse, caplog):
    with pytest.raises((ValueError, http.client.InvalidURL), match=SECRET) as raised:
        parse()
    logger.error("It failed", exc_info=raised.value)
    assert SECRET not in all_that_a_handler_sees(caplog)


@pytest.mark.parametrize("kind", ["OSError", "ConfigError"])
@pytest.mark.parametrize("line", ["fail()", "app = fail"])
def test_a_target_that_fails_to_load_is_blanked_and_escaped(tmp_path, monkeypatch, kind, line):
    text = f"{URL} \x1b[2J\nforged"
    source = f"from trioruntime import *\ndef fail():\n    raise {kind}({text!r})\n{line}"
    (tmp_path / "leaking.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    with pytest.raises(SetupError) as raised:
        load("leaking:app")
    sys.modules.pop("leaking", None)
    assert str(raised.value).endswith(f"{BLANKED} \\x1b[2J\n  | forged")
    assert SECRET not in str(raised.value)


async def test_a_handlers_url_is_blanked_in_the_log_and_the_dead_letter(
    local_aws, autojump_clock, caplog, observations
):
    async def handle(message):
        await call_crm()

    caplog.set_level("DEBUG", "trioruntime")
    queue, dead = local_aws.create_queue("orders"), local_aws.create_queue("dead")
    queue.send("the planted body")
    dead_letter = DeadLetter("dead", max_receives=1)
    consumer = Consumer("orders", handle, dead_letter=dead_letter, observers=[observations])
    async with consumer.running():
        await queue.wait_for(acked=1)
    note = dead.messages()[0].attributes["trioruntime.dead_letter"]
    [moved] = [line for line in caplog.messages if "moved message" in line]
    for text in note, moved, caplog.text:
        assert "HTTPStatusError" in text
        assert BLANKED in text
    seen = all_that_a_handler_sees(caplog) + note + str(observations)
    assert SECRET not in seen
    assert "planted body" not in seen


async def test_a_routes_url_is_blanked(caplog):
    async def api(scope, receive, send):
        if scope["type"] == "http":
            await call_crm()

    async with HttpServer(api, port=0).running() as server, client_of(server) as client:
        assert (await client.get("/")).status_code == 500
    assert "httpx.HTTPStatusError: Client error '403 Forbidden'" in caplog.text
    assert "in call_crm" in caplog.text
    assert SECRET not in all_that_a_handler_sees(caplog)


async def test_a_jobs_url_is_blanked_and_its_error_is_left_whole(autojump_clock, caplog):
    with pytest.raises(ComponentFailed) as raised:
        await Job(call_crm, supervision=Supervision(restarts=1)).serve()
    assert BLANKED in str(raised.value)
    assert SECRET not in all_that_a_handler_sees(caplog) + str(raised.value)
    assert caplog.records[0].exc_info[0] is httpx.HTTPStatusError
    assert SECRET not in "".join(traceback.format_exception(raised.value))
    assert SECRET in str(raised.value.cause.request.url)


@pytest.mark.parametrize("form", ["True", "error", "tuple"])
async def test_a_blanked_traceback_keeps_its_chain_members_and_notes(caplog, form):
    async def wrap():
        try:
            await call_crm()
        except httpx.HTTPError as error:
            wrapper = KeyError("crm")
            wrapper.add_note(f"while calling {URL}")
            raise wrapper from error

    try:
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(wrap)
        finally:
            raise SystemExit(2)
    except SystemExit as error:
        forms = {"True": True, "error": error, "tuple": (SystemExit, error, error.__traceback__)}
        logger.error("It failed", exc_info=forms[form])
        whole = "".join(traceback.format_exception(error))
    assert logging.Formatter().formatException(caplog.records[0].exc_info) == (
        whole.replace(URL, BLANKED).rstrip()
    )


def test_a_url_in_the_line_that_failed_is_blanked(caplog):
    try:
        raise OSError("https://shop:hunter2@crm.example")
    except OSError:
        logger.exception("It failed")
    assert 'raise OSError("https://***@crm.example")' in caplog.text
    assert SECRET not in all_that_a_handler_sees(caplog)


def test_a_record_without_a_secret_is_left_as_it_is(caplog):
    error = OSError("https://crm.example/orders")
    logger.error("%(name)s failed", {"name": "crm"}, exc_info=error)
    [record] = caplog.records
    assert (record.msg, record.exc_info[1]) == ("%(name)s failed", error)
    assert record.filename == "test_secrets.py"


def generator(message, password):
    yield


@dataclasses.dataclass
class Settings:
    password: str

    def generator(self, message):
        yield


@pytest.mark.parametrize(
    "handler", [functools.partial(generator, password=SECRET), Settings(SECRET).generator]
)
@pytest.mark.parametrize("taker", ["Consumer", "inbox.once"])
def test_a_refused_handler_is_named_without_its_arguments(handler, taker):
    once = Inbox(BlockingDatabase("sqlite:///unused.db")).once
    take = functools.partial(Consumer, "orders") if taker == "Consumer" else once
    with pytest.raises(ConfigError, match=r"got .*<function .*generator>") as raised:
        take(handler)
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (Settings(SECRET), "<Settings object>"),
        ({"password": SECRET}, "a dict with the keys ['password']"),
        ([1, functools.partial(generator, SECRET)], "[1, a partial of <function generator>]"),
        ((-1.5, "fast", None, dict[str, int]), "(-1.5, 'fast', None, dict[str, int])"),
    ],
)
def test_a_refusal_quotes_only_plain_values(value, shown):
    with pytest.raises(ConfigError) as raised:
        Validator("shop").refuse("option", "another", value)
    assert str(raised.value) == f"shop: option must be another, got {shown}"
