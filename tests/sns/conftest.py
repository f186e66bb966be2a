import json

import pytest

from trioruntime.sns import TopicPublisher
from trioruntime.sqs import Publisher


class Destination:
    """A queue, or a topic that delivers raw to one, with a bucket for the payloads."""

    def __init__(self, local_aws, publisher_class, name):
        self.publisher_class, self.name = publisher_class, name
        settings = {"content_based_deduplication": name.endswith(".fifo")}
        self.queue = local_aws.create_queue(name, **settings)
        self.bucket = local_aws.create_bucket("payloads")
        self.limit, self.operation = 2**20, "SendMessageBatch"
        if publisher_class is TopicPublisher:
            local_aws.create_topic(name, **settings).subscribe(self.queue, raw=True)
            self.limit, self.operation = 2**18, "PublishBatch"

    def publisher(self, payloads=None, **options):
        return self.publisher_class(self.name, payloads=payloads, **options)

    def bodies(self):
        """Return what arrived, with each pointer replaced by its payload."""
        return [
            self.bucket.get(json.loads(message.body)[1]["s3Key"]).decode()
            if "ExtendedPayloadSize" in message.attributes
            else message.body
            for message in self.queue.messages()
        ]


@pytest.fixture(params=[Publisher, TopicPublisher])
def publisher_class(request):
    return request.param


@pytest.fixture
def standard(local_aws, publisher_class):
    return Destination(local_aws, publisher_class, "events")


@pytest.fixture
def fifo(local_aws, publisher_class):
    return Destination(local_aws, publisher_class, "events.fifo")
