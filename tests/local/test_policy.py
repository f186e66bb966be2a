"""`LocalAws(policy=...)`."""

import pytest

from trioruntime import ConfigError
from trioruntime.aws import AwsClient, AwsError
from trioruntime.local import Denial, LocalAws

QUEUE = "arn:aws:sqs:eu-west-1:123456789012:orders"
TOPIC = "arn:aws:sns:us-east-1:000000000000:events"
URL = "http://local-aws.invalid/000000000000/orders"
SEND = ("sqs", "SendMessage", {"QueueUrl": URL, "MessageBody": "a"})
PUT = ("s3", "PutObject", {"Bucket": "files", "Key": "in/a", "Body": b"a"})
METRIC = {"Namespace": "Shop", "MetricData": [{"MetricName": "a", "Value": 1}]}


def statement(action="*", resource="*", effect="Allow", **more):
    return {"Effect": effect, "Action": action, "Resource": resource, **more}


def under(*statements, **options):
    local = LocalAws(policy={"Version": "2012-10-17", "Statement": list(statements)}, **options)
    local.create_queue("orders")
    local.create_topic("events")
    local.create_bucket("files")
    return local


async def error_of(local, service, operation, params):
    with local.standing_in():
        async with AwsClient() as aws:
            try:
                await aws.call(service, operation, **params)
            except AwsError as error:
                return error
    return None


BATCH = {"QueueUrl": URL, "Entries": [{"Id": "a", "MessageBody": "a"}]}
HANDLES = {"QueueUrl": URL, "Entries": [{"Id": "a", "ReceiptHandle": "a", "VisibilityTimeout": 0}]}
PUBLISH = {"TopicArn": TOPIC, "PublishBatchRequestEntries": [{"Id": "a", "Message": "a"}]}
GROUP = "arn:aws:logs:us-east-1:000000000000:log-group:/shop"
DENIED = ("AccessDenied", 403)


@pytest.mark.parametrize(
    ("operation", "params", "action", "resource", "expected"),
    [
        ("SendMessageBatch", BATCH, "sqs:SendMessage", QUEUE, DENIED),
        ("DeleteMessageBatch", HANDLES, "sqs:DeleteMessage", QUEUE, DENIED),
        ("ChangeMessageVisibilityBatch", HANDLES, "sqs:ChangeMessageVisibility", QUEUE, DENIED),
        ("GetQueueUrl", {"QueueName": "orders"}, "sqs:GetQueueUrl", QUEUE, DENIED),
        ("ListQueues", {}, "sqs:ListQueues", "*", DENIED),
        ("PublishBatch", PUBLISH, "sns:Publish", TOPIC, ("AuthorizationError", 403)),
        ("PutObject", PUT[2], "s3:PutObject", "arn:aws:s3:::files/in/*", DENIED),
        ("ListObjectsV2", {"Bucket": "files"}, "s3:ListBucket", "arn:aws:s3:::files", DENIED),
        ("PutMetricData", METRIC, "cloudwatch:PutMetricData", "*", DENIED),
        *(
            ("CreateLogGroup", {"logGroupName": "/shop"}, "logs:CreateLogGroup", arn, error)
            for arn in (GROUP, f"{GROUP}:*")
            for error in [("AccessDeniedException", 400)]
        ),
    ],
)
async def test_a_call_needs_its_action_on_its_resource(
    operation, params, action, resource, expected
):
    call = (action.partition(":")[0], operation, params)
    assert await error_of(under(statement(action, resource)), *call) is None
    elsewhere = QUEUE if resource == "*" else resource.replace("*", "") + "x"
    for wrong in (statement(f"{action}Batch", resource), statement(action, elsewhere)):
        error = await error_of(local := under(wrong), *call)
        assert (error.code, error.status) == expected
        assert f"no identity-based policy allows the {action} action" in str(error)
        assert [each.action for each in local.denials] == [action]


@pytest.mark.parametrize(
    ("action", "resource", "is_allowed"),
    [
        ("SQS:send*", "arn:aws:sqs:*:*:ord?rs", True),
        (["sns:*", "sqs:*"], [TOPIC, "arn:aws:sqs:*"], True),
        ("*", "arn:*:*:*:*:*", True),
        ("*", "arn:aws:sqs:*:*:Orders", False),
        ("*", "arn:aws:sqs:*:*:[o]rders", False),
        ("*", "arn:aws:sqs:*:*:order${?}", False),
        ("*", "arn:aws:sns:*:*:orders", False),
        ("sqs:Send", "*", False),
    ],
)
async def test_wildcards_and_case_are_as_in_iam(action, resource, is_allowed):
    assert (await error_of(under(statement(action, resource)), *SEND) is None) is is_allowed


