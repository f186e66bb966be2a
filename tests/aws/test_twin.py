"""The twin of a client, which calls a service from another thread's run of Trio."""

import trio

from tests.aws.servers import refusal, reply
from trioruntime.aws import AwsClient
from trioruntime.local import LocalAws


async def call_from_a_thread(aws):
    async def call():
        async with aws._twin("sqs") as twin:
            return await twin.call("sqs", "ListQueues")

    return await trio.to_thread.run_sync(trio.run, call)


async def test_a_twin_calls_as_its_client_does_on_a_connection_of_its_own(peer, aws):
    view = aws.with_options(region="eu-west-1")
    await view.call("sqs", "ListQueues")
    await call_from_a_thread(view)
    await peer.until(lambda: len(peer.connections) == 1)
    await view.call("sqs", "ListQueues")
    assert [each.scope[2] for each in peer.requests] == ["eu-west-1"] * 3
    assert peer.accepted == 2
    if hasattr(peer, "proxy"):
        assert peer.proxy.accepted == 2


async def test_a_twin_replaces_keys_that_have_expired(server, aws, monkeypatch):
    server.will(reply(), refusal("ExpiredToken"), reply())
    await aws.call("sqs", "ListQueues")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "renewed")
    await call_from_a_thread(aws)
    assert [each.access_key for each in server.requests] == ["testing", "testing", "renewed"]


async def test_a_twin_sends_no_real_keys_to_a_stand_in(server):
    with LocalAws().standing_in(server.url):
        async with AwsClient() as aws:
            await aws.call("sqs", "ListQueues")
            await call_from_a_thread(aws)
    assert [each.access_key for each in server.requests] == ["local", "local"]


async def test_a_closed_client_has_no_twin(server, aws):
    await aws.call("sqs", "ListQueues")
    await aws.aclose()
    assert aws._twin("sqs") is None
