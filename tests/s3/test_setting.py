import dataclasses
import json

import pytest

from trioruntime import ConfigError
from trioruntime._messaging.payloads import may_read
from trioruntime._messaging.pointer import Pointer, encode_pointer, parse_pointer
from trioruntime.s3 import S3Payloads

NEW_CLASS = "software.amazon.payloadoffloading.PayloadS3Pointer"
OLD_CLASS = "com.amazon.sqs.javamessaging.MessageS3Pointer"


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("bucket", "s3://payloads"),
        ("bucket", "arn:aws:s3:::payloads"),
        ("bucket", "payloads--use1-az4--x-s3"),
        ("bucket", None),
        ("prefix", "a/../"),
        ("prefix", "a" * 513),
        ("prefix", None),
        ("also_read", "other"),
        ("also_read", ["/prefix"]),
        ("also_read", [3]),
        ("threshold", -1),
        ("threshold", 2**30),
        ("max_bytes", 0),
        ("kms_key", ""),
    ],
)
def test_a_bad_setting_is_refused_by_name(option, value):
    with pytest.raises(ConfigError, match=f"S3Payloads: (each of )?{option} must be"):
        S3Payloads(**{"bucket": "payloads", option: value})


def test_the_setting_cannot_change_once_made():
    places = ["other"]
    payloads = S3Payloads("payloads", also_read=places)
    places.append("secrets")
    assert payloads.also_read == ("other",)
    with pytest.raises(dataclasses.FrozenInstanceError):
        payloads.bucket = "secrets"


@pytest.mark.parametrize(
    ("bucket", "key", "allowed"),
    [
        ("payloads", "orders/1", True),
        ("whole", "any thing/é", True),
        ("shared", "ours/1", True),
        ("payloads", "invoices/1", False),
        ("payloads", "orders/../invoices/1", False),
        ("payloads/orders", "1", False),
        ("payloads-2", "orders/1", False),
        ("shared", "theirs/1", False),
        ("whole", "", False),
        ("whole", "a\r\nb", False),
    ],
)
def test_only_the_named_places_may_be_read(bucket, key, allowed):
    payloads = S3Payloads("payloads", prefix="orders/", also_read=["whole", "shared/ours/"])
    assert may_read(payloads, Pointer(bucket, key)) is allowed


@pytest.mark.parametrize("name", [NEW_CLASS, OLD_CLASS])
def test_both_pointer_classes_are_read(name):
    body = json.dumps([name, {"s3BucketName": "b", "s3Key": "é"}])
    assert parse_pointer(body) == Pointer("b", "é")


def test_the_new_class_is_written():
    written = json.loads(encode_pointer(Pointer("b", "k")))
    assert written == [NEW_CLASS, {"s3BucketName": "b", "s3Key": "k"}]


@pytest.mark.parametrize("body", ["S3Pointer", f'["{NEW_CLASS}"]', f'["{NEW_CLASS}", {{}}]', "[]"])
def test_other_bodies_are_not_pointers(body):
    assert parse_pointer(body) is None


@pytest.mark.parametrize("bucket", ["data--x-s3", "data--xa-s3", "data--op-s3"])
def test_a_bucket_that_the_client_would_refuse_is_refused_at_once(bucket):
    with pytest.raises(ConfigError, match="bucket must be"):
        S3Payloads(bucket)
    with pytest.raises(ConfigError, match="also_read must be"):
        S3Payloads("payloads", also_read=[bucket])


@pytest.mark.parametrize("place", ["other/*", "other/reports/*"])
def test_a_wildcard_from_an_iam_policy_is_refused(place):
    with pytest.raises(ConfigError, match=r"also_read must be a plain prefix, with no final '\*'"):
        S3Payloads("payloads", also_read=[place])
