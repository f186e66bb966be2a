"""Where keys come from, and how they are renewed."""

import json
import shlex
import sys
import threading
import traceback
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs

import boto3
import botocore.session
import pytest
import trio
import trio.testing
from botocore.credentials import (
    CredentialProvider,
    CredentialResolver,
    DeferredRefreshableCredentials,
)

from tests.aws.servers import failure_of, refusal, reply
from trioruntime.aws import AwsClient
from trioruntime.aws._signing import AccessKeys

EXPIRED = refusal("ExpiredToken", 403)


def in_minutes(minutes):
    return (datetime.now(UTC) + timedelta(minutes=minutes)).isoformat()


def keys_used(server):
    return [request.access_key for request in server.requests]


@pytest.fixture(autouse=True)
def config(monkeypatch, tmp_path):
    """Take away every source of keys, and return the path of an empty config file."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    for variable in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG":
        monkeypatch.setenv(variable, str(tmp_path / variable))
    return tmp_path / "AWS_CONFIG_FILE"


@pytest.fixture
def keys_in_environment(config, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "ENV")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "private-key")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "private-token")


async def test_missing_credentials_say_what_to_set(server, aws):
    error = await failure_of(aws)
    assert (error.code, error.retryable, server.requests) == ("NoCredentials", False, [])
    assert "AWS_PROFILE" in str(error) and "AWS_ACCESS_KEY_ID" in str(error)


async def test_half_a_key_pair_names_the_other_half(server, aws, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "ENV")
    assert "AWS_SECRET_ACCESS_KEY" in str(await failure_of(aws))


async def test_keys_come_from_the_environment(keys_in_environment, server, aws):
    await aws.call("sqs", "ListQueues")
    assert keys_used(server) == ["ENV"]
    assert server.requests[0].headers["x-amz-security-token"] == "private-token"


async def test_keys_with_a_newline_are_never_sent(keys_in_environment, server, aws, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "private-token\n")
    error = await failure_of(aws)
    assert (error.code, server.requests) == ("CredentialsError", [])
    assert "newline" in str(error) and "private" not in str(error)


@pytest.mark.parametrize("code", ["InvalidSignatureException", "AccessDenied"])
async def test_an_echoed_token_stays_out_of_the_error(keys_in_environment, server, aws, code):
    server.will(
        refusal(code, 403, "The string should have been x-amz-security-token:private-token")
    )
    error = await failure_of(aws)
    assert "private" not in "".join(traceback.format_exception(error))


async def test_no_repr_in_a_traceback_shows_a_key(keys_in_environment, server, aws):
    server.will(refusal("AccessDenied", 403))
    error = await failure_of(aws)
    report = traceback.TracebackException.from_exception(error, capture_locals=True)
    shown = "".join(report.format()) + repr(error)
    assert "failure = AwsError(" in shown and "private" not in shown
    assert "private" not in repr(AccessKeys("ENV", "private-key", "private-token"))


async def test_a_profile_is_read_again_after_its_keys_expire(server, once, monkeypatch, tmp_path):
    def write(key):
        text = f"[work]\naws_access_key_id = {key}\naws_secret_access_key = secret\n"
        (tmp_path / "AWS_SHARED_CREDENTIALS_FILE").write_text(text)

    monkeypatch.setenv("AWS_PROFILE", "work")
    server.will(reply(), EXPIRED, reply())
    write("OLD")
    await once.call("sqs", "ListQueues")
    write("NEW")
    assert (await failure_of(once)).retryable
    await once.call("sqs", "ListQueues")
    assert keys_used(server) == ["OLD", "OLD", "NEW"]


async def test_a_sessions_own_keys_are_never_swapped_for_others(keys_in_environment, server):
    server.will(EXPIRED, reply())
    async with AwsClient(session=boto3.Session("GIVEN", "secret")) as aws:
        await aws.call("sqs", "ListQueues")
    assert keys_used(server) == ["GIVEN", "GIVEN"]


def use_process(config, program):
    script = config.with_name("provider.py")
    script.write_text(program)
    command = shlex.join([sys.executable, str(script)])
    config.write_text(f"[default]\ncredential_process = {command}\n")


async def test_keys_come_from_a_credential_process(config, server, aws):
    output = json.dumps({"Version": 1, "AccessKeyId": "PROCESS", "SecretAccessKey": "secret"})
    use_process(config, f"print({output!r})")
    await aws.call("sqs", "ListQueues")
    assert keys_used(server) == ["PROCESS"]


@pytest.mark.parametrize("program", ["raise SystemExit('private')", "print('private')"])
async def test_a_failed_process_is_not_quoted(config, server, once, program):
    use_process(config, program)
    error = await failure_of(once)
    assert (error.code, error.retryable) == ("CredentialsError", True)
    assert "private" not in "".join(traceback.format_exception(error))


async def test_a_containers_keys_are_replaced_when_they_expire(server, serve, aws, monkeypatch):
    def issue(key):
        secrets = {"SecretAccessKey": "secret", "Token": "token"}
        return reply({"AccessKeyId": key, "Expiration": in_minutes(360), **secrets})

    agent = await serve()
    agent.will(issue("OLD"), issue("NEW"))
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", agent.url)
    server.will(EXPIRED, reply())
    await aws.call("sqs", "ListQueues")
    assert keys_used(server) == ["OLD", "NEW"]


def assumed(action, key):
    credentials = (
        f"<AccessKeyId>{key}</AccessKeyId><SecretAccessKey>secret</SecretAccessKey>"
        f"<SessionToken>token</SessionToken><Expiration>{in_minutes(60)}</Expiration>"
    )
    result = f"<{action}Result><Credentials>{credentials}</Credentials></{action}Result>"
    return reply(f"<{action}Response>{result}</{action}Response>".encode())


@pytest.fixture
async def sts(serve, monkeypatch):
    sts = await serve()
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", sts.url)
    return sts


@pytest.fixture
def role(config):
    config.write_text(
        "[default]\nrole_arn = arn:aws:iam::123456789012:role/worker\nsource_profile = base\n"
        "[profile base]\naws_access_key_id = BASE\naws_secret_access_key = secret\n"
    )


async def test_a_role_is_assumed_again_when_its_keys_expire(role, sts, server, aws):
    sts.will(assumed("AssumeRole", "OLD"), assumed("AssumeRole", "NEW"))
    server.will(EXPIRED, reply())
    await aws.call("sqs", "ListQueues")
    assert (keys_used(sts), keys_used(server)) == (["BASE", "BASE"], ["OLD", "NEW"])


async def test_a_role_that_may_not_be_assumed_is_explained(role, sts, server, aws):
    sts.will(reply(b"<ErrorResponse><Error><Code>AccessDenied</Code></Error></ErrorResponse>", 403))
    error = await failure_of(aws)
    assert (error.code, error.retryable) == ("CredentialsError", False)
    assert "AssumeRole gave AccessDenied" in str(error)


async def test_keys_come_from_a_web_identity(sts, server, aws, monkeypatch, tmp_path):
    (tmp_path / "token").write_text("identity")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/worker")
    sts.will(assumed("AssumeRoleWithWebIdentity", "WEB"))
    await aws.call("sqs", "ListQueues")
    assert parse_qs(sts.requests[0].body)[b"WebIdentityToken"] == [b"identity"]
    assert keys_used(server) == ["WEB"]


class Rotating(CredentialProvider):
    """Issues KEY1, KEY2... that last *minutes*. After the first, it waits to be let `proceed`."""

    METHOD = "rotating"

    def __init__(self, minutes):
        self.issued = 0
        self.proceed = threading.Event()
        self.session = botocore.session.Session()
        self.session.register_component("credential_provider", CredentialResolver([self]))
        self._minutes = minutes

    def load(self):
        return DeferredRefreshableCredentials(self._issue, self.METHOD)

    def _issue(self):
        self.issued += 1
        if self.issued > 1:
            self.proceed.wait(60)
        expiry = in_minutes(self._minutes if self.issued == 1 else 600)
        secrets = {"secret_key": "secret", "token": "token"}
        return {"access_key": f"KEY{self.issued}", "expiry_time": expiry, **secrets}


async def test_calls_go_on_with_good_keys_while_a_slow_provider_renews_them(mock_clock, server):
    provider = Rotating(minutes=12)
    async with AwsClient(session=provider.session) as aws:
        for _ in range(3):
            await aws.call("sqs", "ListQueues")
            mock_clock.jump(15)
        assert keys_used(server) == ["KEY1"] * 3
        provider.proceed.set()
        while keys_used(server)[-1] == "KEY1":
            await aws.call("sqs", "ListQueues")
    assert (keys_used(server)[-1], provider.issued) == ("KEY2", 2)


async def test_calls_wait_for_one_renewal_of_keys_that_have_run_out(mock_clock, server):
    async def time_out():
        assert (await failure_of(aws)).code == "Timeout"

    provider = Rotating(minutes=1)
    async with AwsClient(session=provider.session) as aws:
        await aws.call("sqs", "ListQueues")
        mock_clock.jump(60)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(time_out)
            await trio.testing.wait_all_tasks_blocked()
            mock_clock.jump(20)
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(aws.call, "sqs", "ListQueues")
            await trio.testing.wait_all_tasks_blocked()
            provider.proceed.set()
    assert (keys_used(server), provider.issued) == (["KEY1", "KEY2", "KEY2", "KEY2"], 2)
