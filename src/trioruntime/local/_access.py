"""Refuses the calls that a policy does not allow, and keeps a record of them."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..lowlevel import get_logger
from ._account import ACCOUNT_ID, Account
from ._policy import Policy
from ._service import ErrorReply, Permission

logger = get_logger("trioruntime")

# How many of the latest denials `LocalAws.denials` keeps.
MAX_RECORDED_DENIALS = 1000

# An error quotes this many characters of a resource's name.
MAX_QUOTED = 1200

# The code and the status of a denial, for each service that is called and the one that denies.
ERRORS = {
    ("sqs", "sqs"): ("AccessDenied", 403),
    ("sqs", "kms"): ("KmsAccessDenied", 400),
    ("sns", "sns"): ("AuthorizationError", 403),
    ("sns", "kms"): ("KMSAccessDenied", 400),
    ("s3", "s3"): ("AccessDenied", 403),
    ("s3", "kms"): ("AccessDenied", 403),
    ("logs", "logs"): ("AccessDeniedException", 400),
    ("cloudwatch", "cloudwatch"): ("AccessDenied", 403),
}


@dataclass(frozen=True)
class Denial:
    """The policy did not allow the IAM *action* on *resource*, which is an ARN or `"*"`."""

    action: str
    resource: str


class AccessControl:
    def __init__(self, account: Account, policy: Policy | None) -> None:
        self.denials: deque[Denial] = deque(maxlen=MAX_RECORDED_DENIALS)
        self._account = account
        self._policy = policy

    def require(self, permissions: Iterable[Permission]) -> None:
        """Raise the error for the first that is denied. The first is of the service itself."""
        if self._policy is None:
            return
        called = None
        for asked in permissions:
            service = asked.action.partition(":")[0]
            called = called or service
            if objection := self._policy.objection(asked):
                denial = Denial(asked.action, self._arn(service, asked.resource[:MAX_QUOTED]))
                # A client may go on in silence, or try again many times.
                if denial not in self.denials:
                    logger.warning("LocalAws denied %s on %a", denial.action, denial.resource)
                self.denials.append(denial)
                code, status = ERRORS[called, service]
                text = (
                    f"User: arn:aws:iam::{ACCOUNT_ID}:user/local is not authorized to perform: "
                    f"{denial.action} on resource: {ascii(denial.resource)[1:-1]} {objection}"
                )
                raise ErrorReply(code, text, status=status)

    def _arn(self, service: str, resource: str) -> str:
        place = ":" if service == "s3" else f"{self._account.region}:{ACCOUNT_ID}"
        return f"arn:aws:{service}:{place}:{resource}" if resource else "*"


def key_permissions(key: object, *, writes: bool) -> Iterator[Permission]:
    """Yield what it takes to use *key*, which is a KMS key's ID, alias or ARN, or `None`."""
    if not isinstance(key, str):
        return
    name = key.rpartition(":")[2]
    # A key that AWS manages allows the whole account by itself.
    if name.startswith("alias/aws/"):
        return
    # There are no keys here to look an alias up in, so it stands for the ID too.
    context = {"kms:resourcealiases": name} if name.startswith("alias/") else {}
    for action in ("kms:GenerateDataKey", "kms:Decrypt") if writes else ("kms:Decrypt",):
        yield Permission(action, f"key/{name.removeprefix('key/')}", context=context)
