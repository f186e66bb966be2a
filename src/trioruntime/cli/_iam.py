"""Turns needs into the least IAM policy that allows them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .. import Need

# The partition of the regions whose names begin so. Any other region is in `aws`.
PARTITIONS = {
    "cn-": "aws-cn",
    "us-gov-": "aws-us-gov",
    "us-iso-": "aws-iso",
    "us-isob-": "aws-iso-b",
    "eu-isoe-": "aws-iso-e",
    "us-isof-": "aws-iso-f",
    "eusc-": "aws-eusc",
}


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """Where the App runs. What is not known is `None` or empty, and becomes a wildcard."""

    account: str | None = None
    region: str | None = None
    ecs_clusters: Sequence[str] = ()
    rds_ids: Sequence[str] = ()


def least_policy(needs: Sequence[Need], where: Deployment) -> tuple[dict[str, Any], list[str]]:
    """Return the document, and a note on each wildcard that an option would replace."""
    missing: dict[str, None] = {}
    actions: dict[tuple[str, str], set[str]] = {}
    for need in needs:
        condition = json.dumps(need.condition, sort_keys=True)
        for action in need.actions:
            for arn in _arns(need, action.partition(":")[0], where, missing):
                actions.setdefault((arn, condition), set()).add(action)
    # Resources with the same actions share a statement, because IAM limits a policy's size.
    resources: dict[tuple[tuple[str, ...], str], list[str]] = {}
    for (arn, condition), allowed in actions.items():
        resources.setdefault((tuple(sorted(allowed)), condition), []).append(arn)
    statements = [
        {"Effect": "Allow", "Action": list(allowed), "Resource": arns}
        | ({"Condition": json.loads(condition)} if condition != "{}" else {})
        for (allowed, condition), arns in resources.items()
    ]
    notes = [f"The policy has * for {what}." for what in missing]
    if not statements:
        notes.append("No member needs a permission. IAM refuses an empty policy, so attach none.")
    return {"Version": "2012-10-17", "Statement": statements}, notes


def policy_text(document: dict[str, Any]) -> str:
    """Return *document* as JSON, with one line for each element of a statement."""
    statements = [
        ",\n".join(f"      {json.dumps(name)}: {json.dumps(value)}" for name, value in each.items())
        for each in document["Statement"]
    ]
    listed = ",".join(f"\n    {{\n{each}\n    }}" for each in statements)
    return f'{{\n  "Version": "{document["Version"]}",\n  "Statement": [{listed}\n  ]\n}}'


def _arns(need: Need, service: str, where: Deployment, missing: dict[str, None]) -> Iterator[str]:
    """Yield the ARNs of *need*, and add what they lack to *missing*."""

    def known(values: Sequence[str | None], what: str) -> list[str]:
        if not any(values):
            missing[what] = None
        return [each for each in values if each] or ["*"]

    region = need.region or where.region
    partition = next((v for k, v in PARTITIONS.items() if (region or "").startswith(k)), "aws")
    arn = need.resource
    is_whole = arn == "*" or arn.startswith("arn:")
    if service == "s3" and not is_whole:
        arn = f"arn:{partition}:s3:::{arn}"
    elif not is_whole:
        [region] = known([region], "the region: give --region")
        [account] = known([need.account or where.account], "the account: give --account")
        arn = f"arn:{partition}:{service}:{region}:{account}:{arn}"
    for placeholder, values, what in (
        ("${ClusterName}", where.ecs_clusters, "the ECS cluster: give --ecs-cluster"),
        ("${DbiResourceId}", where.rds_ids, "the database's resource ID: give --rds-id"),
    ):
        if placeholder in arn:
            yield from (arn.replace(placeholder, each) for each in known(values, what))
            return
    yield arn
