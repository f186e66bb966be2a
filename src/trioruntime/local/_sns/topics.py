"""The account's topics, and the operations that manage them and their subscriptions."""

import re
from collections.abc import Iterable, Mapping

from .._account import ACCOUNT_ID, Account
from .._service import ErrorReply, Json, Shape, parse
from .._sqs.queues import Queues
from .errors import invalid
from .settings import TopicSettings
from .subscription import Subscription
from .topic import LocalTopic

# A topic's name has 256 characters at most, which includes the suffix of a FIFO topic.
TOPIC_NAME = re.compile(r"[\w-]{1,256}|[\w-]{1,251}\.fifo", re.ASCII)
ARN = re.compile(r"arn:[\w-]+:(?P<service>\w+):[\w-]+:\d{12}:(?P<name>[\w.-]+)", re.ASCII)

# How many topics or subscriptions one page of a listing has.
PAGE_SIZE = 100


class Request(Shape):
    """The parameters of every operation here. One that is missing is refused as invalid."""

    name: str = ""
    topic_arn: str = ""
    subscription_arn: str = ""
    protocol: str = ""
    endpoint: str = ""
    attributes: dict[str, str] | None = None
    attribute_name: str = ""
    attribute_value: str = ""
    next_token: str = ""


class Topics:
    """Creates, finds, configures and deletes topics and subscriptions."""

    def __init__(self, account: Account, queues: Queues, *, auto_create: bool) -> None:
        self.by_name: dict[str, LocalTopic] = {}
        self.operations = {
            "CreateTopic": self._create_topic,
            "DeleteTopic": self._delete_topic,
            "GetSubscriptionAttributes": self._get_subscription_attributes,
            "GetTopicAttributes": self._get_topic_attributes,
            "ListSubscriptions": self._list_subscriptions,
            "ListSubscriptionsByTopic": self._list_subscriptions_by_topic,
            "ListTopics": self._list_topics,
            "SetSubscriptionAttributes": self._set_subscription_attributes,
            "SetTopicAttributes": self._set_topic_attributes,
            "Subscribe": self._subscribe,
            "Unsubscribe": self._unsubscribe,
        }
        self._account = account
        self._queues = queues
        self._auto_create = auto_create
        # The topics that `auto_create` made. The first `create` of one still decides its settings.
        self._provisional: set[str] = set()

    def perform(self, operation: str, params: Json) -> Json:
        return self.operations[operation](parse(params, Request))

    def create(self, name: str, attributes: Mapping[str, str]) -> LocalTopic:
        """Make a topic, or return the existing one if it agrees with the given *attributes*."""
        fifo = attributes.get("FifoTopic", "").lower() == "true"
        if not TOPIC_NAME.fullmatch(name):
            raise invalid("Name", "Must be 1 to 256 letters, digits, hyphens and underscores")
        if fifo != name.endswith(".fifo"):
            raise invalid("Name", "Must end in .fifo if, and only if, FifoTopic is true")
        settings = TopicSettings(attributes, fifo=fifo)
        if name not in self.by_name:
            self.by_name[name] = LocalTopic(self._account, self._queues, name, settings)
        elif name in self._provisional:
            self.by_name[name]._replace_settings(settings)
        self._provisional.discard(name)
        existing = self.by_name[name]._settings.attributes
        for key in attributes:
            if existing.get(key) != settings.attributes.get(key):
                raise invalid("Attributes", f"The topic {name!r} exists, with a different {key}")
        return self.by_name[name]

    def find(self, name: str) -> LocalTopic:
        """Return the topic with this name. With `auto_create`, a missing one is made first."""
        if name not in self.by_name and self._auto_create:
            fifo = {"FifoTopic": "true", "ContentBasedDeduplication": "true"}
            self.create(name, fifo if name.endswith(".fifo") else {})
            self._provisional.add(name)
        return self._existing(name)

    def find_by_arn(self, arn: str) -> LocalTopic:
        """Only the name in *arn* counts, so that a service's real settings work here too."""
        return self.find(_name_in(arn, "sns", "TopicArn"))

    def delete(self, name: str) -> None:
        del self.by_name[self._existing(name).name]

    def _existing(self, name: str) -> LocalTopic:
        if name not in self.by_name:
            raise ErrorReply("NotFound", f"The topic {name[:256]!r} does not exist.", status=404)
        return self.by_name[name]

    def _all_subscriptions(self) -> list[Subscription]:
        return [each for topic in self.by_name.values() for each in topic._subscriptions.values()]

    def _find_subscription(self, arn: str) -> Subscription:
        for subscription in self._all_subscriptions():
            if subscription.arn == arn:
                return subscription
        raise ErrorReply("NotFound", "The subscription does not exist.", status=404)

    def _create_topic(self, request: Request) -> Json:
        return {"TopicArn": self.create(request.name, request.attributes or {}).arn}

    def _delete_topic(self, request: Request) -> Json:
        # SNS reports success for a topic that does not exist.
        self.by_name.pop(_name_in(request.topic_arn, "sns", "TopicArn"), None)
        return {}

    def _get_topic_attributes(self, request: Request) -> Json:
        topic = self.find_by_arn(request.topic_arn)
        facts = {
            "TopicArn": topic.arn,
            "Owner": ACCOUNT_ID,
            "DisplayName": "",
            "SubscriptionsConfirmed": str(len(topic._subscriptions)),
            "SubscriptionsPending": "0",
            "SubscriptionsDeleted": "0",
        }
        return {"Attributes": facts | topic._settings.attributes}

    def _set_topic_attributes(self, request: Request) -> Json:
        topic = self.find_by_arn(request.topic_arn)
        topic._update_settings({request.attribute_name: request.attribute_value})
        return {}

    def _list_topics(self, request: Request) -> Json:
        topics = ({"TopicArn": topic.arn} for topic in self.by_name.values())
        return _page("Topics", topics, "TopicArn", request.next_token)

    def _subscribe(self, request: Request) -> Json:
        topic = self.find_by_arn(request.topic_arn)
        if request.protocol != "sqs":
            raise invalid("Protocol", "LocalAws delivers only to sqs")
        _name_in(request.endpoint, "sqs", "Endpoint")
        return {"SubscriptionArn": topic._subscribe(request.endpoint, request.attributes or {}).arn}

    def _unsubscribe(self, request: Request) -> Json:
        # SNS reports success for a subscription that does not exist.
        for subscription in self._all_subscriptions():
            if subscription.arn == request.subscription_arn:
                self.find_by_arn(subscription.topic_arn)._unsubscribe(subscription)
        return {}

    def _get_subscription_attributes(self, request: Request) -> Json:
        subscription = self._find_subscription(request.subscription_arn)
        facts = _describe(subscription) | {"PendingConfirmation": "false"}
        return {"Attributes": facts | subscription.settings.attributes}

    def _set_subscription_attributes(self, request: Request) -> Json:
        subscription = self._find_subscription(request.subscription_arn)
        subscription.update_settings({request.attribute_name: request.attribute_value})
        return {}

    def _list_subscriptions(self, request: Request) -> Json:
        items = map(_describe, self._all_subscriptions())
        return _page("Subscriptions", items, "SubscriptionArn", request.next_token)

    def _list_subscriptions_by_topic(self, request: Request) -> Json:
        items = map(_describe, self.find_by_arn(request.topic_arn)._subscriptions.values())
        return _page("Subscriptions", items, "SubscriptionArn", request.next_token)


def _name_in(arn: str, service: str, parameter: str) -> str:
    """Return the name in *arn*, or raise `ErrorReply` if it is not an ARN of *service*."""
    match = ARN.fullmatch(arn)
    if not match or match["service"] != service:
        raise invalid(parameter, f"Must have the form arn:aws:{service}:REGION:ACCOUNT:NAME")
    return match["name"]


def _describe(subscription: Subscription) -> Json:
    return {
        "SubscriptionArn": subscription.arn,
        "TopicArn": subscription.topic_arn,
        "Owner": ACCOUNT_ID,
        "Protocol": "sqs",
        "Endpoint": subscription.queue_arn,
    }


def _page(name: str, items: Iterable[Json], key: str, token: str) -> Json:
    """Return one page of *items*, sorted by *key*. A token is the last key of the page before."""
    rest = sorted((item for item in items if item[key] > token), key=lambda item: item[key])
    page = rest[:PAGE_SIZE]
    return {name: page, "NextToken": page[-1][key] if len(rest) > PAGE_SIZE else None}
