"""What it takes to send to a queue or a topic, and to store and fetch payloads."""

import re
from collections.abc import Iterator

from .. import Need
from .calls import TargetAddress
from .payloads import S3Payloads, readable_places


def sending_need(
    address: TargetAddress, kind: str, region: str | None, *, purpose: str = ""
) -> Need:
    """Return the need of a sender to *address*, which is in *region* unless it names another."""
    return Need(
        kind,
        address.name,
        writes=True,
        purpose=purpose,
        actions=address.sending_actions,
        resource=address.name,
        region=address.region or region,
        account=address.account,
    )


def payload_needs(payloads: S3Payloads | None, *, writes: bool) -> Iterator[Need]:
    """Yield the places that a publisher *writes* to, or else those that a consumer reads."""
    if payloads is None:
        return
    places = [(payloads.bucket, payloads.prefix)] if writes else readable_places(payloads)
    for bucket, prefix in places:
        # IAM would take these characters of a prefix for wildcards, or for a variable.
        literal = re.sub(r"[*?$]", r"${\g<0>}", prefix)
        yield Need(
            "bucket",
            bucket,
            reads=not writes,
            writes=writes,
            purpose="payloads",
            actions=["s3:PutObject" if writes else "s3:GetObject"],
            resource=f"{bucket}/{literal}*",
        )
    if payloads.kms_key is not None:
        yield key_need(payloads.kms_key, writes=writes)


def key_need(key: str, *, writes: bool, region: str | None = None) -> Need:
    """Return the need of whoever *writes* or reads under *key*: an ID, an alias or an ARN."""
    place, colon, name = key.rpartition(":")
    actions = ["kms:GenerateDataKey", "kms:Decrypt"] if writes else ["kms:Decrypt"]
    # A key that AWS manages allows the whole account by itself.
    if name.startswith("alias/aws/"):
        return Need("key", name)
    if name.startswith("alias/"):
        # A policy cannot name a key by its alias, except in a condition.
        resource, condition = "key/*", {"ForAnyValue:StringEquals": {"kms:ResourceAliases": name}}
    else:
        resource, condition = f"key/{name.removeprefix('key/')}", {}
    resource = place + colon + resource
    return Need("key", name, actions=actions, resource=resource, region=region, condition=condition)
