"""Makes what an App describes in the local AWS of a command."""

from collections.abc import Iterable

import trio

from .. import Component, ConfigError
from ..aws import AwsClient, AwsError
from ..aws._override import OPERATOR_PATH, EndpointOverride
from ..lowlevel import get_logger
from ._description import Facts, describe_app
from ._exit import SetupError
from ._text import escaped

logger = get_logger("trioruntime")

KINDS = ("queue", "topic", "bucket", "log group", "log stream")


def provision(root: Component, url: str) -> list[tuple[str, str]]:
    """Make what *root* needs in the `LocalAws` at *url*, and return each kind and name.

    What exists is kept. This goes over HTTP, because another thread or process owns the server.
    """
    try:
        needs = describe_app(root, Facts()).needs
    except ConfigError as error:
        raise SetupError(escaped(str(error))) from None
    wanted = dict.fromkeys((each.kind, each.name) for each in needs if each.kind in KINDS)
    with EndpointOverride(region="us-east-1", endpoint_url=url + OPERATOR_PATH).installed():
        return trio.run(_make_all, wanted)


async def _make_all(wanted: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    made = []
    async with AwsClient() as aws:
        for kind, name in wanted:
            try:
                await _make(aws, kind, name)
                made.append((kind, name))
            except (AwsError, ValueError) as error:
                # A user's component may have a queue that is not one of SQS.
                logger.warning("The local AWS cannot make the %s %a: %s", kind, name, error)
    return made


async def _make(aws: AwsClient, kind: str, name: str) -> None:
    # This server makes a queue, a topic or a bucket when it is first named.
    if kind == "queue":
        await aws.call("sqs", "GetQueueUrl", QueueName=name)
    elif kind == "topic":
        arn = f"arn:aws:sns:us-east-1:000000000000:{name}"
        await aws.call("sns", "GetTopicAttributes", TopicArn=arn)
    elif kind == "bucket":
        await aws.call("s3", "ListObjectsV2", Bucket=name, MaxKeys=1)
    else:
        group, _, stream = name.partition(":")
        await _create_log(aws, "CreateLogGroup", logGroupName=group)
        if stream:
            await _create_log(aws, "CreateLogStream", logGroupName=group, logStreamName=stream)


async def _create_log(aws: AwsClient, operation: str, **names: str) -> None:
    try:
        await aws.call("logs", operation, **names)
    except AwsError as error:
        if not error.matches("ResourceAlreadyExistsException"):
            raise
