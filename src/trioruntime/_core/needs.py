"""What a component says that it needs from outside its process."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from .validation import Validator

ACTION = re.compile(r"[a-z0-9-]+:[A-Za-z0-9*]+")


@dataclass(frozen=True)
class Need:
    """Something that a component uses. `Component.describe_needs` yields these.

    For example, `Need("table", "stock", writes=True, actions=["dynamodb:PutItem"],
    resource="table/stock")`. All of it is printed, so it must hold no secret.

    Attributes:
        kind: What it is. A `"queue"`, `"topic"` or `"bucket"` is also made by `run --local`.
        name: Which one it is.
        reads: Whether data comes from it.
        writes: Whether data goes to it.
        purpose: A few words on why, such as `"dead letters"`.
        actions: The IAM actions that the role needs on it.
        resource: What IAM calls it: the part of its ARN after the account, a whole ARN, or `"*"`.
            It is required with *actions*.
        region: The region of *resource*, if that is not the service's own.
        account: The same for its account.
        condition: The `Condition` of the policy's statement.
        note: A sentence on what cannot be known about it without running.
    """

    kind: str
    name: str
    _: KW_ONLY
    reads: bool = False
    writes: bool = False
    purpose: str = ""
    actions: Sequence[str] = ()
    resource: str = ""
    region: str | None = None
    account: str | None = None
    condition: dict[str, dict[str, Any]] = field(default_factory=dict, hash=False)
    note: str = ""

    def __post_init__(self) -> None:
        validator = Validator("Need")
        for option in ("kind", "name", "purpose", "resource", "note"):
            validator.instance(option, getattr(self, option), str)
        for option in ("region", "account"):
            validator.instance(option, getattr(self, option) or "", str)
        validator.instance("condition", self.condition, dict)
        if not isinstance(self.actions, list | tuple):
            validator.refuse("actions", "a list, such as ['sqs:SendMessage']", self.actions)
        for action in self.actions:
            validator.matching("each of actions", action, ACTION, "such as 'sqs:SendMessage'")
        if self.actions and not self.resource:
            validator.refuse("resource", "given with actions, if only as '*'", self.resource)
        object.__setattr__(self, "actions", tuple(self.actions))
