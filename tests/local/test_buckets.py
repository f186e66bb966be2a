"""S3's rules that moto does not enforce, and what a test can do with a `LocalBucket`."""

import base64
import gzip
import hashlib
from contextlib import closing

import boto3
import httpx
import pytest
import trio

from tests.local.helpers import refused
from trioruntime.local import Fault, _http
from trioruntime.local._s3 import bucket as bucket_module


@pytest.fixture
def bucket(local):
    return local.create_bucket("payloads")


@pytest.fixture(params=["transport", "server"])
async def http(request, local):
    async with local.serving() as url:
        transport = local.transport if request.param == "transport" else None
        async with httpx.AsyncClient(transport=transport, base_url=url, trust_env=False) as client:
            yield client


async def test_a_test_and_a_client_see_the_same_objects(aws, bucket):
    bucket.put("b", "Zoë")
    await aws.call("s3", "PutObject", Bucket="payloads", Key="a b+c", Body=b"\xff")
    assert list(bucket.objects().items()) == [("a b+c", b"\xff"), ("b", "Zoë".encode())]
    assert (await aws.call("s3", "GetObject", Bucket="payloads", Key="b"))["Body"] == bucket.get(
        "b"
    )
    bucket.delete("b")
    with refused("NoSuchKey"):
        await aws.call("s3", "GetObject", Bucket="payloads", Key="b")
    with pytest.raises(ValueError, match="no object"):
        bucket.get("b")


@pytest.mark.parametrize("name", ["ab", "Payloads", "a_b", "a..b", "-ab", "10.0.0.1", "a" * 64])
def test_a_bad_name_is_refused(local, name):
    with pytest.raises(ValueError, match="bucket's name"):
        local.create_bucket(name)


@pytest.mark.parametrize(
    ("header", "algorithm"),
    [("content-md5", "md5"), ("x-amz-checksum-sha1", "sha1"), ("x-amz-checksum-sha256", "sha256")],
)
async def test_an_upload_must_match_its_checksum(http, bucket, header, algorithm):
    headers = {header: base64.b64encode(hashlib.new(algorithm, b"right").digest())}
    assert (await http.put("/payloads/a", content=b"right", headers=headers)).status_code == 200
    assert "BadDigest" in (await http.put("/payloads/a", content=b"wrong", headers=headers)).text
    assert bucket.get("a") == b"right"