@pytest.mark.parametrize("order", [1, -1])
async def test_a_deny_wins_and_the_call_has_no_effect(order, caplog):
    local = under(*[statement(), statement("sqs:Send*", QUEUE, "Deny")][::order])
    for _ in range(2):
        assert "explicit deny" in str(await error_of(local, *SEND))
    assert local.queues["orders"].statistics().visible == 0
    arn = local.queues["orders"].arn
    assert list(local.denials) == [Denial("sqs:SendMessage", arn)] * 2
    assert caplog.messages == [f"LocalAws denied sqs:SendMessage on '{arn}'"]


async def test_a_denied_call_creates_nothing_and_sts_needs_no_permission():
    local = under(auto_create=True)
    assert await error_of(local, "sqs", "GetQueueUrl", {"QueueName": "new"})
    assert "new" not in local.queues
    assert await error_of(local, "sts", "GetCallerIdentity", {}) is None


@pytest.mark.parametrize(("namespace", "is_allowed"), [("Shop", True), ("shop", False)])
async def test_a_namespace_is_compared(namespace, is_allowed):
    local = under(statement(Condition={"StringEquals": {"cloudwatch:namespace": namespace}}))
    assert (await error_of(local, "cloudwatch", "PutMetricData", METRIC) is None) is is_allowed
    assert await error_of(local, *SEND)


@pytest.mark.parametrize(
    ("actions", "code"), [("s3:GetObject", "AccessDenied"), ("s3:*", "NoSuchKey")]
)
async def test_only_who_may_list_a_bucket_learns_that_an_object_is_missing(actions, code):
    get = ("s3", "GetObject", {"Bucket": "files", "Key": "a"})
    assert (await error_of(under(statement(actions)), *get)).code == code


@pytest.mark.parametrize(
    ("key", "code"), [("1234", "KMS.AccessDeniedException"), ("alias/aws/sqs", None)]
)
async def test_a_key_of_ones_own_needs_permissions(key, code):
    local = under(statement("sqs:*"))
    params = {"QueueUrl": URL, "Attributes": {"KmsMasterKeyId": key}}
    assert await error_of(local, "sqs", "SetQueueAttributes", params) is None
    error = await error_of(local, *SEND)
    assert error is None if code is None else error.matches(code)


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"Effect": "Allow", "NotAction": "s3:*", "Resource": "*"}, "'NotAction'"),
        ({"Effect": "Deny", "Action": "*", "NotResource": QUEUE}, "'NotResource'"),
        (statement(Principal="*"), "'Principal'"),
        (statement(Condition={"Bool": {"aws:SecureTransport": "true"}}), "Condition 'Bool' on"),
        (statement(Condition={"StringLike": {"cloudwatch:namespace": "*"}}), "'StringLike'"),
        (statement(Condition=["a"]), "Condition must be"),
        (statement(resource="arn:aws:s3:::files/${aws:username}/*"), "${aws:username}"),
        (statement(resource="orders"), "Resource must be"),
        (statement(resource="arn:aws:sqs:*:orders"), "Resource must be"),
        (statement(action="SendMessage"), "Action must be"),
        (statement(action=[]), "Action must be"),
        (statement(effect="allow"), "Effect must be"),
        ({"Effect": "Allow", "Action": "*"}, "has no Resource"),
        ("Allow", "must be a JSON object"),
    ],
)
def test_what_is_not_evaluated_is_refused_by_name(given, named):
    with pytest.raises(ConfigError, match="Statement 2 of the policy") as caught:
        under(statement(), given)
    assert named in str(caught.value)


@pytest.mark.parametrize(
    ("document", "named"),
    [
        ({}, "has no Statement"),
        ('{"Statement": []}', "a dict"),
        ({"Statement": [], "Statements": []}, "'Statements'"),
        ({"Statement": [], "Version": "2024"}, "Version must be"),
        ({"Statement": statement(resource="arn:aws:s3:::files/${*}")}, "Version must be"),
    ],
)
def test_a_bad_document_is_refused(document, named):
    with pytest.raises(ConfigError, match=named):
        LocalAws(policy=document)
