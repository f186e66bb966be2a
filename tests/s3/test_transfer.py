import pytest
import trio

from trioruntime._messaging.pointer import Pointer
from trioruntime._messaging.transfer import PayloadRefused, fetch, upload
from trioruntime.aws import AwsClient, AwsError
from trioruntime.local import Fault
from trioruntime.s3 import S3Payloads

PAYLOADS = S3Payloads("payloads")


@pytest.mark.parametrize(("timeout", "size", "seconds"), [(None, 9, 20), (120, 3 * 2**20, 123)])
async def test_an_upload_has_a_second_more_for_each_mib(
    local_aws, timeout, size, seconds, autojump_clock
):
    local_aws.inject("PutObject", Fault.hang())
    async with AwsClient() as aws:
        began = trio.current_time()
        with pytest.raises(AwsError, match=f"no answer within {seconds} s"):
            await upload(aws.with_options(timeout=timeout), PAYLOADS, b"x" * size)
        assert trio.current_time() - began == pytest.approx(seconds)


async def test_a_fetch_has_the_time_for_max_bytes_and_no_more(local_aws, autojump_clock):
    local_aws.create_bucket("payloads").put("key", b"large")
    async with AwsClient() as aws:
        local_aws.inject("GetObject", Fault.slow(83))
        assert await fetch(aws, PAYLOADS, Pointer("payloads", "key")) == b"large"
        local_aws.inject("GetObject", Fault.slow(85))
        with pytest.raises(AwsError, match="no answer within 84 s"):
            await fetch(aws, PAYLOADS, Pointer("payloads", "key"))


async def test_a_failed_upload_names_its_place_and_keeps_its_code(local_aws, autojump_clock):
    async with AwsClient() as aws:
        with pytest.raises(AwsError, match="not be stored at 's3://payloads/key'") as caught:
            await upload(aws, PAYLOADS, b"large", key="key")
    assert caught.value.code == "NoSuchBucket"


async def test_also_read_is_not_suggested_for_a_key_that_no_setting_allows(local_aws):
    async with AwsClient() as aws:
        with pytest.raises(PayloadRefused, match=r"may read; its key .* segment$"):
            await fetch(aws, PAYLOADS, Pointer("payloads", "a/../b"))