@pytest.mark.parametrize(
    ("method", "path", "headers", "code"),
    [
        ("PUT", "/a", {"x-amz-checksum-crc32": "AAAAAA=="}, "BadDigest"),
        ("PUT", "/a", {"x-amz-content-sha256": "0" * 64}, "XAmzContentSHA256Mismatch"),
        ("PUT", "/a", {"x-amz-expected-bucket-owner": "1" * 12}, "AccessDenied"),
        ("PUT", "/a", {"x-amz-meta-a": "b" * 2048}, "MetadataTooLarge"),
        ("PUT", "/" + "é" * 513, {}, "KeyTooLongError"),
        ("PUT", "/%ff", {}, "InvalidURI"),
        ("GET", "/a", {"x-amz-server-side-encryption": "aws:kms"}, "InvalidArgument"),
        ("GET", "?list-type=2&max-keys=x", {}, "InvalidArgument"),
        ("PUT", "/a", {"x-amz-copy-source": "payloads/b"}, "NotImplemented"),
        ("PUT", "/a?tagging", {}, "NotImplemented"),
        ("DELETE", "/a?versionId=1", {}, "NotImplemented"),
        ("POST", "/a?uploads", {}, "NotImplemented"),
        ("GET", "", {}, "NotImplemented"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_refused_request_changes_nothing(http, bucket, method, path, headers, code):
    bucket.put("a", "before")
    reply = await http.request(method, f"/payloads{path}", headers=headers, content=b"after")
    assert f"<Code>{code}</Code>" in reply.text
    assert bucket.objects() == {"a": b"before"}


async def test_a_checksum_comes_back_only_on_request(http, bucket):
    await http.put("/payloads/a", content=b"abc", headers={"x-amz-checksum-crc32": "NSRBwg=="})
    asked = await http.get("/payloads/a", headers={"x-amz-checksum-mode": "ENABLED"})
    assert asked.headers["x-amz-checksum-crc32"] == "NSRBwg=="
    assert "x-amz-checksum-crc32" not in (await http.get("/payloads/a")).headers


async def test_a_compressed_object_is_served_as_it_was_stored(http, bucket):
    body = gzip.compress(b"abc")
    await http.put("/payloads/a", content=body, headers={"content-encoding": "gzip"})
    async with http.stream("GET", "/payloads/a") as reply:
        assert b"".join([chunk async for chunk in reply.aiter_raw()]) == body


async def test_an_object_has_a_size_limit(http, bucket, monkeypatch):
    monkeypatch.setattr(_http, "MAX_OBJECT_BYTES", 100)
    monkeypatch.setattr(bucket_module, "MAX_OBJECT_BYTES", 100)
    for size in (101, 2**20):
        assert "EntityTooLarge" in (await http.put("/payloads/a", content=bytes(size))).text
    assert not bucket.objects()


def test_all_buckets_share_one_bound_and_removal_makes_room(local, bucket, monkeypatch):
    monkeypatch.setattr(bucket_module, "MAX_STORED_BYTES", 10_000)
    other = local.create_bucket("other")
    for _ in range(3):
        bucket.put("a", bytes(8000))
    with pytest.raises(ValueError, match="10,000 bytes at most"):
        other.put("empty", b"")
    with pytest.raises(ValueError, match="10,000 bytes at most"):
        bucket.put("a", bytes(9000))
    assert len(bucket.get("a")) == 8000
    local.delete_bucket("payloads")
    other.put("b", bytes(8000))
    other.delete("b")
    other.put("c", bytes(8000))


async def test_our_client_follows_a_bucket_to_its_region(aws, local):
    local.create_bucket("payloads", region="eu-west-1").put("a", b"b")
    assert (await aws.call("s3", "GetObject", Bucket="payloads", Key="a"))["Body"] == b"b"
    assert [call.operation for call in local.calls] == ["GetObject"] * 2


async def test_boto3_follows_a_bucket_to_its_region(local):
    bucket = local.create_bucket("payloads", region="eu-west-1")

    def upload(url):
        session = boto3.Session("local", "local", region_name="us-east-1")
        with closing(session.client("s3", endpoint_url=url)) as s3:
            s3.put_object(Bucket="payloads", Key="a", Body=b"b")

    async with local.serving() as url:
        await trio.to_thread.run_sync(upload, url)
    assert [call.operation for call in local.calls] == ["PutObject"] * 2
    assert bucket.get("a") == b"b"


async def test_the_server_invites_a_body_that_waits_for_100_continue(local, bucket):
    head = b"PUT /payloads/a HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\n"
    async with local.serving() as url:
        stream = await trio.open_tcp_stream("127.0.0.1", httpx.URL(url).port)
        async with stream:
            await stream.send_all(head)
            assert (await stream.receive_some()).startswith(b"HTTP/1.1 100 ")
            await stream.send_all(b"b")
            assert (await stream.receive_some()).startswith(b"HTTP/1.1 200 ")
    assert bucket.get("a") == b"b"


async def test_faults_apply_and_calls_are_recorded_without_bodies(http, local, bucket):
    local.inject("PutObject", Fault.throttle())
    local.inject("PutObject", Fault.lose_reply())
    local.inject("GetObject", Fault.error("AccessDenied", status=403))
    throttled = await http.put("/payloads/a", content=b"abc")
    assert (throttled.status_code, "SlowDown" in throttled.text) == (503, True)
    with pytest.raises(httpx.TransportError):
        await http.put("/payloads/b", content=b"abc")
    assert (await http.get("/payloads/b")).status_code == 403
    assert bucket.objects() == {"b": b"abc"}
    assert [call.operation for call in local.calls] == ["PutObject", "PutObject", "GetObject"]
    assert local.calls[0].params == {"Bucket": "payloads", "Key": "a", "ContentLength": 3}
