"""The account's queues, and the operations that act on a whole queue."""

import re
from collections.abc import Iterable, Mapping

from .._account import ACCOUNT_ID, Account
from .._service import ErrorReply, Json, Shape, check_range, invalid, parse
from .queue import LocalQueue
from .settings import FIFO_ATTRIBUTES, TEXT_ATTRIBUTES, QueueSettings, unknown_attribute
from .store import Store

# A queue's name has 80 characters at most, which includes the suffix of a FIFO queue.
QUEUE_NAME = re.compile(r"[\w-]{1,80}|[\w-]{1,75}\.fifo", re.ASCII)

# The most queues that one page of a listing can have.
MAX_LISTED = 1000


class ByName(Shape):
    queue_name: str


class ByUrl(Shape):
    queue_url: str


class Attributes(Shape):
    attributes: dict[str, str] | None = None
    attribute_names: tuple[str, ...] = ()


class Listing(Shape):
    queue_name_prefix: str = ""
    max_results: int | None = None
    next_token: str = ""


class Queues:
    """Creates, finds, configures and deletes queues."""

    def __init__(self, account: Account, *, auto_create: bool) -> None:
        self.by_name: dict[str, LocalQueue] = {}
        self.operations = {
            "CreateQueue": self._create_queue,
            "DeleteQueue": self._delete_queue,
            "GetQueueAttributes": self._get_queue_attributes,
            "GetQueueUrl": self._get_queue_url,
            "ListDeadLetterSourceQueues": self._list_dead_letter_source_queues,
            "ListQueues": self._list_queues,
            "PurgeQueue": self._purge_queue,
            "SetQueueAttributes": self._set_queue_attributes,
        }
        self._account = account
        self._auto_create = auto_create
        # The queues that `auto_create` made. The first `create` of one still decides its settings.
        self._provisional: set[str] = set()

    def create(self, name: str, attributes: Mapping[str, str]) -> LocalQueue:
        """Make a queue, or return the existing one if it agrees with the given *attributes*."""
        fifo = attributes.get("FifoQueue", "").lower() == "true"
        if not QUEUE_NAME.fullmatch(name):
            raise invalid("QueueName", "Must be 1 to 80 letters, digits, hyphens and underscores")
        if fifo != name.endswith(".fifo"):
            raise invalid("QueueName", "Must end in .fifo if, and only if, FifoQueue is true")
        arn = f"arn:aws:sqs:{self._account.region}:{ACCOUNT_ID}:{name}"
        settings = self._check_settings(arn, attributes, fifo=fifo)
        if name not in self.by_name:
            store = Store(self._account, arn, settings, self._find_store)
            self.by_name[name] = LocalQueue(self._account, name, store)
        elif name in self._provisional:
            by_content = {"ContentBasedDeduplication": "false"} if fifo else {}
            self.by_name[name]._store.update_settings({**by_content, **attributes})
        self._provisional.discard(name)
        existing = self.by_name[name]._store.settings.attributes
        for key in attributes:
            if existing.get(key) != settings.attributes.get(key):
                text = f"The queue {name!r} already exists, with a different {key}."
                raise ErrorReply("QueueNameExists", text)
        return self.by_name[name]

    def find(self, name: str) -> LocalQueue:
        """Return the queue with this name. With `auto_create`, a missing one is made first."""
        if name not in self.by_name and self._auto_create and QUEUE_NAME.fullmatch(name):
            fifo = {"FifoQueue": "true", "ContentBasedDeduplication": "true"}
            self.create(name, fifo if name.endswith(".fifo") else {})
            self._provisional.add(name)
        return self._existing(name)

    def find_by_url(self, params: Json) -> LocalQueue:
        """Return the queue that the request's QueueUrl names.

        Only the last part of the URL counts, so one URL works both in process and over a socket.
        """
        return self.find(parse(params, ByUrl).queue_url.rpartition("/")[2])

    def find_by_arn(self, arn: str) -> LocalQueue:
        """Return the queue that *arn* names. As in a URL, only the last part counts."""
        return self.find(arn.rpartition(":")[2])

    def delete(self, name: str) -> None:
        store = self._existing(name)._store
        del self.by_name[name]
        store.purge()
        store.end_polls()

    def _existing(self, name: str) -> LocalQueue:
        if name not in self.by_name:
            raise ErrorReply("QueueDoesNotExist", f"The queue {name[:80]!r} does not exist.")
        return self.by_name[name]

    def _find_store(self, arn: str) -> Store | None:
        queue = self.by_name.get(arn.rpartition(":")[2])
        return queue._store if queue and queue.arn == arn else None

    def _check_settings(
        self, arn: str, attributes: Mapping[str, str], *, fifo: bool
    ) -> QueueSettings:
        settings = QueueSettings(attributes, fifo=fifo)
        if settings.redrive:
            target = self._find_store(settings.redrive.arn)
            if target is None or target.arn == arn or target.settings.fifo != fifo:
                raise invalid("RedrivePolicy", "Must be aimed at another queue of the same kind")
        return settings

    def _create_queue(self, params: Json) -> Json:
        attributes = parse(params, Attributes).attributes or {}
        return {"QueueUrl": self.create(parse(params, ByName).queue_name, attributes).url}

    def _delete_queue(self, params: Json) -> Json:
        self.delete(self.find_by_url(params).name)
        return {}

    def _get_queue_url(self, params: Json) -> Json:
        return {"QueueUrl": self.find(parse(params, ByName).queue_name).url}

    def _purge_queue(self, params: Json) -> Json:
        self.find_by_url(params)._store.purge()
        return {}

    def _get_queue_attributes(self, params: Json) -> Json:
        queue = self.find_by_url(params)
        clock = self._account.clock
        statistics = queue.statistics()
        known = queue._store.settings.attributes | {
            "QueueArn": queue.arn,
            "ApproximateNumberOfMessages": str(statistics.visible),
            "ApproximateNumberOfMessagesNotVisible": str(statistics.hidden),
            "ApproximateNumberOfMessagesDelayed": str(statistics.delayed),
            "CreatedTimestamp": str(int(clock.to_epoch_time(queue._store.created_at))),
            "LastModifiedTimestamp": str(int(clock.to_epoch_time(queue._store.modified_at))),
        }
        names = parse(params, Attributes).attribute_names
        for name in names:
            if name not in {"All", *known, *TEXT_ATTRIBUTES, *FIFO_ATTRIBUTES}:
                raise unknown_attribute(name)
        chosen = {name: value for name, value in known.items() if name in names or "All" in names}
        return {"Attributes": chosen} if chosen else {}

    def _set_queue_attributes(self, params: Json) -> Json:
        queue = self.find_by_url(params)
        changes = parse(params, Attributes).attributes or {}
        self._check_settings(queue.arn, changes, fifo=queue._store.settings.fifo)
        queue._store.update_settings(changes)
        return {}

    def _list_queues(self, params: Json) -> Json:
        listing = parse(params, Listing)
        names = (name for name in self.by_name if name.startswith(listing.queue_name_prefix))
        page = self._page("QueueUrls", names, listing)
        return page if page["QueueUrls"] else {}

    def _list_dead_letter_source_queues(self, params: Json) -> Json:
        arn = self.find_by_url(params).arn
        names = (
            name
            for name, queue in self.by_name.items()
            if (policy := queue._store.settings.redrive) and policy.arn == arn
        )
        return self._page("queueUrls", names, parse(params, Listing))

    def _page(self, key: str, names: Iterable[str], listing: Listing) -> Json:
        """Return one page of URLs, sorted by name. A token is the last name of the page before."""
        limit = MAX_LISTED if listing.max_results is None else listing.max_results
        rest = sorted(name for name in names if name > listing.next_token)
        page = rest[: check_range("MaxResults", limit, 1, MAX_LISTED)]
        reply: Json = {key: [self.by_name[name].url for name in page]}
        # SQS returns a token only to a request that sets MaxResults.
        if listing.max_results and len(rest) > limit:
            reply["NextToken"] = page[-1]
        return reply
