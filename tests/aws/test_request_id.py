"""The id that AWS's support asks for."""

import pytest

from tests.aws.servers import failure_of, refusal, reply, silence

ID = "42d59b56-7407-4c4a-be0f-4c88daeea257"
HEADERS = {"x-amzn-RequestId": ID}
WRONG_CLOCK = {"Date": "Mon, 01 Jan 2001 00:00:00 GMT", **HEADERS}


@pytest.mark.parametrize(
    "answer",
    [
        refusal("QueueDoesNotExist", headers=HEADERS),
        refusal("InvalidSignatureException", headers=WRONG_CLOCK),
        reply(b"", 503, {"x-amz-request-id": ID}),
        reply(b"<html>", 200, HEADERS),
    ],
    ids=["refusal", "wrong clock", "unnamed error", "bad reply"],
)
async def test_an_error_has_the_id_of_its_reply(server, once, answer):
    server.will(answer)
    error = await failure_of(once)
    assert error.request_id == ID
    assert str(error).endswith(f" (request id {ID})")


@pytest.mark.parametrize("headers", [{}, {"x-amzn-RequestId": "not <an> id"}])
async def test_a_reply_without_a_usable_id_gives_none(server, once, headers):
    server.will(refusal("QueueDoesNotExist", headers=headers))
    error = await failure_of(once)
    assert error.request_id is None and "request id" not in str(error)


async def test_a_timeout_has_the_id_of_the_attempt_that_it_quotes(mock_clock, server, aws):
    async def fail(request):
        mock_clock.rate = 1  # The wait before the second attempt has to pass.
        return reply(b"", 503, HEADERS)

    async def stall(request):
        mock_clock.jump(20)
        await silence(request)

    server.will(fail, stall)
    error = await failure_of(aws)
    assert (error.code, error.request_id) == ("Timeout", ID)
