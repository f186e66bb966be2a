import uuid
from dataclasses import dataclass

import pytest

from trioruntime.aws import AwsClient, AwsError

FIFO = {"FifoQueue": "true", "ContentBasedDeduplication": "true"}


@dataclass
class Remote:
    """A queue, seen only through a client."""

    aws: AwsClient
    url: str

    @classmethod
    async def create(cls, aws, **attributes):
        name = uuid.uuid4().hex + (".fifo" if "FifoQueue" in attributes else "")
        made = await aws.call("sqs", "CreateQueue", QueueName=name, Attributes=attributes)
        return cls(aws, made["QueueUrl"])

    @property
    def name(self):
        return self.url.rpartition("/")[2]

    async def call(self, operation, **params):
        return await self.aws.call("sqs", operation, QueueUrl=self.url, **params)

    async def batch(self, operation, *entries):
        numbered = [{"Id": str(index)} | entry for index, entry in enumerate(entries)]
        return await self.call(f"{operation}Batch", Entries=numbered)

    async def send(self, body, **params):
        return await self.call("SendMessage", MessageBody=body, **params)

    async def receive(self, most=10, **params):
        params = {"MessageSystemAttributeNames": ["All"], "MaxNumberOfMessages": most} | params
        return (await self.call("ReceiveMessage", **params)).get("Messages", [])

    async def bodies(self, most=10, **params):
        return [message["Body"] for message in await self.receive(most, **params)]

    async def delete(self, message):
        await self.call("DeleteMessage", ReceiptHandle=message["ReceiptHandle"])

    async def hide(self, message, seconds):
        change = {"ReceiptHandle": message["ReceiptHandle"], "VisibilityTimeout": seconds}
        await self.call("ChangeMessageVisibility", **change)

    async def attributes(self):
        return (await self.call("GetQueueAttributes", AttributeNames=["All"]))["Attributes"]

    async def levels(self):
        """Return how many messages are visible, hidden and delayed."""
        attributes = await self.attributes()
        suffixes = ("", "NotVisible", "Delayed")
        return tuple(int(attributes[f"ApproximateNumberOfMessages{each}"]) for each in suffixes)


def refused(code):
    return pytest.raises(AwsError, check=lambda error: error.matches(code))


def text(value, kind="String"):
    return {"DataType": kind, "StringValue": value}
