"""A queue's subscription to a topic, and the delivery of a message through it."""

import base64
import json
from collections.abc import Mapping

from ...lowlevel import get_logger
from .._account import Account
from .._deduplication import SendResult
from .._service import ErrorReply, Json
from .._sqs.content import Attribute, Content
from .._sqs.queues import Queues
from .._sqs.receive import sequence_number
from .publication import Publication
from .settings import SubscriptionSettings

logger = get_logger("trioruntime")

# A standard topic signs its envelopes. This has the form of a signature, and verifies nothing.
SIGNATURE = base64.b64encode(bytes(256)).decode()


class Subscription:
    """It knows its queue by ARN, so it outlives the queue and serves a new one of the same name."""

    def __init__(
        self,
        account: Account,
        queues: Queues,
        *,
        topic_arn: str,
        queue_arn: str,
        settings: SubscriptionSettings,
    ) -> None:
        self.arn = f"{topic_arn}:{account.new_id()}"
        self.topic_arn = topic_arn
        self.queue_arn = queue_arn
        self.settings = settings
        self._account = account
        self._queues = queues
        self._is_fifo = topic_arn.endswith(".fifo")

    def update_settings(self, changes: Mapping[str, str]) -> None:
        self.settings = SubscriptionSettings({**self.settings.attributes, **changes})

    def deliver(self, publication: Publication, sent: SendResult) -> None:
        """Send to the queue, or else to the dead-letter queue. The publisher hears of no failure.

        SNS drops an undeliverable message silently. This logs a warning, to explain the loss.
        """
        if not self.settings.filter.passes(publication.body(), publication.message_attributes):
            return
        for arn in filter(None, (self.queue_arn, self.settings.dead_letter_arn)):
            try:
                queue = self._queues.find_by_arn(arn)
                queue._add(self._content(publication, sent, to_fifo=arn.endswith(".fifo")))
            except ErrorReply as error:
                text = "LocalAws could not deliver the message %s from %r to %r: %s"
                logger.warning(text, sent.id, self.topic_arn, arn, error)
            else:
                return

    def _content(self, publication: Publication, sent: SendResult, *, to_fifo: bool) -> Content:
        raw = self.settings.raw
        return Content(
            message_body=publication.body() if raw else self._envelope(publication, sent),
            message_attributes=publication.message_attributes if raw else {},
            message_group_id=publication.message_group_id,
            message_deduplication_id=publication.dedup_id() if to_fifo else None,
        )

    def _envelope(self, publication: Publication, sent: SendResult) -> str:
        url = self._account.url
        attributes = publication.message_attributes
        fields: Json = {
            "Type": "Notification",
            "MessageId": sent.id,
            "SequenceNumber": sequence_number(sent.serial) if self._is_fifo else None,
            "TopicArn": self.topic_arn,
            "Subject": publication.subject,
            "Message": publication.body(),
            "Timestamp": self._account.clock.to_iso_time(sent.at),
            "UnsubscribeURL": f"{url}/?Action=Unsubscribe&SubscriptionArn={self.arn}",
            "MessageAttributes": {name: _describe(each) for name, each in attributes.items()},
        }
        if not self._is_fifo:
            fields["SignatureVersion"] = "1"
            fields["Signature"] = SIGNATURE
            fields["SigningCertURL"] = f"{url}/SimpleNotificationService.pem"
        present = {name: value for name, value in fields.items() if value}
        return json.dumps(present, ensure_ascii=False)


def _describe(attribute: Attribute) -> Json:
    value = attribute.value
    text = base64.b64encode(value).decode() if isinstance(value, bytes) else value
    return {"Type": attribute.data_type, "Value": text}
