"""The SNS service: it dispatches each operation, and publishes single messages and batches."""

from collections.abc import Iterator

from .._access import key_permissions
from .._account import Account
from .._batch import check_entries, perform_entries
from .._http import Codec
from .._query_codec import QueryCodec
from .._service import ErrorReply, Json, Permission, Shape, parse
from .._sqs.queues import Queues
from .._sqs.receive import sequence_number
from .publication import Publication, check_fifo_ids
from .topic import LocalTopic
from .topics import Topics


class Destination(Shape):
    topic_arn: str = ""
    target_arn: str = ""


class Batch(Shape):
    publish_batch_request_entries: tuple[Json, ...] = ()


class Sns:
    """Implements `Service` for SNS."""

    codec: Codec = QueryCodec("http://sns.amazonaws.com/doc/2010-03-31/")

    def __init__(self, account: Account, queues: Queues, *, auto_create: bool) -> None:
        self.topics = Topics(account, queues, auto_create=auto_create)
        self.operations = {"Publish", "PublishBatch", *self.topics.operations}

    def permissions(self, operation: str, params: Json) -> Iterator[Permission]:
        action = operation.removesuffix("Batch")
        # A subscription's ARN is its topic's, with one more part.
        arn = params.get("TopicArn") or params.get("TargetArn") or params.get("SubscriptionArn")
        name = str(params.get("Name", "")) if arn is None else "".join(str(arn).split(":")[5:6])
        yield Permission(f"sns:{action}", name)
        if action == "Publish" and (topic := self.topics.by_name.get(name)):
            key = topic._settings.attributes.get("KmsMasterKeyId") or None
            yield from key_permissions(key, writes=True)

    async def perform(self, operation: str, params: Json) -> Json:
        if operation in self.topics.operations:
            return self.topics.perform(operation, params)
        destination = parse(params, Destination)
        topic = self.topics.find_by_arn(destination.topic_arn or destination.target_arn)
        if operation == "Publish":
            return _publish(topic, parse(params, Publication))
        return _publish_batch(topic, params)


def _publish(topic: LocalTopic, publication: Publication) -> Json:
    sent = topic._publish(publication)
    number = sequence_number(sent.serial) if topic._settings.fifo else None
    return {"MessageId": sent.id, "SequenceNumber": number}


def _publish_batch(topic: LocalTopic, params: Json) -> Json:
    """Publish the entries in order. An invalid one fails alone, unless it lacks a FIFO id."""
    # The query protocol writes an empty list as an empty string.
    given = {name: value for name, value in params.items() if value}
    entries = parse(given, Batch).publish_batch_request_entries
    check_entries(entries)
    publications = [parse(entry, Publication) for entry in entries]
    limit = topic._settings.max_bytes
    if sum(publication.size() for publication in publications) > limit:
        raise ErrorReply("BatchRequestTooLong", f"A batch may have {limit} bytes at most.")
    for publication in publications:
        check_fifo_ids(publication, topic._settings)
    return perform_entries(params, entries, lambda each: _publish(topic, parse(each, Publication)))
