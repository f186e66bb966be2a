"""`LocalTopic`, through which a test subscribes queues and publishes."""

import json
from collections.abc import Mapping
from functools import partial

from ...lowlevel import Validator
from .._account import ACCOUNT_ID, Account
from .._deduplication import RecentSends, SendResult
from .._sqs.queue import LocalQueue, to_attributes, to_body
from .._sqs.queues import Queues
from .errors import invalid
from .publication import Publication, check
from .settings import SubscriptionSettings, TopicSettings
from .subscription import Subscription

_validator = Validator("LocalTopic")


class LocalTopic:
    """Made by `LocalAws`. Its methods send no request, so latency and faults do not apply."""

    def __init__(
        self, account: Account, queues: Queues, name: str, settings: TopicSettings
    ) -> None:
        self.name = name
        self.arn = f"arn:aws:sns:{account.region}:{ACCOUNT_ID}:{name}"
        self._account = account
        self._queues = queues
        self._recent_sends = RecentSends()
        # These two, and the private methods, are hidden from users but used by the service.
        self._settings = settings
        # The key is the ARN of the queue.
        self._subscriptions: dict[str, Subscription] = {}

    def __repr__(self) -> str:
        return f"<LocalTopic {self.name!r}>"

    def subscribe(
        self,
        queue: LocalQueue | str,
        *,
        raw: bool = False,
        filter_policy: Mapping[str, object] | None = None,
        filter_on_body: bool = False,
    ) -> str:
        """Deliver later messages to *queue*, and return the ARN of the subscription.

        Each message comes in SNS's JSON envelope unless *raw* is true. A *filter_policy* reads its
        attributes, or with *filter_on_body* its JSON body. Raises `ValueError` where SNS would
        refuse.
        """
        if isinstance(queue, str):
            queue = self._queues.find(queue)
        _validator.instance("queue", queue, LocalQueue)
        _validator.instance("raw", raw, bool)
        attributes = {
            "RawMessageDelivery": str(raw),
            "FilterPolicy": "" if filter_policy is None else json.dumps(dict(filter_policy)),
        }
        if filter_policy is not None:
            scope = "MessageBody" if filter_on_body else "MessageAttributes"
            attributes["FilterPolicyScope"] = scope
        return self._subscribe(queue.arn, attributes).arn

    def send(
        self,
        body: object,
        *,
        attributes: Mapping[str, str | bytes | float] | None = None,
        subject: str | None = None,
        group: str | None = None,
        dedup_id: str | None = None,
    ) -> str:
        """Publish a message and return its id. A `str` goes as it is, and anything else as JSON.

        On a FIFO topic a missing *dedup_id* gets a fresh one, so the message is never dropped as
        a repeat. Raises `ValueError` where SNS would refuse.
        """
        if dedup_id is None and self._settings.fifo:
            dedup_id = self._account.new_id()
        publication = Publication(
            message=to_body(body),
            subject=subject,
            message_attributes=to_attributes(attributes, _validator),
            message_group_id=group,
            message_deduplication_id=dedup_id,
        )
        return self._publish(publication).id

    def _update_settings(self, changes: Mapping[str, str]) -> None:
        attributes = {**self._settings.attributes, **changes}
        self._settings = TopicSettings(attributes, fifo=self._settings.fifo)

    def _subscribe(self, queue_arn: str, attributes: Mapping[str, str]) -> Subscription:
        """Make a subscription, or return the existing one if it agrees with *attributes*."""
        if queue_arn.endswith(".fifo") and not self._settings.fifo:
            raise invalid("Endpoint", "A FIFO queue cannot subscribe to a standard topic")
        settings = SubscriptionSettings(attributes)
        if queue_arn not in self._subscriptions:
            self._subscriptions[queue_arn] = Subscription(
                self._account,
                self._queues,
                topic_arn=self.arn,
                queue_arn=queue_arn,
                settings=settings,
            )
        subscription = self._subscriptions[queue_arn]
        for key in attributes:
            if subscription.settings.value_of(key) != settings.value_of(key):
                raise invalid("Attributes", f"The subscription exists, with a different {key}")
        return subscription

    def _replace_settings(self, settings: TopicSettings) -> None:
        self._settings = settings

    def _unsubscribe(self, subscription: Subscription) -> None:
        del self._subscriptions[subscription.queue_arn]

    def _publish(self, publication: Publication) -> SendResult:
        check(publication, self._settings)
        now = self._account.clock.now()
        deliver = partial(self._deliver, publication, now)
        if not self._settings.fifo:
            return deliver()
        dedup_scope = publication.message_group_id if self._settings.dedup_by_group else None
        return self._recent_sends.send_once((dedup_scope, publication.dedup_id()), now, deliver)

    def _deliver(self, publication: Publication, now: float) -> SendResult:
        sent = SendResult(self._account.new_id(), self._account.next_serial(), now)
        for subscription in self._subscriptions.values():
            subscription.deliver(publication, sent)
        return sent
