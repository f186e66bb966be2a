"""Each fault does the same in process and over a socket."""

from contextlib import nullcontext

import pytest
import trio

from tests.local.helpers import refused
from trioruntime import ConfigError
from trioruntime.aws import AwsClient
from trioruntime.local import Fault


@pytest.fixture(params=["transport", "server"])
async def aws(request, local):
    async with local.serving() if request.param == "server" else nullcontext() as url:
        with local.standing_in(url):
            client = AwsClient()
        async with client:
            yield client.with_options(attempts=1)


@pytest.mark.parametrize(
    ("fault", "code", "status", "performed"),
    [
        (Fault.error("AccessDenied", status=403), "AccessDenied", 403, 0),
        (Fault.throttle(), "RequestThrottled", 403, 0),
        (Fault.reply(502, b"<html>"), "502", 502, 0),
        (Fault.reply(200, b"<html>"), "BadReply", 200, 0),
        (Fault.refuse(), "ConnectionError", None, 0),
        (Fault.lose_reply(), "ConnectionError", None, 1),
    ],
)
async def test_a_fault_fails_one_call(local, remote, queue, fault, code, status, performed):
    local.inject("SendMessage", fault)
    await remote.receive()
    with refused(code) as caught:
        await remote.send("a")
    assert (caught.value.status, queue.statistics().sent) == (status, performed)
    await remote.send("b")
    assert [call.params.get("MessageBody") for call in local.calls] == [None, "a", "b"]


async def test_a_hung_call_is_never_performed_and_holds_up_no_other(local, remote, queue):
    local.inject("SendMessage", Fault.hang())
    async with trio.open_nursery() as nursery:

        async def send(body):
            await remote.send(body)
            nursery.cancel_scope.cancel()

        nursery.start_soon(send, "a")
        nursery.start_soon(send, "b")
    assert (len(local.calls), queue.statistics().sent) == (2, 1)


async def test_a_slow_call_is_performed_late(local, remote, queue):
    local.inject("*", Fault.slow(0.05))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(remote.send, "a")
        await queue.wait_for(sent=1)
        assert trio.current_time() - local.calls[0].at >= 0.05


async def test_failed_entries_are_not_performed(local, remote):
    local.inject("*", Fault.entries({0: "InternalError", 2: "Refused"}, sender_fault={2}))
    await remote.receive()
    reply = await remote.batch("SendMessage", *({"MessageBody": body} for body in "abc"))
    failed = [(each["Id"], each["Code"], each["SenderFault"]) for each in reply["Failed"]]
    assert failed == [("0", "InternalError", False), ("2", "Refused", True)]
    assert await remote.bodies() == ["b"]


async def test_faults_take_turns_and_the_endless_one_lasts_until_cleared(local, remote):
    local.inject("SendMessage", Fault.error("First"), times=2)
    local.inject("*", Fault.error("Second"), times=None)
    for code in ("First", "First", "Second", "Second"):
        with refused(code):
            await remote.send("a")
    local.clear_faults()
    await remote.send("b")
    assert await remote.bodies() == ["b"]


def test_a_fault_that_could_never_happen_is_refused(local):
    with pytest.raises(ConfigError, match="SendMesage"):
        local.inject("SendMesage", Fault.hang())
    with pytest.raises(ConfigError, match="batch operation"):
        local.inject("SendMessage", Fault.entries({0: "InternalError"}))
    with pytest.raises(ConfigError, match="times"):
        local.inject("*", Fault.hang(), times=0)
