"""What a publisher puts in a message, and SNS's rules for it."""

import hashlib
import json
import re

from .._service import ErrorReply, Shape
from .._sqs.content import TOKEN, Attribute, check_attribute, size_of
from .errors import invalid
from .settings import TopicSettings

# A subject has fewer than 100 characters, with no line break or control character.
SUBJECT = re.compile("[^\x00-\x1f\x7f-\x9f\u2028\u2029]{1,99}")

LONE_SURROGATE = re.compile("[\ud800-\udfff]")


class Publication(Shape):
    """The parameters of Publish, or of one entry of PublishBatch."""

    message: str = ""
    subject: str | None = None
    message_structure: str | None = None
    # msgspec copies an empty default for each instance, so this is not shared.
    message_attributes: dict[str, Attribute] = {}  # noqa: RUF012
    message_group_id: str | None = None
    message_deduplication_id: str | None = None

    def size(self) -> int:
        return size_of(self.message, self.message_attributes)

    def body(self) -> str:
        """Return the text for a queue. A structured message has one text for each protocol."""
        if self.message_structure is None:
            return self.message
        if self.message_structure != "json":
            raise invalid("MessageStructure", "Must be json")
        try:
            texts = json.loads(self.message)
        except (ValueError, RecursionError):
            texts = None
        if not (isinstance(texts, dict) and isinstance(texts.get("default"), str)):
            raise invalid("Message", "Must be a JSON object with a string under 'default'")
        body: str = texts["sqs"] if isinstance(texts.get("sqs"), str) else texts["default"]
        return body

    def dedup_id(self) -> str:
        return self.message_deduplication_id or hashlib.sha256(self.message.encode()).hexdigest()


def check(publication: Publication, settings: TopicSettings) -> None:
    """Raise `ErrorReply` if a topic with these *settings* would refuse *publication*."""
    if publication.size() > settings.max_bytes:
        raise invalid("Message", f"Message too long; the limit is {settings.max_bytes} bytes")
    if not publication.body():
        raise invalid("Message", "Empty message")
    if LONE_SURROGATE.search(publication.body() + (publication.subject or "")):
        raise invalid("Message", "It and its Subject must be valid Unicode")
    if publication.subject is not None and not SUBJECT.fullmatch(publication.subject):
        raise invalid("Subject", "Must be 1 to 99 characters, with no control characters")
    for name, attribute in publication.message_attributes.items():
        try:
            check_attribute(name, attribute)
        except ErrorReply as error:
            raise ErrorReply("ParameterValueInvalid", str(error)) from None
    _check_ids(publication.message_group_id, publication.message_deduplication_id, settings)
    check_fifo_ids(publication, settings)


def check_fifo_ids(publication: Publication, settings: TopicSettings) -> None:
    """Raise `ErrorReply` if the topic is FIFO, and *publication* lacks an id that it needs."""
    if not settings.fifo:
        return
    if publication.message_group_id is None:
        raise invalid("MessageGroupId", "It is required for FIFO topics")
    if publication.message_deduplication_id is None and not settings.dedup_by_content:
        reason = "It is required unless the topic has ContentBasedDeduplication"
        raise invalid("MessageDeduplicationId", reason)


def _check_ids(group: str | None, dedup_id: str | None, settings: TopicSettings) -> None:
    for parameter, token in (("MessageGroupId", group), ("MessageDeduplicationId", dedup_id)):
        if token is not None and not TOKEN.fullmatch(token):
            raise invalid(parameter, "Must be 1 to 128 ASCII letters, digits and punctuation marks")
    if dedup_id is not None and not settings.fifo:
        raise invalid("MessageDeduplicationId", "It is only for FIFO topics")
