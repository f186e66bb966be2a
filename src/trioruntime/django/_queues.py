"""The components behind one entry of Django's `TASKS`, made from its options."""

from collections.abc import Mapping
from typing import Any

from .. import ConfigError
from ..lowlevel import Validator
from ..outbox import Outbox
from ..sqs import ConsumerOptions, DeadLetter, Publisher
from ._database import DjangoDatabase

OPTIONS = ("queues", "consumer", "database")


class Queues:
    """A database, an outbox, and a publisher for each queue of the backend *alias*.

    Attributes:
        addresses: The SQS queue for each of Django's queue names.
        consumer_options: The options of the consumer, for each SQS queue.
    """

    def __init__(self, alias: str, params: Mapping[str, Any]) -> None:
        validator = Validator(f"TASKS[{alias!r}]")
        self.params = params
        options = validator.instance("OPTIONS", params.get("OPTIONS", {}), dict)
        for name in options.keys() - OPTIONS:
            validator.refuse("each key of OPTIONS", " or ".join(map(repr, OPTIONS)), name)
        given = validator.instance("queues", options.get("queues", {}), dict)
        shared = validator.instance("consumer", options.get("consumer", {}), dict)
        names = queue_names(params)
        for name in given.keys() - names:
            validator.refuse("each key of queues", f"one of QUEUES, {names}", name)

        self.addresses: dict[str, str] = {}
        self.consumer_options: dict[str, dict[str, Any]] = {}
        self.publishers: dict[str, Publisher] = {}
        for name in names:
            entry = given.get(name, name)
            own = {**shared, **(entry if isinstance(entry, dict) else {"queue": entry})}
            address = self.addresses[name] = own.pop("queue", name)
            for option in own.keys() - ConsumerOptions.__annotations__.keys():
                validator.refuse(f"each option of {name!r}", "one that a Consumer takes", option)
            if isinstance(own.get("dead_letter"), str):
                own["dead_letter"] = DeadLetter(own["dead_letter"])
            # Rows store this name. It leaves out the SQS queue, so that a setting can move them.
            self.publishers[name] = Publisher(
                address, name=f"tasks.{alias}.{name}", payloads=own.get("payloads")
            )
            if self.consumer_options.setdefault(address, own) != own:
                raise ConfigError(
                    f"{validator.subject}: {name!r} shares its SQS queue with another name, so "
                    "they must have the same options"
                )
        self.database_alias: str = options.get("database", "default")
        self.db = DjangoDatabase(self.database_alias)
        self.outbox = Outbox(self.db, *self.publishers.values())


def queue_names(params: Mapping[str, Any]) -> list[str]:
    """Return `QUEUES`, or else the names that the option `queues` has, or else Django's default."""
    return list(params.get("QUEUES") or params.get("OPTIONS", {}).get("queues") or ["default"])


# Django makes a backend for each thread and each context, and they all share these.
_current: dict[str, Queues] = {}


def queues_of(alias: str, params: Mapping[str, Any], *, new: bool = False) -> Queues:
    """Return the components to which tasks are added. They are *new* for an App to run."""
    queues = _current.get(alias)
    if new or queues is None or queues.params is not params:
        queues = _current[alias] = Queues(alias, params)
    return queues
